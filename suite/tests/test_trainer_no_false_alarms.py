"""Sound trainers that differ from the reference pass."""

import contextlib
import copy
import dataclasses
import json
import shutil
import sys
import threading

import numpy as np
import pytest

from mlconform.contracts.trainer import Conventions, Trained, TrainerAdapter
from toys.trainer import Toy

# Those that start no child process.
IN_PROCESS = "not (TRN-09 or TRN-17 or TRN-19 or killed or async-optimiser)"


def broken(run):
    return run.having("failed", "error", "crashed", "hung")


def test_the_base_of_the_faults_is_sound(check):
    run = check(Toy, "--mlconform-strict")

    assert run.status == 0
    assert len(run.having("passed")) == 48


@pytest.mark.framework("tensorflow")
def test_the_base_of_the_readers_faults_is_sound(check):
    # Not at the top, where each child process of the other tests would import TensorFlow too.
    from faults.trainer.video_records import PlainReader

    run = check(PlainReader, *(f"--mlconform-requirement=TRN-{number}" for number in (29, 30, 37)))

    assert run.having("passed") == {"TRN-29", "TRN-30", "TRN-37"}


@pytest.mark.parametrize(
    "conventions",
    [
        Conventions(
            reported_loss="window",
            remainder="dropped",
            short_window="averaged",
            adam_counts_skips=True,
        ),
        Conventions(reported_loss="running", remainder="carried", short_window="scaled"),
        Conventions(bias_penalised=True, short_window="dropped", warmup_starts_at_zero=False),
    ],
)
def test_every_convention_passes(check, conventions):
    run = check(type("Other", (Toy,), {"conventions": conventions}), "-k", IN_PROCESS)

    assert not broken(run)
    assert len(run.having("passed")) == 43


class Streams(Toy):
    """Its buffer runs on into the next epoch, and it resumes after any damage."""

    conventions = Conventions(shuffle_crosses_epochs=True, remainder="carried")

    def batches(self, job):
        random, waiting = np.random.default_rng(job.seed), []
        batch = []
        while True:
            for row in range(len(job.train)):
                waiting.append(row)
                if len(waiting) >= job.shuffle_buffer:
                    batch.append(waiting.pop(random.integers(len(waiting))))
                if len(batch) == job.batch_size:
                    yield np.array(batch)
                    batch = []

    def newest(self, folder):
        for path in reversed(self.files(folder)):
            with contextlib.suppress(ValueError):
                return self.read(path)
        return None


class SavesFoldersInAThread(Toy):
    """It writes in place, marks a folder as complete last, and logs as it goes."""

    def files(self, folder):
        markers = sorted(folder.glob("*/done"), key=lambda path: int(path.parent.name))
        return [marker.with_name("state") for marker in markers]

    def save(self, job, state, folder):
        self.require_finite(*state.weights.values())
        errors = []

        def write(place):
            try:
                (place / "nested").mkdir(parents=True, exist_ok=True)
                (place / "nested" / "log").write_text(json.dumps({"step": state.step}))
                (place / "state").write_bytes(self.encoded(state))
                (place / "done").touch()
            except OSError as error:
                errors.append(error)

        thread = threading.Thread(target=write, args=[folder / str(state.step)])
        thread.start()
        thread.join()
        if errors:
            raise errors[0]
        for path in self.files(folder)[: -(job.keep or 0)]:
            path.with_name("done").unlink()
            shutil.rmtree(path.parent)


class StopsOnEmptyInput(Toy):
    def train(self, job, folder):
        if not len(job.train):
            return Trained(step=0, weights=job.weights, losses={0: np.nan}, devices={"cpu"})
        return super().train(job, folder)

    def metrics(self, job, state):
        return super().metrics(job, state) if len(job.validation) else {}


class SavesAtTheStartAndReadsAhead(Toy):
    """Its checkpoint holds the next batch, as a saved tf.data iterator does."""

    def start(self, job, folder):
        state = super().start(job, folder)
        if job.save_every and not self.files(folder):
            self.save(job, state, folder)
        return state

    def save(self, job, state, folder):
        state = copy.copy(state)
        state.read_ahead = job.train
        super().save(job, state, folder)

    def update(self, job, state, window):
        rows = vars(state).pop("read_ahead", job.train)
        return super().update(dataclasses.replace(job, train=rows), state, window)


class KeepsOneAndExitsOnErrors(Toy):
    capabilities = tuple(set(Toy.capabilities) - {"rotation"})

    def rotate(self, job, folder):
        super().rotate(dataclasses.replace(job, keep=1), folder)

    def train(self, job, folder):
        try:
            return super().train(job, folder)
        except (OSError, ValueError, FloatingPointError) as error:
            sys.exit(f"error: {error}")


class LeavesTheLossToTheUser(Toy):
    """It sees only each micro-batch's mean, and does not know where an iterable's epoch ends."""

    capabilities = tuple(set(Toy.capabilities) - {"masked_loss"})
    conventions = Conventions(short_window="averaged", reported_loss="window")

    def windows(self, job):
        return Toy().windows(job) if job.iterable else super().windows(job)

    def mean(self, job, parts):
        own = [Toy.mean(self, job, [part]) for part in parts]
        return {name: np.mean([each[name] for each in own], axis=0) for name in own[0]}

    def loss(self, job, parts):
        if len({part.targets for part in parts}) > 1 and self.is_training:
            return np.mean([part.loss / part.targets for part in parts])
        return super().loss(job, parts)

    def part(self, job, state, examples, rows):
        self.is_training = state.training
        return super().part(job, state, examples, rows)


class StopsAtANanScoreAndCountsNoSkippedUpdate(Toy):
    def metrics(self, job, state):
        metrics = super().metrics(job, state)
        self.require_finite(metrics["loss"])
        return metrics

    def skip(self, job, state):
        state.scale /= 4
        state.step -= 1


@pytest.mark.parametrize(
    "adapter",
    [
        Streams,
        SavesFoldersInAThread,
        StopsOnEmptyInput,
        SavesAtTheStartAndReadsAhead,
        KeepsOneAndExitsOnErrors,
        LeavesTheLossToTheUser,
        StopsAtANanScoreAndCountsNoSkippedUpdate,
    ],
)
def test_another_design_passes(check, adapter):
    run = check(adapter, "--mlconform-strict")

    assert run.status == 0
    assert len(run.having("passed")) == 47 + ("masked_loss" in adapter.capabilities)


class Bare(TrainerAdapter):
    def train(self, job, folder):
        return Toy().train(job, folder)


def test_no_capability_is_needed(check):
    run = check(Bare, "--mlconform-strict")

    assert run.status == 0
    assert run.having("passed") == {f"TRN-{n:02}" for n in (1, 2, 4, 8, 9, 11, 28, 31, 39, 42, 46)}


def test_a_job_holds_only_what_was_declared(check):
    optional = {
        "schedule": "schedule",
        "l2": "l2",
        "clip": "clip",
        "accumulate": "accumulate",
        "shuffle": "shuffle_buffer",
        "dropout": "dropout",
        "replicas": "replicas",
        "mixed_precision": "precision",
        "rotation": "keep",
        "best": "keep_best",
        "token_model": "model",
        "adamw": "weight_decay",
        "warmup": "warmup",
        "loss_scaling": "loss_scale",
        "static_loss_scaling": "static_loss_scale",
        "group_rates": "bias_factor",
        "epochs": "epochs",
        "iterable": "iterable",
        "evaluate_mid_window": "evaluate_every_batches",
        "async_save": "async_save",
    }

    class Strict(Toy):
        capabilities = tuple(set(Toy.capabilities) - optional.keys() - {"masked_loss"})

        def new_state(self, job):
            defaults = {field.name: field.default for field in dataclasses.fields(job)}
            assert all(getattr(job, name) == defaults[name] for name in optional.values())
            assert job.train.mask.all()
            return super().new_state(job)

    assert not broken(check(Strict, "-k", f"{IN_PROCESS} and not TRN-16"))
