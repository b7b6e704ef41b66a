"""Random numbers that depend on the seed and the row, and not on who computes the row or when."""

import hashlib
import threading

import numpy as np

Key = tuple[object, ...]
"""Integers and strings, perhaps nested, that name one use of randomness."""


class CurrentRow:
    """Which row this thread is working on. Cheap to set, since most rows draw nothing."""

    __slots__ = ("generator", "generator_key", "key")

    def __init__(self) -> None:
        self.key: Key | None = None
        self.generator_key: Key | None = None
        self.generator: np.random.Generator | None = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.row = CurrentRow()


per_thread = _PerThread()


def seed_from(key: Key) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest())


def generator_for(key: Key) -> np.random.Generator:
    return np.random.default_rng(seed_from(key))


def rng() -> np.random.Generator:
    """The generator of the row that a source, map or filter is working on.

    It is the same for the same seed, with any number of workers and after a restore. Outside a
    pipeline it is unseeded, so that an augmentation can be tried alone.
    """
    row = per_thread.row
    if row.generator is None or row.generator_key is not row.key:
        row.generator = np.random.default_rng() if row.key is None else generator_for(row.key)
        row.generator_key = row.key
    return row.generator
