"""What the Model Garden's driver and its YouTube-8M model do wrong, shown with those alone."""

import contextlib
import os

import numpy as np
import pytest

os.environ["NO_GCE_CHECK"] = "true"

import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, train_lib, train_utils
from official.projects.yt8m.configs import yt8m
from official.projects.yt8m.modeling.yt8m_model import VideoClassificationModel

with contextlib.suppress(RuntimeError):  # another test module has started TensorFlow with them
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

FRAMES = np.random.default_rng(0).normal(size=(4, 2, 6)).astype(np.float32)


class Task(base_task.Task):
    """The loss is the mean output of one weight that starts at 1, so the gradient is the input."""

    def __init__(self, params, inputs):
        super().__init__(params)
        self.inputs = np.float32(inputs)[:, None]

    def build_model(self):
        dense = tf_keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        return tf_keras.Sequential([tf_keras.Input([1]), dense])

    def build_inputs(self, params, input_context=None):
        size = input_context.get_per_replica_batch_size(params.global_batch_size)
        return tf.data.Dataset.from_tensor_slices(self.inputs).batch(size)

    def build_losses(self, labels, model_outputs, aux_losses=None):
        return tf.reduce_mean(model_outputs)


def runner(folder, mode, inputs, steps=1, rate=1.0, batch=1, replicas=1, **options):
    params = config_definitions.ExperimentConfig()
    data = {"global_batch_size": batch}
    optimizer = {
        "optimizer": {"type": "sgd"},
        "learning_rate": {"type": "constant", "constant": {"learning_rate": rate}},
    }
    trainer = {"train_steps": steps, "steps_per_loop": 1, "optimizer_config": optimizer}
    params.override({"task": {"train_data": data, "validation_data": data}, "trainer": trainer})
    params.validate()
    devices = [f"CPU:{number}" for number in range(replicas)]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    task = Task(params.task, inputs)
    return train_lib.OrbitExperimentRunner(strategy, task, mode, params, str(folder), **options)


def train(folder, inputs, **options):
    model, _ = runner(folder, "train", inputs, **options).run()
    return model.get_weights()[0].item()


def validation_loss(folder, inputs, **options):
    _, logs = runner(folder, "eval", inputs, run_post_eval=True, **options).run()
    return logs["validation_loss"]


def video_model(dbof=None, **experts):
    params = yt8m.VideoClassificationModel()
    sizes = {"cluster_size": 4, "hidden_size": 4}
    params.override({"backbone": {"dbof": sizes | (dbof or {})}, "head": {"moe": experts}})
    tf_keras.utils.set_random_seed(0)
    specs = tf_keras.layers.InputSpec(shape=[None, None, 6])
    return VideoClassificationModel(params, num_classes=3, input_specs=specs)


def test_trn_15_the_data_starts_again(tmp_path):
    train(tmp_path, [1, 10], steps=1)

    assert train(tmp_path, [1, 10], steps=2) == 1 - 1 - 1


def test_trn_19_the_last_save_in_the_background_fails_unseen(tmp_path):
    (tmp_path / "ckpt-1_temp").write_text("A file, where the save needs a folder.")
    with pytest.raises(tf.errors.OpError):
        train(tmp_path, [1])

    assert train(tmp_path, [1], enable_async_checkpointing=True) == 0
    assert not list(tmp_path.glob("ckpt-1.*"))


def test_trn_21_a_short_batch_counts_as_a_whole_one(tmp_path):
    assert validation_loss(tmp_path, [0, 0, 6], batch=3) == 2
    assert validation_loss(tmp_path, [0, 0, 6], batch=2) == 3


def test_trn_24_an_empty_folder_is_evaluated(tmp_path):
    assert validation_loss(tmp_path / "mistyped", [7]) == 7


def test_trn_27_a_short_share_counts_as_a_whole_one(tmp_path):
    assert validation_loss(tmp_path, [0, 0, 6], batch=4, replicas=1) == 2
    assert validation_loss(tmp_path, [0, 0, 6], batch=4, replicas=2) == 3


def test_trn_28_an_infinite_weight_is_saved(tmp_path):
    train(tmp_path, [100], rate=1e38)

    assert validation_loss(tmp_path, [1]) == -np.inf


def test_trn_32_a_negative_rate_is_used(tmp_path):
    assert train(tmp_path, [1], rate=-1.0) == 2


def test_trn_32_half_a_step_never_ends(tmp_path):
    loops = []

    def give_up(logs):
        loops.append(logs)
        if len(loops) == 20:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        train(tmp_path, [1, 1, 1], steps=1.5, train_actions=[give_up])


def test_trn_34_the_output_gate_changes_nothing():
    plain, gated = video_model(), video_model(use_output_context_gate=True)
    expected = plain(FRAMES)["predictions"]
    gated(FRAMES)

    gated.set_weights(plain.get_weights())  # the gate has not even made its weights

    assert np.array_equal(gated(FRAMES)["predictions"], expected)


def test_trn_35_padding_changes_the_result_in_training():
    model, lengths = video_model(), tf.constant([2.0] * 4)
    padded = np.pad(FRAMES, [(0, 0), (0, 10), (0, 0)])

    one, other = (model(x, lengths, training=True)["predictions"] for x in (FRAMES, padded))

    assert np.abs(one - other).max() > 0.01


def test_trn_36_the_model_without_batch_norm_cannot_be_built():
    with pytest.raises(tf.errors.InvalidArgumentError, match="Sqrt"):
        video_model({"add_batch_norm": False})


def test_trn_47_a_first_score_of_nan_stays_the_best(tmp_path):
    exporter = train_utils.BestCheckpointExporter(str(tmp_path), "loss", "lower")
    checkpoint = tf.train.Checkpoint(weight=tf.Variable(0.0))

    exported = [
        exporter.maybe_export_checkpoint(checkpoint, {"loss": loss}, step)
        for step, loss in enumerate([np.nan, 2.0, 1.0])
    ]

    assert exported == [True, False, False]
