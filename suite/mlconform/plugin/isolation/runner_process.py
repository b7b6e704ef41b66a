"""A runner seen from outside: its answers, or what is known of its hang or its death."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from mlconform.checking.traces import describe_stack
from mlconform.outcome import Finding, Outcome
from mlconform.plugin.isolation import reaper
from mlconform.plugin.isolation.environment import environment_of_a_child
from mlconform.plugin.isolation.messages import (
    ALIVE,
    ALIVE_INTERVAL,
    DUMP_STACK,
    SPOILED,
)

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5.0
_MOST_OUTPUT_BYTES = 20_000
_LAST_WORDS_LINES = 10


class Lost(Exception):
    """The runner gave no answer."""

    def __init__(self, outcome: Outcome, *lines: str) -> None:
        self.finding = Finding(outcome, "\n".join(filter(None, lines)))


class RunnerProcess:
    """One runner process, in a folder that holds its output and its temporary files."""

    def __init__(self, tag: str, folder: Path) -> None:
        self._tag = tag
        self.busy = True  # Until it has answered its first request.
        self.is_spoiled = False
        self.stack_file = folder / "stack"
        self._output_file = folder / "output"
        self._output_taken = 0
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._output_file.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.runner", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to the supervisor alone, or it would look like a crash.
                start_new_session=True,
                env=environment_of_a_child()
                | {tag: "1", "TMPDIR": str(folder), "HYPOTHESIS_STORAGE_DIRECTORY": str(folder)},
            )

    def ask(self, request: object, seconds: float) -> Any:
        self.busy = True
        # A runner that has died shows as such below.
        with contextlib.suppress(OSError):
            self._connection.send(request)
        while (answer := self._receive(seconds)) in (ALIVE, SPOILED):
            self.is_spoiled |= answer == SPOILED
        self.busy = False
        return answer

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds + ALIVE_INTERVAL
        while True:
            # The pid as well as the pipe, which a forked child of the runner may hold open.
            ended = self._process.poll() is not None
            try:
                if self._connection.poll(0 if ended else _POLL_SECONDS):
                    return self._connection.recv()
            except (EOFError, OSError):
                ended = True
            if ended:
                raise self._crash()
            if time.monotonic() > deadline:
                raise self._hang(seconds)

    def _crash(self) -> Lost:
        try:
            status = self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            how = "closed its connection to the suite"
        else:
            how = f"exited with status {status}" if status >= 0 else f"died of {_name(-status)}"
        last_words = "\n".join(self.take_output().splitlines()[-_LAST_WORDS_LINES:])
        return Lost(
            Outcome.CRASHED,
            f"The process {how}.",
            self._stack(),
            last_words and f"Its last output:\n{last_words}",
        )

    def _hang(self, seconds: float) -> Lost:
        self._process.send_signal(DUMP_STACK)
        deadline = time.monotonic() + _GRACE_SECONDS
        stack, earlier = "", ""
        while (not stack or stack != earlier) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            stack, earlier = self._stack(), stack
        advice = "If it is only slow, raise --timeout."
        return Lost(Outcome.HUNG, f"No answer in {seconds:g} s. {advice}", stack)

    def _stack(self) -> str:
        exists = self.stack_file.exists()
        return describe_stack(self.stack_file.read_text(errors="replace")) if exists else ""

    def take_output(self) -> str:
        """The end of what the runner has printed since the last call."""
        with self._output_file.open("rb") as output:
            end = output.seek(0, os.SEEK_END)
            start = output.seek(max(self._output_taken, end - _MOST_OUTPUT_BYTES))
            self._output_taken = end
            return output.read(end - start).decode(errors="replace")

    def kill(self) -> None:
        self.busy = True  # So that a kill which is broken off is done again.
        # The tag finds children that left the group; the group, those that lost the tag.
        reaper.sweep(self._tag)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


def _name(signal_number: int) -> str:
    try:
        return signal.Signals(signal_number).name
    except ValueError:
        return f"signal {signal_number}"
