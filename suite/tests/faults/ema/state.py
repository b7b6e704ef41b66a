import contextlib

from faults.ema import ONE_SCHEDULE, fault
from mlconform.contracts.ema import Conventions
from mlconform.targets.reference.ema import ReferenceAverage
from mlconform_reference.ema import ModelEma


@fault("EMA-20", "warm-up", "interval", "delay", schedules=["ramp"])
@fault("EMA-20", "interval", "delay", schedules=["constant"])
class SavesNoCounters(ModelEma):
    def state_dict(self):
        return super().state_dict() | {"calls": 0, "updates": 0}


@fault(
    "EMA-20",
    *("warm-up", "interval", "delay", "before-the-first-call", "plateau", "stochastic"),
    conventions=Conventions(
        float_buffers="averaged", other_buffers="copied", rounding="stochastic"
    ),
)
class LoadsOnlyTheCounters(ModelEma):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"average": self.average()})


@fault("EMA-20", "warm-up", "plateau")
class CopiesAgainAfterALoad(ModelEma):
    is_fresh = False

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.is_fresh = True

    def _next_decay(self):
        was_fresh, self.is_fresh = self.is_fresh, False
        return 0.0 if was_fresh else super()._next_decay()


@fault("EMA-22", "bfloat16", "float16")
class SavesInTheModelsDtype(ModelEma):
    def state_dict(self):
        live = self._model.state_dict()
        average = {name: mean.to(live[name].dtype) for name, mean in self.average().items()}
        return super().state_dict() | {"average": average}


@fault("EMA-22", "bfloat16", "float16")
class HidesItsPrecisionAndLosesIt(SavesInTheModelsDtype):
    def average(self):
        live = self._model.state_dict()
        return {name: mean.to(live[name].dtype) for name, mean in super().average().items()}


@fault("EMA-22", "float32", "float64")
class HalvesTheCheckpoint(ModelEma):
    def state_dict(self):
        average = {name: mean.half() for name, mean in self.average().items()}
        return super().state_dict() | {"average": average}


@fault("EMA-23")
class LoadsWhateverFits(ModelEma):
    def load_state_dict(self, state):
        for name in self._average.keys() & state["average"].keys():
            self._average[name].copy_(state["average"][name])


@fault("EMA-23")
class CopiesBeforeItChecks(LoadsWhateverFits):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        ModelEma.load_state_dict(self, state)


@fault("EMA-23", schedules=["ramp"])
class TakesTheCounterBeforeItChecks(ModelEma):
    def load_state_dict(self, state):
        self._updates = state["updates"]
        super().load_state_dict(state)


@fault("EMA-18", "data_parallel-load", "compile-load", **ONE_SCHEDULE)
class StoresTheWrappersNames(LoadsWhateverFits):
    def stored_names(self):
        return dict(zip(self._model.state_dict(), self._average, strict=True))

    def state_dict(self):
        average = {stored: self._average[name] for stored, name in self.stored_names().items()}
        return {"average": average}

    def load_state_dict(self, state):
        names = self.stored_names()
        known = {names[name]: mean for name, mean in state["average"].items() if name in names}
        super().load_state_dict({"average": known})


@fault("EMA-37", **ONE_SCHEDULE)
class StartsAfreshIfTheLoadFails:
    def average(self, model, schedule):
        class Forgiving(ReferenceAverage):
            def load(self, folder):
                with contextlib.suppress(OSError, RuntimeError):
                    super().load(folder)

        return Forgiving(super().average(model, schedule).ema, schedule)
