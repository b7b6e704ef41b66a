import torch

from faults import plant
from faults.ema import PerTensor, fault
from mlconform.contracts.ema.harness.model_tensors import WRAPPERS
from mlconform_reference.ema import ModelEma
from toys.sound import ToyAverage, WithPretendGpu


@fault("EMA-15")
class PutsTheModelInEvalMode(ModelEma):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model.eval(), *args, **kwargs)


@fault("EMA-15")
class ClearsTheGradients(ModelEma):
    def update(self):
        super().update()
        self._model.zero_grad()


@fault("EMA-15", "float32")
class ScalesTheWeightsInPlace(PerTensor):
    def blend_floats(self, average, live, decay):
        average.mul_(decay).add_(live.mul_(1 - decay))


@fault("EMA-15", "half")
class CastsTheModelToFloat32(ModelEma):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model.float(), *args, **kwargs)


@fault("EMA-16", "update")
class AliasesTheBuffersThatItCopies(PerTensor):
    def blend_others(self, average, live, decay):
        average.set_(live)


@fault("EMA-16", "load")
class LoadsIntoTheModelsOwnTensors(ModelEma):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self._model.load_state_dict(state["average"])
        self._average = dict(self._model.state_dict())


@fault("EMA-16", "swap")
class LendsItsTensorsToTheModel(ModelEma):
    def _copy_to_model(self):
        for name, parameter in self._model.named_parameters():
            parameter.data = self._average[name]


@fault("EMA-16", "swap-half")
class TakesTheAverageBackFromTheModel(ModelEma):
    def _copy_to_model(self):
        super()._copy_to_model()
        for name, tensor in self._model.state_dict().items():
            self._average[name].copy_(tensor)


@fault("EMA-17")
class UpdatesWithGradientsOn(PerTensor):
    def blend_floats(self, average, live, decay):
        with torch.enable_grad():
            average.mul_(decay).add_(live, alpha=1 - decay)


@fault("EMA-17")
class ClonesWithoutDetaching(ModelEma):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self._first_weights = [tensor.clone() for tensor in model.parameters()]


@fault("EMA-18", *WRAPPERS, *(f"{wrapper}-later" for wrapper in WRAPPERS))
class PassesOverUnknownNames:
    def average(self, model, schedule):
        class ByName(PerTensor):
            def pairs(self, tensors):
                live = model.module.state_dict()
                return [(mean, live[name]) for name, mean in self._average.items() if name in live]

        self.averager = ByName
        return super().average(model, schedule)


@fault("EMA-19")
class ZipsByPosition(PerTensor):
    def _gather(self):
        return list(self._model.state_dict().values())

    def pairs(self, tensors):
        return list(zip(self._average.values(), tensors, strict=False))

    def average(self):
        return self._average


class BuiltBeforeTheMove(ToyAverage):
    def __init__(self, *args):
        super().__init__(*args)
        self.device = "cpu"


class LoadedOntoTheCpu(ToyAverage):
    def load(self, folder):
        super().load(folder)
        self.device = "cpu"


# No hardware is needed to see that the check reads the placement and acts on it.
for buggy, case in ((BuiltBeforeTheMove, "update"), (LoadedOntoTheCpu, "load")):
    adapter = type("OnTheCpu", (WithPretendGpu,), {"average_class": buggy})
    plant("EMA-31", [case], buggy.__name__, {"pretend-gpu": adapter})
