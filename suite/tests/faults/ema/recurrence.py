from typing import ClassVar

import torch

from faults.ema import PerTensor, fault
from mlconform.contracts.ema import Schedule
from mlconform_reference.ema import ModelEma


@fault("EMA-01")
class SwapsDecayAndMomentum(ModelEma):
    def _next_decay(self):
        return 1 - super()._next_decay()


@fault("EMA-01", "warm-up", "plateau", "generated")
class IgnoresTheDecay:
    def decay(self, nominal):
        return super().decay(0.9999)


@fault("EMA-01", "warm-up", schedules=["ramp"])
class RampCountsFromZero(ModelEma):
    def _next_decay(self):
        return self._decay(self._updates)


@fault("EMA-01", "plateau")
class CapsTheDecay(ModelEma):
    def _next_decay(self):
        return min(super()._next_decay(), 0.999)


@fault("EMA-01", "long-run")
class ResynchronisesEveryThousandSteps(ModelEma):
    def _next_decay(self):
        return 0.0 if self._updates % 1000 == 999 else super()._next_decay()


@fault("EMA-02")
class StartsFromZeros(ModelEma):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        torch._foreach_zero_(list(self._average.values()))


@fault("EMA-02", "first-update")
class CopiesFirstWithoutSayingSo(ModelEma):
    def _next_decay(self):
        return super()._next_decay() if self._updates else 0.0


@fault("EMA-03", "interval", "delay")
class UpdatesOnEveryCall(ModelEma):
    def __init__(self, model, decay, interval, delay):
        super().__init__(model, decay)


@fault("EMA-03", "interval", "delay")
class BlendsBuffersOnSkippedCalls(ModelEma):
    def update(self):
        super().update()
        for name, live in self._model.named_buffers():
            if live.is_floating_point():
                self._average[name].lerp_(live, 0.1)


@fault("EMA-03", "built-in")
class DeclaresAnIntervalThatItIgnores:
    def decay_at(self, call, schedule):
        return super().decay_at(call, Schedule(schedule.decay, interval=2))


@fault("EMA-04")
class LeavesOutTheOneMinusDecay(PerTensor):
    def blend_floats(self, average, live, decay):
        average.mul_(decay).add_(live)


@fault("EMA-04", "approach")
class DropsSmallUpdates(PerTensor):
    def blend_floats(self, average, live, decay):
        step = (live - average) * (1 - decay)
        average.add_(step * (step.abs() > 1e-3))


@fault("EMA-05")
class MultipliesThenAdds(PerTensor):
    def blend_floats(self, average, live, decay):
        average.mul_(decay).add_(live * (1 - decay))


@fault("EMA-06")
class ClampsTheDecay:
    def decay(self, nominal):
        return super().decay(max(0.0, min(1.0, nominal)))


@fault("EMA-32")
class CachesTheAverageOnTheModel(ModelEma):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self._average = vars(model).setdefault("shadow", self._average)


@fault("EMA-32")
class KeepsTheAverageOnTheClass(ModelEma):
    shared: ClassVar = {}

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.shared.clear()
        self.shared.update(self._average)
        self._average = self.shared


@fault("EMA-32", schedules=["ramp"])
class CountsOnTheModel(ModelEma):
    def _next_decay(self):
        self._model.ema_updates = getattr(self._model, "ema_updates", 0) + 1
        return self._decay(self._model.ema_updates)
