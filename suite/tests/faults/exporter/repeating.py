"""Bugs that show only when something is done again: a call, an export, or the model's use."""

import contextlib
import shutil

import numpy as np

from faults.exporter import fault
from toys.attention_exporter import AttentionExporter
from toys.attention_runtime import WEIGHTS, Artifact, Attention
from toys.blob_exporter import BlobExporter


@fault("EXP-22", "results")
class ReturnsItsOwnBuffer(Artifact):
    buffer = np.zeros(100, np.float32)

    def pool(self, x):
        peaks = super().pool(x)
        self.buffer[: peaks.size] = peaks.ravel()
        return self.buffer[: peaks.size].reshape(peaks.shape)


@fault("EXP-22", "reused-arrays")
class SkipsTheCopyOfAKnownArray(Artifact):
    known = copy = None

    def impute(self, x):
        if x is not self.known:
            self.known, self.copy = x, super().impute(x)
        return self.copy


@fault("EXP-22", "reused-arrays")
class HandsOutItsCachedResult(Artifact):
    key = result = None

    def __call__(self, inputs):
        if (key := [(a.shape, a.tobytes()) for a in inputs.values()]) != self.key:
            self.key, self.result = key, super().__call__(inputs)
        return self.result


@fault("EXP-22", "sizes")
class KeepsThePlanOfItsFirstCall(Artifact):
    length = None

    def pool(self, x):
        self.length = self.length or x.shape[1]
        return super().pool(x[:, : self.length])


@fault("EXP-22", "repeats")
class IsLeftHalfwayByARefusedCall(Artifact):
    scale = 1

    def __call__(self, inputs):
        self.scale *= 2
        if inputs["x"].ndim != 3:
            raise ValueError("the rank")
        self.scale /= 2
        return super().__call__(inputs | {"x": inputs["x"] * self.scale})


@fault("EXP-37", "leftovers")
class NamesItsWeightsByContent(AttentionExporter):
    def write(self, model, path):
        super().write(model, path)
        shutil.copy(path, path.with_name(f"{model.weights.sum()}.shard"))


@fault("EXP-37", "running")
class OverwritesAMappedFile(AttentionExporter):
    load = staticmethod(lambda name, path, device: Attention(np.load(path / WEIGHTS, "r")))

    def write(self, model, path):
        np.save(path, model.weights)


@fault("EXP-38")
class IgnoresAFailedWrite(AttentionExporter):
    def write(self, model, path):
        with contextlib.suppress(OSError):
            np.save(path, model.weights)


@fault("EXP-08", "same-model")
class CachesItsCaptureOnTheModel(BlobExporter):
    def capture(self, model):
        weights = {name: each.copy() for name, each in super().capture(model).items()}
        return vars(model).setdefault("captured", weights)

    def verify(self, model, name, request, folder):
        pass


@fault("EXP-08", "fewer")
class SharesABufferBetweenFormats(BlobExporter):
    def export_one(self, model, name, request):
        path = super().export_one(model, name, request)
        for file in request.folder.glob("*/weights.npz"):
            with np.load(file) as stored:
                weights = {**stored, "mean": model.weights["mean"]}
            np.savez(file, **weights)
        return path


@fault("EXP-05", "next-export", raises="File exists")
class KeepsItsLockAfterAFailure(BlobExporter):
    def export(self, model, request):
        (request.folder / "lock").touch(exist_ok=False)
        report = super().export(model, request)
        (request.folder / "lock").unlink()
        return report


@fault("EXP-06", "failed")
class RestoresTheModeOnlyOnSuccess(BlobExporter):
    def export(self, model, request):
        was_training, model.training = model.training, False
        report = super().export(model, request)
        model.training = was_training
        return report


@fault("EXP-31", "failed")
class RestoresTheThreadsOnlyOnSuccess(BlobExporter):
    def export(self, model, request):
        threads, self.threads = self.threads, 1
        report = super().export(model, request)
        self.threads = threads
        return report


@fault("EXP-06", "trained-on")
class RestoresTheWeightsFromCopies(BlobExporter):
    def capture(self, model):
        model.weights = {name: each.copy() for name, each in model.weights.items()}
        return super().capture(model)


@fault("EXP-06", "train-mode")
class LeavesTheInferenceGraphInPlace(BlobExporter):
    def capture(self, model):
        model.graph = lambda: model.weights
        return super().capture(model)


@fault("EXP-06", "outputs")
class LeavesTheExamplesSizeInTheModel(BlobExporter):
    def export(self, model, request):
        size = model.input_size(*request.example["image"].shape[1:])
        model.input_size = lambda height, width: size
        model.run = model
        return super().export(model, request)
