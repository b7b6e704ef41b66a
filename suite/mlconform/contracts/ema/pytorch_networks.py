"""Small networks of real layers, whose output depends on more than their `state_dict`."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

from mlconform.contracts.ema.protocol import Network

_WIDTH = 4


class Root(nn.Module):
    """Holds the tensors that a check describes, and a network if the check adds one."""

    network: nn.Module

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.network(inputs)
        return outputs


class _Positions(nn.Module):
    table: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.arange(1.0, _WIDTH + 1), persistent=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + self.table


def _negated(module: nn.Module, inputs: object, outputs: torch.Tensor) -> torch.Tensor:
    return -outputs


def _mixed() -> nn.Module:
    first, last = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
    last.weight = first.weight
    last.register_forward_hook(_negated)
    return nn.Sequential(_Positions(), first, nn.BatchNorm1d(_WIDTH), nn.Dropout(), last)


def build(network: Network) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        match network:
            case "mixed":
                return _mixed()
            case "weight_norm":
                return parametrizations.weight_norm(nn.Linear(_WIDTH, _WIDTH))  # type: ignore[no-any-return]
            case "spectral_norm":
                return parametrizations.spectral_norm(nn.Linear(_WIDTH, _WIDTH))
            case "spectral_norm_hook":
                return nn.utils.spectral_norm(nn.Linear(_WIDTH, _WIDTH))
