"""What Keras's `fit` does wrong on the TensorFlow back end, shown with Keras alone."""

import contextlib
import os
import shutil

import numpy as np
import pytest

os.environ.update(KERAS_BACKEND="tensorflow", NO_GCE_CHECK="true")

import keras
import tensorflow as tf

with contextlib.suppress(RuntimeError):  # another test module has started TensorFlow with them
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


class Output(keras.losses.Loss):
    """The output is the loss, so the gradient of the one weight is the input."""

    def call(self, labels, outputs):
        return outputs


def model(rate=1.0, width=1, per_execution=1, **options):
    dense = keras.layers.Dense(width, use_bias=False, kernel_initializer="zeros")
    built = keras.Sequential([keras.Input([1]), dense])
    loss = Output(reduction="mean_with_sample_weight")
    built.compile(keras.optimizers.SGD(rate, **options), loss, steps_per_execution=per_execution)
    return built


def batches(*inputs, size=1):
    rows = np.float32(inputs)[:, None]
    return tf.data.Dataset.from_tensor_slices((rows, rows)).batch(size)


def fit(built, data, **options):
    built.fit(data, shuffle=False, verbose=0, **options)
    return built.get_weights()[0].ravel()


def backup(folder):
    return keras.callbacks.BackupAndRestore(folder, double_checkpoint=True, delete_checkpoint=False)


@pytest.fixture(scope="module")
def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def test_trn_01_ten_steps_become_twelve():
    assert fit(model(per_execution=4), batches(1).repeat(), steps_per_epoch=10) == -12


def test_trn_06_two_replicas_go_twice_the_limit(two_replicas):
    with two_replicas.scope():
        built = model(global_clipnorm=1.0)

    assert fit(built, batches(100, 100, size=2)) == pytest.approx(-2)


def test_trn_12_the_last_batches_are_not_saved(tmp_path):
    saver = keras.callbacks.BackupAndRestore(tmp_path, save_freq=3, delete_checkpoint=False)
    built = model()
    assert fit(built, batches(*[1] * 7), callbacks=[saver]) == -7

    built.load_weights(tmp_path / "latest.weights.h5")

    assert built.get_weights()[0] == -6


def test_trn_15_the_data_starts_again(tmp_path):
    data = batches(1, 10).repeat()
    fit(model(), data, steps_per_epoch=1, epochs=1, callbacks=[backup(tmp_path)])

    assert fit(model(), data, steps_per_epoch=1, epochs=2, callbacks=[backup(tmp_path)]) == -2


def test_trn_17_a_kill_between_its_two_files_repeats_an_epoch(tmp_path):
    folder, left_by_a_kill = tmp_path / "backup", tmp_path / "killed"
    built = model()
    save_weights = built.save_weights

    def save_and_copy(*arguments, **options):
        save_weights(*arguments, **options)
        shutil.copytree(folder, left_by_a_kill, dirs_exist_ok=True)

    built.save_weights = save_and_copy
    fit(built, batches(1), epochs=2, callbacks=[backup(folder)])

    assert fit(model(), batches(1), epochs=2, callbacks=[backup(left_by_a_kill)]) == -3


def test_trn_18_changed_bytes_are_loaded(tmp_path):
    saved = fit(model(width=64), batches(64), callbacks=[backup(tmp_path)])
    path = tmp_path / "latest.weights.h5"
    path.write_bytes(path.read_bytes().replace(saved.tobytes(), (5 * saved).tobytes()))

    assert fit(model(width=64), batches(64), callbacks=[backup(tmp_path)])[0] == -5


def test_trn_26_accumulation_does_not_run_on_two_replicas(two_replicas):
    with two_replicas.scope():
        built = model(gradient_accumulation_steps=2)

    with pytest.raises(RuntimeError, match="merge_call"):
        fit(built, batches(1, 1, 1, 1, size=2))


def test_trn_28_an_infinite_weight_is_saved(tmp_path):
    stop = keras.callbacks.TerminateOnNaN(raise_error=True)
    fit(model(1e38), batches(100), callbacks=[stop, backup(tmp_path)])

    assert fit(model(), batches(1), callbacks=[backup(tmp_path)]) == -np.inf


def test_trn_40_a_lone_target_counts_as_much_as_two():
    inputs, mask = np.float32([[3], [3], [9], [0]]), np.float32([[1], [1], [1], [0]])
    data = tf.data.Dataset.from_tensor_slices((inputs, inputs, mask))

    assert fit(model(), data.batch(4)) == pytest.approx(-5)
    assert fit(model(gradient_accumulation_steps=2), data.batch(2)) == -6


def best_weight(folder, validation, **options):
    path, built = folder / "best.weights.h5", model()
    best = keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True)
    more = options.pop("callbacks", [])
    fit(built, batches(1), validation_data=validation, callbacks=[*more, best], **options)
    built.load_weights(path)
    return built.get_weights()[0]


def test_trn_42_an_epoch_without_validation_replaces_the_best(tmp_path):
    # The validation loss is minus the weight, so epoch 2 is better than epoch 4.
    with pytest.warns(UserWarning, match="only with val_loss"):
        assert best_weight(tmp_path, batches(-1), epochs=4, validation_freq=2) == -3


def test_trn_47_a_first_score_of_nan_stays_the_best(tmp_path):
    def spoil_the_first(epoch, logs):
        logs["val_loss"] = logs["val_loss"] if epoch else np.nan

    spoiler = keras.callbacks.LambdaCallback(on_epoch_end=spoil_the_first)

    # The validation loss is the weight, so it falls with each epoch.
    assert best_weight(tmp_path, batches(1), epochs=3, callbacks=[spoiler]) == -1


def test_trn_54_two_replicas_draw_the_same_mask(two_replicas):
    with two_replicas.scope():
        dropout = keras.layers.Dropout(0.5)

    masks = tf.function(lambda: two_replicas.run(lambda: dropout(tf.ones(64), training=True)))()

    assert np.array_equal(*two_replicas.experimental_local_results(masks))
