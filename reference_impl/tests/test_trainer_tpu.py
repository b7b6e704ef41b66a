"""What can be shown of the TPU path without one. None of it is a run on a TPU."""

import re

import numpy as np
import pytest
import tensorflow as tf

from mlconform_reference.trainer import ConfigError, run_experiment, strategy
from mlconform_reference.trainer.stream import Position, Stream
from mlconform_reference.trainer.training import Training
from trainer_runs import probe_config, video_config, weights

AS_ON_A_TPU = {
    "runtime.mixed_precision_dtype": "bfloat16",
    "task.gradient_clip_norm": 1.0,
    "task.losses.l2_weight_decay": 0.01,
}


def test_the_whole_step_compiles_with_fixed_shapes_in_bfloat16(video_records):
    config = video_config(video_records, None, AS_ON_A_TPU, "runtime.enable_xla=true")
    training = Training(config, task := config.build_task(), tf.distribute.get_strategy())
    batch, *_ = next(iter(training.stream.endless(Position(), tf.distribute.InputContext())))
    arguments = batch, tf.constant(0, tf.int64), tf.constant(0.1)
    before = task.variables["cluster.kernel"].numpy()

    program = training._whole.experimental_get_compiler_ir(*arguments)("hlo")
    training._whole(*arguments)

    assert re.search(r"bf16\[[\d,]+\]\S* dot\(", program)
    assert not re.search(r"f64\[|\[<=", program)
    assert (task.variables["cluster.kernel"].numpy() != before).any()
    assert training.slots["square/cluster.kernel"].numpy().any()


def test_compiled_bfloat16_trains_like_float32(video_records, tmp_path):
    plain, compiled = (
        run_experiment(
            video_config(video_records, None, AS_ON_A_TPU, more), "train", tmp_path / more[8]
        )
        for more in ("runtime.mixed_precision_dtype=float32", "runtime.enable_xla=true")
    )

    assert compiled.losses[4] == pytest.approx(plain.losses[4], rel=0.01)
    assert {array.dtype for array in weights(compiled).values()} == {np.dtype("float32")}


@pytest.mark.parametrize("frames", [4, None])
def test_the_last_validation_batch_has_the_shape_of_the_others(video_records, frames):
    data = {"global_batch_size": 32, "num_sample_frames": frames}
    config = video_config(video_records, None, {"task.validation_data": data})
    source = config.build_task().source("validation_data")
    stream = Stream(source, config.task.validation_data, 0, training=False, is_static=True)

    ((batch, is_real, _),) = stream.once(-1, tf.distribute.InputContext())

    assert {len(part) for part in batch.values()} == {32}
    assert is_real.numpy().sum() == 8


@pytest.fixture
def pretend_tpu(monkeypatch):
    """TensorFlow's calls that need the hardware are recorded, and the CPU stands in."""
    calls = []

    def recording(name, result):
        return lambda *arguments, **options: calls.append((name, *arguments, options)) or result

    cpu = tf.distribute.OneDeviceStrategy("CPU:0")
    for owner, name, result in [
        (tf.distribute.cluster_resolver, "TPUClusterResolver", "resolver"),
        (tf.config, "experimental_connect_to_cluster", None),
        (tf.tpu.experimental, "initialize_tpu_system", "topology"),
        (tf.tpu.experimental.DeviceAssignment, "build", "assignment"),
        (tf.distribute, "TPUStrategy", cpu),
    ]:
        monkeypatch.setattr(owner, name, recording(name, result))
    yield calls
    strategy._started_tpu.cache_clear()


def test_a_named_tpu_is_started_once(pretend_tpu, tmp_path):
    for folder, more in (("all", {}), ("two", {"runtime.num_tpus": 2})):
        run_experiment(
            probe_config(tmp_path, "runtime.tpu=local", more), "train", tmp_path / folder
        )

    assert pretend_tpu == [
        ("TPUClusterResolver", "local", {}),
        ("initialize_tpu_system", "resolver", {}),
        ("TPUStrategy", "resolver", None, {}),
        ("build", "topology", {"num_replicas": 2}),
        ("TPUStrategy", "resolver", "assignment", {}),
    ]


def test_no_tpu_is_looked_for_unasked(pretend_tpu, tmp_path):
    run_experiment(probe_config(tmp_path), "train", tmp_path / "model")

    assert pretend_tpu == []


def test_a_shape_that_varies_is_refused_by_name(tmp_path):
    config = probe_config(tmp_path)
    source = config.build_task().source("train_data")
    source.decode = lambda records, keys: {"steps": tf.range(records[0])}
    stream = Stream(source, config.task.train_data, 0, training=True, is_static=True)

    with pytest.raises(ConfigError, match=r"'steps' as int64 \(None,\)"):
        stream.endless(Position(), tf.distribute.InputContext())
