"""Averages whose tensors are right, and whose model is not."""

import contextlib
import copy

from faults.ema import ONE_SCHEDULE, ConstantEma, fault
from mlconform.targets.reference.ema import ReferenceAverage
from mlconform_reference.ema import ModelEma


class AverageWithACopy(ReferenceAverage):
    """Sound. It runs the average in a copy of the model."""

    def __init__(self, ema, schedule):
        super().__init__(ema, schedule)
        self.copy = self.copy_of(ema._model)

    def copy_of(self, model):
        return copy.deepcopy(model).eval()

    def forward(self, inputs):
        self.copy.load_state_dict(self.tensors())
        return self.copy(inputs)


class WithACopy:
    capabilities = ConstantEma.capabilities | {"averaged_model"}
    average_class = AverageWithACopy

    def average(self, model, schedule):
        return self.average_class(super().average(model, schedule).ema, schedule)


@fault("EMA-38", "averaged_model-mixed", **ONE_SCHEDULE)
class LeavesItsCopyInTrainingMode(WithACopy):
    class average_class(AverageWithACopy):  # noqa: N801
        def copy_of(self, model):
            return copy.deepcopy(model)


@fault("EMA-38", "averaged_model-mixed", **ONE_SCHEDULE)
class FillsOnlyTheStateDictOfAnEmptyCopy(WithACopy):
    class average_class(AverageWithACopy):  # noqa: N801
        def copy_of(self, model):
            empty = super().copy_of(model)
            for buffer in empty.buffers():
                buffer.zero_()
            return empty


@fault("EMA-38", "averaged_model-weight_norm", "averaged_model-spectral_norm_hook", **ONE_SCHEDULE)
class RefreshesItsCopyOnlyOnce(WithACopy):
    class average_class(AverageWithACopy):  # noqa: N801
        is_fresh = False

        def forward(self, inputs):
            was_fresh, self.is_fresh = self.is_fresh, True
            return self.copy(inputs) if was_fresh else super().forward(inputs)


@fault("EMA-38", "swap-mixed", **ONE_SCHEDULE)
class SwapsOnlyTheParameters(ModelEma):
    def _copy_to_model(self):
        for name, parameter in self._model.named_parameters():
            parameter.data.copy_(self._average[name])


@fault("EMA-38", "swap-weight_norm", "swap-spectral_norm_hook", **ONE_SCHEDULE)
class SwapsEachLayersWeightAndBias(ModelEma):
    @contextlib.contextmanager
    def swapped(self):
        live = {name: each.clone() for name, each in self._model.state_dict().items()}
        plain = {n: t for n, t in self.average().items() if n.endswith((".weight", ".bias"))}
        self._model.load_state_dict(plain, strict=False)
        yield
        self._model.load_state_dict(live)


@fault("EMA-39")
class AveragesTheSingularVectors(ModelEma):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._tensors.stock.copied.clear()

    def _fit_buffers(self):
        pass
