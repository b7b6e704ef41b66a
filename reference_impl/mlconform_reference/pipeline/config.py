"""Settings of the whole process. An iterator takes them when it is created."""

import random
from dataclasses import dataclass, field
from numbers import Real
from weakref import WeakKeyDictionary

import numpy as np

from mlconform_reference.pipeline.arguments import integer

__all__ = [
    "get_callback_timeout",
    "get_prefetch_size",
    "get_seed",
    "set_callback_timeout",
    "set_prefetch_size",
    "set_seed",
]


@dataclass
class _Settings:
    seed: int | None = None
    callback_timeout: float = 60
    prefetch_size: int = 8
    next_seeds: WeakKeyDictionary[object, int] = field(default_factory=WeakKeyDictionary)


_settings = _Settings()


def set_seed(seed: int) -> None:
    """Fix all shuffles and random maps. As in MindSpore, this seeds `random` and NumPy too."""
    seed = integer("seed", seed, least=0)
    if seed >= 2**32:
        raise ValueError(f"seed is {seed}. Give a number below 2**32.")
    _settings.seed = seed
    _settings.next_seeds.clear()
    random.seed(seed)
    np.random.seed(seed)


def get_seed() -> int | None:
    return _settings.seed


def set_callback_timeout(timeout: float) -> None:
    """The seconds for which a consumer waits at a closed gate. `math.inf` waits for ever."""
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout is {timeout!r}. Give a number of seconds.")
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}. Give a number of seconds above 0.")
    _settings.callback_timeout = timeout


def get_callback_timeout() -> float:
    return _settings.callback_timeout


def set_prefetch_size(size: int) -> None:
    """How many finished batches, or rows if there is no `batch`, may wait for the consumer."""
    _settings.prefetch_size = integer("size", size, least=1)


def get_prefetch_size() -> int:
    return _settings.prefetch_size


def next_seed(pipeline: object) -> int:
    """The seed that this dataset's next iterator will get."""
    first = random.SystemRandom().getrandbits(32) if _settings.seed is None else _settings.seed
    return _settings.next_seeds.setdefault(pipeline, first)


def set_next_seed(pipeline: object, seed: int) -> None:
    _settings.next_seeds[pipeline] = seed


def seed_after(seed: int) -> int:
    """Each iterator of a dataset has its own, or a new one per epoch would repeat the order."""
    return seed + 2**32
