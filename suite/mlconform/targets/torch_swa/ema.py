"""PyTorch's `AveragedModel` with `get_ema_multi_avg_fn`, and otherwise its defaults."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mlconform.contracts.ema import Conventions, Schedule
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
)


class SwaAverage(TorchAverage):
    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.model = model
        self.ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(schedule.decay))

    def update(self) -> None:
        self.ema.update_parameters(self.model.module)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self.ema.module.state_dict()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """It is a module like any other, which the user puts into evaluation mode."""
        outputs: torch.Tensor = self.ema.eval()(inputs)
        return outputs

    def save(self, folder: Path) -> None:
        torch.save(self.ema.state_dict(), folder / "ema.pt")

    def load(self, folder: Path) -> None:
        self.ema.load_state_dict(torch.load(folder / "ema.pt", weights_only=True))


class TorchSwaEma(TorchAdapter):
    packages = ("torch",)
    capabilities = MODEL_CAPABILITIES | {"averaged_model", "buffers", "state"}
    conventions = Conventions(float_buffers="copied", other_buffers="copied")

    def decay_at(self, call: int, schedule: Schedule) -> float:
        return 0 if call == 1 else schedule.decay

    def average(self, model: TorchModel, schedule: Schedule) -> SwaAverage:
        return SwaAverage(model, schedule)
