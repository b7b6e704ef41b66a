"""Combinations of features, in one run and across resumes.

Shrinking starts from the last feature of a list, so the costliest stand there.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlconform.checking import (
    Device,
    ForAll,
    NotApplicable,
    Raised,
    Scenario,
    Violation,
    case,
    refuses,
    requirement,
)
from mlconform.contracts.trainer.harness.problems import with_equal_batches
from mlconform.contracts.trainer.harness.resuming import assert_resumes, legs
from mlconform.contracts.trainer.harness.scenario_jobs import CONFLICTS, described, job_of, offered
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.harness.whole_runs import assert_as_modelled
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import training as oracle

SCENARIOS = case("scenarios")


def run_and_judge(trainer: Trainer, job: Job, stops: Sequence[int] = ()) -> None:
    folder = trainer.folder()
    done = [(leg, trainer.train(leg, folder)) for leg in legs(job, stops)]
    assert_as_modelled(trainer, job, done, folder)


@contextmanager
def unless_wrong_without_a_resume() -> Iterator[None]:
    try:
        yield
    except (Violation, Raised) as error:
        raise NotApplicable(f"Without a resume it is wrong too: {error}") from None


def planned_stops(scenario: Scenario, job: Job, first: int, later: int) -> list[int]:
    stops = [first, *[first] * ("rerun" in scenario), *[later] * ("twice" in scenario)]
    scenario.step(f"Train to step {first} on {described(job)}.")
    for steps in [*stops[1:], job.steps]:
        scenario.step(f"In the same folder, from other initial weights, train to step {steps}.")
    return stops


@requirement("TRN-42", SCENARIOS, seconds=8)
def test_features_work_together(trainer: Trainer, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        job = job_of(scenario, device)
        scenario.step(f"Train to step {job.steps} on {described(job)}.")
        try:
            run_and_judge(trainer, job)
        except Raised as error:
            if refuses(lambda: trainer.train(dataclasses.replace(job, steps=job.steps_per_loop))):
                raise NotApplicable(f"The trainer refuses this from the start. {error}") from None
            raise

    groups = ["adam", "adamw", "schedule warmup", "l2 clip", "accumulate short-window"]
    groups += ["short-batch", "loops", "evaluate best", "mid-window", "save rotation", "async"]
    groups += ["tokens", "masked", "loss-scale", "iterable", "replicas"]
    for_all.scenarios(run, offered(trainer, *groups), CONFLICTS)


@requirement("TRN-43", SCENARIOS, seconds=12)
def test_features_survive_a_resume(trainer: Trainer, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        job = job_of(scenario, device, save_every=2)
        job = with_equal_batches(job, 4 * job.accumulate)
        first = 6 if "mid-epoch" in scenario else 4
        try:
            run_and_judge(trainer, job, planned_stops(scenario, job, first, later=first + 4))
        except (Violation, Raised):
            with unless_wrong_without_a_resume():
                run_and_judge(trainer, job)
            raise

    groups = ["adam", "adamw", "schedule warmup", "accumulate", "loops", "evaluate", "best"]
    groups += ["rotation", "async", "tokens", "mid-epoch"]
    groups += ["rerun", "twice", *["replicas"] * for_all.thorough]
    for_all.scenarios(run, offered(trainer, *groups), CONFLICTS)


def check_the_data_resumes(trainer: Trainer, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        job = job_of(scenario, device, save_every=1, log_every=None)
        epoch = oracle.updates_in(1, job, trainer.conventions)
        first = epoch if "epoch-end" in scenario else max(1, epoch - 1)
        first += epoch * ("later-epoch" in scenario)
        interval = max(2, first) if job.evaluate_every else None
        job = dataclasses.replace(job, steps=first + epoch + 3, evaluate_every=interval)
        stops = planned_stops(scenario, job, first, later=first + scenario.pick("more", [1, 2]))
        try:
            assert_resumes(trainer, job, stops, f" ({epoch} updates in the first epoch)")
        except (Violation, Raised):
            unwatched = dataclasses.replace(job, evaluate_every=None)
            with unless_wrong_without_a_resume():
                got = trainer.train(job).weights
                trainer.assert_same_run(got=got, expected=unwatched, when="with evaluations")
            raise

    groups = ["shuffle iterable", "dropout", "accumulate", "short-window", "short-batch"]
    groups += ["evaluate", "epoch-end", "later-epoch", "rerun", "twice", "replicas"]
    features = offered(trainer, *groups)
    trainer.check_once(("data", device), lambda: for_all.scenarios(run, features, CONFLICTS))


@requirement("TRN-15", SCENARIOS, seconds=10, shares="data")
def test_the_data_resumes(trainer: Trainer, device: Device, for_all: ForAll) -> None:
    check_the_data_resumes(trainer, device, for_all)


@requirement("TRN-44", SCENARIOS, shares="data")
def test_the_data_resumes_as_claimed(trainer: Trainer, device: Device, for_all: ForAll) -> None:
    check_the_data_resumes(trainer, device, for_all)
