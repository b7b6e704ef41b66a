"""Export a PyTorch model, torchvision's Mask R-CNN included, and load the result as a predictor.

Importing this does not import torch, which an ONNX predictor does not need.
"""

from mlconform_reference.exporter.errors import ArtifactError, ExportError, UnsupportedFormat
from mlconform_reference.exporter.exporting import Report, export
from mlconform_reference.exporter.formats import FORMATS
from mlconform_reference.exporter.predictor import Predictor, load_predictor

__all__ = [
    "FORMATS",
    "ArtifactError",
    "ExportError",
    "Predictor",
    "Report",
    "UnsupportedFormat",
    "export",
    "load_predictor",
]
