"""The bare average under combinations of features, with and without a load."""

from mlconform.checking import (
    Arrays,
    Device,
    ForAll,
    Scenario,
    assert_close,
    assert_identical,
    case,
    requirement,
)
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.scenario_features import (
    MODEL_FEATURES,
    blaming_combinations,
    describe,
    model_features,
    refusal_allowed,
    subject_of,
    wrapper_of,
)
from mlconform.contracts.ema.harness.twins import Twins
from mlconform.contracts.ema.oracles.recurrence import rounding_error

# Where bfloat16, float16, int16, uint16 and float32 stop counting.
COUNTER_LIMITS = (2**8, 2**11, 2**15, 2**16, 2**24)
LATE_SAVES = {"late": 2**11, "very-late": 2**24}
# By how many calls the save follows the last call of the delay.
SAVES_BY_THE_DELAY = {"save-in-delay": -1, "save-at-delay-end": 0, "save-past-delay-end": 1}


def follow(scenario: Scenario, subject: Subject, calls: int) -> None:
    if calls:
        scenario.step(f"Change the weights and update, up to call {subject.calls + calls}.")
    for _ in range(calls):
        subject.update(live := subject.next_values())
        subject.assert_as_declared()
    if calls and not subject.wrote_back:
        when = f"of the live model, {subject.when}"
        assert_identical(got=subject.model.read(), expected=live, when=when)


def swap(scenario: Scenario, subject: Subject) -> None:
    """Up to rounding: a swap that is merely inexact breaks EMA-16 or EMA-24."""
    scenario.step("Change the weights, and evaluate with the average swapped in.")
    subject.model.write(subject.next_values())
    live, average = subject.model.read(), subject.read_declared()
    averaged = {name: average[name] for name in subject.oracle.names("averaged") if name in average}
    with refusal_allowed(not subject.oracle.blends):
        seen = subject.weights_in_a_swap()
    tolerance = {
        t.name: 2 * rounding_error(t.dtype, live[t.name], seen[t.name])
        for t in subject.model.tensors
    }

    def assert_holds(got: Arrays, expected: Arrays, what: str) -> None:
        assert_close(got=got, expected=expected, tolerance=tolerance, when=f"{what} {subject.when}")

    if subject.oracle.blends:
        assert_holds(seen, averaged, "of the live model, during a swap")
    assert_holds(subject.model.read(), live, "of the live model, after a swap")
    after = subject.read_declared()
    assert_holds(after, averaged, "of the average, after a swap")
    subject.oracle.anchor({name: after[name] for name in averaged})


def save(scenario: Scenario, ema: Ema, subject: Subject) -> None:
    scenario.step("Save the average.")
    live = subject.model.read()
    with refusal_allowed(not subject.oracle.expected):
        ema.saved(subject)
    when = f"of the live model, after a save {subject.when}"
    assert_identical(got=subject.model.read(), expected=live, when=when)
    subject.assert_as_declared()


def jump(scenario: Scenario, calls: int, *subjects: Subject) -> None:
    scenario.step(f"Set the counter to {calls} calls.")
    with refusal_allowed():
        for subject in subjects:
            subject.jump(calls)


@requirement("EMA-33", case("scenarios"), seconds=0.5, shares="wrappers")
def test_features_work_together(ema: Ema, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        subject = subject_of(ema, device, scenario, is_delayed="delay" in scenario)
        describe(scenario, subject)
        first_blend = subject.decays.calls_for(blends=1)
        with refusal_allowed("wrapper" in scenario):
            # The last moment comes twice, as when a test follows validation with no update between.
            for calls in (*sorted({0, first_blend - 1, first_blend}), *[first_blend + 1] * 2):
                follow(scenario, subject, calls - subject.calls)
                if ("early-swap" if calls < first_blend else "swap") in scenario:
                    swap(scenario, subject)
                if "save" in scenario:
                    save(scenario, ema, subject)
            follow(scenario, subject, len(subject.steps(blends=2)))
            for limit in COUNTER_LIMITS if "late" in scenario else ():
                if subject.calls < limit - 1:
                    jump(scenario, limit - 1, subject)
                    follow(scenario, subject, len(subject.steps(blends=2)) + 2)

    features = [
        *ema.given("delay", "delay"),
        *ema.given("interval", "interval"),
        *model_features(ema),
        *ema.given("jump", "late"),
        *ema.given("swap", "early-swap", "swap"),
        *ema.given("state", "save"),
    ]
    for_all.scenarios(blaming_combinations(run, ["delay", "interval", *MODEL_FEATURES]), features)


def advance(scenario: Scenario, calls: int, *subjects: Subject) -> None:
    if calls:
        scenario.step(f"Change the weights and update, up to call {subjects[0].calls + calls}.")
    for _ in range(calls):
        values = subjects[0].next_values()
        for subject in subjects:
            subject.update(values)


def run_up_to_the_save(scenario: Scenario, unbroken: Subject, saver: Subject) -> None:
    for feature, offset in SAVES_BY_THE_DELAY.items():
        if feature in scenario:
            advance(scenario, max(unbroken.decays.schedule.delay + offset, 1), unbroken, saver)
            return
    advance(scenario, len(unbroken.steps(blends=2)) + 1, unbroken, saver)
    for feature, limit in LATE_SAVES.items():
        if feature in scenario and unbroken.calls < limit:
            jump(scenario, limit - 1, unbroken, saver)
            advance(scenario, 4, unbroken, saver)


def save_and_load(scenario: Scenario, ema: Ema, unbroken: Subject, saver: Subject) -> Subject:
    scenario.step("Save the average, and then make two more calls, which the load must forget.")
    with refusal_allowed(not saver.oracle.expected):
        folder = ema.saved(saver)
    saver.update()
    saver.update()
    if "rollback" in scenario:
        scenario.step("Load the state into the same average.")
        loader = saver
    else:
        is_used = "used-average" in scenario
        scenario.step(f"Load it into {'a used' if is_used else 'a new'} average of other weights.")
        loader = ema.stranger(unbroken, wrapper_of(scenario))
        loader.advance(blends=4 if is_used else 0)
    with refusal_allowed(loader.calls > 0):
        loader.load(folder)
    loader.take_the_place_of(unbroken)
    return loader


@requirement("EMA-20", case("scenarios"), seconds=0.5, shares="wrappers")
def test_continues_with_any_features(ema: Ema, device: Device, for_all: ForAll) -> None:
    delays = ema.given("delay", "delay", *SAVES_BY_THE_DELAY)

    def run(scenario: Scenario) -> None:
        is_delayed = any(feature in scenario for feature in delays)
        unbroken = subject_of(ema, device, scenario, is_delayed=is_delayed)
        subject = subject_of(ema, device, scenario, is_delayed=is_delayed)
        describe(scenario, subject)
        with refusal_allowed("wrapper" in scenario):
            run_up_to_the_save(scenario, unbroken, subject)
            for _ in range(2 if "second-load" in scenario else 1):
                subject = save_and_load(scenario, ema, unbroken, subject)
                twins = Twins(subject, unbroken, precise=False)
                twins.assert_averages_alike()
                if "swap" in scenario and unbroken.oracle.blends:
                    scenario.step("Evaluate with the average swapped in.")
                    twins.assert_swaps_alike()
                scenario.step("Change the weights and update, until the average has moved twice.")
                twins.follow(blends=2)

    features = [
        delays,
        *ema.given("interval", "interval"),
        *model_features(ema),
        ema.given("jump", *LATE_SAVES),
        *ema.given("swap", "swap"),
        ["used-average", "rollback"],
        "second-load",
    ]
    conflicts = [(early, late) for early in SAVES_BY_THE_DELAY for late in LATE_SAVES]
    for_all.scenarios(run, features, conflicts)
