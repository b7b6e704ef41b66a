"""The four modes."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from mlconform_reference._atomic_files import atomic_write
from mlconform_reference.trainer import checkpoint_state, checkpoints, task_checks
from mlconform_reference.trainer.bad_records import count_records
from mlconform_reference.trainer.checkpoint_file import Checkpoint
from mlconform_reference.trainer.config_files import to_yaml
from mlconform_reference.trainer.errors import CheckpointError, ConfigError
from mlconform_reference.trainer.evaluation import KNOWN_METRICS, Evaluator
from mlconform_reference.trainer.model_folder import lock_model_folder
from mlconform_reference.trainer.reporting import Reporter
from mlconform_reference.trainer.strategy import build_strategy, is_chief, values_of_all
from mlconform_reference.trainer.task import Experiment, Task
from mlconform_reference.trainer.training import Training

Mode = Literal["train", "eval", "train_and_eval", "continuous_eval"]
MODES: tuple[Mode, ...] = get_args(Mode)

_POLL_SECONDS = 0.5


@dataclass
class Result:
    task: Task
    """Its `variables` hold the weights of `step`."""
    step: int = 0
    losses: dict[int, float] = field(default_factory=dict)
    """By step, the mean training loss since the report before."""
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)
    is_interrupted: bool = False
    """`should_stop` ended the training before its last step."""


def _next_due(step: int, interval: int, per_update: int = 1) -> int:
    """For an interval in batches, the update before the batch that ends it.

    The weights do not change inside a window, so nothing is gained by stopping there.
    """
    intervals = -(-(step + 1) * per_update // interval)
    return intervals * interval // per_update


def run_experiment(
    config: Experiment,
    mode: Mode,
    model_dir: str | os.PathLike[str],
    *,
    progress: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> Result:
    """Train until `trainer.train_steps` from the newest checkpoint, evaluate it, or both.

    Training asks `should_stop` after each loop. If any worker says so, it saves and returns.
    """
    if mode not in MODES:
        raise ConfigError(f"The mode is {mode!r}. Choose from {', '.join(MODES)}.")
    if not os.fspath(model_dir) or "://" in os.fspath(model_dir):
        raise ConfigError(f"model_dir is {model_dir!r}. Give a local or mounted folder.")
    with ExitStack() as resources:
        run = _Run(config, Path(model_dir).expanduser(), resources, progress)
        if mode == "eval":
            run.evaluate_newest()
        elif mode == "continuous_eval":
            run.evaluate_continuously()
        else:
            run.train(should_stop, evaluating=mode == "train_and_eval")
        return run.result


class _Run:
    def __init__(self, config: Experiment, folder: Path, resources: ExitStack, shown: bool) -> None:
        self._config = config
        self._folder = folder
        self._resources = resources
        self._strategy = build_strategy(config.runtime)
        self._is_chief = is_chief(self._strategy)
        self._task = task_checks.build_task(config, self._strategy)
        reporter = Reporter(folder if self._is_chief else None, shown=shown)
        self._reporter = resources.enter_context(reporter)
        self._best: checkpoints.Best | None = None
        self.result = Result(self._task)

    def train(self, should_stop: Callable[[], bool], *, evaluating: bool) -> None:
        trainer, result = self._config.trainer, self.result
        training = Training(self._config, self._task, self._strategy)
        self._resources.callback(training.release_input)
        evaluator = self._evaluator() if evaluating else None
        resumed = self._resume(training)
        saver = checkpoints.Saver(
            self._folder, trainer.max_to_keep, in_background=trainer.async_checkpointing
        )
        self._resources.enter_context(closing(saver))
        last = self._last_step

        def due(interval: int, per_update: int = 1) -> bool:
            is_on_it = _next_due(result.step - 1, interval, per_update) == result.step
            return is_on_it or result.step >= last

        def capture() -> Checkpoint:
            return checkpoint_state.capture(result.step, self._config, self._task, training)

        in_batches = trainer.validation_interval_unit == "batches"
        validation = trainer.validation_interval, trainer.accumulation_steps if in_batches else 1
        intervals = [(trainer.summary_interval, 1), (trainer.checkpoint_interval, 1)]
        if evaluator:
            self._open_best(evaluator)
            intervals.append(validation)
            # A kill may have come between that step's save and its evaluation.
            if resumed and due(*validation):
                self._evaluate(evaluator, capture)
        reported, total, seconds = result.step, 0.0, 0.0
        while result.step < last:
            self._reporter.advance("steps", result.step, last)
            stops = (_next_due(result.step, *interval) for interval in intervals)
            stop = min(result.step + trainer.steps_per_loop, last, *stops)
            started = time.perf_counter()
            total += training.run(result.step, stop)
            seconds += time.perf_counter() - started
            result.step = stop
            stopping = 1 in values_of_all(self._strategy, int(should_stop()))
            if (stopping or due(trainer.checkpoint_interval)) and self._is_chief:
                saver.save(capture())
            if due(trainer.summary_interval):
                self._report(total / (stop - reported), (stop - reported) / seconds)
                reported, total, seconds = stop, 0.0, 0.0
            if stopping:
                break
            if evaluator and due(*validation):
                self._evaluate(evaluator, capture)
        saver.wait()
        result.is_interrupted = result.step < last
        # No worker leaves the cluster while another still needs it.
        values_of_all(self._strategy, result.step)

    @functools.cached_property
    def _last_step(self) -> int:
        trainer = self._config.trainer
        if not trainer.train_epochs:
            return trainer.train_steps
        records = trainer.train_epochs * count_records(self._task.source("train_data"))
        per_update = self._config.task.train_data.global_batch_size * trainer.accumulation_steps
        if records < per_update:
            raise ConfigError(
                f"trainer.train_epochs gives {records} record(s), and one update takes "
                f"{per_update}. Raise it, or lower the batch size."
            )
        return records // per_update

    def evaluate_newest(self) -> None:
        evaluator = self._evaluator()
        if not self._evaluate_if_new(evaluator, keeping_best=False):
            raise CheckpointError(f"There is no checkpoint to evaluate in {self._folder}.")

    def evaluate_continuously(self) -> None:
        trainer = self._config.trainer
        if self._config.runtime.distribution_strategy == "multi_worker_mirrored":
            raise ConfigError(
                "continuous_eval runs on one worker. Set runtime.distribution_strategy to "
                "mirrored or one_device for it."
            )
        evaluator = self._evaluator()
        seen, since = None, time.monotonic()
        while not (self.result.evaluations and self.result.step >= self._last_step):
            if (files := self._files()) != seen:
                seen = files
                if self._evaluate_if_new(evaluator, keeping_best=True):
                    since = time.monotonic()
            elif time.monotonic() - since < trainer.continuous_eval_timeout:
                time.sleep(_POLL_SECONDS)
            else:
                late = f"within {trainer.continuous_eval_timeout:g} s in {self._folder}"
                if not self.result.evaluations:
                    raise CheckpointError(f"No checkpoint appeared {late}.")
                self._reporter.say(f"No further checkpoint appeared {late}.")
                return

    def _files(self) -> set[tuple[str, int]]:
        """With inodes, since a whole file may take the place of a damaged one."""
        if not self._folder.is_dir():
            return set()
        entries = os.scandir(self._folder)
        return {(entry.name, entry.inode()) for entry in entries if entry.name.startswith("ckpt-")}

    def _evaluate_if_new(self, evaluator: Evaluator, *, keeping_best: bool) -> bool:
        checkpoint, _ = self._newest()
        if checkpoint is None or checkpoint.step in self.result.evaluations:
            return False
        checkpoint_state.restore(checkpoint, self._folder, self._config, self._task, None)
        self.result.step = checkpoint.step
        # A checkpoint with metrics is a best one, whose folder needs no best of its own.
        if keeping_best and not checkpoint.metrics:
            self._open_best(evaluator)
        self._evaluate(evaluator, lambda: checkpoint)
        return True

    def _newest(self) -> tuple[Checkpoint | None, list[Path]]:
        checkpoint, damaged = checkpoints.read_newest(self._folder)
        if len(values_of_all(self._strategy, checkpoint.step if checkpoint else -1)) > 1:
            raise CheckpointError(
                f"The workers see different checkpoints in {self._folder}. Put model_dir on a file "
                "system that all of them share."
            )
        return checkpoint, damaged

    def _resume(self, training: Training) -> bool:
        if self._is_chief:
            self._resources.enter_context(lock_model_folder(self._folder))
        checkpoint, damaged = self._newest()
        if checkpoint:
            checkpoint_state.restore(checkpoint, self._folder, self._config, self._task, training)
            self.result.step = checkpoint.step
            self._reporter.say(f"Resumed from step {checkpoint.step}.")
        if self._is_chief:
            checkpoints.set_aside(damaged)
        # Only now, so that a refused or idle run leaves the record of the real one.
        if self._is_chief and self.result.step < self._last_step:
            path = self._folder / "params.yaml"
            try:
                with atomic_write(path) as file:
                    file.write(to_yaml(self._config))
            except OSError as error:
                raise CheckpointError(f"Cannot write {path}: {error.strerror}.") from None
        return checkpoint is not None

    def _evaluator(self) -> Evaluator:
        trainer = self._config.trainer
        if trainer.best_checkpoint_eval_metric not in ("", *KNOWN_METRICS):
            raise ConfigError(
                f"trainer.best_checkpoint_eval_metric is {trainer.best_checkpoint_eval_metric!r}. "
                f"Choose from {', '.join(KNOWN_METRICS)}."
            )
        subdir = trainer.best_checkpoint_export_subdir
        if subdir and (self._folder / subdir).resolve() == self._folder.resolve():
            raise ConfigError("trainer.best_checkpoint_export_subdir must not be model_dir itself.")
        return Evaluator(self._config, self._task, self._strategy)

    def _open_best(self, evaluator: Evaluator) -> None:
        trainer = self._config.trainer
        if trainer.best_checkpoint_eval_metric and self._is_chief and not self._best:
            folder = self._folder / trainer.best_checkpoint_export_subdir
            self._resources.enter_context(lock_model_folder(folder))
            metric, better = (
                trainer.best_checkpoint_eval_metric,
                trainer.best_checkpoint_metric_comp,
            )
            higher = better == "higher" if better else not metric.endswith("loss")
            self._best = checkpoints.Best(folder, metric, evaluator.conditions, higher=higher)

    def _evaluate(self, evaluator: Evaluator, checkpoint: Callable[[], Checkpoint]) -> None:
        metrics = evaluator.run(lambda count: self._reporter.advance("evaluated", count))
        self.result.evaluations[self.result.step] = metrics
        self._reporter.scalars("validation", self.result.step, metrics)
        if self._best and self._best.is_beaten_by(metrics):
            self._best.replace(checkpoint(), metrics)

    def _report(self, loss: float, speed: float) -> None:
        step = self.result.step
        self.result.losses[step] = loss
        rate = float(self._config.trainer.optimizer_config.rate_at(step - 1))
        values = {"loss": loss, "learning_rate": rate, "steps_per_second": speed}
        self._reporter.scalars("train", step, values)
