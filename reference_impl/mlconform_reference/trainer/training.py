"""Updates of the weights, several to a call, on every replica."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mlconform_reference.trainer import task_checks
from mlconform_reference.trainer.bad_records import naming_bad_record, require_records
from mlconform_reference.trainer.errors import ConfigError, NonFiniteError
from mlconform_reference.trainer.loss_scale import LossScale
from mlconform_reference.trainer.optimizers import Optimizer
from mlconform_reference.trainer.strategy import distributed_batches
from mlconform_reference.trainer.stream import Position, Stream
from mlconform_reference.trainer.task import Batch, Experiment, Task, penalty

# XLA takes the mean and adds the penalty in one pass over the weights, and not in three.
_WORTH_FUSING = 10_000_000


def _sum_over_replicas(values: Any) -> Any:
    context = tf.distribute.get_replica_context()
    return context.all_reduce("SUM", values) if context.num_replicas_in_sync > 1 else values


def _compiled(function: Callable[..., Any], is_wanted: bool) -> Any:
    return tf.function(function, jit_compile=True, autograph=False) if is_wanted else function


class Training:
    """Gradients are summed over targets, and divided once by the count of the whole update."""

    def __init__(self, config: Experiment, task: Task, strategy: tf.distribute.Strategy) -> None:
        data, replicas = config.task.train_data, strategy.num_replicas_in_sync
        if data.global_batch_size % replicas:
            raise ConfigError(
                f"task.train_data.global_batch_size is {data.global_batch_size}, which {replicas} "
                f"replicas cannot share equally. Make it a multiple of {replicas}."
            )
        self._config = config
        self._task = task
        self._strategy = strategy
        self.stream = Stream(
            task.source("train_data"),
            data,
            config.trainer.seed,
            training=True,
            is_static=config.runtime.is_on_tpu,
        )
        require_records(self.stream.source)
        self._weights = {name: each for name, each in task.variables.items() if each.trainable}
        self._reached = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self._batches: Any = None
        with strategy.scope():
            self._optimizer = Optimizer(config.trainer.optimizer_config, self._weights)
            scale = config.runtime.first_loss_scale
            self._scale = LossScale(scale) if scale else None
            self._sums = self._make_sums() if config.trainer.accumulation_steps > 1 else []
        # XLA gets whole steps, as on a TPU, unless replicas must exchange values in between.
        uses_xla = config.runtime.enable_xla
        self._whole, self._add, self._finish = (
            _compiled(step, uses_xla and replicas == 1)
            for step in (self._whole_step, self._add_to_sums, self._step_from_sums)
        )
        self._gradients = _compiled(self._differentiate, uses_xla and replicas > 1)
        size = sum(weight.shape.num_elements() for weight in self._weights.values())
        self._means = _compiled(self._penalised_means, size > _WORTH_FUSING)
        self._traced = tf.function(self._updates, autograph=False)

    @property
    def slots(self) -> Mapping[str, tf.Variable]:
        """What a checkpoint holds beside the weights."""
        return self._optimizer.slots | (self._scale.slots if self._scale else {})

    @property
    def position(self) -> Position:
        return Position(*map(int, self._reached.numpy()))

    def seek(self, position: Position) -> None:
        self._reached.assign(position)
        self.release_input()

    def release_input(self) -> None:
        """End the input's threads now. Left to the garbage collector, that takes seconds."""
        self._batches = None

    def run(self, step: int, stop: int) -> float:
        """Update from `step` to `stop`, and return the sum of those updates' losses."""
        if self._batches is None:
            start = self.position
            dataset = distributed_batches(
                self._strategy, lambda context: self.stream.endless(start, context)
            )
            self._batches = iter(dataset)
        with naming_bad_record(self.stream, self._reached):
            ends = tf.constant(step, tf.int64), tf.constant(stop, tf.int64)
            reached, total = self._traced(self._batches, *ends)
        if not tf.math.is_finite(total):
            raise NonFiniteError(
                f"The loss of step {int(reached)} is {float(total)}. The checkpoints before it are "
                "kept. Look for a bad input, lower the learning rate, or clip the gradient."
            )
        if self._scale:
            self._scale.require_progress()
        return float(total)

    def _make_sums(self) -> list[tf.Variable]:
        options = {
            "synchronization": tf.VariableSynchronization.ON_READ,
            "aggregation": tf.VariableAggregation.SUM,
        }
        shapes = [(), (), *(weight.shape for weight in self._weights.values())]
        return [tf.Variable(tf.zeros(shape), trainable=False, **options) for shape in shapes]

    def _updates(self, batches: Any, first: tf.Tensor, stop: tf.Tensor) -> Any:
        return tf.while_loop(
            lambda step, total: (step < stop) & tf.math.is_finite(total),
            lambda step, total: (step + 1, total + self._update(batches, step)),
            (first, tf.constant(0.0, tf.float64)),
            parallel_iterations=1,
        )

    def _update(self, batches: Any, step: tf.Tensor) -> tf.Tensor:
        def micro_batch(count: tf.Tensor) -> tuple[tf.Tensor]:
            self._on_replicas(self._add, self._next(batches), count)
            return (count + 1,)

        # Here on the host, since the schedules use float64, which a TPU lacks.
        rate = self._config.trainer.optimizer_config.rate_at(step)
        if (window := self._config.trainer.accumulation_steps) == 1:
            losses = self._on_replicas(self._whole, self._next(batches), step, rate)
        else:
            end = (step + 1) * window
            tf.while_loop(lambda n: n < end, micro_batch, (step * window,), parallel_iterations=1)
            losses = self._on_replicas(self._finish, step, rate)
        return tf.cast(self._strategy.experimental_local_results(losses)[0], tf.float64)

    def _on_replicas(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._strategy.run(lambda *own: function(*own), arguments)

    def _whole_step(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return self._apply(self._sums_of(batch, step), step, rate)

    def _add_to_sums(self, batch: Batch, count: tf.Tensor) -> None:
        for total, part in zip(self._sums, self._sums_of(batch, count), strict=True):
            total.assign_add(part)

    def _step_from_sums(self, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        loss = self._apply([total.read_value() for total in self._sums], step, rate)
        for total in self._sums:
            total.assign(tf.zeros(total.shape))
        return loss

    def _next(self, batches: Any) -> Any:
        batch, _, positions = next(batches)
        self._reached.assign(self._strategy.experimental_local_results(positions)[0])
        return batch

    def _sums_of(self, batch: Batch, count: tf.Tensor) -> list[tf.Tensor]:
        """The loss, the number of targets and each gradient, summed over one replica's batch."""
        context = tf.distribute.get_replica_context()
        replicas = context.num_replicas_in_sync
        # So the random state is the step, and needs no saving.
        draw = count * replicas + tf.cast(context.replica_id_in_sync_group, tf.int64)
        seed = tf.stack([tf.constant(self._config.trainer.seed, tf.int64), draw])
        sums, state = self._gradients(batch, seed)
        for name, value in (_sum_over_replicas(state) if state else {}).items():
            self._task.variables[name].assign(value / replicas)
        return list(sums)

    def _differentiate(
        self, batch: Batch, seed: tf.Tensor
    ) -> tuple[list[tf.Tensor], Mapping[str, tf.Tensor]]:
        with tf.GradientTape() as tape:
            outputs = task_checks.forward(self._task, batch, True, seed)
            loss = tf.reduce_sum(outputs.losses)
        scale = self._scale.factor.read_value() if self._scale else None
        gradients = tape.gradient(loss, list(self._weights.values()), scale, "zero")
        targets = tf.reduce_sum(tf.cast(outputs.targets, tf.float32))
        return [loss, targets, *map(tf.convert_to_tensor, gradients)], dict(outputs.state)

    def _apply(self, sums: Sequence[tf.Tensor], step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        loss, gradients, norm = self._means(_sum_over_replicas(list(sums)))
        if limit := self._config.task.gradient_clip_norm:
            # Most gradients are under the limit, and are then spared a pass.
            whole = gradients
            gradients = tf.cond(
                norm > limit,
                lambda: {name: each * (limit / norm) for name, each in whole.items()},
                lambda: whole,
            )
        # The kernels write in place, and would first copy a weight that is still being read.
        with tf.control_dependencies([loss]):
            if scale := self._scale:
                is_finite, made = tf.math.is_finite(norm), step - scale.skipped
                tf.cond(
                    is_finite, lambda: self._optimizer.apply(gradients, made, rate), lambda: None
                )
                scale.adjust(is_finite)
            else:
                self._optimizer.apply(gradients, step, rate)
        return loss

    def _penalised_means(self, sums: Sequence[tf.Tensor]) -> tuple[tf.Tensor, Batch, tf.Tensor]:
        """The loss, the gradients and their norm."""
        loss, targets, *totals = sums
        totals = [total / self._scale.factor for total in totals] if self._scale else totals
        share = tf.math.divide_no_nan(1.0, targets)
        decay = self._config.task.losses.l2_weight_decay
        gradients = {name: total * share for name, total in zip(self._weights, totals, strict=True)}
        for name in self._task.penalised if decay else ():
            gradients[name] += decay * self._weights[name]
        norm = tf.linalg.global_norm(list(gradients.values()))
        return loss * share + penalty(self._task, decay), gradients, norm
