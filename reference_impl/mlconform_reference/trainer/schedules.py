"""The learning rate of each update, counted from 0. The keys are the Model Garden's."""

import math
from typing import Annotated, Literal, Self

import tensorflow as tf
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from mlconform_reference._config.section import Section, null_means


class Constant(Section):
    learning_rate: NonNegativeFloat = 0.1

    def at(self, step: tf.Tensor) -> tf.Tensor:
        return tf.constant(self.learning_rate, tf.float64)


class Stepwise(Section):
    """`values[i]` up to and including step `boundaries[i]`, and the last value after them."""

    boundaries: list[NonNegativeInt] = Field(default=[])
    values: list[NonNegativeFloat] = Field(default=[0.1])

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError("give one value more than there are boundaries")
        if self.boundaries != sorted(set(self.boundaries)):
            raise ValueError("the boundaries must rise")
        return self

    def at(self, step: tf.Tensor) -> tf.Tensor:
        passed = tf.math.count_nonzero(step > tf.constant(self.boundaries, tf.float64))
        return tf.gather(tf.constant(self.values, tf.float64), passed)


class Exponential(Section):
    initial_learning_rate: NonNegativeFloat = 0.1
    decay_steps: PositiveInt = 1000
    decay_rate: float = Field(default=0.95, gt=0, le=1)
    staircase: Annotated[bool, null_means(False)] = False
    offset: NonNegativeInt = 0

    def at(self, step: tf.Tensor) -> tf.Tensor:
        periods = (step - self.offset) / self.decay_steps
        periods = tf.floor(periods) if self.staircase else periods
        return self.initial_learning_rate * tf.exp(math.log(self.decay_rate) * periods)


class Cosine(Section):
    initial_learning_rate: NonNegativeFloat = 0.1
    decay_steps: PositiveInt = 1000
    alpha: float = Field(default=0.0, ge=0, le=1)
    offset: NonNegativeInt = 0

    def at(self, step: tf.Tensor) -> tf.Tensor:
        done = tf.clip_by_value((step - self.offset) / self.decay_steps, 0.0, 1.0)
        left = (1 + tf.cos(math.pi * done)) / 2
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * left)


class LearningRate(Section):
    type: Literal["constant", "stepwise", "exponential", "cosine"] = "constant"
    constant: Constant = Constant()
    stepwise: Stepwise = Stepwise()
    exponential: Exponential = Exponential()
    cosine: Cosine = Cosine()


class LinearWarmup(Section):
    warmup_steps: NonNegativeInt = 0
    warmup_learning_rate: NonNegativeFloat = 0.0


class Warmup(Section):
    type: Literal["linear"] | None = "linear"
    linear: LinearWarmup = LinearWarmup()


def rate_at(step: tf.Tensor | int, rate: LearningRate, warmup: Warmup) -> tf.Tensor:
    """A warm-up rises to the value that the schedule has where the warm-up ends."""
    step = tf.cast(step, tf.float64)
    length = warmup.linear.warmup_steps if warmup.type else 0
    value = getattr(rate, rate.type).at(tf.maximum(step, length))
    if length:
        first = warmup.linear.warmup_learning_rate
        value = first + (value - first) * tf.minimum(step / length, 1.0)
    return tf.cast(value, tf.float32)
