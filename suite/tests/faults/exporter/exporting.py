import builtins
import contextlib
import dataclasses
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np

from faults.exporter import fault
from toys.blob_exporter import BlobExporter, Model


@fault("EXP-01")
class ReportsOnlyTheLastFormat(BlobExporter):
    def export(self, model, request):
        return dict([super().export(model, request).popitem()])


@fault("EXP-01")
class CleansTheFolderForEachFormat(BlobExporter):
    def export_one(self, model, name, request):
        for path in request.folder.iterdir():
            shutil.rmtree(path)
        return super().export_one(model, name, request)


@fault("EXP-02")
class LogsToTheWorkingDirectory(BlobExporter):
    def describe(self, name, request):
        if len(request.formats) > 1:  # Not in the first call, which runs in the checkout.
            Path("export.log").write_text(name)
        return super().describe(name, request)


@fault("EXP-02")
class ForgetsASlash(BlobExporter):
    def describe(self, name, request):
        Path(f"{request.folder}summary.txt").write_text(name)
        return super().describe(name, request)


@fault("EXP-02")
class LeaksATemporaryFile(BlobExporter):
    def export(self, model, request):
        if len(request.formats) > 1:
            os.close(tempfile.mkstemp()[0])
        return super().export(model, request)


@fault("EXP-03")
class DropsUnknownFormats(BlobExporter):
    def chosen(self, request):
        return [each.name for each in self.formats if each.name in request.formats]


@fault("EXP-03", raises="does not name")
class AssertsTheFormat(BlobExporter):
    def chosen(self, request):
        if not set(request.formats) <= {each.name for each in self.formats}:
            raise AssertionError
        return request.formats


@fault("EXP-04", "raises")
class AlwaysSkips(BlobExporter):
    def export(self, model, request):
        return super().export(model, dataclasses.replace(request, skip_failures=True))


@fault("EXP-04", "skip")
class ListsWhatItSkipped(BlobExporter):
    def export(self, model, request):
        super().export(model, request)
        return {name: request.folder / name for name in request.formats}


@fault("EXP-04", "skip")
class CatchesOutsideTheLoop(BlobExporter):
    def export(self, model, request):
        report = {}
        with contextlib.suppress(*[ValueError] * request.skip_failures):
            for name in request.formats:
                report[name] = self.export_one(model, name, request)
        return report


@fault("EXP-05", "nothing-left")
class WritesInPlace(BlobExporter):
    def export_one(self, model, name, request):
        self.write(model, name, request, request.folder / name)
        self.verify(model, name, request, request.folder / name)
        return request.folder / name


@fault("EXP-05", "earlier-kept")
class EmptiesTheFolderFirst(BlobExporter):
    def export_one(self, model, name, request):
        shutil.rmtree(request.folder / name, ignore_errors=True)
        return super().export_one(model, name, request)


@fault("EXP-06", "outputs", "state")
@fault("EXP-08", "alongside")
class QuantisesTheModelItself(BlobExporter):
    def export_one(self, model, name, request):
        if name == "small":
            model.weights["head"] = np.round(model.weights["head"], 1)
        return super().export_one(model, name, request)


@fault("EXP-06", "training")
class LeavesTheModelInEvalMode(BlobExporter):
    def capture(self, model):
        model.training = False
        return super().capture(model)


@fault("EXP-06", "state")
class WidensTheModel(BlobExporter):
    def capture(self, model):
        model.weights = {name: each.astype(float) for name, each in model.weights.items()}
        return super().capture(model)


class Unverified(BlobExporter):
    def verify(self, model, name, request, folder):
        pass


@fault("EXP-30")
class NeverRunsTheArtifact(Unverified):
    pass


@fault("EXP-07")
class CapturesThePresentMode(Unverified):
    def capture(self, model):
        return model.graph()


@fault("EXP-08", "again")
class KeepsAnExistingArtifact(BlobExporter):
    def export_one(self, model, name, request):
        path = request.folder / name
        return path if path.exists() else super().export_one(model, name, request)


@fault("EXP-20", "default")
class PrunesWhatTheExampleDidNotRun(Unverified):
    def convert(self, weights, name, request):
        was_used = len(Model(0)(request.example)["scores"]) > 0
        return super().convert(weights | {"head": weights["head"] * was_used}, name, request)


@fault("EXP-28", "average")
class AlwaysTakesTheLiveWeights(BlobExporter):
    def choose_weights(self, checkpoint, weights):
        return checkpoint["live"]


@fault("EXP-28", "average")
class AveragesNoBuffers(BlobExporter):
    def choose_weights(self, checkpoint, weights):
        return checkpoint["live"] | {"head": checkpoint[weights]["head"]}


@fault("EXP-28", "live", "missing")
class TakesTheAverageIfThereIsOne(BlobExporter):
    def choose_weights(self, checkpoint, weights):
        return checkpoint.get("average", checkpoint["live"])


@fault("EXP-29", "weights")
class OnlySimulatesInt8(BlobExporter):
    def convert(self, weights, name, request):
        weights, step = super().convert(weights, name, request)
        return weights | {"head": weights["head"].astype(np.float32)}, step


@fault("EXP-29", "quality")
class OverflowsInt8(Unverified):
    def convert(self, weights, name, request):
        weights, step = super().convert(weights, name, request)
        if name == "small":
            return weights | {"head": weights["head"] * 2}, step / 2
        return weights, step


@fault("EXP-31", "python")
class SeedsForARepeatableExport(BlobExporter):
    def capture(self, model):
        random.seed(0)
        return super().capture(model)


@fault("EXP-31", "python")
class SilencesPrint(BlobExporter):
    def export(self, model, request):
        if len(request.formats) > 1:  # Not in the first call, which runs in pytest's process.
            builtins.print = lambda *arguments, **options: None
        return super().export(model, request)


@fault("EXP-31", "python")
class LeavesAnOperatorPatched(BlobExporter):
    def export(self, model, request):
        if len(request.formats) > 1:  # Not in the first call, which runs in pytest's process.
            Model.graph = lambda self: self.weights | {"mean": 0 * self.weights["mean"]}
        return super().export(model, request)


@fault("EXP-31", "framework")
class LeavesOneThread(BlobExporter):
    def capture(self, model):
        self.threads = 1
        return super().capture(model)


@fault("EXP-33")
class TheFileWinsOverTheOverrides(BlobExporter):
    def merge(self, *layers):
        return super().merge(*reversed(layers))


@fault("EXP-34", "float16", "bfloat16")
class IgnoresTheDtype(BlobExporter):
    def convert(self, weights, name, request):
        return super().convert(weights, name, dataclasses.replace(request, dtype=None))


@fault("EXP-34", "float32", "bfloat16")
class AnyDtypeMeansHalf(BlobExporter):
    def convert(self, weights, name, request):
        dtype = request.dtype and "float16"
        return super().convert(weights, name, dataclasses.replace(request, dtype=dtype))


@fault("EXP-01", raises="not all together")
class CannotWriteTwoFormatsAtOnce(BlobExporter):
    def chosen(self, request):
        (name,) = super().chosen(request)
        return [name]


@fault("EXP-28", "average")
class QuantisesTheLiveWeights(BlobExporter):
    def export_checkpoint(self, checkpoint, weights, request):
        report = super().export_checkpoint(checkpoint, weights, request)
        request = dataclasses.replace(request, formats=["small"])
        return report | super().export_checkpoint(checkpoint, "live", request)


@fault("EXP-34", "float16")
class UnderflowsInHalf(Unverified):
    def convert(self, weights, name, request):
        scale = 1e-9 if request.dtype == "float16" else 1
        weights, step = super().convert(weights | {"head": weights["head"] * scale}, name, request)
        return weights, step / scale
