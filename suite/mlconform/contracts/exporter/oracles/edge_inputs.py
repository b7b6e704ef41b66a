"""Unusual inputs, derived from an ordinary one by what its arrays are seen to hold."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlconform.checking import Array, Arrays

SENTINEL = 1e4
"""From this size on, a value is taken to mark a masked position."""
_FACTORS = (10, 0.1, 100, 0.01, 1e4, 1e-4, 1e6, 1e-6)
_ROUND_NUMBERS = (0, 0.5, -0.5, 1, 1.5, -1.5, 2.5)
_LEAST_IDENTIFIERS = 8


@dataclass(frozen=True)
class Edge:
    what: str
    inputs: Arrays
    factor: float = 1
    """How much larger than usual its floats are."""
    exact: str | None = None
    """The input whose first element is meant exactly, and is not to be nudged."""
    twin: Arrays | None = None
    """If given, the edge counts only where the model tells it from these inputs."""


class Input:
    """One array of an ordinary input, and the values that it has in others."""

    def __init__(self, name: str, inputs: Arrays, others: Sequence[Arrays]) -> None:
        self.name, self.inputs, self.array = name, inputs, inputs[name]
        arrays = [each[name] for each in (inputs, *others) if name in each]
        values = np.concatenate([each.ravel() for each in arrays])
        self.mask_values = _mask_values(values)
        self.kind = "mask" if self.mask_values else self.array.dtype.kind.replace("u", "i")
        finite = values[np.isfinite(values)]
        self.ends = (finite.min(), finite.max()) if finite.size else (0, 0)
        self._is_sorted = self.kind != "mask" and all(map(_rises, arrays))

    def changed(self, what: str, values: Array, **details: Any) -> Edge:
        """An array that always rises, such as one of offsets, is kept rising."""
        with np.errstate(all="ignore"):
            array = np.array(np.sort(values) if self._is_sorted else values, self.array.dtype)
        return Edge(f"{self.name} {what}", {**self.inputs, self.name: array}, **details)

    def filled(self, values: Iterable[Any]) -> Iterator[Edge]:
        for value, (where, index) in itertools.product(values, _regions(self.array).items()):
            (array := self.array.copy())[index] = value
            yield self.changed(f"set to {value:.4g} {where}", array)


def _mask_values(values: Array) -> tuple[float, ...]:
    marks = np.unique(values[values != 0])
    if (marks == 1).all():
        return 0, 1
    is_additive = len(marks) == 1 and values.dtype.kind == "f" and marks[0] <= -SENTINEL
    return (marks[0], 0) if is_additive else ()


def _rises(array: Array) -> bool:
    return bool(array.ndim and array.shape[-1] > 2 and (array[..., 1:] >= array[..., :-1]).all())


def _regions(array: Array) -> dict[str, Any]:
    regions: dict[str, Any] = {"everywhere": ...}
    if array.ndim > 1:
        regions |= {"in [0]": 0, "in [..., -1, :]": np.s_[..., -1, :]}
    if array.ndim:
        half = array.shape[-1] // 2
        regions[f"in [..., :{half}]"] = np.s_[..., :half]
        regions[f"in [..., {half}:]"] = np.s_[..., half:]
    return regions


def _masks(mask: Input) -> Iterator[Edge]:
    yield from mask.filled(mask.mask_values)
    if mask.array.ndim:
        yield mask.changed("reversed, as in left padding", mask.array[..., ::-1])
        places = np.broadcast_to(np.arange(mask.array.shape[-1]), mask.array.shape)
        patterns = {"at every second position": places % 2, "at the first position": places == 0}
        for where, chosen in patterns.items():
            for one, other in itertools.permutations(mask.mask_values):
                yield mask.changed(f"being {one:.4g} only {where}", np.where(chosen, one, other))


def _constants(numbers: Input) -> Iterator[Edge]:
    yield from numbers.filled(dict.fromkeys([0, *numbers.ends]))


def _ties(numbers: Input) -> Iterator[Edge]:
    array = numbers.array
    for axis, size in enumerate(array.shape):
        pairs = array.take(np.arange(size) // 2, axis)
        yield numbers.changed(f"having each slice of axis {axis} twice", pairs)
    low, high = numbers.ends
    yield numbers.changed("having two values only", np.where(array > array.mean(), high, low))
    for name, other in numbers.inputs.items():
        if (other.shape, other.dtype) == (array.shape, array.dtype):
            yield numbers.changed(f"equal to {name}", other)


def _negatives(numbers: Input) -> Iterator[Edge]:
    if numbers.array.dtype.kind != "u":
        array, (low, high) = numbers.array, numbers.ends
        yield numbers.changed("negated", -array)
        yield numbers.changed("centred on 0", array - array.dtype.type(low / 2 + high / 2))
        yield numbers.changed("shifted below 0", array - high - (high - low))


def _magnitudes(numbers: Input) -> Iterator[Edge]:
    array = numbers.array
    if numbers.kind == "f":
        for factor in _FACTORS:
            yield numbers.changed(f"times {factor:g}", array * np.float64(factor), factor=factor)
        yield numbers.changed("times -100", array * np.float64(-100), factor=100)
        offset = 1000 * np.abs(numbers.ends).max()
        yield numbers.changed(f"plus {offset:.4g}", array + np.float64(offset), factor=1000)
    elif array.dtype == np.int64 and len(np.unique(array)) >= _LEAST_IDENTIFIERS:
        # No float holds these. A model that tells them from their neighbours computes exactly.
        huge = 2**60 + 4096 * array + 1
        yield numbers.changed("beyond 2**60", huge, twin=numbers.changed("", huge + 1).inputs)


def _missing(floats: Input) -> Iterator[Edge]:
    (array := floats.array.copy()).flat[-1] = np.nan
    yield floats.changed("ending in a NaN", array, factor=math.inf)


def _round_numbers(floats: Input) -> Iterator[Edge]:
    for value in _ROUND_NUMBERS:
        (array := floats.array.copy()).flat[0] = value
        yield floats.changed(f"starting with exactly {value}", array, exact=floats.name)


_DERIVATIONS: Mapping[str, tuple[Callable[[Input], Iterator[Edge]], Sequence[str]]] = {
    "masks": (_masks, ["mask"]),
    "constants": (_constants, ["f", "i"]),
    "ties": (_ties, ["f", "i"]),
    "negative": (_negatives, ["f", "i"]),
    "magnitudes": (_magnitudes, ["f", "i"]),
    "missing": (_missing, ["f"]),
    "round-numbers": (_round_numbers, ["f"]),
}


def value_edges(family: str, inputs: Arrays, others: Sequence[Arrays]) -> Iterator[Edge]:
    """Each changes one array, and differs from `inputs` and from the edges before it."""
    derive, kinds = _DERIVATIONS[family]
    for name, array in inputs.items():
        if array.size and (one := Input(name, inputs, others)).kind in kinds:
            known = {array.tobytes()}
            for edge in derive(one):
                if (content := edge.inputs[name].tobytes()) not in known:
                    known.add(content)
                    yield edge


def blanks(inputs: Arrays, others: Sequence[Arrays]) -> Iterator[Arrays]:
    """Placeholders with masks that hide nothing: with floats of 0, and then with their own."""
    arrays = [Input(name, inputs, others) for name in inputs]
    masks = {e.name: np.full_like(e.array, e.mask_values[1]) for e in arrays if e.mask_values}
    zeros = {each.name: np.zeros_like(each.array) for each in arrays if each.kind == "f"}
    yield from ({**inputs, **changes} for changes in (masks | zeros, masks) if changes)


def size_edges(inputs: Arrays, axes: Mapping[str, Mapping[str, Sequence[int]]]) -> Iterator[Edge]:
    """Cut each size, and then all, to 1 and to 0. `axes` are each size's, by input."""

    def cut(arrays: Arrays, size: str, *, to: int) -> Arrays:
        return {
            name: array[tuple(slice(to if n in axes[size][name] else None) for n in range(rank))]
            if (rank := array.ndim)
            else array
            for name, array in arrays.items()
        }

    choices = dict.fromkeys([*((size,) for size in axes), tuple(axes)])
    for to, sizes in itertools.product((1, 0), filter(None, choices)):
        shorter = functools.reduce(functools.partial(cut, to=to), sizes, inputs)
        yield Edge(f"{' and '.join(sizes)} cut to {to}", shorter)


def other_layouts(array: Array) -> Iterator[tuple[str, Array]]:
    """The same values, in memory that is not in C order."""
    if array.ndim:
        yield "a view of every second element", array.repeat(2, -1)[..., ::2]
        yield "a slice of longer rows", np.concatenate([array, array], -1)[..., : array.shape[-1]]
        yield "a view with a negative stride", array[..., ::-1].copy()[..., ::-1]
    if array.ndim > 1:
        yield "in Fortran order", array.copy("F")
    if array.ndim > 2:
        yield (
            "stored with its channels last",
            np.moveaxis(np.moveaxis(array, -3, -1).copy(), -1, -3),
        )
