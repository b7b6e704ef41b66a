"""Find a model's tensors by name, cheaply enough to do so on every step.

This reads `nn.Module`'s three dictionaries directly: `state_dict()` on a model of many small
tensors takes longer than averaging them.
"""

import operator
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import TensorGuards

from mlconform_reference.ema import sharding
from mlconform_reference.ema.unaveraged_buffers import UnaveragedBuffers

_shape = operator.attrgetter("shape")
_dtype = operator.attrgetter("dtype")
_device = operator.attrgetter("device")


class ModelChangedError(RuntimeError):
    """The model no longer has the tensors that its average was made for."""


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any DataParallel, DDP, `torch.compile` and checkpointing wrappers."""
    if not isinstance(module._modules, dict):
        raise TypeError(f"{type(module).__name__} is not supported. Use the unscripted module.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))
    return module if inner is None else unwrapped(inner)


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = unwrapped(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def describe_mismatch(found: Mapping[str, object], expected: Mapping[str, object]) -> str:
    """The differences between two mappings of names to shapes. Empty if there is none."""
    problems = [f"{name} is missing" for name in expected if name not in found]
    problems += [f"{name} is unexpected" for name in found if name not in expected]
    problems += [
        f"{name} is {found[name]}, not {value}"
        for name, value in expected.items()
        if found.get(name, value) != value
    ]
    return "; ".join(problems[:5]) + (f"; and {len(problems) - 5} more" if problems[5:] else "")


def shapes(tensors: Mapping[str, object], resizable: Collection[str] = ()) -> dict[str, object]:
    return {
        name: tuple(value.shape)
        if isinstance(value, torch.Tensor) and name not in resizable
        else type(value).__name__
        for name, value in tensors.items()
    }


def describe_misfit(state: Mapping[str, object], model: nn.Module) -> str:
    """Why `model.load_state_dict(state)` would fail. Empty if it would not."""
    modules = model.named_modules(remove_duplicate=False)
    resizable = UnaveragedBuffers(
        (name and f"{name}.", module) for name, module in modules
    ).resizable
    return describe_mismatch(shapes(state, resizable), shapes(model.state_dict(), resizable))


class ModelTensors:
    """The places where a model keeps its parameters and persistent buffers."""

    def __init__(self, model: nn.Module) -> None:
        self.names: list[str] = []
        self.buffer_names: set[str] = set()
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._empty_slots: list[tuple[dict[str, Any], str]] = []
        modules = list(_walk(model))
        sharding.refuse_unsupported(model)
        sharding.reshard(model)
        self.stock = UnaveragedBuffers(modules)
        self._hooked = [module for _, module in modules if module._forward_pre_hooks]
        for prefix, module in modules:
            for holder in (module._parameters, module._buffers):
                for key, tensor in holder.items():
                    if tensor is None:
                        self._empty_slots.append((holder, key))
                    elif key not in module._non_persistent_buffers_set:
                        self.names.append(prefix + key)
                        self._holders.append(holder)
                        self._keys.append(key)
                        if holder is module._buffers:
                            self.buffer_names.add(prefix + key)

        self._children_holders = [module._modules for _, module in modules if module._modules]
        self._children = self._current_children()
        self._dictionaries = [
            holder for _, m in modules for holder in (m._parameters, m._buffers, m._modules)
        ]
        self._sizes = list(map(len, self._dictionaries))

        tensors = self._current_tensors()
        for name, tensor in zip(self.names, tensors, strict=True):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(
                    f"{name} has no values yet. Materialise the model, or run a lazy module once, "
                    "before averaging it."
                )
        self._sharded = [place for place, each in enumerate(tensors) if sharding.is_sharded(each)]
        self.layouts = {self.names[p]: sharding.Layout.of(tensors[p]) for p in self._sharded}
        """Of the tensors that are sharded."""
        self.stock.refuse_sharded(self.layouts)
        self._forms = self._forms_of(self._own_parts(list(tensors)))
        self._guard: Any = None
        first_positions: dict[int, int] = {}
        firsts = [first_positions.setdefault(id(t), position) for position, t in enumerate(tensors)]
        self._ties = [(later, first) for later, first in enumerate(firsts) if later != first]
        self.first_names = {self.names[later]: self.names[first] for later, first in self._ties}
        """For each further name of a tied tensor, its first name."""

    def _current_tensors(self) -> list[torch.Tensor]:
        return list(map(operator.getitem, self._holders, self._keys))

    def _own_parts(self, tensors: list[Any]) -> list[torch.Tensor]:
        for place in self._sharded:
            tensors[place] = tensors[place]._local_tensor
        return tensors

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_guard": None}

    def _current_children(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._children_holders)))

    @staticmethod
    def _forms_of(tensors: list[torch.Tensor]) -> list[list[object]]:
        return [list(map(form, tensors)) for form in (type, _shape, _dtype, _device)]

    def gather(self) -> list[torch.Tensor] | None:
        """This rank's parts in the order of `names`, or None if the model may have changed."""
        try:
            tensors = self._current_tensors()
            unchanged = (
                list(map(len, self._dictionaries)) == self._sizes
                and self._current_children() == self._children
                and all(holder[key] is None for holder, key in self._empty_slots)
                and all(tensors[later] is tensors[first] for later, first in self._ties)
                and self._have_their_forms(tensors := self._own_parts(tensors))
            )
        except (KeyError, AttributeError):
            return None
        return tensors if unchanged else None

    def _have_their_forms(self, tensors: list[torch.Tensor]) -> bool:
        """The guard of `torch.compile` checks this and more in C++, in a tenth of the time."""
        if self._guard and self._guard.check(*tensors):
            return True
        if self._forms_of(tensors) != self._forms:
            return False
        is_plain = set(self._forms[0]) <= {torch.Tensor, nn.Parameter}
        if is_plain and all(each.layout == torch.strided for each in tensors):
            self._guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return True

    def by_name(self) -> dict[str, torch.Tensor]:
        """This rank's parts."""
        return dict(zip(self.names, map(sharding.local, self._current_tensors()), strict=True))

    @contextmanager
    def keeping_bindings(self) -> Iterator[None]:
        """Undo any rebinding in the block, such as of the `weight` that a pruning hook makes."""
        bindings = list(zip(self._holders, self._keys, self._current_tensors(), strict=True))
        for holder in map(vars, self._hooked):
            bindings += [(holder, k, v) for k, v in holder.items() if isinstance(v, torch.Tensor)]
        try:
            yield
        finally:
            for holder, key, tensor in bindings:
                holder[key] = tensor
