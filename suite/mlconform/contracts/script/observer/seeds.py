"""When the script seeds torch's generators, or puts back their state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .events import RandomRestored, Seeded
from .patching import wrap
from .recorder import Recorder


def observe(recorder: Recorder) -> None:
    def seeded(original: Callable[[Any], Any], seed: Any) -> Any:
        generator = original(seed)
        recorder.record(Seeded(int(seed)))
        return generator

    def restored(original: Callable[[Any], None], new_state: Any) -> None:
        original(new_state)
        recorder.record(RandomRestored())

    wrap("manual_seed", seeded, torch.random, torch)
    wrap("set_rng_state", restored, torch.random, torch)
