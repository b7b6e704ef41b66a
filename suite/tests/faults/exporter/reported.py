"""Faults that real exporters have shipped, each from a public report."""

from faults.exporter import fault
from toys.blob_exporter import BlobExporter
from toys.blob_runtime import WEIGHTS


@fault("EXP-37", "leftovers")
class AppendsToTheWeightsFile(BlobExporter):
    """onnx/onnx#6655"""

    def write(self, model, name, request, folder):
        super().write(model, name, request, folder)
        if (published := request.folder / name / WEIGHTS).exists():
            # NumPy reads an archive from its end, and so finds the new weights.
            (folder / WEIGHTS).write_bytes(published.read_bytes() + (folder / WEIGHTS).read_bytes())
