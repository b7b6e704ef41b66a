"""Which weights an artifact has, and how it stores them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from mlconform.checking.boundary import arrange, call
from mlconform.checking.compare import Arrays, assert_present
from mlconform.checking.declare import case, each, requirement
from mlconform.checking.signals import Violation, require
from mlconform.contracts.exporter.detections import overlapping_pairs
from mlconform.contracts.exporter.exports import Action
from mlconform.contracts.exporter.harness import Exporter, float_formats, is_float, per_format
from mlconform.contracts.exporter.protocol import Format, Request

_INT8_IOU = 0.5
_INT8_INPUTS = 24


def _from_checkpoint(
    exporter: Exporter, weights: Literal["live", "average"], *, live: int, average: int | None
) -> Action:
    models = (
        exporter.samples.model(live),
        None if average is None else exporter.samples.model(average),
    )
    checkpoint = arrange(exporter.adapter.save_checkpoint, *models, exporter.new_folder())

    def export_checkpoint(request: Request) -> Mapping[str, Path]:
        return exporter.adapter.export_checkpoint(checkpoint, weights, request)

    return export_checkpoint


def _assert_exports(exporter: Exporter, form: Format, weights: Literal["live", "average"]) -> None:
    exporter.require_two_models(form)
    seeds = {"live": 1, "average": 1} | {weights: 0}
    export = exporter.once(
        weights,
        lambda: exporter.export(
            _from_checkpoint(exporter, weights, **seeds), float_formats(exporter)
        ),
    )
    exporter.assert_serves_as_usual(
        form, export.path(form), f"with the {weights} weights asked for"
    )


@requirement("EXP-28", *each("weights", ["live", "average"]))
@per_format(is_float)
def test_exports_the_weights_asked_for(
    exporter: Exporter, form: Format, weights: Literal["live", "average"]
) -> None:
    _assert_exports(exporter, form, weights)


@requirement("EXP-28", case("missing"))
@per_format()
def test_fails_without_an_average(exporter: Exporter, form: Format) -> None:
    exporter.once(
        "a checkpoint's control",
        lambda: exporter.export(
            _from_checkpoint(exporter, "live", live=0, average=None), exporter.formats[:1]
        ).path(exporter.formats[0]),
    )

    export = exporter.export(_from_checkpoint(exporter, "average", live=0, average=None), [form])

    if not export.errors:
        raise Violation(
            "the average of a checkpoint that has none: got an export, expected an error"
        )


def _is_int8(form: Format) -> bool:
    return not is_float(form)


def _dtypes(exporter: Exporter, form: Format, path: Path) -> dict[str, int]:
    counts = dict(call(exporter.adapter.weight_dtypes, form.name, path))
    require(any(counts.values()), "weight_dtypes() finds weights")
    return counts


@requirement("EXP-29", case("weights"))
@per_format(_is_int8)
def test_holds_quantised_weights(exporter: Exporter, form: Format) -> None:
    counts = _dtypes(exporter, form, exporter.standard().path(form))

    if not any(count for dtype, count in counts.items() if dtype.endswith("int8")):
        raise Violation(f"elements of the weights: got {counts}, expected some of int8")


def _matched(exporter: Exporter, form: Format, inputs: Arrays) -> tuple[int, int]:
    """So many of so many detections, or values."""
    matcher, expected = exporter.matcher(form), exporter.samples.eager(inputs)
    got = matcher.unpadded(exporter.served(form)(inputs))
    if matcher.per_detection:
        pairs = overlapping_pairs(got, expected, _INT8_IOU)
        return len(pairs), max(len(got["scores"]), len(expected["scores"]))
    assert_present(got=got, expected=expected, when="in int8")
    near = [
        np.isclose(got[name], due, rtol=0, atol=matcher.tolerance(due))
        for name, due in expected.items()
    ]
    return sum(map(np.count_nonzero, near)), sum(flags.size for flags in near)


@requirement("EXP-29", case("quality"))
@per_format(_is_int8)
def test_meets_its_declared_quality(exporter: Exporter, form: Format) -> None:
    ends = [{axis: sizes[end] for axis, sizes in form.dynamic.items()} for end in (0, -1)]
    samples = [
        exporter.samples.inputs(
            seed, ends[seed] if seed < len(ends) else None, objects=(seed + 3) % 5
        )
        for seed in range(_INT8_INPUTS)
    ]

    matched, due = np.sum([_matched(exporter, form, inputs) for inputs in samples], 0)

    require(due, "the eager model finds something")
    if matched < (least := form.int8_quality or 0) * due:
        what = "detections" if exporter.samples.per_detection else "values"
        raise Violation(
            f"{what} that match the eager model's on {_INT8_INPUTS} inputs: "
            f"got {matched} of {due}, expected {least:.0%}"
        )


@requirement("EXP-34", *each("dtype", ["float32", "float16", "bfloat16"]))
@per_format(is_float)
def test_holds_the_dtype_asked_for(exporter: Exporter, form: Format, dtype: str) -> None:
    exporter.standard().path(form)

    export = exporter.once(
        dtype,
        lambda: exporter.attempt(
            exporter.of_model(exporter.samples.model()), float_formats(exporter), dtype=dtype
        ),
    )

    if form.name in export.paths:
        counts = _dtypes(exporter, form, export.path(form))
        # Norms and the like may stay wider.
        if 2 * counts.get(dtype, 0) <= sum(n for name, n in counts.items() if "float" in name):
            raise Violation(f"elements of the weights: got {counts}, expected most in {dtype}")
