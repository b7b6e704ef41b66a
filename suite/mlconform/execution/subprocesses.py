"""The further processes that a check asks for: `checking.Processes`, implemented."""

import contextlib
import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

from mlconform.checking.adapter_calls import restart_clock, while_importing
from mlconform.checking.exceptions import CheckEnded, ExitedCleanly, ExitedWithError
from mlconform.checking.ranks import Ranks
from mlconform.core.errors import ProtocolError, UsageError
from mlconform.core.settings import DEFAULT_TIMEOUT
from mlconform.core.waiting import wait_until
from mlconform.execution import commands
from mlconform.execution.loading import AdapterSource
from mlconform.execution.process import Ended, Forked, Process, Spawned
from mlconform.execution.ranks import run_ranks
from mlconform.execution.startup import Adapters

_LAST_OUTPUT = 2000


def usual_hash_seed() -> str:
    """Fixed, so that a fault which depends on the order of a set shows in every run or in none."""
    return os.environ.get("PYTHONHASHSEED") or "1"


@dataclass(frozen=True)
class Launcher:
    source: AdapterSource | None
    """Of one component."""
    fork_address: Path | None = None
    time_limit: float = DEFAULT_TIMEOUT

    current: ClassVar["Launcher | None"] = None
    """That of the check which this process is running, for an adapter that needs ranks."""

    open_command = staticmethod(commands.open_command)

    @contextlib.contextmanager
    def open(self, *, new_interpreter: bool = False) -> Iterator["_Subprocess"]:
        if new_interpreter:
            process: Process = Spawned(
                self.source, hash_seed="3" if usual_hash_seed() == "2" else "2"
            )
        else:
            process = self._start({})
        launcher = self if isinstance(process, Forked) else replace(self, fork_address=None)
        with contextlib.closing(process):
            yield _Subprocess(process, launcher)

    def run_ranks(
        self,
        count: int,
        function: Callable[..., object],
        *arguments: object,
        outlive_a_failure: bool = False,
    ) -> Ranks:
        with_adapter = functools.partial(_with_adapter, self.source, function)
        return run_ranks(
            self._start, count, with_adapter, arguments, self.time_limit, outlive_a_failure
        )

    def _start(self, variables: Mapping[str, str]) -> Process:
        """Only a process that imports the target itself has the variables at that time."""
        if self.fork_address:
            with contextlib.suppress(Ended):
                return Forked(self.fork_address)
        return Spawned(self.source, hash_seed=usual_hash_seed(), variables=variables)

    def run_script(self, script: Path, *arguments: str, folder: Path) -> tuple[int, str]:
        # To a file, since a process that it leaves behind would hold a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            status = subprocess.call(
                [sys.executable, "-P", str(script), *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            restart_clock()
            output.seek(0)
            return status, output.read()


class _Subprocess:
    def __init__(self, process: Process, launcher: Launcher) -> None:
        self._process = process
        self._launcher = launcher

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            with while_importing():
                self.result()
        except (ExitedCleanly, ExitedWithError, UsageError) as error:
            raise ProtocolError(f"The target does not load in a fresh process. {error}") from None
        self._process.begin(_call_once, self._launcher, function, arguments)

    def has_ended(self, seconds: float = 0) -> bool:
        return self._process.has_news(seconds)

    def result(self) -> Any:
        try:
            answer = self._process.receive(math.inf)
        except Ended:
            wait_until(lambda: self._process.status() is not None, math.inf)
            status, output = self._process.status(), self._process.take_output()[-_LAST_OUTPUT:]
            ending = ExitedWithError if status else ExitedCleanly
            answer = ending(f"The process ended with status {status}:\n{output}")
            self.kill()
        restart_clock()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def pause(self) -> None:
        self._process.signal_group(signal.SIGSTOP)
        while not self._process.stands_still():
            time.sleep(0.0005)

    def resume(self) -> None:
        self._process.signal_group(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()


def _with_adapter(
    source: AdapterSource | None, function: Callable[..., object], adapters: Adapters, *rest: object
) -> object:
    return function(adapters[source.components[0]] if source else None, *rest)


def _call_once(
    adapters: Adapters,
    connection: Connection,
    launcher: Launcher,
    function: Callable[..., object],
    arguments: tuple[object, ...],
) -> None:
    Launcher.current = launcher
    try:
        answer = _with_adapter(launcher.source, function, adapters, *arguments)
    except (CheckEnded, ProtocolError) as error:
        answer = error
    except Exception:  # The suite's own, since `call` wraps the target's. It is not a crash.
        answer = RuntimeError(traceback.format_exc())
    connection.send(answer)
