"""The arithmetic of the average, and its schedule."""

import itertools
import math

import numpy as np
from hypothesis import strategies as st

from mlconform.checking import (
    Device,
    ForAll,
    NotApplicable,
    Raised,
    Violation,
    assert_close,
    assert_identical,
    call,
    case,
    is_close,
    label,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.model_tensors import (
    buffer,
    draw,
    every_role,
    frozen,
    layer,
    parameter,
)
from mlconform.contracts.ema.harness.scenario_features import DELAYS, INTERVALS
from mlconform.contracts.ema.protocol import Schedule
from mlconform_fixtures import strategies
from mlconform_fixtures.trajectories import Trajectory

USUAL_DECAYS = (0.9, 0.5, 0.99, 0.999, 0.9999)
INTERVAL = case("interval", needs=["interval"], schedule=Schedule(0.9, interval=3))
DELAY = case("delay", needs=["delay"], schedule=Schedule(0.9, delay=4))
INTERVAL_AND_DELAY = case(
    "interval-and-delay", needs=["interval", "delay"], schedule=Schedule(0.9, interval=3, delay=4)
)
GENERATED = {
    "shapes": st.lists(strategies.shapes(), min_size=1, max_size=3),
    "decay": strategies.decays(),
    "trajectory": strategies.trajectories(),
}


def generated(
    ema: Ema, device: Device, shapes: list[tuple[int, ...]], decay: float, trajectory: Trajectory
) -> Subject:
    tensors = [
        parameter(f"w{index}", values=draw(trajectory, 0, f"w{index}", shape, "float32"))
        for index, shape in enumerate(shapes)
    ]
    return ema.attach(ema.model(tensors, device, trajectory), Schedule(decay))


@requirement("EMA-01", case("warm-up"))
def test_follows_the_recurrence_from_the_start(ema: Ema, device: Device) -> None:
    for decay in USUAL_DECAYS:
        ema.build(layer(), Schedule(decay), device).follow(blends=20)


@requirement("EMA-01", case("plateau"))
def test_follows_the_recurrence_after_the_warm_up(ema: Ema, device: Device) -> None:
    for decay in USUAL_DECAYS:
        subject = ema.build(layer(), Schedule(decay), device)
        subject.settle()
        subject.follow(blends=20)


@requirement("EMA-01", case("long-run"))
def test_follows_the_recurrence_for_long(ema: Ema, device: Device) -> None:
    ema.build(layer(), Schedule(0.99), device).follow(blends=1100, every=10)


@requirement("EMA-01", case("decay-0", decay=0.0), case("decay-1", decay=1.0))
def test_follows_or_refuses_an_extreme_decay(ema: Ema, device: Device, decay: float) -> None:
    if decay == 1 and ema.conventions.debiased:
        raise NotApplicable("At a decay of 1 a debiased average is 0 / 0.")
    model = ema.model(layer(), device)
    try:
        subject = ema.attach(model, Schedule(decay))
    except Raised as error:
        raise NotApplicable(f"It refuses a decay of {decay:g}.") from error
    for _ in subject.steps(blends=5):
        before = subject.read_declared() or subject.start
        subject.update()
        # Some take a decay of 1 to mean "frozen", warm-up or not, as the recurrence itself does.
        if decay == 1 and is_close(got=subject.read_declared(), expected=before, tolerance=0.0):
            subject.anchor()
        subject.assert_as_declared()


@requirement("EMA-01", INTERVAL, DELAY, INTERVAL_AND_DELAY)
def test_follows_the_recurrence_between_skips(ema: Ema, device: Device, schedule: Schedule) -> None:
    intervals = INTERVALS if schedule.interval > 1 else [1]
    for interval, delay in itertools.product(intervals, DELAYS if schedule.delay else [0]):
        try:
            ema.build(layer(), Schedule(schedule.decay, interval, delay), device).follow(blends=4)
        except Violation as violation:
            violation.add_note(f"The interval is {interval}, and the delay {delay}.")
            raise


@requirement("EMA-01", case("after-swap", needs=["swap"]))
def test_follows_the_recurrence_after_a_swap(ema: Ema, device: Device) -> None:
    subject = ema.build(layer(), Schedule(0.9), device)
    subject.advance(blends=3)
    subject.evaluate(lambda: None)
    subject.anchor()  # What the swap itself does to the average is EMA-16's.
    subject.follow(blends=3)


@requirement("EMA-01", case("generated"))
def test_follows_the_recurrence_on_any_input(ema: Ema, device: Device, for_all: ForAll) -> None:
    def follows(shapes: list[tuple[int, ...]], decay: float, trajectory: Trajectory) -> None:
        subject = generated(ema, device, shapes, decay, trajectory)
        for _ in subject.steps(blends=6):
            subject.update()
            subject.assert_as_declared()

    for_all(follows, **GENERATED)


@requirement("EMA-02", case("start"))
def test_starts_from_the_declared_value(ema: Ema, device: Device) -> None:
    if ema.conventions.start is None:
        raise NotApplicable("The adapter declares no start value for the average.")
    ema.build(layer(), Schedule(0.9), device).assert_as_declared()


@requirement("EMA-02", case("first-update"))
def test_first_update_is_as_declared(ema: Ema, device: Device) -> None:
    subject = ema.build(layer(), Schedule(0.9), device)
    first_update, _ = subject.decays.next_update(after=0)
    for _ in range(first_update):
        subject.update()
    subject.assert_as_declared()


@requirement("EMA-03", case("built-in", schedule=Schedule(0.9)), INTERVAL, DELAY)
def test_a_skipped_call_changes_nothing(ema: Ema, device: Device, schedule: Schedule) -> None:
    subject = ema.build(every_role(), schedule, device)
    copied = subject.oracle.names("copied")  # Copying on every call shortens no memory.
    skips = 0
    for _ in subject.steps(blends=4):
        before = {name: a for name, a in subject.read_declared().items() if name not in copied}
        subject.update()
        if before and subject.decays.at(subject.calls) is None:
            skips += 1
            when = f"after call {subject.calls}, which decay_at() declares as skipped"
            assert_identical(got=subject.read(), expected=before, when=when)
    require(
        skips or schedule.interval == 1,
        "decay_at() returns None for the calls that an interval skips, but it never does",
    )
    if not skips:
        raise NotApplicable("The adapter's decay_at() skips no call.")


@requirement("EMA-04", case("range"))
def test_stays_within_the_range_of_its_inputs(ema: Ema, device: Device, for_all: ForAll) -> None:
    def stays(shapes: list[tuple[int, ...]], decay: float, trajectory: Trajectory) -> None:
        subject = generated(ema, device, shapes, decay, trajectory)
        inputs = [subject.model.read(), dict(subject.oracle.expected)]
        for _ in subject.steps(blends=6):
            inputs.append(subject.next_values())
            subject.update(inputs[-1])
            for name, got in subject.read_declared().items():
                seen = [values[name] for values in inputs if name in values]
                low, high = np.min(seen, axis=0), np.max(seen, axis=0)
                margin = subject.oracle.tolerance(name)
                for index in map(
                    tuple, np.argwhere(~((low - margin <= got) & (got <= high + margin)))
                ):
                    raise Violation(
                        f"{label(name, index, got)} {subject.when}: got {got[index]:.8g}, "
                        f"expected from {low[index]:.8g} to {high[index]:.8g}"
                    )

    for_all(stays, **GENERATED)


@requirement("EMA-04", case("approach"))
def test_approaches_constant_weights(ema: Ema, device: Device, for_all: ForAll) -> None:
    # A higher decay stalls further away, and is allowed as much more, in ten times the calls.
    for decay in (0.9, 0.99) if for_all.thorough else (0.9,):
        subject = ema.build(layer(), Schedule(decay), device)
        subject.settle()
        goal = {name: values + 10 for name, values in subject.next_values().items()}
        # Leaves e**-16 of the gap: less than the half ulp on which float32 may stall.
        subject.hold(goal, blends=round(16 / (1 - decay)))
        assert_close(
            got=subject.read(),
            expected=goal,
            tolerance={name: 2 * subject.oracle.tolerance(name) for name in goal},
            when=f"{subject.when}, long after the weights stopped (decay {decay})",
        )


@requirement("EMA-05")
def test_a_constant_tensor_stays_exactly_constant(ema: Ema, device: Device) -> None:
    tensors = [parameter("weight", (512,)), frozen("stem", (512,)), buffer("table", (512,))]
    values = {tensor.name: tensor.values for tensor in tensors}
    for decay in USUAL_DECAYS:
        subject = ema.attach(ema.model(tensors, device, still=values), Schedule(decay))
        if ema.conventions.start == "zeros" and subject.decays.next_update(after=0)[1] > 0:
            raise NotApplicable("The average starts from zeros, so it only approaches a constant.")
        subject.advance(blends=10)
        subject.settle()
        subject.advance(blends=10)
        assert_identical(
            got=subject.read(),
            expected={name: values[name] for name in subject.oracle.expected},
            when=f"{subject.when} (decay {decay}), though it never changed",
        )


@requirement(
    "EMA-06", case("negative", decay=-0.1), case("above-1", decay=1.1), case("nan", decay=math.nan)
)
def test_refuses_a_meaningless_decay(ema: Ema, decay: float) -> None:
    control = ema.build(layer(), Schedule(0.9), ema.adapter.devices[0])
    control.advance(blends=2)
    model = ema.model(layer(), control.model.device)

    def use() -> None:
        average = ema.attach(model, Schedule(decay)).native
        for _ in range(control.calls):
            call(average.update)

    if not refuses(use):
        raise Violation(f"decay {decay}: accepted, and {control.calls} updates raised no error")


@requirement("EMA-32")
def test_two_averages_are_independent(ema: Ema, device: Device) -> None:
    model = ema.model(layer(), device)
    slow = ema.attach(model, Schedule(0.9), plain=layer())
    slow.follow(blends=2)
    fast = ema.attach(model, Schedule(0.5), plain=layer())
    for _ in fast.steps(blends=5):
        for subject in (slow, fast):
            subject.update()
            slow.assert_as_declared()
            fast.assert_as_declared()
    fast.require_lag()
