"""A sound exporter for the toy sequence model, with no capability and only friendly inputs."""

import numpy as np

from mlconform.contracts.exporter import ExporterAdapter, Format
from toys import attention_runtime
from toys.attention_runtime import BUCKETS, WEIGHTS, WIDTH, Attention


class AttentionExporter(ExporterAdapter):
    formats = (Format("npy", dynamic={"batch": range(2, 5), "length": range(4, 41)}),)
    example_sizes = {"batch": 3, "length": 12}  # noqa: RUF012
    load = staticmethod(attention_runtime.load)

    def make_model(self, seed, device):
        return Attention(np.random.default_rng(seed).normal(0, 0.4, (BUCKETS, WIDTH)).astype("f4"))

    def make_inputs(self, sample):
        random, shape = np.random.default_rng(sample.seed), [*sample.sizes.values()]
        return {
            "x": random.random((*shape, WIDTH), np.float32),
            "ids": random.integers(1, 1000, shape),
            "mask": np.arange(shape[1]) <= random.integers(shape[1], size=(shape[0], 1)),
        }

    def run_eager(self, model, inputs):
        return model(inputs)

    def export(self, model, request):
        self.write(model, request.folder / WEIGHTS)
        return {"npy": request.folder}

    def write(self, model, path):
        with path.with_suffix(".draft").open("wb") as file:
            np.save(file, model.weights)
        path.with_suffix(".draft").replace(path)
