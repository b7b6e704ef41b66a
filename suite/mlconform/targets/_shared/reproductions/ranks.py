"""Run a function on two forked Gloo ranks, which meet through a file."""

import multiprocessing
import os
import pickle
import tempfile
import time
from pathlib import Path

import torch

HUNG = "hung"


def on_two_ranks(function, *arguments, seconds=120):
    """What `function(rank, *arguments)` returned on each: a value, an error's text, or HUNG."""
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), multiprocessing.get_context("fork").Process
        ranks = [start(target=_run, args=(rank, folder, function, arguments)) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + seconds
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
        answers = [folder / f"{rank}.answer" for rank in (0, 1)]
        found = [pickle.loads(path.read_bytes()) if path.exists() else HUNG for path in answers]
        for rank in ranks:
            rank.kill()
            rank.join()
        return found


def _run(rank, folder, function, arguments):
    # With a port named, no framework opens a socket to look for one. The store needs none.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    try:
        answer = function(rank, *arguments)
        time.sleep(0.2)  # For the other rank to finish the last collective.
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    (folder / f"{rank}.answer").write_bytes(pickle.dumps(answer))


def weight(value=0.0):
    """A model whose one weight has the mean of its inputs as the gradient of its mean output."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


def unequal_targets(rank):
    """Over all four, the mean is 2. The mean of the two ranks' means is 3."""
    return torch.tensor([[[1.0], [1.0], [1.0]], [[5.0]]][rank])
