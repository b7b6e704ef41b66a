"""SGD, Adam and AdamW on TensorFlow's fused kernels. Each replica updates its own copy."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

import tensorflow as tf
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from mlconform_reference._config.section import Section, null_means
from mlconform_reference.trainer.errors import ConfigError
from mlconform_reference.trainer.schedules import LearningRate, Warmup, rate_at


def _checked(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


_Names = Annotated[str, AfterValidator(_checked)]
"""A regular expression, which is searched for in the name of each variable."""


class Sgd(Section):
    momentum: float = Field(default=0.0, ge=0, lt=1)
    nesterov: bool = False


class Adam(Section):
    beta_1: float = Field(default=0.9, ge=0, lt=1)
    beta_2: float = Field(default=0.999, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-7


class AdamW(Adam):
    weight_decay_rate: NonNegativeFloat = 0.0
    exclude_from_weight_decay: Annotated[list[_Names], null_means([])] = Field(
        default=["bias$", "beta$", "gamma$"]
    )

    def decays(self, name: str) -> bool:
        is_excluded = any(re.search(each, name) for each in self.exclude_from_weight_decay)
        return bool(self.weight_decay_rate) and not is_excluded


class Algorithm(Section):
    type: Literal["sgd", "adam", "adamw"] = "sgd"
    sgd: Sgd = Sgd()
    adam: Adam = Adam()
    adamw: AdamW = AdamW()


class RateFactor(Section):
    names: _Names
    factor: NonNegativeFloat


class OptimizerConfig(Section):
    optimizer: Algorithm = Algorithm()
    learning_rate: LearningRate = LearningRate()
    warmup: Warmup = Warmup()
    rate_factors: list[RateFactor] = Field(default=[])
    """The first that matches a variable multiplies its rate."""

    def rate_at(self, step: tf.Tensor | int) -> tf.Tensor:
        return rate_at(step, self.learning_rate, self.warmup)


class Optimizer:
    """Its only state is `slots`: Adam's corrections follow from the count of updates made."""

    def __init__(self, config: OptimizerConfig, weights: Mapping[str, tf.Variable]) -> None:
        self._config = config
        self._weights = weights
        self._factors: dict[str, float] = {}
        for group in config.rate_factors:
            if not (names := [name for name in weights if re.search(group.names, name)]):
                raise ConfigError(
                    f"trainer.optimizer_config.rate_factors: {group.names!r} matches none of the "
                    f"trained variables, which are {', '.join(weights)}."
                )
            self._factors = dict.fromkeys(names, group.factor) | self._factors
        algorithm = config.optimizer
        kinds = ["momentum"] if algorithm.sgd.momentum else []
        kinds = kinds if algorithm.type == "sgd" else ["mean", "square"]
        self.slots = {
            f"{kind}/{name}": tf.Variable(tf.zeros(weight.shape), trainable=False)
            for name, weight in weights.items()
            for kind in kinds
        }

    def apply(self, gradients: Mapping[str, tf.Tensor], made: tf.Tensor, rate: tf.Tensor) -> None:
        algorithm = self._config.optimizer
        if algorithm.type == "sgd":
            self._sgd(gradients, rate)
            return
        for name in filter(algorithm.adamw.decays, gradients) if algorithm.type == "adamw" else ():
            weight = self._weights[name]
            weight.assign_sub(self._own(rate, name) * algorithm.adamw.weight_decay_rate * weight)
        self._adam(gradients, rate, tf.cast(made + 1, tf.float32))

    def _own(self, rate: tf.Tensor, name: str) -> tf.Tensor:
        return rate * self._factors[name] if name in self._factors else rate

    def _sgd(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> None:
        sgd = self._config.optimizer.sgd
        for name, gradient in gradients.items():
            weight = self._weights[name].handle
            if sgd.momentum:
                tf.raw_ops.ResourceApplyKerasMomentum(
                    var=weight,
                    accum=self.slots[f"momentum/{name}"].handle,
                    lr=self._own(rate, name),
                    grad=gradient,
                    momentum=sgd.momentum,
                    use_nesterov=sgd.nesterov,
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight, alpha=self._own(rate, name), delta=gradient
                )

    def _adam(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor, count: tf.Tensor) -> None:
        adam: Adam = getattr(self._config.optimizer, self._config.optimizer.type)
        powers = tf.pow(adam.beta_1, count), tf.pow(adam.beta_2, count)
        for name, gradient in gradients.items():
            tf.raw_ops.ResourceApplyAdam(
                var=self._weights[name].handle,
                m=self.slots[f"mean/{name}"].handle,
                v=self.slots[f"square/{name}"].handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=self._own(rate, name),
                beta1=adam.beta_1,
                beta2=adam.beta_2,
                epsilon=adam.epsilon,
                grad=gradient,
            )
