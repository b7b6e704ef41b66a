"""Faults from public bug reports, each planted in the reference."""

import contextlib

from faults.ema import ONE_SCHEDULE, fault
from mlconform_reference.ema import EmaHook, ModelEma


@fault("EMA-21", "scenarios", **ONE_SCHEDULE)
class HasNothingToLoadIntoBeforeTheDelayEnds(EmaHook):
    """hao-ai-lab/FastVideo#1441"""

    def load_state_dict(self, state):
        counters = {"calls": min(state["calls"], self.ema._delay), "updates": 0}
        super().load_state_dict(self.state_dict() | counters if self.ema._delay else state)


@fault("EMA-20", "warm-up", **ONE_SCHEDULE)
class ReloadsWithTheDefaultSettings(ModelEma):
    """huggingface/diffusers#9779"""

    def load_state_dict(self, state):
        super().load_state_dict(state | {"calls": 0, "updates": 0})
        self._decay = 0.9999


@fault("EMA-30", schedules=["constant"])
class NeverUpdatesYetWritesBack(EmaHook):
    """keras-team/keras#18951"""

    def after_step(self, runner):
        pass

    def after_run(self, runner):
        runner.model.module.load_state_dict(self.ema.average())


@fault("EMA-21", "scenarios", schedules=["constant"])
class SwapsBackOnlyWhenTheNextEpochStarts(EmaHook):
    """atomistic-machine-learning/schnetpack#785"""

    def before_run(self, runner):
        super().before_run(runner)
        self.swap = contextlib.ExitStack()

    def around_validation(self, runner):
        self.swap.enter_context(self.ema.swapped())
        return contextlib.nullcontext()

    def before_epoch(self, runner):
        self.swap.close()

    after_run = before_epoch


@fault("EMA-35", **ONE_SCHEDULE)
class SwapsInTheInitialWeights(ModelEma):
    """Lightning-AI/pytorch-lightning#21724"""

    def _copy_to_model(self):
        self._model.load_state_dict(self.average())


@fault("EMA-01", "plateau", schedules=["constant"])
class OverwritesItsDecay(ModelEma):
    """huggingface/diffusers#1864"""

    def update(self):
        super().update()
        self._decay = min(self._decay, 1 - self._decay)


@fault("EMA-33", "scenarios", schedules=["constant"])
@fault("EMA-16", "swap", schedules=["constant"])
class KeepsTheBiasCorrectionOfASwap(ModelEma):
    """PaddlePaddle/Paddle#22090"""

    def _copy_to_model(self):
        super()._copy_to_model()
        for name, _ in self._model.named_parameters():
            self._average[name].div_(1 - self._decay ** (self._updates + 1))
