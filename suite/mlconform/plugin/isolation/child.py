"""One call on an adapter in a fresh process, which the check may stop or kill."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from mlconform import importing
from mlconform.checking import boundary
from mlconform.checking.signals import Exited, Quit, Signal
from mlconform.errors import ProtocolError, UsageError
from mlconform.loading import IMPORT_SECONDS, load_adapters
from mlconform.plugin.isolation.environment import environment_of_a_child

_POLL_SECONDS = 0.1
_LAST_OUTPUT = 2000


class Child:
    """It leads a process group. Imports start at once, so that two children overlap theirs."""

    def __init__(self, target: str, component: str, *, hash_seed: int = 1) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        code = f"from {__name__} import serve; serve({theirs.fileno()}, {target!r}, {component!r})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=environment_of_a_child() | {"PYTHONHASHSEED": str(hash_seed)},
                process_group=0,
            )
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._connection.close()
        self._output.close()

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        """Have it call `function(adapter, *arguments)`."""
        deadline = time.monotonic() + IMPORT_SECONDS
        while not self.has_ended(_POLL_SECONDS):
            if time.monotonic() < deadline:
                boundary.restart_clock()
        try:
            self._receive()
        except (Exited, Quit) as error:
            raise ProtocolError(f"The target does not load in a fresh process. {error}") from None
        self._connection.send((function, arguments))

    def has_ended(self, seconds: float = 0) -> bool:
        """Whether it has answered or died. Its own children may hold the pipe open."""
        exited = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._connection.poll(seconds) or bool(os.waitid(os.P_PID, self.pid, exited))

    def result(self) -> Any:
        while not self.has_ended(_POLL_SECONDS):
            pass
        return self._receive()

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()

    def _receive(self) -> object:
        boundary.restart_clock()
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll():
                if isinstance(answer := self._connection.recv(), Exception):
                    raise answer
                return answer
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self.kill()
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")[-_LAST_OUTPUT:]
        ending = Quit if self._process.returncode else Exited
        raise ending(f"The process ended with status {self._process.returncode}:\n{output}")


def serve(descriptor: int, target: str, component: str) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        with importing.for_good():
            adapter = load_adapters(target, [component])[component]
    except UsageError as error:
        connection.send(ProtocolError(f"In a fresh process: {error}"))
        return
    connection.send(None)
    function, arguments = connection.recv()
    try:
        answer = function(adapter, *arguments)
    except (Signal, ProtocolError) as error:
        answer = error
    except Exception:  # Ours, since the adapter's come as signals. It must not look like a crash.
        answer = RuntimeError(traceback.format_exc())
    connection.send(answer)
