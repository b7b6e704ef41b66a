"""Faults that show only where two features meet, or when something is done twice."""

import contextlib

import torch

from faults.ema import ONE_SCHEDULE, PerTensor, fault
from faults.ema.loop import OnEveryBatch
from faults.ema.swap import Exchanges
from mlconform_reference.ema import EmaHook, ModelEma


@fault("EMA-33", "scenarios", **ONE_SCHEDULE)
class CountsInFloat32(ModelEma):
    def update(self):
        super().update()
        self._calls = int(torch.tensor(self._calls, dtype=torch.float32))


@fault("EMA-33", "scenarios", **ONE_SCHEDULE)
class WalksTheStateDictInHalfPrecision(PerTensor):
    def pairs(self, tensors):
        if any(tensor.element_size() == 2 for tensor in tensors):
            return list(zip(self.average().values(), tensors, strict=True))
        return super().pairs(tensors)


@fault("EMA-33", "scenarios", **ONE_SCHEDULE)
class SavesThroughTheModel(ModelEma):
    def state_dict(self):
        self._copy_to_model()
        return super().state_dict()


@fault("EMA-33", "scenarios", **ONE_SCHEDULE)
class SwapsBackOnlyOnceStarted(Exchanges):
    @contextlib.contextmanager
    def swapped(self):
        self.toggle()
        yield
        if self._updates:
            self.toggle()


@fault("EMA-33", "loop-scenarios", **ONE_SCHEDULE)
class CountsTheDelayInBatches(EmaHook):
    batches = 0

    def after_batch(self, runner):
        self.batches += 1
        if self.batches == self.ema._delay:
            self.ema._calls = self.batches


@fault("EMA-33", "loop-scenarios", **ONE_SCHEDULE)
class NeverSwapsBackAfterValidation(EmaHook):
    def around_validation(self, runner):
        self.ema.write_back()
        return contextlib.nullcontext()


@fault("EMA-28", "scenarios", schedules=["constant"])
class CountsSkippedStepsTowardsTheInterval(OnEveryBatch):
    steps = 0

    def after_batch(self, runner):
        if runner.step > self.steps:
            self.ema.update()
        else:
            self.ema._calls += 1
        self.steps = runner.step


@fault("EMA-20", "scenarios", **ONE_SCHEDULE)
class NeverTurnsItsCountersBack(ModelEma):
    def load_state_dict(self, state):
        later = {name: max(state[name], self.state_dict()[name]) for name in ("calls", "updates")}
        super().load_state_dict(state | later)


@fault("EMA-20", "scenarios", **ONE_SCHEDULE)
class SavesItsCountersLikeTheWeights(ModelEma):
    def state_dict(self):
        dtype = next(self._model.parameters()).dtype
        calls = torch.tensor(self._calls, dtype=dtype).nan_to_num()
        return super().state_dict() | {"calls": int(calls)}


@fault("EMA-20", "scenarios", **ONE_SCHEDULE)
class SwapsOnlyOnceUpdatedSinceTheLoad(ModelEma):
    is_active = False

    def update(self):
        super().update()
        self.is_active = True

    def swapped(self):
        return super().swapped() if self.is_active else contextlib.nullcontext()


@fault("EMA-21", "scenarios", **ONE_SCHEDULE)
class SavesTheCallsSinceItsOwnStart(EmaHook):
    calls_before = 0

    def state_dict(self):
        state = super().state_dict()
        return state | {"calls": state["calls"] - self.calls_before}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls_before = state["calls"]


@fault("EMA-21", "scenarios", schedules=["constant"])
class TakesAnyResumeToBePastTheDelay(EmaHook):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"updates": max(state["updates"], 1)})
