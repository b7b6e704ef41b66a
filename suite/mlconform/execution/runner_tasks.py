"""What a runner and its session leader do, in their own processes."""

import gc
import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from mlconform.checking import adapter_calls
from mlconform.core.errors import UsageError
from mlconform.core.settings import Settings
from mlconform.execution import fork_server
from mlconform.execution.loaded_target import LoadedTarget
from mlconform.execution.loading import AdapterSource
from mlconform.execution.startup import Adapters

ALIVE_INTERVAL = 0.1
"""Seconds between two `ALIVE`s at the least, so that a long run of quick calls stays cheap."""
_IDLE_SECONDS = 1.0
_GARBAGE_SECONDS = 10.0


class Notice(Enum):
    """What a runner may send before an answer."""

    ALIVE = auto()
    RETIRE = auto()
    """It is to be replaced after this answer."""


class Activity(NamedTuple):
    """What a runner's check is doing. It may come before an answer too."""

    text: str


class Progress(NamedTuple):
    stage: str
    detail: str


def lead_session(
    adapters: Adapters, connection: Connection, variables: Mapping[str, str], address: Path
) -> None:
    """Fork one runner and its subprocesses, so that they can be found and ended together."""
    os.environ.update(variables)
    tempfile.tempdir = None
    fork_server.serve(adapters, connection, address)


def answer_requests(
    adapters: Adapters,
    connection: Connection,
    settings: Settings,
    source: AdapterSource,
    fork_address: Path | None,
) -> None:
    """Each request is a method of `LoadedTarget` and its arguments."""
    target = LoadedTarget(settings, source, adapters, fork_address)
    sender = _Sender(connection)
    adapter_calls.on_answer.append(sender.restart_clock)
    adapter_calls.on_retire.append(lambda: sender.send(Notice.RETIRE))
    adapter_calls.on_activity.append(lambda text: sender.send(Activity(text)))
    adapter_calls.on_progress.append(lambda *texts: sender.send(Progress(*texts)))
    last_collection = time.monotonic()
    while True:
        is_due = time.monotonic() > last_collection + _GARBAGE_SECONDS
        if is_due or not connection.poll(_IDLE_SECONDS):
            # The older a tf.data iterator is, the longer it takes to free: up to a minute, which
            # would look like a hang of a later case.
            gc.collect()
            last_collection = time.monotonic()
        method: Callable[..., object]
        method, arguments = connection.recv()
        try:
            sender.send(method(target, *arguments))
        except UsageError as error:
            sender.send(error)


class _Sender:
    """For any thread of the runner."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._last_sent = 0.0

    def send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)
            self._last_sent = time.monotonic()

    def restart_clock(self) -> None:
        if time.monotonic() - self._last_sent > ALIVE_INTERVAL:
            self.send(Notice.ALIVE)
