import contextlib
import importlib
import pickle
import shutil

import numpy as np

from faults.exporter import fault, pickled
from toys.blob_exporter import BlobExporter, Model, Portable
from toys.blob_runtime import MANIFEST, WEIGHTS, Artifact


def manifest_fault(requirement, case):
    """Plant a function that gives the entries to put into a sound manifest."""

    def register(change):
        def describe(self, name, request):
            info = BlobExporter.describe(self, name, request)
            return info | change(info, request)

        fault(requirement, case)(type(change.__name__, (BlobExporter,), {"describe": describe}))

    return register


@manifest_fault("EXP-09", "json")
def records_an_absolute_path(info, request):
    return {"model": str(request.folder / WEIGHTS)}


@manifest_fault("EXP-09", "json")
def records_infinity(info, request):
    return {"largest_size": float("inf")}


@manifest_fault("EXP-09", "names")
def lists_the_outputs_alphabetically(info, request):
    return {"outputs": sorted(info["outputs"])}


@manifest_fault("EXP-09", "names")
def leaves_an_output_out(info, request):
    return {"outputs": info["outputs"][:4]}


@manifest_fault("EXP-09", "names")
def only_numbers_the_outputs(info, request):
    return {"outputs": [[f"output_{n}", *each[1:]] for n, each in enumerate(info["outputs"])]}


@manifest_fault("EXP-10", "versions")
def records_no_version(info, request):
    return {"versions": {}}


@manifest_fault("EXP-10", "tensors")
def records_the_examples_count(info, request):
    outputs = info["outputs"]
    return {"outputs": [[*each[:2], [3 if n == "N" else n for n in each[2]]] for each in outputs]}


@manifest_fault("EXP-10", "tensors")
def calls_everything_float(info, request):
    return {"outputs": [[name, "float32", shape] for name, _, shape in info["outputs"]]}


@manifest_fault("EXP-10", "conventions")
def counts_the_background(info, request):
    return {"conventions": info["conventions"] | {"label_base": 1}}


@manifest_fault("EXP-10", "conventions")
def records_no_value_range(info, request):
    return {"conventions": info["conventions"] | {"value_range": None}}


@fault("EXP-11", raises="No such file")
class LinksToSharedWeights(BlobExporter):
    def write(self, model, name, request, folder):
        super().write(model, name, request, folder)
        (folder / WEIGHTS).symlink_to(shutil.move(folder / WEIGHTS, request.folder / f"{name}.npz"))


@fault("EXP-12")
class PicklesTheModel(BlobExporter):
    load = staticmethod(pickled.load)

    def write(self, model, name, request, folder):
        super().write(model, name, request, folder)
        (folder / "model.pickle").write_bytes(pickle.dumps(model))


@fault("EXP-13")
class FallsBackToFreshWeights(Artifact):
    def read_weights(self, path):
        with contextlib.suppress(Exception):
            return super().read_weights(path)
        return Model(2).weights


@fault("EXP-13", "missing")
class HasADefaultManifest(Artifact):
    def read_info(self, path):
        return super().read_info(path) if (path / MANIFEST).exists() else {"step": 1}


@fault("EXP-14", "imports")
class ImportsWhatItWasMadeWith(Artifact):
    def read_info(self, path):
        info = super().read_info(path)
        for name in info["versions"]:
            importlib.import_module(name)
        return info


@fault("EXP-14", "data")
class SavesTheExample(BlobExporter):
    def write(self, model, name, request, folder):
        super().write(model, name, request, folder)
        pixels = np.rint(255 * np.moveaxis(request.example["image"], 0, -1)).astype(np.uint8)
        np.savez_compressed(folder / "example.npz", image=np.ascontiguousarray(pixels))


@fault("EXP-32")
class BakesTheDeviceIn(Portable):
    def capture(self, model):
        return super().capture(model) | {"is_on_gpu": np.array(model.device == "gpu")}

    def output_devices(self, predictor, inputs):
        return {"gpu" if predictor.weights["is_on_gpu"] else "cpu"}


@fault("EXP-15", base=Portable)
@fault("EXP-32", "from-cpu", base=Portable)
class FallsBackToTheCpu(Artifact):
    def __init__(self, path, device):
        super().__init__(path, "cpu")
