"""A process that imports adapters and then does one task, as seen from outside."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from mlconform.execution import fork_server, startup
from mlconform.execution.loading import AdapterSource

POLL_SECONDS = 0.05
USERS_SEARCH_PATH = "MLCONFORM_USERS_PYTHONPATH"
_MOST_OUTPUT_BYTES = 20_000
# OpenMP's threads spin while they wait for each other. With no core to spare, that made a small
# torch model eleven times as slow. OpenBLAS's threads spin too.
_UNLESS_SET = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}


class Ended(Exception):
    """The process died, or closed its connection."""


def child_environment() -> dict[str, str]:
    """A child finds what this process finds, such as the source roots of a bare checkout."""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    users = {USERS_SEARCH_PATH: os.environ.get("PYTHONPATH", "")}
    return {**_UNLESS_SET, **users, **os.environ, "PYTHONPATH": search_path}


class Process(ABC):
    """It leads a process group. Its first message is a `startup.Ready` or a `UsageError`."""

    pid: int
    _connection: Connection

    def __init__(self, log_folder: Path | None) -> None:
        descriptor, name = tempfile.mkstemp(".log", dir=log_folder)
        os.close(descriptor)
        self._log = Path(name)
        self._output_taken = 0
        self._final_status: int | None = None

    @abstractmethod
    def _state(self, flags: int) -> fork_server.State | None:
        """What `os.waitid` says of it."""

    @abstractmethod
    def _reap(self) -> int: ...

    def begin(self, task: Callable[..., object], *arguments: object) -> None:
        """Have it call `task(adapters, connection, *arguments)`."""
        self.send((task, arguments))

    def send(self, message: object) -> None:
        # A process that has died shows as such when its answer is due.
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def has_news(self, seconds: float) -> bool:
        """Whether it has written or died. A child of its own may hold the connection open."""
        return self._connection.poll(seconds) or self.status() is not None

    def receive(self, seconds: float) -> Any:
        """Its next message.

        Raises:
            Ended: There will be none.
            TimeoutError: None came in time.
        """
        deadline = time.monotonic() + seconds
        while not self.has_news(POLL_SECONDS):
            if time.monotonic() > deadline:
                raise TimeoutError
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return self._connection.recv()
        raise Ended

    def status(self) -> int | None:
        """None while it lives, and negative for a signal."""
        if self._final_status is not None:
            return self._final_status
        state = self._state(os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return None if state is None else state.status

    def stands_still(self) -> bool:
        return self._state(os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def signal_group(self, number: int) -> None:
        if self._final_status is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        if self._final_status is None:
            self.signal_group(signal.SIGKILL)
            self._final_status = self._reap()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        for path in (self._log, startup.stack_file(self._log)):
            path.unlink(missing_ok=True)

    def take_output(self) -> str:
        """The end of what it has printed since the last call."""
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as output:
            end = output.seek(0, os.SEEK_END)
            start = output.seek(max(self._output_taken, end - _MOST_OUTPUT_BYTES))
            self._output_taken = end
            return output.read(end - start).decode(errors="replace")
        return ""

    def stack_dump(self) -> str:
        """What `faulthandler` wrote at a crash, or after `startup.DUMP_STACK`."""
        path = startup.stack_file(self._log)
        return path.read_text(errors="replace") if path.exists() else ""


def with_news(processes: Sequence[Process], seconds: float) -> list[Process]:
    """Those that have written or died, as soon as there is one."""
    ready = wait([process._connection for process in processes], seconds)
    return [p for p in processes if (p._connection in ready if ready else p.has_news(0))]


class Spawned(Process):
    """A new interpreter, which imports the adapters itself."""

    def __init__(
        self,
        source: AdapterSource | None,
        *,
        hash_seed: str,
        is_session: bool = False,
        log_folder: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(log_folder)
        self._connection, theirs = Pipe()
        # Not `-m`, since each worker that the target spawns would import that module too.
        code = f"from {startup.__name__} import main; main({theirs.fileno()})"
        with theirs, self._log.open("ab") as log:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**child_environment(), **(variables or {}), "PYTHONHASHSEED": hash_seed},
                # Ctrl-C goes to the user's process alone, or it would look like a crash.
                start_new_session=is_session,
                process_group=None if is_session else 0,
            )
        self.pid = self._popen.pid
        self.send(startup.Start(source, self._log, os.environ.get("PYTHONHASHSEED")))

    def _state(self, flags: int) -> fork_server.State | None:
        return fork_server.state_of_child(self.pid, flags)

    def _reap(self) -> int:
        return self._popen.wait()


class Forked(Process):
    """A copy of the fork server that listens at `address`.

    Raises:
        Ended: That server is gone.
    """

    def __init__(
        self, address: Path, *, is_session: bool = False, log_folder: Path | None = None
    ) -> None:
        super().__init__(log_folder)
        self._address = address
        try:
            self._connection = fork_server.ask(address, fork_server.Fork(self._log, is_session))
            self.pid = self._connection.recv()
        except (EOFError, OSError):
            raise Ended from None

    def _state(self, flags: int) -> fork_server.State | None:
        try:
            with fork_server.ask(self._address, fork_server.Wait(self.pid, flags)) as connection:
                state: fork_server.State | None = connection.recv()
        except (EOFError, OSError):
            return fork_server.UNKNOWN_END
        return state

    def _reap(self) -> int:
        while (state := self._state(os.WEXITED | os.WNOHANG)) is None:
            time.sleep(0.002)
        return state.status
