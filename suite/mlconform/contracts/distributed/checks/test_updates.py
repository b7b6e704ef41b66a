"""Several ranks make the updates that one process would.

Each check takes `device`, so that it runs once per device.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mlconform.checking import (
    Device,
    NotApplicable,
    Raised,
    Violation,
    assert_close,
    assert_identical,
    case,
    require,
    requirement,
)
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.records import Run
from mlconform.contracts.distributed.harness.whole_runs import assert_follows, train_and_judge
from mlconform.contracts.distributed.job import MASKED, MESHES, TIED, Layout
from mlconform.contracts.distributed.oracles.probe_model import loss_and_gradients
from mlconform.contracts.distributed.oracles.training import State

_LOGGED_TOLERANCE = 1e-3
"""A framework may round what it logs."""


@requirement(
    "DIST-01",
    case("one-rank", ranks=1),
    case("two-ranks", ranks=2),
    case("three-ranks", ranks=3),
    case("four-ranks", ranks=4),
    seconds=4,
)
def test_trains_as_one_process(distributed: Distributed, device: Device, ranks: int) -> None:
    def check(layout: Layout) -> None:
        optimizers = [problems.ADAMW, {}] if ranks % 2 else [{}, problems.ADAMW]
        # The scenarios try each layout with the other.
        for settings in optimizers[: 1 + distributed.is_thorough]:
            train_and_judge(distributed, distributed.job(layout, ranks, **settings))

    layouts = (each for each in distributed.layouts if ranks == 4 or each not in MESHES)
    distributed.on_each(layouts, check, may_refuse=False)


def assert_ranks_agree(run: Run, how: str = "") -> None:
    for number, (first, *others) in enumerate(run.updates, 1):
        assert first.weights
        for rank, own in enumerate(others, 1):
            when = f"on rank {rank} after update {number}{how}, compared with rank 0"
            assert_identical(got=own.weights or {}, expected=first.weights, when=when)


@requirement(
    "DIST-02", case("parameters", varied=None), case("buffer", varied="positions"), seconds=3
)
def test_starts_from_the_same_weights(
    distributed: Distributed, device: Device, varied: str | None
) -> None:
    def check(layout: Layout) -> None:
        # At a rate of 0, the weights after an update are those that training started from.
        job = distributed.job(layout, batches=1, rate=0.0)
        own = {}
        for rank in range(1, job.ranks):
            other = problems.weights(rank)
            names = [varied] if varied else other.keys() - {"positions"}
            own[rank] = {"weights": {**job.weights, **{name: other[name] for name in names}}}
        try:
            run = distributed.train(job, plan=Plan(own_settings=own))
        except Raised:
            distributed.train(job)
            return
        assert_ranks_agree(run, " at a rate of 0, when each rank built another model")

    distributed.on_each(distributed.outer_layouts if varied else distributed.layouts, check)


@requirement("DIST-03", seconds=3)
def test_replicas_stay_identical(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        settings: dict[str, Any] = {"clip": problems.CLIP} if distributed.has("clip") else {}
        settings |= {"accumulate": 2} if distributed.has("accumulate") else {}
        job = distributed.job(layout, batches=4, epochs=2, **problems.ADAMW, **settings)
        assert_ranks_agree(run := distributed.train(job))
        for number, update in enumerate(run.updates, 1):
            weights = update[0].weights or {}
            when = f"after update {number}, compared with {TIED[0]}, to which it is tied"
            assert_identical(got=weights, expected={TIED[1]: weights[TIED[0]]}, when=when)

    distributed.on_each(distributed.plain_layouts, check)


@requirement(
    "DIST-04",
    # A window of three has a micro-batch that is neither its first nor its last.
    case("whole-windows", window=3, deferred=False),
    case("short-window", window=2, deferred=False),
    case("deferred", needs=["deferred_sync"], window=3, deferred=True),
    case("deferred-short-window", needs=["deferred_sync"], window=2, deferred=True),
    seconds=2,
)
def test_accumulates(distributed: Distributed, device: Device, window: int, deferred: bool) -> None:
    def check(layout: Layout) -> None:
        settings = {"epochs": 2, "accumulate": window, "defer_sync": deferred}
        train_and_judge(distributed, distributed.job(layout, batches=3, **settings))

    # The scenarios try each layout with whole windows of two.
    distributed.on_each(distributed.outer_layouts, check)


@requirement(
    "DIST-05",
    case("unequal", accumulate=1, has_none=False),
    case("none", accumulate=1, has_none=True),
    case("accumulate", needs=["accumulate"], accumulate=2, has_none=False),
    seconds=2,
)
def test_weighs_all_targets_alike(
    distributed: Distributed, device: Device, accumulate: int, has_none: bool
) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, accumulate=accumulate)
        counts = [4] + [0] * (2 * job.data_ranks - 1) if has_none else [4, 3, 2, 1, 2, 1, 1, 1]
        run, _ = train_and_judge(distributed, problems.with_batches(job, 2 * accumulate, counts))
        per_row = (run.job.train.labels != MASKED).sum(axis=1)
        held = [
            {sum(per_row[list(batch.rows)].sum() for batch in own.batches) for own in update}
            for update in run.updates
        ]
        is_telling = any(0 in each if has_none else len(each) > 1 for each in held)
        require(is_telling, "the ranks hold unequal numbers of targets")

    layouts = (each for each in distributed.outer_layouts if each != "tensor_parallel")
    distributed.on_each(layouts, check)


@requirement("DIST-06", seconds=4)
def test_clips_the_whole_gradient(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, clip=problems.CLIP, rate=1.0)
        _, (_, *states) = train_and_judge(distributed, job)
        require(all(state.norm > 2 * problems.CLIP for state in states), "gradients are clipped")

    distributed.on_each(distributed.layouts, check)


@requirement(
    "DIST-07",
    case("default", ranks=3, accumulate=1),
    case("accumulate", needs=["accumulate"], ranks=2, accumulate=2),
)
def test_follows_the_schedule(
    distributed: Distributed, device: Device, ranks: int, accumulate: int
) -> None:
    settings = {"schedule": problems.SCHEDULE, "accumulate": accumulate, "epochs": 2}
    job = distributed.job(distributed.layouts[0], ranks, batches=2 * accumulate, **settings)
    train_and_judge(distributed, job)


@requirement(
    "DIST-08",
    case("default", accumulate=1),
    case("accumulate", needs=["accumulate"], accumulate=2),
    seconds=3,
)
def test_updates_a_rarely_used_parameter(
    distributed: Distributed, device: Device, accumulate: int
) -> None:
    def check(layout: Layout) -> None:
        deferred = accumulate > 1 and distributed.has("deferred_sync")
        settings = {"accumulate": accumulate, "defer_sync": deferred, "batches": 2 * accumulate}
        job = distributed.job(layout, **settings)
        try:
            run = distributed.train(problems.with_a_rare_branch(job))
        except Raised:
            distributed.train(replace(job, has_unused_parameters=True))
            return
        uses = run.job.train.uses_branch
        if not all(uses[run.rows_of(update)].any() for update in run.updates):
            raise NotApplicable("It deals the rows so that some updates leave the branch unused.")
        assert_follows(run, State.initial(job.weights), distributed.conventions)

    layouts = distributed.data_layouts if accumulate == 1 else distributed.outer_layouts
    distributed.on_each((each for each in layouts if each != "tensor_parallel"), check)


@requirement("DIST-09", seconds=3)
def test_scales_the_loss(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, batches=4, loss_scale=problems.LOSS_SCALE)
        run, _ = train_and_judge(distributed, job, Plan(overflows=[2]))
        # Besides the scale it holds only means over a few ranks and targets.
        gradients = [each for own in run.updates[0] for each in own.loss_gradients]
        for gradient in gradients:
            if not 1e-3 < gradient / problems.LOSS_SCALE < 1e2:
                raise Violation(
                    f"the gradient of the summed loss in update 1: got {gradient:.3g}, expected "
                    f"about the scale of {problems.LOSS_SCALE:g}, divided by the targets"
                )

    distributed.on_each(distributed.plain_layouts, check)


@requirement("DIST-10", case("loss", needs=["loss_report"]))
def test_reports_the_whole_batchs_loss(distributed: Distributed, device: Device) -> None:
    job = distributed.job(distributed.outer_layouts[0], rate=0.0)
    run = distributed.train(job)
    reports = {number: update for number, update in enumerate(run.updates, 1) if update[0].loss}
    require(reports, "rank 0 calls observer.reported()")
    for number, update in reports.items():
        due, _ = loss_and_gradients(job.weights, job.train, run.rows_of(update))
        _assert_logged(update[0].loss, due, f"that rank 0 reports for update {number}")


@requirement(
    "DIST-10",
    case("evaluation", needs=["evaluate"], rows=5),
    case("even-evaluation", needs=["evaluate"], rows=8),
    seconds=2,
)
def test_evaluates_each_example_once(distributed: Distributed, device: Device, rows: int) -> None:
    def check(layout: Layout) -> None:
        validation = problems.rows(rows, seed=2)
        job = distributed.job(layout, batches=1, validation=validation)
        trained = distributed.train(job).ranks.each[0].value
        require(trained.evaluation is not None, "rank 0 returns Trained.evaluation")
        due, _ = loss_and_gradients(trained.weights, validation, range(len(validation)))
        _assert_logged(trained.evaluation, due, f"of {rows} validation rows on {job.ranks} ranks")

    distributed.on_each(distributed.outer_layouts[: None if rows % 2 else 1], check)


def _assert_logged(got: float | None, due: float, when: str) -> None:
    got_array, due_array = {"the loss": np.array(got)}, {"the loss": np.array(due)}
    assert_close(got=got_array, expected=due_array, tolerance=_LOGGED_TOLERANCE, when=when)
