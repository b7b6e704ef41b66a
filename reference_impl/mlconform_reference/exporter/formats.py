"""The names of the formats, and what each needs."""

import importlib.util
from typing import NamedTuple

from mlconform_reference.exporter.errors import ExportError, UnsupportedFormat

_FILES = {"pt2": "model.pt2", "onnx": "model.onnx", "torchscript": "model.jit"}
_CAFFE2 = "@c2_ops"
_INT8 = "_int8"

FORMATS = (*(name + style for name in _FILES for style in ("", _CAFFE2)), f"onnx{_INT8}")


class Format(NamedTuple):
    name: str
    runtime: str
    is_caffe2: bool
    is_int8: bool

    @property
    def file(self) -> str:
        return _FILES[self.runtime]


def parse_format(name: str) -> Format:
    if name not in FORMATS:
        raise ExportError(f"Unknown format {name!r}. Choose from {', '.join(FORMATS)}.")
    runtime = name.removesuffix(_CAFFE2).removesuffix(_INT8)
    return Format(name, runtime, name.endswith(_CAFFE2), name.endswith(_INT8))


def require_runtime(runtime: str, *, to_write: bool) -> None:
    needs = ["torch"] if runtime != "onnx" else ["onnxruntime", *["onnx", "onnxscript"] * to_write]
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        raise UnsupportedFormat(f"The format {runtime} needs: pip install {' '.join(missing)}")
    if runtime == "torchscript":
        import torch

        if not all(hasattr(torch.jit, name) for name in ("trace", "save", "load")):
            raise UnsupportedFormat(
                f"torch {torch.__version__} has no TorchScript. Use pt2 or onnx, in either style."
            )
