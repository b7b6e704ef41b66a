"""A model folder of format 1, stopped at step 3, beside what that release reached at step 6."""

import shutil
from pathlib import Path

import pytest

from mlconform_reference.trainer import (
    CheckpointError,
    VideoExperiment,
    list_checkpoints,
    load_config,
    read_checkpoint,
    run_experiment,
)
from trainer_runs import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    stored = Path(__file__).parent / "stored" / "format-1" / "trainer"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))


def recorded(*overrides):
    return load_config(VideoExperiment, "model/params.yaml", *overrides)


def test_the_best_checkpoint_gives_its_stored_metrics():
    best = read_checkpoint("model/best/ckpt-3.npz")

    result = run_experiment(recorded(), "eval", "model/best")

    assert (best.step, best.model["pooling_method"], best.metrics["examples"]) == (3, "swap", 10)
    assert result.evaluations[3] == pytest.approx(best.metrics, rel=1e-5)


def test_a_resumed_run_reaches_what_the_unbroken_one_did():
    run_experiment(recorded("trainer.train_steps=6"), "train_and_eval", "model")

    resumed, unbroken = read_checkpoint("model/ckpt-6.npz"), read_checkpoint("unbroken/ckpt-6.npz")
    assert resumed.position == unbroken.position
    assert_same(resumed.weights, unbroken.weights, 1e-5)
    assert_same(resumed.slots, unbroken.slots, 1e-5)
    assert list(list_checkpoints("model/best")) == [6]


def test_its_weights_are_not_used_with_another_activation():
    with pytest.raises(CheckpointError, match="activation was 'relu' and is now 'sigmoid'"):
        run_experiment(recorded("task.model.activation=sigmoid"), "eval", "model")
