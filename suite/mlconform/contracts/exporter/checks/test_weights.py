"""Which weights an artifact has, and how it stores them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mlconform.checking import Raised, Violation, arrange, call, case, each, require, requirement
from mlconform.contracts.exporter.harness.exporter import Exporter, float_formats, is_float
from mlconform.contracts.exporter.harness.exports import Action
from mlconform.contracts.exporter.harness.int8_quality import INPUTS, share_matched
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.protocol import Format, Request

# Only to tell a model of 8 bits of precision from one that the cast has ruined.
_HALF_TOLERANCE, _HALF_QUALITY = 0.1, 0.7


def _from_checkpoint(
    exporter: Exporter, weights: Literal["live", "average"], *, live: int, average: int | None
) -> Action:
    models = (
        exporter.samples.model(live),
        None if average is None else exporter.samples.model(average),
    )
    checkpoint = arrange(exporter.adapter.save_checkpoint, *models, exporter.folder())

    def export_checkpoint(request: Request) -> Mapping[str, Path]:
        return exporter.adapter.export_checkpoint(checkpoint, weights, request)

    return export_checkpoint


def _assert_exports(exporter: Exporter, form: Format, weights: Literal["live", "average"]) -> None:
    exporter.require_two_models(form)
    seeds = {"live": 1, "average": 1} | {weights: 0}
    export = exporter.once(
        weights,
        lambda: exporter.export(_from_checkpoint(exporter, weights, **seeds)),
    )
    exporter.assert_serves_as_usual(
        form, export.path(form), f"with the {weights} weights asked for"
    )


@requirement("EXP-28", *each("weights", ["live", "average"]), seconds=9)
@per_format()
def test_exports_the_weights_asked_for(
    exporter: Exporter, form: Format, weights: Literal["live", "average"]
) -> None:
    _assert_exports(exporter, form, weights)


@requirement("EXP-28", case("missing"), seconds=2)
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
    found = call(exporter.adapter.weight_dtypes, form.name, path)
    counts = {str(dtype): int(count) for dtype, count in found.items()}
    require(any(counts.values()), "weight_dtypes() finds weights")
    return counts


@requirement("EXP-29", case("weights"))
@per_format(_is_int8)
def test_holds_quantised_weights(exporter: Exporter, form: Format) -> None:
    counts = _dtypes(exporter, form, exporter.standard().path(form))

    if not any(count for dtype, count in counts.items() if dtype.endswith("int8")):
        raise Violation(f"elements of the weights: got {counts}, expected some of int8")


@requirement("EXP-29", case("quality"), shares="predictors")
@per_format(_is_int8)
def test_meets_its_declared_quality(exporter: Exporter, form: Format) -> None:
    share = share_matched(exporter.served(form), exporter.matcher(form), exporter.samples)

    if share < (least := form.int8_quality or 0):
        what = "detections" if exporter.samples.per_detection else "values"
        raise Violation(
            f"{what} that match the eager model's on {INPUTS} inputs: got {share:.0%}, "
            f"expected {least:.0%}"
        )


@requirement("EXP-34", *each("dtype", ["float32", "float16", "bfloat16"]), seconds=4)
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
        coarse = exporter.matcher(replace(form, tolerance=_HALF_TOLERANCE))
        try:
            usual = share_matched(exporter.served(form), coarse, exporter.samples)
        except (Raised, Violation):
            return  # What is wrong in any dtype is for other checks to report.
        own = share_matched(exporter.load(form, export.path(form)), coarse, exporter.samples)
        if own < _HALF_QUALITY * usual:
            raise Violation(f"in {dtype}, {own:.0%} of its answers are near the eager model's")
