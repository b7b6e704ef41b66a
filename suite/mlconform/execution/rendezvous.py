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
    with socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN) as listener:
        port, store = listener.getsockname()[1], None
        # As torchrun's agent does. Left to itself, rank 0 would listen on every interface.
        if serve := getattr(sys.modules.get("torch.distributed"), "TCPStore", None):
            options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
            store = serve(_HOST, port, is_master=True, **options)
    shared = {
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": port,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), count),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": store is not None,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "OMP_NUM_THREADS": 1,
    }
    own = (dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank) for rank in range(count))
    try:
        yield [{name: str(value) for name, value in (shared | each).items()} for each in own]
    finally:
        del store


def join(variables: dict[str, str]) -> None:
    """In a rank. A forked one has imported torch before it had these."""
    os.environ.update(variables)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
