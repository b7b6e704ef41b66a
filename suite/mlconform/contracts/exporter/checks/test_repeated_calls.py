"""A predictor that is called more than once."""

import contextlib
from collections.abc import Iterator, Mapping

from mlconform.checking import (
    Arrays,
    NotApplicable,
    Raised,
    assert_identical,
    case,
    refuses,
    requirement,
)
from mlconform.contracts.exporter.harness.exporter import Exporter, Loaded
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.harness.samples import at, copied, ends_of
from mlconform.contracts.exporter.protocol import Format


@requirement("EXP-22", case("repeats"), shares="predictors")
@per_format()
def test_repeats_its_result(exporter: Exporter, form: Format) -> None:
    samples, first = exporter.samples, exporter.usual_answer(form)
    predictor, probe = exporter.served(form), samples.probe
    others = [
        samples.example,
        *(samples.inputs(0, sizes) for sizes in ends_of(form)[::-1]),
        samples.inputs(0, objects=0),
        {name: array[None, None] for name, array in probe.items()},  # Most refuse this one.
    ]
    predictor(probe)

    for number, other in enumerate(others, 2):
        with contextlib.suppress(Raised):
            predictor(other)
        when = f"in call {number} on one input, against the first"
        exporter.matcher(form).assert_same(got=predictor(probe), expected=first, when=when)


def _changing_sizes(form: Format, example: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
    """Up, down, twice the same, and as many elements in another shape: each fools some cache."""
    smallest, largest = ends_of(form)
    yield from (smallest, example, largest, largest, example)
    for axis in form.dynamic:
        yield from ({axis: largest[axis]}, {axis: smallest[axis]})
        for other in (other for other in form.dynamic if other > axis):
            shared = [size for size in form.dynamic[axis][:1000] if size in form.dynamic[other]][:2]
            for one, two in zip(shared, shared[::-1], strict=True):
                yield {axis: one, other: two}


@requirement("EXP-22", case("sizes"), seconds=2)
@per_format(lambda form: form.dynamic)
def test_answers_alike_after_other_sizes(exporter: Exporter, form: Format) -> None:
    samples, matcher, path = (
        exporter.samples,
        exporter.matcher(form),
        exporter.standard().path(form),
    )
    predictor, example = exporter.fresh_predictor(form), exporter.adapter.example_sizes

    for seed, sizes in enumerate(_changing_sizes(form, example)):
        inputs = samples.inputs(seed, sizes)
        try:
            got = predictor(inputs)
        except Raised:
            if refuses(lambda: exporter.load(form, path)(inputs)):  # noqa: B023
                continue
            raise
        # Loading is slow, and an answer that matches the eager model needs no second opinion.
        if not matcher.is_same(got, samples.eager(inputs)):
            when = f"in call {seed + 1}, {at({**example, **sizes})}, against a new predictor"
            new = exporter.load(form, path)
            matcher.assert_follows(got=got, oracle=new, inputs=inputs, when=when)


@requirement("EXP-22", case("inputs"), shares="predictors")
@per_format()
def test_leaves_its_inputs_unchanged(exporter: Exporter, form: Format) -> None:
    inputs = copied(exporter.samples.probe)
    arrays = dict(inputs)

    exporter.served(form).on_own_memory(inputs)

    assert_identical(got=arrays, expected=exporter.samples.probe, when="after a call")


@requirement("EXP-22", case("results"), shares="predictors")
@per_format()
def test_leaves_earlier_results_unchanged(exporter: Exporter, form: Format) -> None:
    samples, predictor, kept = exporter.samples, exporter.served(form), []

    # A pool of buffers comes round to the first one only after several calls.
    for inputs in (samples.probe, *(samples.inputs(seed) for seed in range(1, 9))):
        result = predictor.uncopied(copied(inputs))
        kept.append((result, copied(result)))

    for number, (result, expected) in enumerate(kept, 1):
        assert_identical(got=result, expected=expected, when=f"of call {number}, after later calls")


def _answer_from_reused_arrays(predictor: Loaded, first: Arrays, then: Arrays) -> Arrays:
    """As in a server that refills one set of arrays for each request."""
    predictor.on_own_memory(arrays := copied(first))
    for name, array in arrays.items():
        array[...] = then[name]
    return predictor.on_own_memory(arrays)


def _answer_after_an_edit(predictor: Loaded, inputs: Arrays) -> Arrays:
    """As in a caller that postprocesses a result in place."""
    original = copied(result := predictor.uncopied(copied(inputs)))
    arrays = {name: array for name, array in result.items() if array.flags.writeable}
    for array in arrays.values():
        array[...] = array == 0
    try:
        return predictor(inputs)
    finally:
        for name, array in arrays.items():
            array[...] = original[name]


@requirement("EXP-22", case("reused-arrays"), shares="predictors")
@per_format()
def test_keeps_no_array_of_the_callers(exporter: Exporter, form: Format) -> None:
    samples, matcher, expected = (
        exporter.samples,
        exporter.matcher(form),
        exporter.usual_answer(form),
    )
    probe, model = samples.probe, samples.model()
    if any(array.shape != samples.example[name].shape for name, array in probe.items()):
        raise NotApplicable("Two inputs of the same sizes have different shapes.")

    got = _answer_from_reused_arrays(exporter.served(form), samples.example, probe)

    matcher.assert_same(got=got, expected=expected, when="with the input's arrays refilled")
    # A model that returns its own parameter is changed by the edit, and so may its artifact be.
    eager = Loaded(lambda inputs: exporter.adapter.run_eager(model, inputs))
    if matcher.is_same(_answer_after_an_edit(eager, probe), samples.eager(probe)):
        got = _answer_after_an_edit(exporter.served(form), probe)
        matcher.assert_same(got=got, expected=expected, when="after an earlier result was edited")
