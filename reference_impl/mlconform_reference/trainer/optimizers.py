"""SGD and Adam on TensorFlow's fused kernels. Each replica updates its own copy."""

from collections.abc import Mapping
from typing import Literal

import tensorflow as tf
from pydantic import Field, PositiveFloat

from mlconform_reference._config.section import Section
from mlconform_reference.trainer.schedules import LearningRate, Warmup, rate_at


class Sgd(Section):
    momentum: float = Field(default=0.0, ge=0, lt=1)
    nesterov: bool = False


class Adam(Section):
    beta_1: float = Field(default=0.9, ge=0, lt=1)
    beta_2: float = Field(default=0.999, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-7


class Algorithm(Section):
    type: Literal["sgd", "adam"] = "sgd"
    sgd: Sgd = Sgd()
    adam: Adam = Adam()


class OptimizerConfig(Section):
    optimizer: Algorithm = Algorithm()
    learning_rate: LearningRate = LearningRate()
    warmup: Warmup = Warmup()

    def rate_at(self, step: tf.Tensor | int) -> tf.Tensor:
        return rate_at(step, self.learning_rate, self.warmup)


class Optimizer:
    """Its only state is `slots`: the rate and Adam's corrections follow from the step."""

    def __init__(self, config: OptimizerConfig, weights: Mapping[str, tf.Variable]) -> None:
        self._config = config
        self._weights = weights
        algorithm = config.optimizer
        kinds = ["momentum"] if algorithm.sgd.momentum else []
        kinds = ["mean", "square"] if algorithm.type == "adam" else kinds
        self.slots = {
            f"{kind}/{name}": tf.Variable(tf.zeros(weight.shape), trainable=False)
            for name, weight in weights.items()
            for kind in kinds
        }

    def apply(self, gradients: Mapping[str, tf.Tensor], step: tf.Tensor, rate: tf.Tensor) -> None:
        if self._config.optimizer.type == "adam":
            self._adam(gradients, rate, tf.cast(step + 1, tf.float32))
        else:
            self._sgd(gradients, rate)

    def _sgd(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> None:
        sgd = self._config.optimizer.sgd
        for name, gradient in gradients.items():
            weight = self._weights[name].handle
            if sgd.momentum:
                tf.raw_ops.ResourceApplyKerasMomentum(
                    var=weight,
                    accum=self.slots[f"momentum/{name}"].handle,
                    lr=rate,
                    grad=gradient,
                    momentum=sgd.momentum,
                    use_nesterov=sgd.nesterov,
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(var=weight, alpha=rate, delta=gradient)

    def _adam(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor, count: tf.Tensor) -> None:
        adam = self._config.optimizer.adam
        powers = tf.pow(adam.beta_1, count), tf.pow(adam.beta_2, count)
        for name, gradient in gradients.items():
            tf.raw_ops.ResourceApplyAdam(
                var=self._weights[name].handle,
                m=self.slots[f"mean/{name}"].handle,
                v=self.slots[f"square/{name}"].handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=rate,
                beta1=adam.beta_1,
                beta2=adam.beta_2,
                epsilon=adam.epsilon,
                grad=gradient,
            )
