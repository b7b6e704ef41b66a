"""A detector's outputs, whose number depends on the data."""

import numpy as np

from mlconform.checking import (
    Array,
    Arrays,
    NotApplicable,
    Raised,
    Violation,
    case,
    each,
    require,
    requirement,
)
from mlconform.contracts.exporter.harness.exporter import (
    Exporter,
    Loaded,
    is_float,
)
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.oracles.detections import (
    count_rows,
    nearest_rows,
    overlapping_pairs,
    share_of_overlap,
)
from mlconform.contracts.exporter.protocol import Format

_PICTURES = 4
# Loose, since a size that is off by a pixel is EXP-19's to find, and it can change a detection.
_FRAME_IOU, _FRAME_SHARE = 0.7, 0.6


@requirement("EXP-16", case("lengths"), shares="predictors")
@per_format()
def test_all_outputs_have_one_length(exporter: Exporter, form: Format) -> None:
    for objects in range(2, 2 + _PICTURES):
        got = exporter.served(form)(exporter.samples.inputs(0, objects=objects))

        rows = count_rows(got, exporter.samples.per_detection)
        if form.padded_to not in (None, rows):
            raise Violation(f"rows: got {rows}, expected the declared {form.padded_to}")


@requirement("EXP-16", case("aligned"), shares="predictors")
@per_format(is_float)
def test_rows_are_aligned(exporter: Exporter, form: Format) -> None:
    samples, matcher = exporter.samples, exporter.matcher(form)

    def is_near(got: Array, due: Array) -> bool:
        return got.shape == due.shape and bool(matcher.are_near(got, due).all())

    for number in range(_PICTURES):
        inputs = samples.find(
            lambda found: len(set(found["classes"])) > 1, "two classes", first_seed=100 * number
        )
        got, expected = matcher.unpadded(exporter.served(form)(inputs)), samples.eager(inputs)
        if len(got["scores"]) != len(expected["scores"]):
            continue
        # Report only a value of another detection. Other checks report values that are wrong.
        for own, row in enumerate(nearest_rows(got, expected)):
            for name in sorted(got.keys() & expected.keys() & set(samples.per_detection)):
                owners = [n for n, due in enumerate(expected[name]) if is_near(got[name][row], due)]
                if owners and own not in owners:
                    box = expected["boxes"][owners[0]]
                    raise Violation(
                        f"{name}[{row}] belongs to the box {box.round(1)}, "
                        f"and stands beside the box {got['boxes'][row].round(1)}"
                    )


def _assert_empty(exporter: Exporter, form: Format, predictor: Loaded, blank: Arrays) -> None:
    usual, got = predictor(exporter.samples.probe), predictor(blank)
    for name in sorted(usual.keys() & set(exporter.samples.per_detection)):
        due = f"{usual[name].dtype} of {usual[name].ndim} axes"
        seen = f"{got[name].dtype} of {got[name].ndim} axes" if name in got else "nothing"
        if seen != due:
            raise Violation(f"{name} with nothing to find: got {seen}, expected {due} as usual")
    if (rows := len(exporter.matcher(form).unpadded(got)["scores"])) and is_float(form):
        raise Violation(f"detections with nothing to find: got {rows}, expected 0")


@requirement("EXP-17", case("no-detections"), shares="predictors")
@per_format()
def test_no_detections(exporter: Exporter, form: Format) -> None:
    _assert_empty(exporter, form, exporter.served(form), exporter.samples.blank())


def _selective(exporter: Exporter, form: Format) -> tuple[Loaded, Arrays]:
    """A predictor of the model of `make_selective`, and an input without any proposal."""
    samples, make = exporter.samples, exporter.adapter.make_selective
    model = samples.odd_model(make)
    require(
        len(samples.eager(samples.example, model)["scores"]), "make_selective() finds the example"
    )
    export = exporter.once(
        "selective",
        lambda: exporter.export(exporter.of_model(samples.odd_model(make))),
    )
    path = export.path(form)
    return exporter.once(
        ("selective", form.name), lambda: exporter.load(form, path)
    ), samples.blank(model)


@requirement("EXP-17", case("no-proposals", needs=["proposals"]), seconds=9, shares="selective")
@per_format()
def test_no_proposals(exporter: Exporter, form: Format) -> None:
    _assert_empty(exporter, form, *_selective(exporter, form))


def _assert_finds_nothing(exporter: Exporter, form: Format, served: Loaded, blank: Arrays) -> None:
    try:
        scores = served(blank).get("scores", np.empty(0))
    except Raised:
        raise NotApplicable("The predictor raises, which EXP-17 reports.") from None
    if rows := np.count_nonzero(scores > 0) if form.padded_to else scores.size:
        raise Violation(f"detections with nothing to find: got {rows}, expected 0")


@requirement("EXP-18", case("none"), shares="predictors")
@per_format(is_float)
def test_finds_nothing_in_an_empty_scene(exporter: Exporter, form: Format) -> None:
    _assert_finds_nothing(exporter, form, exporter.served(form), exporter.samples.blank())


@requirement("EXP-18", case("no-proposals", needs=["proposals"]), shares="selective")
@per_format(is_float)
def test_finds_nothing_without_proposals(exporter: Exporter, form: Format) -> None:
    _assert_finds_nothing(exporter, form, *_selective(exporter, form))


@requirement("EXP-18", *each("amount", ["one", "several", "more", "cap"]), shares="predictors")
@per_format(is_float)
def test_matches_for_any_count(exporter: Exporter, form: Format, amount: str) -> None:
    samples, cap = exporter.samples, exporter.adapter.conventions.cap
    usual = len(samples.eager(samples.example)["scores"])
    if (amount == "cap" and cap is None) or (amount == "more" and usual == cap):
        raise NotApplicable("The detector has no cap, or the example is at it.")
    due = {"one": 1, "several": 2, "more": usual + 1, "cap": cap or 0}[amount]
    # More objects than the cap, so that it has something to cut.
    objects = due + 2 * (amount == "cap")

    for number in range(_PICTURES):
        inputs = samples.find(
            lambda found: len(found["scores"]) == due,
            f"exactly {due}",
            objects=objects,
            first_seed=100 * number,
        )
        exporter.assert_matches_eager(
            form, inputs, f"with {due} to find and {usual} in the example"
        )


@requirement("EXP-20", case("default", needs=["detection"]))
@per_format()
def test_exports_from_an_empty_example(exporter: Exporter, form: Format) -> None:
    samples = exporter.samples
    exporter.require_loadable(form)

    export = exporter.once(
        "blank example",
        lambda: exporter.attempt(exporter.of_model(samples.model()), example=samples.blank()),
    )

    if form.name in export.paths:
        exporter.assert_serves_as_usual(
            form, export.path(form), "of an export from an empty example"
        )


@requirement("EXP-24", *each("output", ["boxes", "masks"]), shares="predictors")
@per_format(is_float)
def test_answers_in_the_original_frame(exporter: Exporter, form: Format, output: str) -> None:
    samples = exporter.samples
    if output not in samples.eager(samples.example):
        raise NotApplicable("The detector has no masks.")
    axes = {axis: form.dynamic[axis] for axis in ("height", "width") if axis in form.dynamic}

    # One rule cannot give both the smallest and the largest image a scale of 1.
    for end in (0, -1):
        sizes, placed, due = {axis: allowed[end] for axis, allowed in axes.items()}, 0, 0
        for number in range(_PICTURES):
            inputs = samples.several(100 * number, sizes)
            got = exporter.matcher(form).unpadded(exporter.served(form)(inputs))
            expected = samples.eager(inputs)
            pairs = overlapping_pairs(got, expected, _FRAME_IOU)
            if output == "masks":
                shape = got["masks"].shape[1:] if "masks" in got else None
                if shape != (frame := expected["masks"].shape[1:]):
                    raise Violation(f"a mask at {sizes}: got shape {shape}, expected {frame}")
                due += len(pairs)
                placed += sum(
                    share_of_overlap(got["masks"][row], expected["masks"][own]) >= _FRAME_IOU
                    for own, row in pairs
                )
            else:
                placed, due = placed + len(pairs), due + len(expected["scores"])
        if placed < _FRAME_SHARE * due:
            raise Violation(
                f"{output} at {sizes} that overlap the eager model's by an IoU of {_FRAME_IOU}: "
                f"got {placed} of {due}"
            )
