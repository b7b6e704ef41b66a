"""Saving and rotation, when nothing goes wrong."""

import itertools

from mlconform.checking import (
    Device,
    NotApplicable,
    Processes,
    Violation,
    case,
    holds,
    refuses,
    requirement,
    slow_threads,
)
from mlconform.contracts.trainer.harness.kill_points import every_moment
from mlconform.contracts.trainer.harness.problems import probe
from mlconform.contracts.trainer.harness.resuming import assert_final_step_saved, in_legs
from mlconform.contracts.trainer.harness.trainer import Trainer


@requirement(
    "TRN-12",
    case("on-the-interval", steps=6),
    case("off-the-interval", steps=7),
    case("before-the-interval", steps=2),
)
def test_saves_the_final_step(trainer: Trainer, device: Device, steps: int) -> None:
    job = probe(device, steps=steps, save_every=3)
    assert_final_step_saved(trainer, job, *in_legs(trainer, job))


@requirement("TRN-12", case("after-a-resume"))
def test_saves_the_final_step_of_a_resumed_run(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=7, save_every=3)
    try:
        assert_final_step_saved(trainer, job, *in_legs(trainer, job, [6]))
    except Violation:
        if not holds(lambda: assert_final_step_saved(trainer, job, *in_legs(trainer, job))):
            raise NotApplicable("Without a resume it does not save that step either.") from None
        raise


@requirement(
    "TRN-45", case("default", wanted=False), case("async", needs=["async_save"], wanted=True)
)
def test_a_checkpoint_holds_its_own_step(trainer: Trainer, device: Device, wanted: bool) -> None:
    job, folder = probe(device, steps=8, save_every=2, async_save=wanted), trainer.folder()
    with slow_threads():
        trainer.train(job, folder)
        saved = trainer.checkpoints(job, folder)

    if job.steps not in saved:
        raise Violation(f"checkpoints when a run of 8 steps has returned: got {list(saved)}")
    for step in filter(None, saved):
        when = "in its checkpoint, written by a slow thread, compared with a run that ends there"
        shorter = probe(device, steps=step)
        trainer.assert_same_run(got=saved[step], expected=shorter, when=when)


@requirement("TRN-16", case("interval"))
def test_saves_at_the_interval(trainer: Trainer, device: Device, processes: Processes) -> None:
    saved: set[int] = set()
    if trainer.has("rotation"):
        job = probe(device, steps=14, save_every=3)
        saved.update(trainer.checkpoints(job, in_legs(trainer, job)[1]))
    else:
        # Each checkpoint may replace the one before, so the folder is watched.
        job, folder = probe(device, steps=4, save_every=3), trainer.folder()
        for _ in every_moment(trainer, processes, job, folder):
            refuses(lambda: saved.update(trainer.checkpoints(job, folder)))
            if saved & {1, 2, 3}:
                break
    steps = [0, *sorted(saved), job.steps]
    if max(after - before for before, after in itertools.pairwise(steps)) > 3:
        raise Violation(
            f"steps with a checkpoint in a run of {job.steps} steps: got {sorted(saved)}, expected "
            "one at least every 3 steps"
        )


@requirement(
    "TRN-16",
    case("rotation", needs=["rotation"], stops=[], keep=2),
    case("rotation-after-resume", needs=["rotation"], stops=[9], keep=2),
    case("under-the-limit", needs=["rotation"], stops=[], keep=6),
)
def test_keeps_the_newest(trainer: Trainer, device: Device, stops: list[int], keep: int) -> None:
    jobs = [probe(device, steps=15, save_every=3, keep=most) for most in (keep, None)]
    runs = (list(trainer.checkpoints(job, in_legs(trainer, job, stops)[1])) for job in jobs)
    if (kept := next(runs)) == [3, 6, 9, 12, 15][-keep:]:
        return
    # Which steps are saved is the framework's choice, so a run that keeps all tells.
    written = next(runs)
    if len(written) < 3:
        raise Violation(
            "steps with a checkpoint in a run of 15 steps that saves every 3 and keeps all: got "
            f"{written}, expected at least 3 of them"
        )
    if kept != written[-keep:]:
        raise Violation(f"checkpoints when keeping {keep}: got {kept}, expected {written[-keep:]}")
