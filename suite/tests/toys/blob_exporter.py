"""A sound exporter for the toy detector, with every capability. It takes milliseconds."""

import dataclasses
import json
import pickle
import shutil

import numpy as np

from mlconform.contracts.exporter import Conventions, ExporterAdapter, Format, Manifest, TensorInfo
from mlconform.core.spec import specs
from toys import blob_runtime
from toys.blob_runtime import CAP, CLASSES, MANIFEST, ORDER, SIDE, WEIGHTS, Artifact, Detector

SIZES = {"height": range(16, 65), "width": range(64, 129)}
SLOTS = 8


class Model(Detector):
    def __init__(self, seed, device="cpu"):
        random = np.random.default_rng(seed)
        head = 4 * np.eye(CLASSES) + random.uniform(-0.5, 0.5, (CLASSES, 3))
        mean = random.uniform(0.2, 0.3, 3)
        super().__init__({"head": head.astype(np.float32), "mean": mean.astype(np.float32)})
        self.device = device
        self.training = False
        self.unsupported = ()
        self.drift = 1

    def graph(self):
        """The weights of what it computes in its present mode."""
        return self.weights | {"mean": self.weights["mean"] * (not self.training)}

    def run(self, inputs):
        return Detector(self.graph())(inputs)


def tensors_of(style):
    is_caffe2 = style == "caffe2"
    shapes = {
        "image": [3, "H", "W"],
        "data": [1, 3, "H", "W"],
        "im_info": [1, 3],
        "boxes": ["N", 4],
        "classes": ["N"],
        "scores": ["N"],
        "masks": ["N", CLASSES if is_caffe2 else 1, SIDE, SIDE],
        "size": [2],
    }
    whole = {"size"} if is_caffe2 else {"size", "classes"}
    sides = {"inputs": ["data", "im_info"] if is_caffe2 else ["image"], "outputs": ORDER[style]}
    return {
        side: [[name, "int64" if name in whole else "float32", shapes[name]] for name in names]
        for side, names in sides.items()
    }


class BlobExporter(ExporterAdapter):
    capabilities = set(specs()["exporter"].capabilities) - {"portable"}
    formats = (
        Format("plain", dynamic=SIZES, style="torchvision"),
        Format("plain@c2_ops", dynamic=SIZES, style="caffe2"),
        Format("small", dynamic=SIZES, style="torchvision", int8_quality=0.9),
    )
    failing_formats = ("plain", "small")
    example_sizes = {"height": 32, "width": 96}  # noqa: RUF012
    model_modules = (__name__,)
    conventions = Conventions(cap=CAP)
    load = staticmethod(blob_runtime.load)
    threads = 2

    def make_model(self, seed, device):
        return Model(seed, device)

    def make_unexportable(self, device):
        model = Model(0, device)
        model.unsupported = self.failing_formats
        return model

    def make_mistraced(self, device):
        model = Model(0, device)
        model.drift = 0.5
        return model

    def make_selective(self, device):
        return Model(0, device)

    def make_inputs(self, sample):
        random = np.random.default_rng(sample.seed)
        height, width = sample.sizes["height"], sample.sizes["width"]
        image, slot = random.uniform(0, 0.3, (3, height, width)), width // SLOTS
        for place in random.permutation(SLOTS)[: sample.objects]:
            top, left = random.integers(height // 2), place * slot
            image[random.integers(3), top : top + height // 2, left : left + slot * 3 // 4] += 0.7
        return {"image": image.astype(np.float32)}

    def run_eager(self, model, inputs):
        return model.run(inputs)

    def export(self, model, request):
        report = {}
        for name in self.chosen(request):
            try:
                report[name] = self.export_one(model, name, request)
            except ValueError:
                if not request.skip_failures:
                    raise
        return report

    def chosen(self, request):
        if unknown := set(request.formats) - {each.name for each in self.formats}:
            raise KeyError(f"no such formats: {unknown}")
        return request.formats

    def export_one(self, model, name, request):
        folder, draft = request.folder / name, request.folder / ".draft"
        try:
            self.write(model, name, request, draft)
            self.verify(model, name, request, draft)
            shutil.rmtree(folder, ignore_errors=True)
            return draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def capture(self, model):
        return model.weights | {"head": model.weights["head"] * model.drift}

    def convert(self, weights, name, request):
        if name == "small":
            step = float(np.abs(weights["head"]).max() / 127)
            return weights | {"head": np.rint(weights["head"] / step).astype(np.int8)}, step
        if request.dtype == "bfloat16":
            raise ValueError("no bfloat16 here")
        return {key: each.astype(request.dtype or "float32") for key, each in weights.items()}, 1

    def describe(self, name, request):
        (style,) = (each.style for each in self.formats if each.name == name)
        return {
            "style": style,
            "versions": {"numpy": np.__version__},
            "conventions": {"value_range": [0, 1], "box_format": "xyxy", "label_base": 0},
            **tensors_of(style),
        }

    def write(self, model, name, request, folder):
        folder.mkdir(exist_ok=True)
        weights, step = self.convert(self.capture(model), name, request)
        np.savez(folder / WEIGHTS, **weights)
        (folder / MANIFEST).write_text(json.dumps(self.describe(name, request) | {"step": step}))

    def verify(self, model, name, request, folder):
        if name in model.unsupported:
            raise ValueError("an operator is not supported")
        got, expected = Artifact(folder)(request.example), model(request.example)
        if not np.allclose(got["scores"], expected["scores"], atol=0.01):
            raise ValueError("it differs from the model")

    def model_devices(self, model):
        return {model.device}

    def output_devices(self, predictor, inputs):
        return {predictor.device}

    def snapshot(self, model):
        return model.weights | {"training": np.array(model.training)}

    def set_training(self, model):
        model.training = True

    def training_step(self, model):
        head = model.weights["head"]
        return lambda inputs: np.multiply(head, 0.9, out=head)

    def framework_state(self):
        return {"threads": self.threads}

    def run_batch(self, predictor, rows):
        return list(map(predictor, rows))

    def manifest_file(self, name, path):
        return path / MANIFEST

    def read_manifest(self, document):
        outputs, inputs = (
            [TensorInfo(*each) for each in document[s]] for s in ("outputs", "inputs")
        )
        return Manifest(
            outputs=outputs, inputs=inputs, versions=document["versions"], **document["conventions"]
        )

    def load_raw(self, name, path):
        return self.load(name, path, "cpu").raw

    def weight_dtypes(self, name, path):
        head = self.load(name, path, "cpu").read_weights(path)["head"]
        return {head.dtype.name: head.size}

    def save_checkpoint(self, live, average, folder):
        content = {"live": live.weights} | ({"average": average.weights} if average else {})
        (folder / "checkpoint").write_bytes(pickle.dumps(content))
        return folder / "checkpoint"

    def choose_weights(self, checkpoint, weights):
        return checkpoint[weights]

    def export_checkpoint(self, checkpoint, weights, request):
        model = Model(2)
        model.weights = self.choose_weights(pickle.loads(checkpoint.read_bytes()), weights)
        return self.export(model, request)

    def merge(self, *layers):
        layers = map(dataclasses.asdict, layers)
        return {key: value for layer in layers for key, value in layer.items() if value is not None}

    def export_configured(self, in_file, overrides, request):
        settings = self.merge(in_file, overrides)
        assert (
            len(json.loads((settings["dataset"] / "annotations.json").read_text())["images"]) == 5
        )
        return self.export(Model(settings["seed"]), request)


class Portable(BlobExporter):
    """Its GPU is a label, which is enough to try the checks."""

    capabilities = BlobExporter.capabilities | {"portable"}
    devices = ("cpu", "gpu")
    formats = tuple(dataclasses.replace(f, devices=("cpu", "gpu")) for f in BlobExporter.formats)

    def why_absent(self, device):
        return None
