"""Run a function on each rank of a DDP job, as torchrun would, with no port but on loopback."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from torch import distributed

_Value = TypeVar("_Value")


def on_ranks(count: int, function: Callable[[], _Value]) -> _Value:
    """What rank 0 returns."""
    if count == 1:
        return function()
    # A fork of this process can hang once torch has threads, and a spawn imports for seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mlconform.targets.lightning_trainer"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context) as pool:
        ranks = [pool.submit(_as_rank, rank, count, folder, function) for rank in range(count)]
        first, *_ = (rank.result() for rank in ranks)
        return first


def _as_rank(rank: int, count: int, folder: str, function: Callable[[], _Value]) -> _Value:
    # With a port named, Lightning opens no socket to look for one. The store needs none.
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", store, rank=rank, world_size=count)
    try:
        return function()
    finally:
        distributed.destroy_process_group()
