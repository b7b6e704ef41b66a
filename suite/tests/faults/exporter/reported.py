"""Faults that real exporters have shipped, each from a public report."""

from faults.exporter import fault
from toys.blob_exporter import BlobExporter
from toys.blob_runtime import WEIGHTS, Artifact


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
