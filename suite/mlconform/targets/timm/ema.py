"""timm's `ModelEmaV3` with its defaults, updated without a step number."""

from collections.abc import Mapping
from pathlib import Path

import torch
from timm.utils.model_ema import ModelEmaV3

from mlconform.contracts.ema import Conventions, Schedule
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
)


class TimmAverage(TorchAverage):
    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.model = model
        self.ema = ModelEmaV3(model.module, decay=schedule.decay)

    def update(self) -> None:
        self.ema.update(self.model.module)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(self.ema.module.state_dict())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.ema(inputs)
        return outputs

    def save(self, folder: Path) -> None:
        torch.save(self.ema.state_dict(), folder / "ema.pt")

    def load(self, folder: Path) -> None:
        self.ema.load_state_dict(torch.load(folder / "ema.pt", weights_only=True))


class TimmEma(TorchAdapter):
    packages = ("timm", "torch")
    capabilities = MODEL_CAPABILITIES | {"averaged_model", "buffers", "state"}
    conventions = Conventions(
        float_buffers="averaged", other_buffers="copied", rounding="stochastic"
    )

    def average(self, model: TorchModel, schedule: Schedule) -> TimmAverage:
        return TimmAverage(model, schedule)
