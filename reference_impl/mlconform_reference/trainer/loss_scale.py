"""A dynamic loss scale, which keeps small gradients from rounding to zero in float16."""

import tensorflow as tf

from mlconform_reference.trainer.errors import NonFiniteError

_UPDATES_TO_GROW = 2000
_LEAST, _MOST = 2.0**-24, 2.0**126


class LossScale:
    """It halves with each update that overflows, and doubles after a long run of others."""

    def __init__(self, initial: float) -> None:
        self.factor = tf.Variable(initial, dtype=tf.float32, trainable=False)
        self.skipped = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._streak = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.slots = {
            "loss_scale/factor": self.factor,
            "loss_scale/skipped": self.skipped,
            "loss_scale/streak": self._streak,
        }

    def adjust(self, is_finite: tf.Tensor) -> None:
        streak = tf.where(is_finite, self._streak + 1, 0)
        change = tf.where(is_finite, tf.where(streak == _UPDATES_TO_GROW, 2.0, 1.0), 0.5)
        self.factor.assign(tf.minimum(self.factor * change, _MOST))
        self.skipped.assign_add(tf.cast(~is_finite, tf.int64))
        self._streak.assign(streak % _UPDATES_TO_GROW)

    def require_progress(self) -> None:
        """A gradient that is NaN at every scale would have all updates skipped, for ever."""
        if self.factor.numpy() < _LEAST:
            raise NonFiniteError(
                "The gradient is not finite at any loss scale. The checkpoints so far are kept. "
                "Look for a bad input, or set runtime.mixed_precision_dtype to bfloat16."
            )
