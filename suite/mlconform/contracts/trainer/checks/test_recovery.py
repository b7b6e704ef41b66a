"""Kills, damaged files and full disks."""

import dataclasses
import functools
import itertools
import resource
from collections.abc import Callable, Mapping
from pathlib import Path

from mlconform.checking import (
    Device,
    NotApplicable,
    Processes,
    Raised,
    Violation,
    assert_close,
    case,
    each,
    refuses,
    requirement,
)
from mlconform.contracts.trainer.harness.kill_points import Change, changes, every_moment
from mlconform.contracts.trainer.harness.problems import full_batches, probe
from mlconform.contracts.trainer.harness.resuming import LARGE_FILE, large, resumed_step
from mlconform.contracts.trainer.harness.trainer import Trainer, second_process
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import training as oracle


def saving_each_step(trainer: Trainer, device: Device, steps: int) -> Job:
    return large(device, steps=steps, save_every=1, keep=1 if trainer.has("rotation") else None)


def large_files(folder: Path) -> dict[Path, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.stat().st_size >= LARGE_FILE}


def restart_after_kill(trainer: Trainer, job: Job, folder: Path, when: str) -> int:
    try:
        return resumed_step(trainer, job, folder, when)
    except Raised as error:
        raise Violation(f"{when}, the trainer cannot restart: {error}") from None


def assert_saves_again(trainer: Trainer, job: Job, folder: Path, when: str) -> None:
    """What a kill left behind must not take the place of a later checkpoint."""
    steps: list[int] = []
    # An adapter may stumble over a partial file that its trainer ignores.
    is_listed = not refuses(lambda: steps.extend(trainer.checkpoints(job, folder)))
    if is_listed and max(steps, default=0) <= job.steps:
        raise Violation(f"{when}, a run to step {job.steps + 2} leaves the checkpoints {steps}")


@requirement("TRN-17", case("every-moment"), seconds=8)
def test_restarts_from_every_moment(trainer: Trainer, device: Device, processes: Processes) -> None:
    job, folder = saving_each_step(trainer, device, 2), trainer.folder()
    saved = 0
    for change in every_moment(trainer, processes, job, folder):
        when = f"after a kill just as it {change}"
        step = restart_after_kill(trainer, job, folder, when)
        if saved and not step:
            raise Violation(f"{when}, it restarts from step 0, though step {saved} had been saved")
        saved = step
        assert_saves_again(trainer, job, folder, when)
    if not saved:
        raise Violation("after a kill that follows its last save, it restarts from step 0")


def writes_weights(change: Change, old: Mapping[Path, bytes]) -> bool:
    return change.path.is_file() and change.path.stat().st_size >= LARGE_FILE


def touches_old_weights(change: Change, old: Mapping[Path, bytes]) -> bool:
    return any(path.is_relative_to(change.path) for path in old)


@requirement(
    "TRN-17",
    case("killed-writing", is_moment=writes_weights, async_save=False),
    case("killed-replacing", is_moment=touches_old_weights, async_save=False),
    case("killed-async", needs=["async_save"], is_moment=touches_old_weights, async_save=True),
)
def test_restarts_after_a_kill(
    trainer: Trainer,
    device: Device,
    processes: Processes,
    is_moment: Callable[[Change, Mapping[Path, bytes]], bool],
    async_save: bool,
) -> None:
    job = dataclasses.replace(saving_each_step(trainer, device, 3), async_save=async_save)
    folder = trainer.folder()
    with second_process(processes, job.device) as child:
        trainer.train(dataclasses.replace(job, steps=2), folder)
        old = large_files(folder)
        made = itertools.chain.from_iterable(changes(child, job, folder))
        moment = next((change for change in made if is_moment(change, old)), None)
        if moment is None:
            child.result()
            raise NotApplicable(
                "The trainer's save never makes the change to a file at which this case kills it."
            )
        child.kill()

    when = f"after SIGKILL just as it {moment}"
    if not restart_after_kill(trainer, job, folder, when):
        raise Violation(f"{when}, it restarts from step 0, though step 2 had been saved")


def truncated(content: bytes) -> bytes:
    return content[: len(content) // 2]


def overwritten(content: bytes) -> bytes:
    """In four places, since the file may hold more than the weights."""
    changed = bytearray(content)
    for eighths in (1, 3, 5, 7):
        start = len(content) * eighths // 8
        # As float32 these bytes are 0.747 at any alignment: wrong, and not absurd.
        changed[start : start + 64] = b"\x3f" * 64
    return bytes(changed)


def check_damage(trainer: Trainer, device: Device, damage: Callable[[bytes], bytes]) -> None:
    job, folder = large(device, steps=4, save_every=2), trainer.folder()
    trainer.train(dataclasses.replace(job, steps=2), folder)
    old = large_files(folder)
    trainer.train(job, folder)
    new = {path: held for path, held in large_files(folder).items() if held != old.get(path)}
    if not new:
        raise NotApplicable("No large file has changed, so the weights cannot be found.")
    for path, content in new.items():
        path.write_bytes(damage(content))

    when = f"with {' and '.join(sorted(path.name for path in new))} partly {damage.__name__}"
    # It may refuse, or go on from any state that is whole.
    refuses(lambda: resumed_step(trainer, job, folder, when))


def check_another_model(trainer: Trainer, device: Device, features: int, classes: int) -> None:
    job, folder = full_batches(device, steps=4, save_every=2), trainer.folder()
    from_nothing = trainer.train(job).weights
    trainer.train(full_batches(device, features, classes, steps=2, save_every=2), folder)
    try:
        trained = trainer.train(job, folder)
    except Raised:
        return
    assert_close(
        got=trained.weights,
        expected=from_nothing,
        tolerance=oracle.tolerance(job),
        when="after resuming without an error from another model's checkpoint, of shape "
        f"{features, classes}, compared with a new run",
    )


BAD_CHECKPOINTS: dict[str, Callable[[Trainer, Device], None]] = {
    "truncated": functools.partial(check_damage, damage=truncated),
    "overwritten": functools.partial(check_damage, damage=overwritten),
    "other-shape": functools.partial(check_another_model, features=6, classes=3),
    "broadcast": functools.partial(check_another_model, features=5, classes=1),
}


@requirement("TRN-18", *each("kind", BAD_CHECKPOINTS), shares="bad checkpoints")
def test_loads_no_bad_checkpoint(trainer: Trainer, device: Device, kind: str) -> None:
    trainer.check_once((kind, device), lambda: BAD_CHECKPOINTS[kind](trainer, device))


@requirement(
    "TRN-48", *each("kind", ["truncated", "other-shape", "broadcast"]), shares="bad checkpoints"
)
def test_loads_none_that_is_plainly_bad(trainer: Trainer, device: Device, kind: str) -> None:
    test_loads_no_bad_checkpoint(trainer, device, kind)


@requirement("TRN-19", case("blocked"))
def test_fails_without_its_folder(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=4, save_every=2)
    trainer.train(job)
    blocked = trainer.folder() / "model"
    blocked.write_text("A file, where the folder should be.")

    if not refuses(lambda: trainer.train(job, blocked)):
        raise Violation(
            "with a regular file where the checkpoint folder should be, the run ends without an "
            "error"
        )


def ends_well_on_a_full_disk(processes: Processes, job: Job, folder: Path) -> bool:
    with second_process(processes, job.device) as child:
        # Not before it touches the folder, so that the adapter's own files are written.
        for _ in changes(child, job, folder):
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (LARGE_FILE, LARGE_FILE))
        return not refuses(child.result)


# A save in the background may report its error only at the next save.
@requirement(
    "TRN-19",
    case("full", steps=3, async_save=False),
    case("full-at-the-last-save", steps=1, async_save=False),
    case("full-async", needs=["async_save"], steps=1, async_save=True),
)
def test_fails_when_the_disk_fills(
    trainer: Trainer, device: Device, processes: Processes, steps: int, async_save: bool
) -> None:
    job = large(device, steps=steps, save_every=1, async_save=async_save)
    trainer.train(dataclasses.replace(job, steps=1))
    if not ends_well_on_a_full_disk(processes, job, folder := trainer.folder()):
        return
    try:
        is_saved = job.steps in trainer.checkpoints(job, folder)
    except Raised:
        is_saved = False
    if is_saved:
        raise NotApplicable(
            "The trainer saved despite the limit on this process's file size, so the suite cannot "
            "make its writes fail."
        )
    raise Violation(f"with writes failing after {LARGE_FILE} bytes, the run ends without an error")


@requirement("TRN-19", case("keeps-the-last"))
def test_a_failed_save_spares_the_last(
    trainer: Trainer, device: Device, processes: Processes
) -> None:
    job, folder = saving_each_step(trainer, device, 3), trainer.folder()
    trainer.train(dataclasses.replace(job, steps=2), folder)

    ends_well_on_a_full_disk(processes, job, folder)

    when = "after a run whose writes failed"
    if not restart_after_kill(trainer, job, folder, when):
        raise Violation(f"{when}, it restarts from step 0, though step 2 had been saved")
