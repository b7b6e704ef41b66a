"""Backward passes and optimiser steps."""

import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch

from mlconform_reference.ema.gradients import Gradients
from mlconform_reference.ema.hook import Hook, Priority
from mlconform_reference.ema.ranks import Purpose
from mlconform_reference.ema.runner import Runner
from mlconform_reference.ema.schedules import checked_count
from mlconform_reference.ema.sharding import fsdp_modules


class OptimizerHook(Hook):
    """Steps on the mean gradient of every `accumulate` batches, and of an epoch's last few.

    Args:
        max_norm: Clip the gradients' global norm to this.
        scheduler: Advanced once per step taken.
        scaler: For float16. Steps whose gradients overflow are skipped.
        skip_nonfinite: Skip a step with non-finite gradients, with a warning. Otherwise it raises
            `FloatingPointError`. Either way the parameters stay finite; a buffer that the
            forward pass has already written to may not.
        defer_sync: Under DDP, reduce the gradients once per step, if the data has a length.
    """

    priority = Priority.OPTIMIZER
    steps_optimizer = True

    def __init__(
        self,
        *,
        accumulate: int = 1,
        max_norm: float | None = None,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        scaler: torch.amp.GradScaler | None = None,
        skip_nonfinite: bool = False,
        defer_sync: bool = False,
    ) -> None:
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, not {max_norm!r}")
        self._accumulate = checked_count(accumulate, "accumulate", least=1)
        self._max_norm = max_norm
        self._scheduler = scheduler
        self._scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self._skip_nonfinite = skip_nonfinite
        self._defer_sync = defer_sync
        self._is_deferred = False
        self._window: list[tuple[torch.Tensor, torch.Tensor | float]] = []

    def before_run(self, runner: Runner) -> None:
        for module in fsdp_modules(runner.model):
            # Otherwise ranks that leave different parameters unused reduce different tensors.
            if reduce_unused := getattr(module, "set_reduce_scatter_unused_params", None):
                reduce_unused(True, recurse=False)

    def before_epoch(self, runner: Runner) -> None:
        runner.optimizer.zero_grad()
        self._window.clear()

    def around_batch(self, runner: Runner) -> AbstractContextManager[object]:
        goes_on = len(self._window) + 1 < self._accumulate and runner.is_last_batch is False
        is_ddp = isinstance(runner.model, torch.nn.parallel.DistributedDataParallel)
        self._is_deferred = self._defer_sync and goes_on and is_ddp
        return cast(Any, runner.model).no_sync() if self._is_deferred else nullcontext()

    def after_batch(self, runner: Runner) -> None:
        # The mean over the window is taken later, when the targets of all ranks are known.
        self._scaler.scale(runner.loss * (runner.targets / self._accumulate)).backward()
        self._window.append((runner.loss.detach(), runner.targets))
        if len(self._window) == self._accumulate:
            self._end_window(runner)

    def after_last_batch(self, runner: Runner) -> None:
        if self._window and self._is_deferred:
            raise ValueError(
                "The epoch had fewer batches than the length of the data says, so its last "
                "gradients were not reduced. Correct that length, or pass defer_sync=False."
            )
        self._end_window(runner)

    def _end_window(self, runner: Runner) -> None:
        if self._window:
            self._step(runner)
            runner.optimizer.zero_grad()
            self._window.clear()

    def _step(self, runner: Runner) -> None:
        ranks = runner.ranks
        parameters = (p for group in runner.optimizer.param_groups for p in group["params"])
        gradients = Gradients(parameters, ranks.count)
        gradients.multiply(1 / self._scaler.get_scale())
        losses, targets, are_finite, squares = ranks.meet(
            Purpose.STEP,
            sum(float(loss) * float(count) for loss, count in self._window),
            sum(float(count) for _, count in self._window),
            gradients.are_finite(),
            gradients.share_of_the_squared_norm() if self._max_norm else 0,
        )
        runner.step_loss = sum(losses) / sum(targets) if any(targets) else math.nan
        is_finite = all(are_finite) and math.isfinite(sum(squares))
        self._adjust_scale(is_finite, runner.loss.device)
        if not is_finite:
            self._report_nonfinite(runner)
            return
        # The reduction has taken the mean over the ranks.
        factor = self._accumulate * ranks.count / (sum(targets) or 1)
        if self._max_norm and (norm := factor * math.sqrt(sum(squares))) > self._max_norm:
            factor *= self._max_norm / norm
        gradients.multiply(factor)
        runner.optimizer.step()
        if self._scheduler:
            self._scheduler.step()
        runner.count_step()

    def _adjust_scale(self, is_finite: bool, device: torch.device) -> None:
        """The scaler is shown a stand-in, since it would judge by this rank's shards alone."""
        if self._scaler.is_enabled():
            stand_in = torch.zeros((), device=device, requires_grad=True)
            stand_in.grad = torch.full((), 0.0 if is_finite else math.inf, device=device)
            self._scaler.unscale_(torch.optim.SGD([stand_in]))
            self._scaler.update()

    def _report_nonfinite(self, runner: Runner) -> None:
        message = (
            f"The gradients of step {runner.step + 1}, in epoch {runner.epoch + 1}, are not finite"
        )
        if self._scaler.is_enabled():
            return  # Overflow is how a scaler finds its scale.
        if not self._skip_nonfinite:
            raise FloatingPointError(f"{message}. To skip such steps, pass skip_nonfinite=True.")
        warnings.warn(f"{message}. The step is skipped.", RuntimeWarning, stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else None
        return {"scheduler": scheduler, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state["scheduler"] is None) != (self._scheduler is None):
            raise ValueError(
                "Only one of the checkpoint and this run has a scheduler. Give the OptimizerHook "
                "a scheduler if the saved run had one, and otherwise none."
            )
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
