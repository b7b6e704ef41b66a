"""diffusers' `EMAModel`, saved and loaded as in its example scripts."""

from pathlib import Path

import safetensors.torch  # noqa: F401 (some releases of diffusers use it without importing it)
import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.modeling_utils import ModelMixin
from diffusers.training_utils import EMAModel

from mlconform.contracts.ema import Schedule
from mlconform.contracts.ema.pytorch import TorchModel
from mlconform.targets.diffusers.ema import DiffusersAverage, DiffusersEma


class _Parameters(ModelMixin, ConfigMixin):  # type: ignore[misc]
    """`save_pretrained` takes a class that it can build from a config."""

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(self, shapes: list[list[int]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors = torch.nn.ParameterList(torch.empty(shape) for shape in shapes)


class _Average(DiffusersAverage):
    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        shapes = [list(each.shape) for each in model.module.parameters()]
        super().__init__(model, schedule, model_cls=_Parameters, model_config={"shapes": shapes})

    def save(self, folder: Path) -> None:
        self.ema.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        self.ema.load_state_dict(EMAModel.from_pretrained(folder, _Parameters).state_dict())


class DiffusersPretrained(DiffusersEma):
    # A model that is built from its config is in float32.
    capabilities = frozenset({"delay", "jump", "state"})

    def average(self, model: TorchModel, schedule: Schedule) -> DiffusersAverage:
        return _Average(model, schedule)
