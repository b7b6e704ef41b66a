"""What the adapter declares, checked so that no declaration can excuse a fault."""

from collections.abc import Mapping
from typing import get_args

from mlconform.checking import ProtocolError, arrange, require_conventions, require_prerequisites
from mlconform.contracts.trainer.protocol import (
    Conventions,
    GateNorm,
    Remainder,
    ReportedLoss,
    ShortWindow,
    TrainerAdapter,
)

_PREREQUISITES = {
    "rotation": ("checkpoint",),
    "best": ("checkpoint", "evaluate"),
    "eval_from_checkpoint": ("checkpoint",),
    "ranking": ("evaluate",),
    "resume_data": ("checkpoint",),
    "static_loss_scaling": ("loss_scaling",),
    "async_save": ("checkpoint",),
    "evaluate_mid_window": ("evaluate", "accumulate"),
}
_CHOICES = {
    "reported_loss": get_args(ReportedLoss),
    "remainder": get_args(Remainder),
    "short_window": get_args(ShortWindow),
    "gate_norm": get_args(GateNorm),
    **dict.fromkeys(("shuffle_crosses_epochs", "warmup_starts_at_zero"), (False, True)),
    **dict.fromkeys(
        ("bias_penalised", "output_gate_penalised", "adam_counts_skips"), (False, True)
    ),
}
_SETTINGS = ("steps", "rate", "momentum")


def check_declarations(adapter: TrainerAdapter) -> None:
    require_prerequisites(adapter.capabilities, _PREREQUISITES)
    require_conventions(adapter.conventions, Conventions, _CHOICES)


def declared_keys(adapter: TrainerAdapter) -> Mapping[str, str]:
    keys = arrange(adapter.config_keys)
    if not isinstance(keys, Mapping) or not all(isinstance(keys.get(n), str) for n in _SETTINGS):
        raise ProtocolError(
            f"config_keys() returned {keys!r}. Give a key for each of {', '.join(_SETTINGS)}."
        )
    return keys
