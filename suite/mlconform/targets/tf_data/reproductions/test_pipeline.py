"""What tf.data does wrong, shown with TensorFlow alone."""

import pytest
import tensorflow as tf


def shuffled():
    return tf.data.Dataset.range(22).shuffle(22, seed=1).batch(4)


def rows(batches):
    return [int(row) for batch in batches for row in batch]


@pytest.mark.parametrize(("batches", "follows"), [(3, 1), (6, 2)])
def test_pipe_31_a_restore_after_the_last_batch_skips_an_epochs_order(tmp_path, batches, follows):
    unbroken, dataset = shuffled(), shuffled()
    epochs = [rows(unbroken) for _ in range(3)]
    saved = iter(shuffled())
    for _ in range(batches):
        next(saved)
    path = tf.train.Checkpoint(iterator=saved).write(str(tmp_path / "state"))

    restored = iter(dataset)
    tf.train.Checkpoint(iterator=restored).read(path)

    assert rows(restored) == epochs[0][4 * batches :]
    assert epochs.index(rows(dataset)) == follows
