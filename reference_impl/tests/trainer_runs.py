"""Small configs of the reference trainer, and its command line."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

os.environ["NO_GCE_CHECK"] = "true"

import tensorflow as tf

from mlconform_reference.trainer import ProbeExperiment, VideoExperiment, load_config

with contextlib.suppress(RuntimeError):  # another test module has started TensorFlow with them
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}


def probe_settings(folder, nan_at=None):
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(16, 5)), random.integers(2, size=(16, 3))
    if nan_at is not None:
        inputs[nan_at] = np.nan
    np.savez(folder / "rows.npz", inputs=inputs, labels=labels)
    data = {
        "input_path": str(folder / "rows.npz"),
        "global_batch_size": 4,
        "shuffle_buffer_size": 0,
    }
    return {
        "task.model": {"num_features": 5, "num_classes": 3},
        "task.train_data": data,
        "task.validation_data": data,
        "trainer": {"train_steps": 6, "checkpoint_interval": 2, "summary_interval": 2},
    }


def probe_config(folder, *more, nan_at=None):
    return load_config(ProbeExperiment, [], probe_settings(folder, nan_at), *more)


def video_config(train, validation=None, *more):
    data = {"global_batch_size": 4, "num_sample_frames": 4}
    settings = {
        "task.model": {"cluster_size": 8, "hidden_size": 8},
        "task.train_data": {"input_path": str(train), **data},
        "task.validation_data": {"input_path": str(validation or train), **data},
        "trainer.train_steps": 4,
    }
    return load_config(VideoExperiment, [], settings, *more)


def weights(result):
    return {name: variable.numpy() for name, variable in result.task.variables.items()}


def assert_same(one, other, tolerance=0.0):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], rtol=0, atol=tolerance, err_msg=name)


def start(*flags, **options):
    command = [sys.executable, "-m", "mlconform_reference.trainer", *flags]
    return subprocess.Popen(command, env=ENVIRONMENT, text=True, **options)
