"""Updates, and all that happens to a gradient on its way to one."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, distributed
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from . import digests, parameters
from .events import Backward, Before, Clipped, Update, Zeroed
from .patching import wrap
from .recorder import Recorder, stack, users_line

Original = Callable[..., Any]


@dataclass
class _Notes:
    number: int
    made_at: str
    step: int | None = None
    """That of its last update."""
    infinite_from_the_start: set[int] | None = None
    is_scaled: bool = False


class Optimizers:
    def __init__(self, recorder: Recorder) -> None:
        self.is_in_backward = False
        self.models: Any = WeakIdKeyDictionary()
        self._recorder, self._numbers = recorder, itertools.count()
        self._known: Any = WeakIdKeyDictionary()
        self._stepping: list[Optimizer] = []
        """An optimiser inside its `step`, and those that it has called."""
        self._caller: FrameType | None = None
        self._scale: float | None = None
        self._has_updated = False
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        wrap("__init__", self._made, Optimizer)
        wrap("backward", self._backward, torch.autograd)
        wrap("zero_grad", self._zero, Optimizer)
        wrap("zero_grad", self._zero, torch.nn.Module)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            if hasattr(torch.nn.utils, name):
                wrap(name, self._clip, torch.nn.utils, torch.nn.utils.clip_grad)
        wrap("scale", self._scaled, torch.amp.GradScaler)
        wrap("unscale_", self._unscaled, torch.amp.GradScaler)
        wrap("step", self._scaler_step, torch.amp.GradScaler)

    def holding(self, tensors: Iterable[Tensor]) -> list[int]:
        wanted = set(map(id, tensors))
        known = ((notes, map(id, parameters.of(each))) for each, notes in list(self._known.items()))
        return [notes.number for notes, own in known if not wanted.isdisjoint(own)]

    def behind(self, wrapper: Any) -> dict[int, Optimizer]:
        """A framework's wrapper shares the groups of the real optimiser."""
        groups = set(map(id, wrapper.param_groups))
        known = ((n.number, each) for each, n in list(self._known.items()))
        return {n: each for n, each in known if not groups.isdisjoint(map(id, each.param_groups))}

    def _notes(self, optimizer: Optimizer) -> _Notes:
        if optimizer not in self._known:
            self._known[optimizer] = _Notes(next(self._numbers), users_line())
        notes: _Notes = self._known[optimizer]
        return notes

    def _made(self, original: Original, optimizer: Optimizer, /, *rest: Any, **more: Any) -> None:
        original(optimizer, *rest, **more)
        self._notes(optimizer)

    def _gradients(self) -> dict[int, int]:
        found = {}
        with self._recorder.guard():
            found = {n.number: parameters.gradient(each) for each, n in list(self._known.items())}
        return {number: digest for number, digest in found.items() if digest is not None}

    def _backward(self, original: Original, tensors: Any, *rest: Any, **more: Any) -> None:
        if self.is_in_backward:
            original(tensors, *rest, **more)
            return
        before, self.is_in_backward = self._gradients(), True
        try:
            original(tensors, *rest, **more)
        finally:
            self.is_in_backward = False
        changed = [number for number, now in self._gradients().items() if now != before.get(number)]
        with self._recorder.guard():
            is_finite = not parameters.not_finite(digests.tensors_in(tensors))
            self._recorder.record(Backward(is_finite, list(before), changed))

    def _zero(self, original: Original, *arguments: Any, **options: Any) -> None:
        before = self._gradients()
        original(*arguments, **options)
        self._recorder.record(Zeroed(sorted(before.keys() - self._gradients().keys())))

    def _clip(self, original: Original, *arguments: Any, **options: Any) -> Any:
        given = arguments[0] if arguments else options.pop("parameters")
        tensors = [given] if isinstance(given, Tensor) else list(given)
        with self._recorder.guard():
            limit = (
                arguments[1]
                if arguments[1:]
                else options.get("max_norm", options.get("clip_value"))
            )
            touched = self.holding(each for each in tensors if each.grad is not None)
            is_scaled = any(n.is_scaled for n in self._known.values() if n.number in touched)
            self._recorder.record(Clipped(touched, float(limit or 0), is_scaled))
        return original(tensors, *arguments[1:], **options)

    def _scaled(self, original: Original, scaler: Any, /, *rest: Any, **more: Any) -> Any:
        scaled = original(scaler, *rest, **more)
        if scaler.is_enabled():
            self._scale = float(scaler.get_scale())
            for notes in self._known.values():
                notes.is_scaled = self._scale != 1
        return scaled

    def _unscaled(self, original: Original, scaler: Any, optimizer: Any) -> None:
        original(scaler, optimizer)
        unscaled = self.holding(parameters.of(optimizer))
        for notes in self._known.values():
            notes.is_scaled &= notes.number not in unscaled

    def _scaler_step(
        self, original: Original, scaler: Any, optimizer: Any, *rest: Any, **more: Any
    ) -> Any:
        self._has_updated = False
        result = original(scaler, optimizer, *rest, **more)
        if not self._has_updated and not self._stepping:
            for each in list(self.behind(optimizer).values())[:1]:
                self._before_step(each, (), {})
                self._finish(is_skipped=True)
        return result

    def _before_step(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        # The last step may have raised, and the script have gone on.
        if self._stepping and not any(frame is self._caller for frame in stack()):
            self._stepping = []
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return
        self._caller = sys._getframe(1)
        recorder, notes = self._recorder, self._notes(optimizer)
        with recorder.guard():
            own, (recorder.rank, ranks) = parameters.of(optimizer), _rank_and_count()
            if notes.infinite_from_the_start is None:
                notes.infinite_from_the_start = parameters.not_finite(own)
            weights, state = digests.of(digests.sums(own)), self._state(optimizer)
            recorder.record(Before(notes.number, weights, state, recorder.rank, ranks))
        if notes.step == recorder.step or not recorder.step:
            recorder.before_next_step()

    def _after_step(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        # A subclass that calls `super().step()` passes the hooks twice.
        if self._stepping[:1] == [optimizer] and optimizer not in self._stepping[1:]:
            # A fused optimiser is told of an overflow, and skips by itself.
            self._finish(is_skipped=bool(getattr(optimizer, "found_inf", False)))
        elif self._stepping[:1] == [optimizer]:
            self._stepping.pop(self._stepping.index(optimizer, 1))

    def _state(self, optimizer: Optimizer) -> int:
        """With that of an optimiser inside it, as `ZeroRedundancyOptimizer` has."""
        inner = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
        return parameters.state([optimizer, *inner])

    def _finish(self, *, is_skipped: bool) -> None:
        (optimizer, *inner), self._stepping, self._has_updated = self._stepping, [], True
        self._caller = None
        recorder, notes = self._recorder, self._notes(optimizer)
        is_first = notes.step is None
        if notes.step == recorder.step or not recorder.step:
            recorder.step += 1
        notes.step = recorder.step
        with recorder.guard():
            own, models = parameters.of(optimizer), list(self.models.keys())
            called = [self._notes(each).number for each in inner]
            update = Update(
                optimizer=notes.number,
                inner=called,
                rivals=sorted({*self.holding(own)} - {notes.number, *called}),
                made_at=notes.made_at,
                weights=digests.of(digests.sums(own)),
                state=self._state(optimizer),
                shapes=digests.of([tuple(each.shape) for each in own]),
                is_sharded=any(hasattr(each, "device_mesh") for each in own),
                is_finite=parameters.not_finite(own) <= (notes.infinite_from_the_start or set()),
                has_gradient=parameters.gradient(optimizer) is not None,
                is_skipped=is_skipped,
                swaps_weights=hasattr(optimizer, "eval"),
                rates=[_rate(group) for group in optimizer.param_groups],
                scale=self._scale,
                strays=parameters.strays(own, models) if is_first else [],
                orphans=parameters.orphans(models, list(self._known.keys())),
            )
            recorder.record(update)
            recorder.has_diverged |= not update.is_finite


def _rate(group: dict[str, Any]) -> float:
    """1 for an optimiser that finds its own."""
    return 1.0 if group.get("lr") is None else float(group["lr"])


def _rank_and_count() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
