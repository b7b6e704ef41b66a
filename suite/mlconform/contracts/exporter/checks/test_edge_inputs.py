"""What a predictor answers to inputs that are valid, and unlike the adapter's."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from mlconform.checking import (
    Arrays,
    ForAll,
    NotApplicable,
    Raised,
    Violation,
    case,
    each,
    requirement,
)
from mlconform.contracts.exporter.harness.edges import (
    answers_to_edges,
    assert_matches_on_edges,
    edge_oracle,
)
from mlconform.contracts.exporter.harness.exporter import Exporter, float_formats, is_float
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.harness.samples import at, copied, ends_of
from mlconform.contracts.exporter.oracles.conditioning import EdgeOracle
from mlconform.contracts.exporter.oracles.edge_inputs import (
    Edge,
    blanks,
    other_layouts,
    size_edges,
    value_edges,
)
from mlconform.contracts.exporter.protocol import Format

_FAMILIES = ["masks", "constants", "ties", "negative", "magnitudes", "missing"]
# Rounding tips some ties. Another rule decides nearly all of them differently.
_LEAST_TIES, _SYSTEMATIC = 4, 0.75


def _bases(exporter: Exporter, form: Format, for_all: ForAll) -> Iterator[Arrays]:
    """A detector is slow and resizes its image anyway, so by default it gets only the probe."""
    yield exporter.samples.probe
    if form.dynamic and (for_all.thorough or not exporter.samples.per_detection):
        yield from (exporter.samples.inputs(1, sizes) for sizes in ends_of(form))


@requirement("EXP-35", *each("family", _FAMILIES), shares="predictors")
@per_format()
def test_matches_on_edge_values(
    exporter: Exporter, form: Format, for_all: ForAll, family: str
) -> None:
    def derive(base: Arrays, oracle: EdgeOracle) -> Iterator[Edge]:
        return value_edges(family, base, oracle.usual_inputs)

    assert_matches_on_edges(exporter, form, _bases(exporter, form, for_all), derive)


@requirement("EXP-35", case("layouts"), shares="predictors")
@per_format()
def test_ignores_the_memory_layout(exporter: Exporter, form: Format) -> None:
    probe, served = exporter.samples.probe, exporter.served(form)
    served(probe)

    for name, array in probe.items():
        for layout, view in other_layouts(array):
            with contextlib.suppress(Raised):
                got = served.on_own_memory(copied(probe) | {name: view})
                when = f"when {name} is {layout}, against a contiguous copy"
                exporter.matcher(form).assert_follows(
                    got=got, oracle=served, inputs=probe, when=when
                )


@requirement("EXP-19", case("tiny"), shares="predictors")
@per_format()
def test_matches_or_raises_at_sizes_of_0_and_1(exporter: Exporter, form: Format) -> None:
    probe, axes = exporter.samples.probe, exporter.samples.axes

    assert_matches_on_edges(exporter, form, [probe], lambda base, _: size_edges(base, axes))


@requirement("EXP-36", case("round-numbers"), shares="predictors")
@per_format(is_float)
def test_decides_a_threshold_alike(exporter: Exporter, form: Format) -> None:
    def derive(base: Arrays, oracle: EdgeOracle) -> Iterator[Edge]:
        return value_edges("round-numbers", base, oracle.usual_inputs)

    assert_matches_on_edges(exporter, form, [exporter.samples.probe], derive)


def _ties(exporter: Exporter, form: Format, name: str) -> Iterator[tuple[str, int, int]]:
    """Each element of that output which a tie decides: the edge, its value and the eager one."""
    oracle = edge_oracle(exporter, form)
    for base in oracle.usual_inputs:
        edges = value_edges("ties", base, oracle.usual_inputs)
        for edge, got, expected in answers_to_edges(exporter, form, oracle, base, edges):
            due, nearby = expected[name], oracle.answers_nearby(edge) or [expected]
            if all(name in each and each[name].shape == due.shape for each in (got, *nearby)):
                is_tied = np.any([each[name] != due for each in nearby], 0)
                yield from zip(itertools.repeat(edge.what), got[name][is_tied], due[is_tied])


@requirement("EXP-36", case("ties"), shares="predictors")
@per_format(is_float, lambda form: not form.flipped)
def test_breaks_ties_alike(exporter: Exporter, form: Format) -> None:
    samples, oracle = exporter.samples, edge_oracle(exporter, form)
    outputs = {} if samples.per_detection else samples.eager(samples.probe)
    indices = [n for n, a in outputs.items() if a.dtype.kind in "iu" and not oracle.is_ranking(n)]
    ties = {name: list(_ties(exporter, form, name)) for name in indices}
    if not (ties := {name: each for name, each in ties.items() if len(each) >= _LEAST_TIES}):
        raise NotApplicable("No output is an index that a tie decides, as an argmax is.")

    for name, tied in ties.items():
        wrong = [(what, got, due) for what, got, due in tied if got != due]
        if len(wrong) >= _SYSTEMATIC * len(tied):
            what, got, due = wrong[0]
            raise Violation(
                f"{name} with {what}: got {got}, expected {due} "
                f"({len(wrong)} of {len(tied)} ties are decided differently)"
            )


def _trivial_examples(exporter: Exporter, kind: str) -> Iterator[Arrays]:
    """A detector's is an image without detections, which has a case of its own."""
    samples, formats = exporter.samples, float_formats(exporter)
    oracle = edge_oracle(exporter, formats[0])
    if samples.per_detection:
        return
    if kind == "blank":
        yield from filter(oracle.answer, blanks(samples.example, oracle.usual_inputs))
    elif smallest := ends_of(formats[0])[0]:
        yield samples.inputs(1, {axis: size or 1 for axis, size in smallest.items()})


@requirement("EXP-20", *each("kind", ["blank", "smallest"]), seconds=2)
@per_format(is_float)
def test_exports_from_a_trivial_example(exporter: Exporter, form: Format, kind: str) -> None:
    samples, matcher = exporter.samples, exporter.matcher(form)
    if not (example := next(_trivial_examples(exporter, kind), None)):
        raise NotApplicable("The model takes no such example.")
    exporter.require_loadable(form)
    action, formats = exporter.of_model(samples.model()), float_formats(exporter)

    export = exporter.once(kind, lambda: exporter.attempt(action, formats, example=example))

    if form.name in export.paths:
        predictor = exporter.load(form, export.path(form))
        for seed, sizes in enumerate([{}, {}, {}, ends_of(form)[1]]):
            inputs = samples.inputs(seed, sizes)
            when = f"{at({**exporter.adapter.example_sizes, **sizes})}, from the {kind} example"
            # As in EXP-08, a fault that the standard artifact shares is reported elsewhere.
            with contextlib.suppress(Raised):
                if not matcher.is_same(got := predictor(inputs), samples.eager(inputs)):
                    usual = exporter.served(form)
                    matcher.assert_follows(got=got, oracle=usual, inputs=inputs, when=when)
