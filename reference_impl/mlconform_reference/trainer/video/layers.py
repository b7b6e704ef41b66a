"""Layers on named float32 variables. Matrix products alone use the lower precision."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from mlconform_reference.trainer.video.config import VideoModel


class Weights:
    """Makes a model's variables, from the seed."""

    def __init__(self, config: VideoModel, dtype: str, seed: int) -> None:
        self.config = config
        self.dtype = dtype
        self.variables: dict[str, tf.Variable] = {}
        self._random = np.random.default_rng(seed)

    def constant(self, name: str, size: int, value: float, trainable: bool = True) -> tf.Variable:
        self.variables[name] = tf.Variable(tf.fill([size], value), trainable=trainable)
        return self.variables[name]

    def kernel(self, name: str, shape: Sequence[int]) -> tf.Variable:
        values = self._random.standard_normal(shape, np.float32)
        values *= shape[0] ** -0.5
        self.variables[name] = tf.Variable(values)
        return self.variables[name]


@dataclass
class Pass:
    """One forward pass. In training, `state` collects the new moving statistics."""

    training: bool
    state: dict[str, tf.Tensor] = field(default_factory=dict)


class Dense:
    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int) -> None:
        self._dtype = weights.dtype
        self.kernel = weights.kernel(f"{name}.kernel", (inputs, outputs))
        self.bias = weights.constant(f"{name}.bias", outputs, 0.0)

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(self._product(rows, self.kernel), self.bias)

    def after_affine(self, rows: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
        """The same as `self(rows * scale + shift)`, with no gradient to take for each row."""
        bias = self.bias + tf.linalg.matvec(self.kernel, shift, transpose_a=True)
        return tf.nn.bias_add(self._product(rows, self.kernel * scale[:, None]), bias)

    def _product(self, rows: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(rows, self._dtype) @ tf.cast(kernel, self._dtype), tf.float32)


class BatchNorm:
    """`mask` is [rows, 1]. Rows with a 0 stay out of the statistics."""

    def __init__(self, weights: Weights, name: str, size: int) -> None:
        self._name = name
        self._config = weights.config
        self._gamma = weights.constant(f"{name}.gamma", size, 1.0)
        self._beta = weights.constant(f"{name}.beta", size, 0.0)
        self._mean = weights.constant(f"{name}.mean", size, 0.0, trainable=False)
        self._variance = weights.constant(f"{name}.variance", size, 1.0, trainable=False)

    def __call__(self, rows: tf.Tensor, mask: tf.Tensor, run: Pass) -> tf.Tensor:
        scale, shift = self.affine(rows, mask, run)
        return rows * scale + shift

    def affine(self, rows: tf.Tensor, mask: tf.Tensor, run: Pass) -> tuple[tf.Tensor, tf.Tensor]:
        mean, variance = self._mean, self._variance
        if run.training:
            shares = mask / tf.reduce_sum(mask)
            mean = tf.matmul(shares, rows, transpose_a=True)[0]
            variance = tf.matmul(shares, tf.square(rows - mean), transpose_a=True)[0]
            # A batch of videos without segments has no rows, and so no statistics.
            step = (1 - self._config.norm_momentum) * tf.sign(tf.reduce_sum(mask))
            run.state[f"{self._name}.mean"] = self._mean + step * (mean - self._mean)
            run.state[f"{self._name}.variance"] = self._variance + step * (
                variance - self._variance
            )
        scale = self._gamma * tf.math.rsqrt(variance + self._config.norm_epsilon)
        return scale, self._beta - mean * scale


class ContextGate:
    """`x * sigmoid(BN(Dense(x)))`. With the sigmoid last, a probability stays one."""

    def __init__(self, weights: Weights, name: str, size: int, bottleneck: int = 0) -> None:
        self._bottleneck = None
        if bottleneck:
            self._bottleneck = (
                Dense(weights, f"{name}_bottleneck", size, bottleneck),
                BatchNorm(weights, f"{name}_bottleneck_bn", bottleneck),
            )
        self._dense = Dense(weights, name, bottleneck or size, size)
        self._norm = BatchNorm(weights, f"{name}_bn", size)

    def __call__(self, rows: tf.Tensor, mask: tf.Tensor, run: Pass) -> tf.Tensor:
        context = rows
        if self._bottleneck:
            dense, norm = self._bottleneck
            context = norm(tf.nn.relu6(dense(rows)), mask, run)
        return rows * tf.sigmoid(self._norm(self._dense(context), mask, run))
