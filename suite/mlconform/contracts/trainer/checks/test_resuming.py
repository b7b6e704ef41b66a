"""What a resumed run takes over from its checkpoint."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from mlconform.checking import (
    Device,
    ForAll,
    NotApplicable,
    Processes,
    Raised,
    Violation,
    assert_identical,
    case,
    holds,
    refuses,
    requirement,
)
from mlconform.contracts.trainer.harness.kill_points import every_moment
from mlconform.contracts.trainer.harness.problems import (
    SCHEDULE,
    examples,
    full_batches,
    probe,
    with_equal_batches,
)
from mlconform.contracts.trainer.harness.resuming import (
    assert_final_step_saved,
    assert_resumes,
    in_legs,
    relabelled,
    restarted,
    resumed_step,
)
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Adam, Job, Sgd
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.protocol import Trained


def assert_idle(trainer: Trainer, job: Job, folder: Path, first: Trained, when: str) -> None:
    again = trainer.train(relabelled(job), folder)
    assert_identical(got=again.weights, expected=first.weights, when=when)
    if again.step != first.step:
        raise Violation(f"step {when}: got {again.step}, expected {first.step}")


def assert_stays_finished(trainer: Trainer, device: Device, steps: int) -> None:
    job = probe(device, steps=steps, save_every=3)
    first, folder = in_legs(trainer, job)
    assert_idle(trainer, job, folder, first, f"after a finished run of {steps} steps was run again")


@requirement("TRN-13", case("finished", steps=12), case("finished-mid-epoch", steps=6))
def test_a_finished_run_does_nothing(trainer: Trainer, device: Device, steps: int) -> None:
    assert_stays_finished(trainer, device, steps)


@requirement("TRN-13", case("past-the-end"))
def test_does_nothing_beyond_its_last_step(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=4, save_every=2)
    first, folder = in_legs(trainer, job)
    when = "after a run of 4 steps was run again, and asked for 2"
    refuses(lambda: assert_idle(trainer, dataclasses.replace(job, steps=2), folder, first, when))


@requirement("TRN-13", case("moved"))
def test_resumes_in_a_moved_folder(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=4, save_every=2)
    first, folder = in_legs(trainer, job)
    # Its name looks like a checkpoint's, to a pattern that is matched against a whole path.
    moved = folder.rename(trainer.folder() / "checkpoint-7.step=9_ckpt-8")
    when = f"after a finished run was moved to {moved.name}, and run again"
    refuses(lambda: assert_idle(trainer, job, moved, first, when))


@requirement("TRN-13", case("copied"))
def test_does_not_go_by_file_times(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=4, save_every=2)
    first, folder = in_legs(trainer, job)
    newest_first = sorted(folder.rglob("*"), key=lambda p: (p.lstat().st_mtime_ns, p), reverse=True)
    for order, path in enumerate(newest_first):
        os.utime(path, (1e9 + order, 1e9 + order), follow_symlinks=False)
    when = "after a finished run's files were copied, the newest first, and it was run again"
    refuses(lambda: assert_idle(trainer, job, folder, first, when))


@requirement("TRN-13", case("continued"))
def test_goes_on_from_the_newest(trainer: Trainer, device: Device) -> None:
    # As text, 9 comes after 12.
    job = full_batches(device, steps=12, save_every=3)
    _, folder = in_legs(trainer, job)

    step = resumed_step(trainer, job, folder, "after a run of 12 steps")

    if step != job.steps:
        raise Violation(f"step that a run resumed from: got {step}, expected {job.steps}")


@requirement("TRN-49", *(case(f"step-{n}", boundary=n) for n in (10, 100, 1000)), seconds=2)
def test_counts_past_a_power_of_ten(
    trainer: Trainer, device: Device, for_all: ForAll, boundary: int
) -> None:
    for every in [boundary // 3, 3333][: 1 + (for_all.thorough and boundary == 1000)]:
        # The first run knows of no step with more digits, and saves at 9, 99 or 999.
        keep = 3 if trainer.has("rotation") else None
        job = probe(device, steps=4 * every, save_every=every, keep=keep, rate=0.05)
        job = dataclasses.replace(job, train=examples(400), steps_per_loop=every)
        trained, folder = in_legs(trainer, job, [3 * every])

        when = f"after runs to steps {3 * every} and {job.steps}"
        assert_final_step_saved(trainer, job, trained, folder)
        kept = list(trainer.checkpoints(job, folder))
        if keep and (len(kept) != keep or kept[0] < 2 * every):
            raise Violation(f"checkpoints {when}, keeping the newest {keep}: got {kept}")
        try:
            assert_idle(trainer, job, folder, trained, f"{when}, when the second is run again")
        except Violation:
            if not holds(lambda: assert_stays_finished(trainer, device, 6)):
                raise NotApplicable("No finished run stays finished: see TRN-13.") from None
            raise


@requirement(
    "TRN-14",
    case("momentum", changes={"optimizer": Sgd(momentum=0.8)}),
    case("adam", changes={"optimizer": Adam(), "rate": 0.1}),
    case("schedule", needs=["schedule"], changes={"schedule": SCHEDULE}),
)
def test_restores_the_optimiser(trainer: Trainer, device: Device, changes: dict[str, Any]) -> None:
    assert_resumes(trainer, full_batches(device, steps=8, save_every=2, **changes), [4])


def check_a_checkpoint_from_the_middle(
    trainer: Trainer, device: Device, processes: Processes, **changes: Any
) -> None:
    """One that a run makes on its way may differ from the one that it makes at its end."""
    schedule = SCHEDULE if trainer.has("schedule") else ()
    job = full_batches(device, steps=6, save_every=2, optimizer=Adam(), rate=0.1, **changes)
    job, folder = dataclasses.replace(job, schedule=schedule), trainer.folder()
    ending: Exception = NotApplicable("The folder never holds only checkpoints from on the way.")
    for _ in every_moment(trainer, processes, job, folder):
        try:
            if not 0 < (step := max(trainer.checkpoints(job, folder), default=0)) < job.steps:
                continue
            got = trainer.train(restarted(job), folder).weights
            when = f"when killed after the save of step {step}, compared with an uninterrupted run"
            trainer.assert_same_run(got=got, expected=job, when=when, folder=folder)
        except Raised:
            continue  # TRN-17 is about the moments at which a save is not complete.
        except Violation as error:
            ending = error
        else:
            return
    raise ending


@requirement("TRN-14", case("killed"), seconds=2)
def test_restores_it_after_a_kill(trainer: Trainer, device: Device, processes: Processes) -> None:
    check_a_checkpoint_from_the_middle(trainer, device, processes)


@requirement("TRN-45", case("async-optimiser", needs=["async_save"]), seconds=2)
def test_saves_the_optimiser_of_its_step(
    trainer: Trainer, device: Device, processes: Processes
) -> None:
    check_a_checkpoint_from_the_middle(trainer, device, processes, async_save=True)


@requirement(
    "TRN-15",
    case("position", stop=6, changes={}),
    case("shuffle", needs=["shuffle"], stop=6, changes={"shuffle_buffer": 16}),
    case("shuffle-at-epoch-end", needs=["shuffle"], stop=4, changes={"shuffle_buffer": 16}),
    case("dropout", needs=["dropout"], stop=4, changes={"dropout": 0.3}),
    case(
        "accumulate", needs=["accumulate"], stop=2, changes={"accumulate": 2, "train": examples(24)}
    ),
)
def test_a_split_run_equals_an_unbroken_one(
    trainer: Trainer, device: Device, stop: int, changes: dict[str, Any]
) -> None:
    job = probe(device, save_every=2, seed=3, **changes)
    assert_resumes(trainer, job, [stop], f" ({len(job.train) // 4} batches per epoch)")


@requirement("TRN-43", case("epochs", needs=["epochs"]))
def test_runs_only_the_epochs_that_are_left(trainer: Trainer, device: Device) -> None:
    job, folder = with_equal_batches(probe(device, save_every=3), 3), trainer.folder()
    trainer.train(dataclasses.replace(job, epochs=2, steps=6), folder)
    job = dataclasses.replace(job, epochs=4, steps=12)

    got = trainer.train(restarted(job), folder).weights

    when = "when resumed after 2 of 4 epochs, compared with an uninterrupted run"
    trainer.assert_same_run(got=got, expected=job, when=when, folder=folder)


@requirement("TRN-44", case("last-epoch", needs=["epochs", "accumulate"]))
def test_finishes_the_last_epoch(trainer: Trainer, device: Device) -> None:
    # Under every convention, 12 epochs leave nothing over.
    job = probe(device, train=examples(19), accumulate=3, save_every=1, epochs=12)
    job = dataclasses.replace(job, steps=oracle.updates_in(12, job, trainer.conventions))
    assert_resumes(trainer, job, [job.steps - 1], ", before the last update of the last epoch")
