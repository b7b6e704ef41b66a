"""Layouts, numbers of ranks and features in combination, in one run and across a resume."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlconform.checking import Device, ForAll, NotApplicable, Scenario, case, requirement
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.distributed import Distributed, Refused
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.resuming import history_of
from mlconform.contracts.distributed.harness.whole_runs import assert_windows, train_and_judge
from mlconform.contracts.distributed.job import MESHES, Job

# The capability that each needs, and its settings.
_FEATURES: dict[str, tuple[str | None, dict[str, Any]]] = {
    "adamw": (None, problems.ADAMW),
    "accumulate": ("accumulate", {"accumulate": 2}),
    "deferred": ("deferred_sync", {"defer_sync": True}),
    "clip": ("clip", {"clip": problems.CLIP}),
    "schedule": ("schedule", {"schedule": problems.SCHEDULE}),
    "loss-scale": ("loss_scaling", {"loss_scale": problems.LOSS_SCALE}),
    "average": ("average", {"average": 0.6, "validation": problems.rows(3, seed=2)}),
    "three-ranks": (None, {}),
}
_CONFLICTS = [(mesh, "three-ranks") for mesh in MESHES]


def offered(
    distributed: Distributed, names: Sequence[str], layouts: Sequence[str]
) -> list[Sequence[str]]:
    """A scenario that names no layout has the adapter's first."""
    needs = {name: _FEATURES[name][0] for name in names}
    features = [[name] for name, need in needs.items() if not need or distributed.has(need)]
    return [*features, [each for each in layouts if each != distributed.layouts[0]]]


def job_of(distributed: Distributed, scenario: Scenario, epochs: int) -> Job:
    layout = next(
        (each for each in distributed.layouts if each in scenario), distributed.layouts[0]
    )
    job = distributed.job(layout, 3 if "three-ranks" in scenario else 2, epochs=epochs)
    for name, (_, settings) in _FEATURES.items():
        job = replace(job, **settings) if name in scenario else job
    return problems.with_batches(job, 2 * job.accumulate)


@requirement("DIST-01", case("scenarios"), seconds=15)
def test_features_work_together(distributed: Distributed, device: Device, for_all: ForAll) -> None:
    def run(scenario: Scenario) -> None:
        job = job_of(distributed, scenario, epochs=2)
        scenario.step(f"Train {problems.described(job)}.")
        try:
            train_and_judge(distributed, job)
        except Refused as error:
            raise NotApplicable(f"It refuses this. {error}") from None

    for_all.scenarios(run, offered(distributed, list(_FEATURES), distributed.layouts), _CONFLICTS)


@requirement("DIST-16", case("scenarios"), seconds=15)
def test_features_survive_a_resume(
    distributed: Distributed, device: Device, for_all: ForAll
) -> None:
    def run(scenario: Scenario) -> None:
        job = replace(job_of(distributed, scenario, 2), save_every=2)
        history = history_of(distributed)
        scenario.step(f"Train {problems.described(job)}, and kill all ranks after update 3.")
        try:
            history.begin(job, Plan(killed_after=3))
        except Refused as error:
            raise NotApplicable(f"It refuses this. {error}") from None
        scenario.step("Start it again in the same folder, from other initial weights.")
        resumed, start = history.resume(job, Plan(), saved=2)
        assert_windows(resumed, distributed.conventions, after=start)

    names = ["adamw", "schedule", "accumulate", *["three-ranks", "average"] * for_all.thorough]
    for_all.scenarios(run, offered(distributed, names, distributed.plain_layouts), _CONFLICTS)
