"""Describe a model in a few words."""

import dataclasses
import functools
import math

import numpy as np

from mlconform.checking import Array, each
from mlconform.contracts.ema.protocol import Layout, Role, Tensor, Wrapper
from mlconform_fixtures.trajectories import Trajectory

# Seeding costs more than a few values, and most checks draw the same ones.
_LARGEST_REMEMBERED = 256
HALF = ("bfloat16", "float16")
WRAPPERS: tuple[Wrapper, ...] = ("data_parallel", "ddp", "compile")
FLOAT64_AND_HALF = (
    *each("dtype", ["float64"], needs=["float64"]),
    *each("dtype", HALF, needs=["half"]),
)


def is_float(tensor: Tensor) -> bool:
    return tensor.values.dtype.kind in "fc"


def representable(values: Array, dtype: str) -> Array:
    """Values that `dtype` holds exactly, so that the model and the oracle get the same ones."""
    if dtype == "bfloat16":
        upper_half = np.array(values, np.float32).view(np.uint32) & np.uint32(0xFFFF0000)
        return np.asarray(upper_half).view(np.float32)
    return np.array(values, dtype)


def draw(trajectory: Trajectory, step: int, name: str, shape: tuple[int, ...], dtype: str) -> Array:
    if math.prod(shape) > _LARGEST_REMEMBERED:
        return _drawn.__wrapped__(trajectory, step, name, shape, dtype)
    return _drawn(trajectory, step, name, shape, dtype).copy()


@functools.lru_cache(maxsize=4096)
def _drawn(
    trajectory: Trajectory, step: int, name: str, shape: tuple[int, ...], dtype: str
) -> Array:
    values: Array = trajectory.at(step, name, shape)
    if dtype == "bool":
        values = values > 0
    elif dtype.startswith("int"):
        values = np.rint(values * 1000)
    elif dtype.startswith("complex"):
        values = values + 1j * trajectory.at(step, f"{name}, imaginary", shape)
    return representable(values, dtype)


def parameter(
    name: str,
    shape: tuple[int, ...] = (8,),
    dtype: str = "float32",
    *,
    values: Array | None = None,
    role: Role = "parameter",
    layout: Layout = "contiguous",
) -> Tensor:
    if values is None:
        values = draw(Trajectory(), 0, name, shape, dtype)
    return Tensor(name, representable(values, dtype), dtype, role, layout=layout)


def frozen(name: str, shape: tuple[int, ...] = (8,)) -> Tensor:
    return parameter(name, shape, role="frozen")


def buffer(
    name: str, shape: tuple[int, ...] = (8,), dtype: str = "float32", *, values: Array | None = None
) -> Tensor:
    return parameter(name, shape, dtype, values=values, role="buffer")


def tied(name: str, to: Tensor) -> Tensor:
    return dataclasses.replace(to, name=name, tied_to=to.name)


def layer(dtype: str = "float32", size: int = 8) -> list[Tensor]:
    """Two parameters of one shape, so that mixing them up raises nothing."""
    return [parameter("layer.weight", (size,), dtype), parameter("layer.bias", (size,), dtype)]


def every_role(dtype: str = "float32", size: int = 8) -> list[Tensor]:
    return [
        *layer(dtype, size),
        frozen("stem.weight"),
        buffer("norm.mean"),
        buffer("norm.count", (), "int64"),
    ]


def similar_names() -> list[Tensor]:
    """They collide without their dots or without `module.`, and sorting changes their order."""
    owners = ("blocks.2", "blocks.11", "blocks.1.1", "encoder.module", "encoder", "ema")
    return [parameter(f"{owner}.weight") for owner in owners]
