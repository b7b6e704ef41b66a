"""The environment that torchrun gives its ranks, with every socket on loopback."""

import contextlib
import os
import socket
import sys
import uuid
from collections.abc import Iterator

_HOST = "127.0.0.1"


@contextlib.contextmanager
def rendezvous(count: int) -> Iterator[list[dict[str, str]]]:
    """The variables of each rank. They hold while the block lasts."""
    with socket.socket() as holder:
        # Until it listens, this keeps other jobs from the port and lets rank 0 bind it too.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_HOST, 0))
        port, store = holder.getsockname()[1], None
        # As torchrun's agent does. Left to itself, rank 0 would listen on every interface.
        if serve := getattr(sys.modules.get("torch.distributed"), "TCPStore", None):
            holder.listen(socket.SOMAXCONN)
            options = {"wait_for_workers": False, "master_listen_fd": holder.detach()}
            store = serve(_HOST, port, is_master=True, **options)
        try:
            yield _variables(count, port, has_store=store is not None)
        finally:
            del store


def _variables(count: int, port: int, *, has_store: bool) -> list[dict[str, str]]:
    shared = {
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": port,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), count),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": has_store,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "OMP_NUM_THREADS": 1,
    }
    own = (dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank) for rank in range(count))
    return [{name: str(value) for name, value in (shared | each).items()} for each in own]


def join(variables: dict[str, str]) -> None:
    """In a rank. A forked one imported torch without these, and has its parent's generators."""
    os.environ.update(variables)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)
