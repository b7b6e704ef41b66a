"""Run a toy script in forks of a process that has imported torch, to spare each run that import.

The audited command is only a client of that process. So the kernel does not confine these runs.
"""

import functools
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import uuid
from pathlib import Path


def audited(kind):
    """The adapter of a subclass of `toys.script.Toy`."""
    from mlconform.contracts.script import Script

    def start(self):
        words = [sys.executable, "-IS", __file__, _server(), kind.__module__, kind.__name__]
        Script.__init__(
            self, [*words, str(kind.ranks), "{out}"], folder=Path(__file__).parent, unconfined=True
        )

    return type(f"Audited{kind.__name__}", (Script,), {"__init__": start})


@functools.cache
def _server():
    address = uuid.uuid4().hex
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-P", __file__, address]
    _server.process = subprocess.Popen(command, env=environment, **pipes)
    assert _server.process.stdout.readline()
    return address


def _serve(address):
    """Until the tests' process closes its standard input."""
    for name in ("torch._dynamo", "torch.distributed.fsdp", "toys.script"):
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(f"\0{address}", family=socket.AF_UNIX)
    print("ready", flush=True)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if not os.fork():
                _lead(client)


def _lead(client):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, (output,), *_ = socket.recv_fds(client, 1 << 20, 1)
    request, meeting = json.loads(message), uuid.uuid4().hex
    left = int(request["arguments"][2])
    for rank in range(left):
        if not os.fork():
            os._exit(_run_rank(request, rank, output, meeting))
    status = 0
    while left and not status and not select.select([client], [], [], 0.005)[0]:
        pid, ending = os.waitpid(-1, os.WNOHANG)
        left, status = left - bool(pid), int(bool(ending))
    try:
        client.send(bytes([status]))
    finally:
        os.killpg(0, signal.SIGKILL)


def _run_rank(request, rank, output, meeting):
    module, name, ranks, out, *_ = request["arguments"]
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(request["folder"])
    os.environ.update(request["variables"], RANK=str(rank), WORLD_SIZE=ranks)
    tempfile.tempdir = None
    try:
        runpy.run_path(os.environ["PYTHONPATH"].split(os.pathsep)[0] + "/sitecustomize.py")
        kind = getattr(importlib.import_module(module), name)
        kind(Path(out)).main(f"file://{os.environ['TMPDIR']}/{meeting}")
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _ask(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"\0{address}")
        request = {"arguments": arguments, "folder": str(Path.cwd()), "variables": dict(os.environ)}
        socket.send_fds(server, [json.dumps(request).encode()], [1])
        sys.exit(server.recv(1)[0])


if __name__ == "__main__":
    (_ask if sys.argv[2:] else _serve)(*sys.argv[1:])
