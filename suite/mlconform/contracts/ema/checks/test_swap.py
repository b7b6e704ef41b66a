"""Evaluating with the average in the live model."""

from mlconform.checking import (
    Arrays,
    Device,
    NotApplicable,
    Raised,
    Violation,
    assert_close,
    assert_identical,
    case,
    is_close,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.model_tensors import every_role, layer, tied
from mlconform.contracts.ema.harness.scenario_features import refusal_allowed
from mlconform.contracts.ema.oracles.recurrence import rounding_error
from mlconform.contracts.ema.protocol import Schedule, Tensor

# Enough elements that a swap by arithmetic is sure to round one.
SIZE = 256
TIED = [*layer(size=SIZE), tied("head.weight", layer(size=SIZE)[0])]


class EvaluationFailed(Exception):
    pass


def drift_apart(subject: Subject) -> tuple[Arrays, Arrays]:
    """The live weights and their average, after moving the two far from each other."""
    subject.advance(blends=3)
    average = subject.anchor()
    subject.model.write(subject.next_values())
    return subject.model.read(), {name: average[name] for name in subject.oracle.names("averaged")}


def assert_shows(subject: Subject, seen: Arrays, live: Arrays, average: Arrays, when: str) -> None:
    dtypes = {tensor.name: tensor.dtype for tensor in subject.model.tensors}
    tolerance = {name: rounding_error(dtypes[name], average[name], live[name]) for name in average}
    apart = (abs(average[name] - live[name]) > 2 * tolerance[name] for name in average)
    require(
        any(gap.any() for gap in apart),
        "the average differs from the live weights, but Average.read() returned values that equal "
        "them",
    )
    assert_close(got=seen, expected=average, tolerance=tolerance, when=f"of the live model, {when}")


@requirement(
    "EMA-24",
    case("float32", tensors=every_role(size=SIZE)),
    case("half", needs=["half"], tensors=every_role("bfloat16", SIZE)),
    case("tied", needs=["tied"], tensors=TIED),
)
def test_shows_the_average_then_restores(ema: Ema, device: Device, tensors: list[Tensor]) -> None:
    subject = ema.build(tensors, Schedule(0.9), device)
    lost_before = subject.model.lost_to_the_optimizer()
    # Twice, because a backup that is taken only once is right the first time.
    for swap in ("the first swap", "a later swap"):
        live, average = drift_apart(subject)
        assert_shows(subject, subject.weights_in_a_swap(), live, average, f"during {swap}")
        when = f"of the live model, after {swap}"
        assert_identical(got=subject.model.read(), expected=live, when=when)
        if lost := sorted(subject.model.lost_to_the_optimizer() - lost_before):
            raise Violation(
                f"{lost[0]} {when}: it was replaced, frozen or cast, so an optimiser would no "
                "longer train it as before"
            )


def assert_not_lost(subject: Subject, live: Arrays, average: Arrays, when: str) -> None:
    """Up to rounding: a swap that is merely inexact has already broken EMA-24."""
    tolerance = {
        name: 2 * rounding_error("float32", values, average.get(name, values))
        for name, values in live.items()
    }
    when = f"of the live model, {when}"
    assert_close(got=subject.model.read(), expected=live, tolerance=tolerance, when=when)


def assert_goes_on(subject: Subject) -> None:
    subject.follow(blends=2)
    live, average = drift_apart(subject)
    assert_shows(subject, subject.weights_in_a_swap(), live, average, "during a later swap")
    assert_not_lost(subject, live, average, "after a later swap")


@requirement("EMA-25")
def test_restores_after_an_exception(ema: Ema, device: Device) -> None:
    subject = ema.build(layer(), Schedule(0.9), device, plain=layer())
    live, average = drift_apart(subject)
    seen: list[Arrays] = []

    def fail() -> None:
        seen.append(subject.model.read())
        raise EvaluationFailed("raised on purpose")

    try:
        subject.evaluate(fail)
    except Raised:
        if not seen:
            raise
    assert_shows(subject, seen[0], live, average, "during the swap")
    assert_not_lost(subject, live, average, "after an exception during evaluation")
    assert_goes_on(subject)


@requirement("EMA-26")
def test_supports_or_refuses_a_nested_swap(ema: Ema, device: Device) -> None:
    subject = ema.build(layer(), Schedule(0.9), device, plain=layer())
    live, average = drift_apart(subject)
    seen: dict[str, Arrays] = {}

    def look(when: str) -> None:
        seen[when] = subject.model.read()

    def outer() -> None:
        refuses(lambda: subject.evaluate(lambda: look("during a nested swap")))
        look("in the outer swap, after a nested one")

    subject.evaluate(outer)
    assert_not_lost(subject, live, average, "after a nested swap")
    for when, weights in seen.items():
        assert_shows(subject, weights, live, average, when)
    assert_goes_on(subject)


@requirement("EMA-35")
def test_shows_the_trained_weights_during_the_delay(ema: Ema, device: Device) -> None:
    subject = ema.build(layer(), Schedule(0.9, delay=8), device)
    for _ in range(3):
        subject.update()
    if subject.oracle.blends:
        raise NotApplicable("The adapter's decay_at() blends during the delay.")
    live = subject.model.read()
    with refusal_allowed():
        seen = subject.weights_in_a_swap()
    # One that copies now and then during the delay may show its last copy.
    has_copied = any(subject.decays.at(call) == 0 for call in range(1, subject.calls + 1))
    if not (has_copied and is_close(got=seen, expected=subject.oracle.expected, tolerance=1e-5)):
        when = "of the live model, during a swap after 3 calls of a delay of 8"
        assert_close(got=seen, expected=live, tolerance=1e-5, when=when)
