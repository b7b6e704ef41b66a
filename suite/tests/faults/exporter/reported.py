"""Faults that real exporters have shipped, each from a public report."""

import numpy as np

from faults.exporter import fault
from toys import attention_runtime
from toys.blob_exporter import BlobExporter
from toys.blob_runtime import CAP, WEIGHTS, Artifact


@fault("EXP-37", "leftovers")
class AppendsToTheWeightsFile(BlobExporter):
    """onnx/onnx#6655"""

    def write(self, model, name, request, folder):
        super().write(model, name, request, folder)
        if (published := request.folder / name / WEIGHTS).exists():
            # NumPy reads an archive from its end, and so finds the new weights.
            (folder / WEIGHTS).write_bytes(published.read_bytes() + (folder / WEIGHTS).read_bytes())


@fault("EXP-24", "boxes")
@fault("EXP-19", "sweep")
class TracesTheScaleAsAConstant(Artifact):
    """pytorch/pytorch#33443"""

    def to_frame(self, boxes, size, frame):
        example = BlobExporter.example_sizes["height"], BlobExporter.example_sizes["width"]
        return super().to_frame(boxes, self.input_size(*example), example)


@fault("EXP-18", "cap")
class CapsEachClass(Artifact):
    """Deci-AI/super-gradients#1551"""

    cap = None

    def detect(self, image, size):
        found = super().detect(image, size)
        ranks = np.tril(found["classes"][:, None] == found["classes"]).sum(1)
        return {name: each[ranks <= CAP] for name, each in found.items()}


@fault("EXP-35", "magnitudes")
class DividesIntegersInFloat32(attention_runtime.Artifact):
    """microsoft/onnxscript#2589"""

    def bucket(self, ids):
        return super().bucket(ids.astype(np.float32).clip(-(2**62), 2**62).astype(ids.dtype))
