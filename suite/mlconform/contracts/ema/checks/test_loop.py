"""The hook in the framework's own training loop."""

import dataclasses
from typing import get_args

import numpy as np

from mlconform.checking import (
    Arrays,
    Device,
    ForAll,
    NotApplicable,
    Scenario,
    Vacuous,
    Violation,
    assert_close,
    case,
    is_close,
    require,
    requirement,
)
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.jobs import describe, job_with, probe_tensors
from mlconform.contracts.ema.harness.scenario_features import (
    blaming_combinations,
    refusal_allowed,
)
from mlconform.contracts.ema.oracles.training_loop import Simulated, simulate
from mlconform.contracts.ema.protocol import Clock, Conventions, Job, Schedule
from mlconform_fixtures.datasets import constant_samples

SIX_STEP_LIVE = {"weight": np.full((1, 2), -15.82969), "bias": np.full(1, -16.82969)}
# Ignoring the decay moves EasyCV's result by only 1.4e-4.
SIX_STEP_TOLERANCE = 2e-5
DELAYS = {"delay": 5, "delay-of-one": 1, "delay-of-an-epoch": 4}


def assert_average_by_clock(ema: Ema, job: Job, clock: Clock, plain: Job | None = None) -> None:
    """`plain` takes the same steps, one per batch. If it is as wrong, the clock is not at fault."""
    due = ema.simulate(job, clock)
    lags = not is_close(got=due.average, expected=due.live, tolerance=due.tolerance)
    require(
        lags or ema.conventions.write_back_every,
        "the expected average differs from the live weights, but with this decay_at() it does not. "
        "Check that decay_at() gives the weight of the old average",
    )
    trained = ema.train(job)
    when = f"after {job.epochs} epochs of {len(job.samples)} batches"
    try:
        assert_close(
            got=trained.average,
            expected=due.average,
            tolerance=due.tolerance,
            when=f"of the average, {when} and {due.ticks} expected updates",
        )
    except Violation as violation:

        def fits(average: Arrays) -> bool:
            return is_close(got=trained.average, expected=average, tolerance=due.tolerance)

        if plain and fits(probe_tensors(ema.train(plain).average)):
            return
        # A write-back makes the live weights depend on the clock that is in question.
        if not ema.conventions.write_back_every:
            require_the_jobs_weights(trained.live, due, when)
        for other in get_args(Clock):
            if (average := ema.simulate(job, other).average) and fits(average):
                violation.add_note(f"This is what one update per {other} gives.")
        raise


def require_the_jobs_weights(live: Arrays, due: Simulated, when: str) -> None:
    try:
        assert_close(got=live, expected=due.live, tolerance=due.tolerance, when=when)
    except Violation as error:
        raise Vacuous(
            "train() did not run the job as described, so the average cannot be judged. In the "
            f"live model, {error}"
        ) from None


@requirement(
    "EMA-27",
    case("plain", schedule=Schedule(0.9)),
    case("interval", needs=["interval"], schedule=Schedule(0.9, interval=3)),
    case("delay", needs=["delay"], schedule=Schedule(0.9, delay=5)),
)
def test_samples_after_the_step(ema: Ema, device: Device, schedule: Schedule) -> None:
    assert_average_by_clock(ema, job_with(ema, device, schedule, blends=7), ema.conventions.clock)


@requirement("EMA-27", case("accumulate", needs=["accumulate"]))
def test_keeps_to_its_clock_under_accumulation(ema: Ema, device: Device) -> None:
    # Long enough to forget the start: whether the first window's calls are copies is not at issue.
    job = job_with(ema, device, Schedule(0.5), blends=24, accumulate=2)
    assert_average_by_clock(ema, job, ema.conventions.clock)


def require_a_finer_clock_than_epochs(ema: Ema) -> None:
    if ema.conventions.clock == "epoch":
        raise NotApplicable("It declares one update per epoch.")


@requirement("EMA-28", case("accumulate", needs=["accumulate"]))
def test_does_not_tick_on_micro_batches(ema: Ema, device: Device) -> None:
    require_a_finer_clock_than_epochs(ema)
    job = job_with(ema, device, Schedule(0.5), blends=12, accumulate=2)
    means = (job.samples[0::2] + job.samples[1::2]) / 2
    plain = dataclasses.replace(job, samples=means, accumulate=1, folder=ema.folder())
    assert_average_by_clock(ema, job, "step", plain)


@requirement("EMA-28", case("skipped-step", needs=["skip_nonfinite"]))
def test_does_not_tick_on_skipped_steps(ema: Ema, device: Device) -> None:
    require_a_finer_clock_than_epochs(ema)
    job = job_with(ema, device, Schedule(0.9), blends=7)
    job.samples[[1, 3]] = np.nan
    job = dataclasses.replace(job, skip_nonfinite=True, epochs=2 * job.epochs)
    plain = dataclasses.replace(job, samples=job.samples[[0, 2]], folder=ema.folder())
    assert_average_by_clock(ema, job, "step", plain)


@requirement("EMA-28", case("scenarios", needs=["skip_nonfinite"]), seconds=0.3)
def test_skips_steps_with_any_features(ema: Ema, device: Device, for_all: ForAll) -> None:
    require_a_finer_clock_than_epochs(ema)

    def run(scenario: Scenario) -> None:
        job = scenario_job(ema, device, scenario)
        windows = job.samples.reshape(4, -1)
        windows[[0, 1] if "first-steps" in scenario else [1, 3]] = np.nan
        job = dataclasses.replace(job, skip_nonfinite=True, epochs=2 * job.epochs)
        scenario.step(f"Train for {job.epochs} epochs with {describe(job)}.")
        assert_trains_as_declared(ema, job, "step")

    features = [*ema.given("delay", "delay"), *ema.given("interval", "interval"), "first-steps"]
    if ema.conventions.clock == "step":
        features += ema.given("accumulate", "accumulate")
    for_all.scenarios(blaming_combinations(run, judged_alone=()), features)


def scenario_job(ema: Ema, device: Device, scenario: Scenario) -> Job:
    """Four steps per epoch."""
    delay = next((calls for name, calls in DELAYS.items() if name in scenario), 0)
    accumulate = 2 if "accumulate" in scenario else 1
    # Whether the calls of the first window are copies is not at issue, so forget the start.
    decay, blends = (0.5, 24) if accumulate > 1 and ema.conventions.clock == "batch" else (0.9, 3)
    schedule = Schedule(decay, 3 if "interval" in scenario else 1, delay)
    job = job_with(ema, device, schedule, blends, 4 * accumulate, accumulate)
    return dataclasses.replace(job, validate="validation" in scenario)


def assert_trains_as_declared(ema: Ema, job: Job, clock: Clock) -> None:
    due, trained = ema.simulate(job, clock), ema.train(job)
    final = due.average if ema.conventions.write_back_at_end else due.live
    # A swap that is merely inexact is EMA-24's to report.
    tolerance = {name: (1 + 3 * job.validate) * bound for name, bound in due.tolerance.items()}
    # With one update per epoch, validation may come before that update or after it.
    validated = due.average if job.validate and clock != "epoch" else {}
    for got, expected, part in (
        (trained.live, due.live, "live model"),
        (trained.average, due.average, "average"),
        (trained.validated, validated, "model in the last validation"),
        (trained.final, final, "model once training has returned"),
    ):
        when = f"of the {part}, after {job.epochs} epochs and {due.ticks} expected calls"
        assert_close(got=got or {}, expected=expected, tolerance=tolerance, when=when)


@requirement("EMA-33", case("loop-scenarios", needs=["loop"]), seconds=0.3)
def test_features_work_together_in_the_loop(ema: Ema, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        job = scenario_job(ema, device, scenario)
        scenario.step(f"Train for {job.epochs} epochs with {describe(job)}.")
        with refusal_allowed():
            assert_trains_as_declared(ema, job, ema.conventions.clock)

    features = [
        ema.given("delay", *DELAYS),
        *ema.given("interval", "interval"),
        *ema.given("accumulate", "accumulate"),
        *ema.given("validation", "validation"),
    ]
    for_all.scenarios(blaming_combinations(run, ["delay", "interval", "accumulate"]), features)


@requirement("EMA-29", case("default", runs=10), case("ends-with-the-delay", runs=1))
def test_keeps_the_trained_weights_if_it_never_started(ema: Ema, device: Device, runs: int) -> None:
    control = job_with(ema, device, Schedule(0.9, delay=1), blends=2)
    ema.train(control)
    ticks = ema.simulate(control).ticks
    delay = runs * ticks
    job = dataclasses.replace(control, schedule=Schedule(0.9, delay=delay), folder=ema.folder())
    if runs == 1 and ema.decays(job.schedule).next_update(after=0)[0] <= ticks:
        raise NotApplicable("The adapter's decay_at() updates before the delay has ended.")
    # Whatever it declares, no write-back may happen.
    due = simulate(job, Conventions(), lambda call: None, "step")
    # If it raises, no weights are seen, which is neither a pass nor a failure.
    with refusal_allowed():
        trained = ema.train(job)
    assert_close(
        got=trained.final or {},
        expected=due.live,
        tolerance=due.tolerance,
        when=f"of the live model (which started at {job.weight} and {job.bias}), "
        f"after {due.ticks} steps with a delay of {delay}",
    )


@requirement("EMA-30")
def test_six_step_scenario(ema: Ema, device: Device) -> None:
    job = Job(
        schedule=Schedule(0.99),
        device=device,
        folder=ema.folder(),
        samples=constant_samples(),
        epochs=2,
        momentum=0.9,
    )
    due = ema.simulate(job)
    live = due.live if ema.conventions.write_back_every else SIX_STEP_LIVE
    updated = ema.decays(job.schedule).next_update(after=0)[0] <= due.ticks
    final = due.average if ema.conventions.write_back_at_end and updated else live
    # Debiasing magnifies rounding past the scenario's own tolerance.
    tolerance = due.tolerance if ema.conventions.debiased else SIX_STEP_TOLERANCE
    trained = ema.train(job)
    for got, expected, when in (
        (trained.live, live, "of the live model, after six steps"),
        (trained.average, due.average, "of the average, after six steps"),
        (trained.final or {}, final, "of the live model, once training has returned"),
    ):
        assert_close(got=got, expected=expected, tolerance=tolerance, when=when)
