"""The moving average of one model."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from mlconform_reference.ema.foreach_update import ForeachBlender, Pair
from mlconform_reference.ema.model_tensors import (
    ModelChangedError,
    ModelTensors,
    describe_mismatch,
    shapes,
)
from mlconform_reference.ema.schedules import Decay, checked_count, checked_decay
from mlconform_reference.ema.sharding import local, reshard

STATE_FORMAT = 1

Backend = Literal["foreach", "triton"]


def _blender_of(backend: Backend | None) -> type[ForeachBlender]:
    if backend in (None, "foreach"):
        return ForeachBlender
    if backend != "triton":
        raise ValueError(f"backend must be 'foreach' or 'triton', not {backend!r}")
    if not importlib.util.find_spec("triton"):
        raise ValueError("The backend 'triton' needs: pip install triton")
    from mlconform_reference.ema.triton_update import TritonBlender

    return TritonBlender


@contextmanager
def _untracked() -> Iterator[None]:
    """No autograd, and no inference tensors, which a later update could not write to."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _can_blend(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout == torch.strided


def _average_dtype(tensor: torch.Tensor) -> torch.dtype:
    if not _can_blend(tensor) or tensor.dtype in (torch.float64, torch.complex128):
        return tensor.dtype
    return torch.complex64 if tensor.is_complex() else torch.float32


class ModelEma:
    """Keeps `average = d * average + (1 - d) * weights` for the parameters and buffers of `model`.

    Args:
        model: Wrapped, sharded or neither. The average's names never show a wrapper.
        decay: `d`, or a function from the update's number to `d`, such as `ExponentialRamp`.
        interval: Update on every this many calls. The decay applies per update.
        delay: Skip this many calls first. The first update is then a copy.
        buffers: Whether float buffers are averaged or copied. Other buffers are always copied, and
            so are those of torch's pruning, quantisation and parametrisations.
        device: Where to keep the average. By default each tensor's is beside it, and moves with it.
        backend: "triton" updates on CUDA in one launch per dtype. None chooses, for now "foreach".
    """

    def __init__(
        self,
        model: nn.Module,
        decay: Decay = 0.9999,
        *,
        interval: int = 1,
        delay: int = 0,
        buffers: Literal["average", "copy"] = "average",
        device: torch.device | str | None = None,
        backend: Backend | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if buffers not in ("average", "copy"):
            raise ValueError(f"buffers must be 'average' or 'copy', not {buffers!r}")
        self._decay = decay if callable(decay) else checked_decay(decay)
        self._interval = checked_count(interval, "interval", least=1)
        self._delay = checked_count(delay, "delay", least=0)
        self._copies_buffers = buffers == "copy"
        self._device = None if device is None else torch.device(device)
        self._make_blender = _blender_of(backend)
        self._model = model
        self._tensors = ModelTensors(model)
        if not self._tensors.names:
            raise ValueError(f"{type(model).__name__} has no parameter or buffer to average")
        self._first_names = self._tensors.first_names
        with _untracked():
            self._average = {
                name: self._copy_of(live)
                for name, live in self._tensors.by_name().items()
                if name not in self._first_names
            }
        self._blender: ForeachBlender | None = None
        self._calls = 0
        self._updates = 0
        self._swaps = 0
        self._is_fitted = True

    def _copy_of(self, live: torch.Tensor) -> torch.Tensor:
        return live.detach().to(self._device, _average_dtype(live), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        """The plan's views would come out of a pickle as separate tensors."""
        return vars(self) | {"_blender": None}

    @property
    def updates(self) -> int:
        """How many calls have changed the average."""
        return self._updates

    def update(self) -> None:
        """Call this after each optimiser step."""
        self._refuse_while_swapped("update")
        since_delay = self._calls + 1 - self._delay
        if since_delay > 0 and since_delay % self._interval == 0:
            decay = self._next_decay()
            tensors = self._gather()
            with _untracked():
                self._blender = self._blender or self._plan(tensors)
                self._blender.blend(tensors, decay)
            self._updates += 1
            self._is_fitted = False
        self._calls += 1

    def _next_decay(self) -> float:
        if self._delay and not self._updates:
            return 0.0
        if callable(self._decay):
            number = self._updates + 1
            return checked_decay(self._decay(number), f"the decay of update {number}")
        return self._decay

    def _gather(self) -> list[torch.Tensor]:
        """The live tensors. The model may have been moved, cast, wrapped or reordered."""
        if (tensors := self._tensors.gather()) is not None:
            return tensors
        found = ModelTensors(self._model)
        live = found.by_name()
        problem = self._describe_mismatch(live) or "; ".join(
            f"{name} is no longer tied to {first}"
            for name, first in self._first_names.items()
            if live[name] is not live[first]
        )
        if problem:
            raise ModelChangedError(
                f"The model has changed since its average was made: {problem}. Make a new ModelEma."
            )
        self._tensors, self._blender = found, None
        return list(live.values())

    def _describe_mismatch(self, tensors: Mapping[str, object]) -> str:
        resizable = self._tensors.stock.resizable
        return describe_mismatch(shapes(tensors, resizable), shapes(self._by_name(), resizable))

    def _plan(self, tensors: list[torch.Tensor]) -> ForeachBlender:
        pairs = []
        for position, (name, live) in enumerate(zip(self._tensors.names, tensors, strict=True)):
            if name in self._first_names:
                continue
            if self._average[name].shape != live.shape:
                self._average[name] = self._copy_of(live)
            average = self._average[name] = self._average[name].to(self._device or live.device)
            is_buffer = name in self._tensors.buffer_names
            copied = not _can_blend(average) or (
                is_buffer and (self._copies_buffers or name in self._tensors.stock.copied)
            )
            # A buffer may turn infinite at any time; a parameter that does so has diverged.
            guarded = not copied and (is_buffer or not (_is_finite(average) and _is_finite(live)))
            pairs.append(Pair(average, position, copied, guarded))
        blender = self._make_blender(pairs, tensors)
        self._average |= {self._tensors.names[p.position]: p.average for p in blender.pairs}
        return blender

    def average(self) -> dict[str, torch.Tensor]:
        """The average under the names that the model has without wrappers.

        These are the averager's own tensors, at least float32: the next update may change them.
        Those of sharded tensors are sharded in the same way.
        """
        self._fit_buffers()
        with _untracked():
            layouts = self._tensors.layouts
            whole = {
                n: layouts[n].around(t) if n in layouts else t for n, t in self._average.items()
            }
        return {name: whole[self._first_names.get(name, name)] for name in self._tensors.names}

    def _fit_buffers(self) -> None:
        if not self._is_fitted:
            with _untracked():
                self._tensors.stock.fit_to(self._by_name())
            self._is_fitted = True

    def _by_name(self) -> dict[str, torch.Tensor]:
        return {
            name: self._average[self._first_names.get(name, name)] for name in self._tensors.names
        }

    def write_back(self) -> None:
        """Overwrite the live weights with the average, unless that was never updated."""
        self._refuse_while_swapped("write back")
        self._copy_to_model()

    def _copy_to_model(self) -> None:
        if self._updates:
            self._gather()
            self._fit_buffers()
            _overwrite(self._tensors.by_name(), self._average)

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Within the block the model has the average, unless that was never updated.

        However the block ends, the live weights come back bit for bit. Blocks may nest.
        """
        self._gather()
        live = self._tensors.by_name()
        with _untracked():
            backup = {name: live[name].to(self._device, copy=True) for name in self._average}
        self._swaps += 1
        try:
            with self._tensors.keeping_bindings():
                self._copy_to_model()
                try:
                    yield
                finally:
                    reshard(self._model)
        finally:
            self._swaps -= 1
            # FSDP2's first forward pass may have moved the shards.
            _overwrite(self._tensors.by_name(), backup)

    def _refuse_while_swapped(self, action: str) -> None:
        if self._swaps:
            raise RuntimeError(
                f"Cannot {action} inside swapped(), where the model holds the average. Do it after "
                "the block."
            )

    def state_dict(self) -> dict[str, Any]:
        """Loads with `weights_only=True`. As with a module, the tensors are not copies."""
        counters = {"calls": self._calls, "updates": self._updates}
        return {"format": STATE_FORMAT, **counters, "average": self.average()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the average and its counters, or raise `ValueError` and change nothing."""
        self._refuse_while_swapped("load")
        if not isinstance(state, Mapping) or not isinstance(state.get("average"), Mapping):
            raise ValueError("This is not the result of ModelEma.state_dict(): it has no average")
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"The state has format {state.get('format')!r}, and this version reads format "
                f"{STATE_FORMAT}. If a newer mlconform wrote it, upgrade."
            )
        calls = checked_count(state.get("calls"), "The state's calls", least=0)
        updates = checked_count(state.get("updates"), "The state's updates", least=0)
        parts = dict(state["average"])
        for name, layout in self._tensors.layouts.items():
            if getattr(parts.get(name), "shape", None) == layout.shape:
                parts[name] = local(layout.spread(parts[name]))
        if problem := self._describe_mismatch(parts):
            raise ValueError(f"The state was saved from a different model: {problem}")
        with _untracked():
            for name, average in self._average.items():
                if average.shape == (loaded := parts[name]).shape:
                    average.copy_(loaded)
                else:
                    self._average[name] = loaded.to(average, copy=True)
        self._calls, self._updates, self._blender = calls, updates, None
        self._is_fitted = not updates


def _overwrite(live: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> None:
    with _untracked():
        for name, source in values.items():
            target = live[name]
            if target.shape != source.shape:
                target.resize_(source.shape)  # As a quantisation observer does itself.
            elif target.layout == torch.strided and 0 in target.stride():
                # An expanded tensor refuses writes, except to one copy of what it repeats.
                once = tuple(slice(None if stride else 1) for stride in target.stride())
                target, source = target[once], source[once]
            target.copy_(source)
    # Inside an autocast block, the next forward pass would reuse casts of the old weights.
    torch.clear_autocast_cache()


def _is_finite(tensor: torch.Tensor) -> bool:
    """By its extremes, which takes no temporary of the tensor's size."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if values.numel() == 0 or values.element_size() == 1:  # torch has no max for float8
        return True
    return bool(values.amax().isfinite() & values.amin().isfinite())
