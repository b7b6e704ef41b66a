"""Forward passes of the modules that the script calls itself."""

from __future__ import annotations

import functools
import itertools
import re
import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from . import digests
from .events import Model, Pass, Reached
from .optimizers import Optimizers
from .patching import wrap
from .recorder import Recorder, stack

_IS_EVALUATOR = re.compile(r"(^|_)(eval|val|valid|test|estimate|infer|predict)(uat|at|_|$)").search
_WRAPPERS = {
    "DistributedDataParallel": "replicated",
    "FullyShardedDataParallel": "sharded",
    "FSDPModule": "sharded",
}
Layers = list[tuple[str, nn.Module]]


@functools.cache
def _names_in(kind: Any) -> frozenset[str]:
    """Those that a class's own methods use, apart from its constructor."""
    bases = (base for base in kind.__mro__ if base is not nn.Module)
    methods = (each for base in bases for name, each in vars(base).items() if name != "__init__")
    codes = (getattr(getattr(each, "__wrapped__", each), "__code__", None) for each in methods)
    return frozenset(name for code in codes for name in getattr(code, "co_names", ()))


def _has_modes(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    # Attention and recurrent layers have nothing but dropout to switch.
    if isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)):
        return layer.dropout > 0
    return "training" in _names_in(cast(Any, type(layer)))


def _drops(layer: nn.Module) -> bool:
    names = _names_in(cast(Any, type(layer)))
    if "training" not in names:  # `F.dropout` drops unless it is told the mode.
        return "dropout" in names and not hasattr(layer, "dropout")
    return layer.training and _has_modes(layer) and any("drop" in each.lower() for each in names)


def _statistics(layers: Layers) -> dict[str, int]:
    means = {name: layer._buffers.get("running_mean") for name, layer in layers}
    found = {name: mean for name, mean in means.items() if type(mean) is torch.Tensor}
    return dict(zip(found, digests.sums(found.values())))


def _parallelism(layers: Layers, parameters: list[nn.Parameter]) -> str:
    kinds = {base.__name__ for _, layer in layers for base in type(layer).__mro__}
    is_split = any(
        hasattr(p, "device_mesh") or hasattr(p, "tensor_model_parallel") for p in parameters
    )
    return next((how for name, how in _WRAPPERS.items() if name in kinds), "tensor" * is_split)


class Passes:
    def __init__(self, recorder: Recorder, optimizers: Optimizers) -> None:
        self._recorder, self._optimizers = recorder, optimizers
        self._models: Any = WeakIdKeyDictionary()
        self._numbers, self._thread = itertools.count(), threading.local()
        wrap("__call__", self._call, nn.Module)

    def _call(
        self, original: Callable[..., Any], module: nn.Module, /, *inputs: Any, **named: Any
    ) -> Any:
        # A pass inside a backward pass is the repetition of activation checkpointing.
        if getattr(self._thread, "is_inside", False) or self._optimizers.is_in_backward:
            return original(module, *inputs, **named)
        finish = None
        with self._recorder.guard():
            finish = self._begin(module, [inputs, named])
        self._thread.is_inside = finish is not None
        try:
            outputs = original(module, *inputs, **named)
        finally:
            self._thread.is_inside = False
        if finish:
            with self._recorder.guard():
                finish(outputs)
        return outputs

    def _begin(self, module: nn.Module, inputs: object) -> Callable[[object], None] | None:
        parameters = list(module.parameters())
        is_traced = torch._C._is_tracing() or torch._guards.TracingContext.try_get() is not None
        # DataParallel runs its replicas on threads of their own.
        is_traced |= getattr(module, "_is_replica", False)
        if is_traced or not (parameters or _has_modes(module)):  # A loss, or a transform.
            return None
        layers = [(name or type(module).__name__, each) for name, each in module.named_modules()]
        modal = [(name, layer) for name, layer in layers if _has_modes(layer)]
        codes = [(frame.f_code, frame.f_lineno) for frame in stack()]
        tensors, statistics = digests.tensors_in(inputs), _statistics(layers)
        parts = list(map(digests.of_bytes, tensors))
        event = Pass(
            number=next(self._numbers),
            model=self._number_of(module, [name for name, _ in modal]),
            optimizers=self._optimizers.holding(parameters),
            site=digests.of([(code.co_filename, line) for code, line in codes]),
            evaluators=[code.co_name for code, _ in codes if _IS_EVALUATOR(code.co_name)],
            has_graph=torch.is_grad_enabled(),
            is_checkpointed=any(c.co_filename.endswith("utils/checkpoint.py") for c, _ in codes),
            inputs=digests.of(parts) if parts and None not in parts else None,
            inputs_need_gradients=any(each.requires_grad for each in tensors),
            modes="".join(str(int(layer.training)) for _, layer in modal),
            trainable=sum(each.requires_grad for each in parameters),
            statistics=digests.of(list(statistics.values())),
            random=digests.of_generators(),
            random_after=0,
            dropout="",
            moved_statistics="",
            parallelism=_parallelism(layers, parameters),
        )

        def finish(outputs: object) -> None:
            event.random_after = digests.of_generators()
            if event.has_drawn:
                event.dropout = next((name for name, layer in layers if _drops(layer)), "")
            moved = (n for n, now in _statistics(layers).items() if now != statistics.get(n, now))
            event.moved_statistics = next(moved, "")
            self._recorder.record(event)
            for node in filter(None, (each.grad_fn for each in digests.tensors_in(outputs))):
                node.register_prehook(lambda _: self._recorder.record(Reached(event.number)))

        return finish

    def _number_of(self, module: nn.Module, layers: list[str]) -> int:
        if self._models.get(module, (0, None))[1] != layers:
            self._models[module] = next(self._numbers), layers
            self._optimizers.models[module] = None
            self._recorder.record(Model(*self._models[module]))
        return int(self._models[module][0])
