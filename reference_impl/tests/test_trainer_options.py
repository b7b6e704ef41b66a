"""float16, AdamW, epochs, tokens and background saves, beyond the contract's cases."""

import numpy as np
import pytest
import tensorflow as tf

from mlconform_reference.trainer import (
    ConfigError,
    DataError,
    NonFiniteError,
    list_checkpoints,
    read_checkpoint,
    run_experiment,
)
from mlconform_reference.trainer.loss_scale import LossScale
from trainer_runs import assert_same, probe_config, video_config, weights

FLOAT16 = {"runtime.mixed_precision_dtype": "float16"}


@pytest.mark.parametrize("xla", [False, True])
def test_float16_trains_like_float32(tmp_path, xla):
    low = FLOAT16 | {"runtime.initial_loss_scale": 256.0, "runtime.enable_xla": xla}

    full = run_experiment(probe_config(tmp_path), "train", tmp_path / "full")
    half = run_experiment(probe_config(tmp_path, low), "train", tmp_path / "half")

    assert_same(weights(half), weights(full), 1e-3)


def test_float16_lowers_its_scale_until_the_video_model_trains(video_records, tmp_path):
    config = video_config(video_records, None, FLOAT16, "trainer.train_steps=20")

    run_experiment(config, "train", tmp_path)

    slots = read_checkpoint(tmp_path / "ckpt-20.npz").slots
    assert slots["loss_scale/factor"] == 2.0 ** (15 - slots["loss_scale/skipped"])
    assert slots["mean/cluster.kernel"].any()


def test_the_scale_doubles_after_2000_updates_without_an_overflow():
    scale = LossScale(8.0)
    adjust, factors = tf.function(scale.adjust, autograph=False), []
    for is_finite in [True, False, *[True] * 2000]:
        adjust(tf.constant(is_finite))
        factors.append(float(scale.factor))

    assert (factors[:2], factors[-2:]) == ([8, 4], [4, 8])


def test_a_gradient_that_overflows_at_every_scale_stops_the_run(tmp_path):
    config = probe_config(tmp_path, "runtime.initial_loss_scale=1", "trainer.train_steps=40")
    np.savez(tmp_path / "rows.npz", inputs=np.full((4, 5), 1e30), labels=np.ones((4, 3)))

    with pytest.raises(NonFiniteError, match="at any loss scale"):
        run_experiment(config, "train", tmp_path / "model")


def test_a_wrong_pattern_for_the_decay_is_refused(tmp_path):
    adamw = {"type": "adamw", "adamw": {"exclude_from_weight_decay": ["(bias"]}}

    with pytest.raises(ConfigError, match="not a regular expression"):
        probe_config(tmp_path, {"trainer.optimizer_config.optimizer": adamw})


def test_a_rate_factor_that_matches_no_variable_is_refused(tmp_path):
    factors = [{"names": "backbone", "factor": 0.1}]
    config = probe_config(tmp_path, {"trainer.optimizer_config.rate_factors": factors})

    with pytest.raises(ConfigError, match=r"'backbone' matches none .* kernel"):
        run_experiment(config, "train", tmp_path / "model")


def test_epochs_that_fill_no_update_are_refused(tmp_path):
    config = probe_config(tmp_path, "trainer.train_epochs=1,trainer.accumulation_steps=5")

    with pytest.raises(ConfigError, match=r"16 record.*takes 20"):
        run_experiment(config, "train", tmp_path / "model")


def test_a_stop_waits_for_the_save_in_the_background(tmp_path):
    config = probe_config(tmp_path, "trainer.async_checkpointing=true,trainer.train_epochs=2")

    result = run_experiment(config, "train", tmp_path / "model", should_stop=lambda: True)

    assert (result.step, result.is_interrupted) == (2, True)
    assert list(list_checkpoints(tmp_path / "model")) == [2]


def test_a_token_outside_the_vocabulary_is_refused(tmp_path):
    config = probe_config(tmp_path, "task.model.type=tokens,task.model.num_positions=2")
    np.savez(tmp_path / "rows.npz", inputs=[[0, 1]], labels=[[1, 3]])

    with pytest.raises(DataError, match="token outside 0 to 2"):
        run_experiment(config, "train", tmp_path / "model")
