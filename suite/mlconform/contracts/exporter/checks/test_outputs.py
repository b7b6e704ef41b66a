"""What a predictor answers, for any kind of model."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
from hypothesis import strategies as st

from mlconform.checking import (
    Array,
    Arrays,
    ForAll,
    NotApplicable,
    ProtocolError,
    Raised,
    Violation,
    call,
    case,
    each,
    received,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.exporter.harness.exporter import Exporter, is_float
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.harness.samples import at, copied
from mlconform.contracts.exporter.protocol import Format

_OTHER_INPUTS = 8
_COARSEST_STRIDE = 32


@requirement("EXP-15", shares="predictors")
@per_format(is_float)
def test_matches_on_other_inputs(exporter: Exporter, form: Format) -> None:
    samples = exporter.samples
    others = [samples.several(100 * number) for number in range(_OTHER_INPUTS)]
    on_example = samples.eager(samples.example)
    require(
        not all(exporter.matcher(form).is_same(on_example, samples.eager(each)) for each in others),
        "other inputs change the eager outputs by more than the tolerance",
    )

    for number, inputs in enumerate(others, 1):
        exporter.assert_matches_eager(form, inputs, f"on input {number} at the example's sizes")


def _has_dynamic_axes(form: Format) -> bool:
    return bool(form.dynamic)


@requirement("EXP-19", case("sweep"), seconds=20, shares="predictors")
@per_format(_has_dynamic_axes)
def test_matches_at_any_declared_size(exporter: Exporter, form: Format, for_all: ForAll) -> None:
    samples, with_detections = exporter.samples, []
    exporter.forget_predictor(form)  # Some fit themselves to the sizes of their first call.

    def check(**sizes: int) -> None:
        inputs = samples.inputs(sum(sizes.values()), sizes)
        with_detections.append(not samples.per_detection or len(samples.eager(inputs)["scores"]))
        exporter.assert_matches_eager(form, inputs, at(sizes))

    for corner in itertools.product(*((ends[0], ends[-1]) for ends in form.dynamic.values())):
        check(**dict(zip(form.dynamic, corner, strict=True)))
    for_all(check, **{axis: st.sampled_from(sizes) for axis, sizes in form.dynamic.items()})

    share = np.count_nonzero(with_detections) / len(with_detections)
    require(share > 1 / 2, "the eager model finds something at most sizes")
    # Faults of rounding and padding hide at a few sizes, which drawn ones can miss.
    for step in range(1, min(_COARSEST_STRIDE, max(map(len, form.dynamic.values())))):
        check(**{axis: sizes[step % len(sizes)] for axis, sizes in form.dynamic.items()})


def _undeclared(form: Format, example: Mapping[str, int]) -> Iterator[dict[str, int]]:
    for axis, size in example.items():
        declared = form.dynamic.get(axis, range(size, size + 1))
        smallest, largest = declared[0], declared[-1]
        for other in dict.fromkeys(
            [smallest // 2, smallest - 1, size + 1, largest + 1, 2 * largest]
        ):
            if other > 0 and other not in declared:
                yield {axis: other}


@requirement("EXP-19", case("outside"), shares="predictors")
@per_format()
def test_matches_or_raises_at_other_sizes(exporter: Exporter, form: Format) -> None:
    samples, tried = exporter.samples, 0
    exporter.served(form)(samples.probe)

    for sizes in _undeclared(form, exporter.adapter.example_sizes):
        try:
            samples.eager(inputs := samples.inputs(0, sizes))
        except ProtocolError:
            continue  # The model itself has no such size.
        tried += 1
        with contextlib.suppress(Raised):
            exporter.assert_matches_eager(form, inputs, f"{at(sizes)}, which is not declared")

    if not tried:
        raise NotApplicable("The eager model takes no other sizes.")


def _run_batch(exporter: Exporter, form: Format, rows: list[Arrays]) -> list[Arrays]:
    predictor = exporter.served(form).predictor

    def run_batch() -> list[Arrays]:
        return list(exporter.adapter.run_batch(predictor, list(map(copied, rows))))

    if len(answers := call(run_batch)) != len(rows):
        raise Violation(f"answers to a batch of {len(rows)}: got {len(answers)}")
    return [received(answer, "A row of what run_batch() returned") for answer in answers]


@requirement("EXP-21", shares="predictors")
@per_format(is_float)
def test_rows_of_a_batch_are_independent(exporter: Exporter, form: Format) -> None:
    samples, usual = exporter.samples, exporter.adapter.example_sizes.get("batch", 1)
    single = {"batch": 1} if "batch" in exporter.adapter.example_sizes else {}
    rows = [samples.several(100 * number, single) for number in range(usual + 2)]
    matcher, served = exporter.matcher(form), exporter.served(form)
    require(not matcher.is_same(*map(samples.eager, rows[:2])), "two rows have different outputs")
    alone = samples.eager if refuses(lambda: served(rows[0])) else served

    for size in sorted({1, max(usual - 1, 1), usual, usual + 1, usual + 2}):
        try:
            answers = _run_batch(exporter, form, rows[:size])
        except Raised:
            if size in form.dynamic.get("batch", [usual]):
                raise
            continue
        for place, (row, got) in enumerate(zip(rows, answers, strict=False)):
            when = f"in row {place} of a batch of {size}, against that row alone"
            matcher.assert_follows(got=got, oracle=alone, inputs=row, when=when)


def _spoiled(array: Array, fixed_axes: list[int], mistake: str) -> Iterator[Array]:
    if mistake == "dtype":
        others = ("uint8", "int64", "float32", "float64")
        yield from (np.abs(array).astype(dtype) for dtype in others if dtype != array.dtype)
    elif mistake == "rank":
        yield from (array[None], array[None, None], *array[:1]) if array.ndim else [array[None]]
    else:
        for axis in fixed_axes:
            for size in {1, array.shape[axis] - 1, array.shape[axis] + 1} - {0, array.shape[axis]}:
                yield array.take(range(size), axis, mode="wrap")


def _fixed_axes(exporter: Exporter, name: str) -> list[int]:
    """Those that none of the adapter's sizes changes, such as the channels."""
    varying = {axis for axes in exporter.samples.axes.values() for axis in axes[name]}
    return [axis for axis in range(exporter.samples.probe[name].ndim) if axis not in varying]


@requirement("EXP-23", *each("mistake", ["dtype", "rank", "channels"]), shares="predictors")
@per_format()
def test_refuses_what_the_eager_model_refuses(
    exporter: Exporter, form: Format, mistake: str
) -> None:
    probe, model = exporter.samples.probe, exporter.samples.model()

    def is_refused_eagerly(inputs: Arrays) -> bool:
        return refuses(lambda: call(exporter.adapter.run_eager, model, copied(inputs)))

    wrong = [
        (name, spoiled)
        for name, array in probe.items()
        for spoiled in _spoiled(array, _fixed_axes(exporter, name), mistake)
        if is_refused_eagerly({**probe, name: spoiled})
    ]
    if not wrong:
        raise NotApplicable(f"The eager model refuses no other {mistake}.")

    (served := exporter.served(form))(probe)
    for name, spoiled in wrong:
        with contextlib.suppress(Raised):
            served({**probe, name: spoiled})
            raise Violation(
                f"{name} as {spoiled.dtype} {list(spoiled.shape)}, in place of {probe[name].dtype} "
                f"{list(probe[name].shape)}: got an answer, expected the eager model's refusal"
            )
