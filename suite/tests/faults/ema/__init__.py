"""Bugs in subclasses of the reference's averager, hook or adapter."""

import torch

from faults import plant
from mlconform.targets.reference.ema import ReferenceEma
from mlconform_reference.ema import EmaHook, ModelEma


class ConstantEma(ReferenceEma):
    def decay(self, nominal):
        return nominal

    def declared_decay(self, nominal, update):
        return nominal


# Early in a ramp the average is almost the live weights, which hides much. So try both.
SCHEDULES = {"ramp": ReferenceEma, "constant": ConstantEma}
# For a fault that no schedule can hide, the ramp is enough.
ONE_SCHEDULE = {"schedules": ["ramp"]}


def fault(requirement, *cases, schedules=tuple(SCHEDULES), **declarations):
    """Plant an averager, a hook, or a mixin for the adapter."""

    def register(buggy):
        mixins, parts = (), declarations
        if issubclass(buggy, ModelEma):
            parts = parts | {"averager": buggy}
        elif issubclass(buggy, EmaHook):
            parts = parts | {"ema_hook": buggy}
        else:
            mixins = (buggy,)
        adapters = {name: type(name, (*mixins, SCHEDULES[name]), parts) for name in schedules}
        plant(requirement, cases, buggy.__name__, adapters)
        return buggy

    return register


class PerTensor(ModelEma):
    """A correct averager with the usual loop, for a fault to override one step of."""

    def _plan(self, tensors):
        return self

    def pairs(self, tensors):
        live = dict(zip(self._tensors.names, tensors, strict=True))
        return [(average, live[name]) for name, average in self._average.items()]

    def blend(self, tensors, decay):
        for average, live in self.pairs(tensors):
            if self.is_float(average):
                self.blend_floats(average, live.to(average.dtype), decay)
            else:
                self.blend_others(average, live, decay)

    def is_float(self, tensor):
        return tensor.is_floating_point() or tensor.is_complex()

    def blend_floats(self, average, live, decay):
        average.copy_(torch.where(live.isfinite(), average.lerp(live, 1 - decay), live))

    def blend_others(self, average, live, decay):
        average.copy_(live)
