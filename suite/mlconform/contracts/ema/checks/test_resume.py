"""Resuming a run in the framework's own training loop."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mlconform.checking import (
    Device,
    ForAll,
    NotApplicable,
    Scenario,
    assert_close,
    case,
    requirement,
)
from mlconform.contracts.ema.harness import jobs
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.scenario_features import refusal_allowed
from mlconform.contracts.ema.protocol import Job, Schedule, Trained

EARLY_STOP = 2
FEW_EPOCHS = 6
# By how many calls the checkpoint of that epoch follows the last call of the delay.
RESUMES_BY_THE_DELAY = {"resume-in-delay": -1, "resume-at-delay-end": 0, "resume-past-delay-end": 1}


def resumed(ema: Ema, job: Job, stops: Sequence[int]) -> Trained:
    # A delay that is longer than the run may be refused.
    with refusal_allowed(job.schedule.delay >= stops[0] * jobs.ticks_per_epoch(ema, job)):
        ema.train(dataclasses.replace(job, epochs=stops[0]))
    for epochs in (*stops[1:], job.epochs):
        # Other initial weights, so that starting afresh cannot pass for resuming.
        job = dataclasses.replace(job, epochs=epochs, resume=True, weight=-3.0, bias=-3.0)
        trained = ema.train(job)
    return trained


def assert_alike(got: Trained, unbroken: Trained, job: Job, stops: Sequence[int]) -> None:
    for part, seen, due in (
        ("live model", got.live, unbroken.live),
        ("average", got.average, unbroken.average),
        ("model once training has returned", got.final, unbroken.final),
        ("model in the last validation", got.validated, unbroken.validated),
    ):
        if due or part == "average":
            assert_close(
                got=seen or {},
                expected=(expected := jobs.probe_tensors(due or {})),
                tolerance=jobs.between_runs(expected, job),
                when=f"of the {part}, resumed after epoch {' and '.join(map(str, stops))} of "
                f"{job.epochs}, compared with an uninterrupted run",
            )


@requirement("EMA-21")
def test_resumes_with_both_sets_of_weights(ema: Ema, device: Device) -> None:
    job = jobs.job_with(ema, device, Schedule(0.99), blends=1, batches=2)
    job = jobs.showing_a_lost_average(ema, job, least_epochs=2)
    unbroken = ema.train(dataclasses.replace(job, folder=ema.folder()))
    stops = [job.epochs - 1]
    assert_alike(resumed(ema, job, stops), unbroken, job, stops)


def job_and_stops(
    ema: Ema, device: Device, scenario: Scenario, steps: int
) -> tuple[Job, list[int]]:
    accumulate, skips = 2 if "accumulate" in scenario else 1, "skipped-step" in scenario
    schedule = Schedule(0.99, 3 if "interval" in scenario else 1, 3 if "delay" in scenario else 0)
    job = jobs.job_with(ema, device, schedule, 1, (steps + skips) * accumulate, accumulate)
    job = dataclasses.replace(job, skip_nonfinite=skips, validate="validation" in scenario)
    job.samples[steps * accumulate :] = np.nan
    for feature, offset in RESUMES_BY_THE_DELAY.items():
        if feature in scenario:
            delay = EARLY_STOP * jobs.ticks_per_epoch(ema, job) - offset
            job = dataclasses.replace(job, schedule=dataclasses.replace(schedule, delay=delay))
            if "second-resume" in scenario:
                job = jobs.showing_a_lost_average(ema, job, least_epochs=EARLY_STOP + 2)
                return job, [EARLY_STOP, job.epochs - 1]
            job = jobs.lasting(ema, job, blends=2)
            return dataclasses.replace(job, epochs=max(job.epochs, EARLY_STOP + 1)), [EARLY_STOP]
    resumes = 2 if "second-resume" in scenario else 1
    job = jobs.showing_a_lost_average(ema, job, least_epochs=resumes + 1)
    return job, list(range(job.epochs - resumes, job.epochs))


def require_no_extra_epochs(got: Trained, unbroken: Trained, job: Job) -> None:
    """A loop that finds its epoch by the steps taken goes back too far. That is not the EMA's."""
    gap = jobs.probe_tensors(unbroken.live)["bias"] - jobs.probe_tensors(got.live)["bias"]
    extra = gap.item() / (job.learning_rate * jobs.steps_per_epoch(job))
    if job.skip_nonfinite and extra >= 1 and extra.is_integer():
        raise NotApplicable("After skipped steps, train() resumes at an earlier epoch.")


@requirement("EMA-21", case("scenarios"), seconds=1)
def test_resumes_with_any_features(ema: Ema, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        job, stops = job_and_stops(ema, device, scenario, steps=2)
        if job.epochs > FEW_EPOCHS:
            # A steep ramp remembers its checkpoint for one step far sooner than for two.
            shorter = job_and_stops(ema, device, scenario, steps=1)
            job, stops = min((job, stops), shorter, key=lambda plan: plan[0].epochs)
        scenario.step(f"Train up to epoch {stops[0]} with {jobs.describe(job)}.")
        for epochs in (*stops[1:], job.epochs):
            scenario.step(f"Resume from the checkpoint, and train up to epoch {epochs}.")
        with refusal_allowed():
            unbroken = ema.train(dataclasses.replace(job, folder=ema.folder()))
        got = resumed(ema, job, stops)
        require_no_extra_epochs(got, unbroken, job)
        assert_alike(got, unbroken, job, stops)

    features = [
        ema.given("delay", "delay", *RESUMES_BY_THE_DELAY),
        *ema.given("interval", "interval"),
        *ema.given("accumulate", "accumulate"),
        *ema.given("skip_nonfinite", "skipped-step"),
        *ema.given("validation", "validation"),
        "second-resume",
    ]
    for_all.scenarios(run, features)
