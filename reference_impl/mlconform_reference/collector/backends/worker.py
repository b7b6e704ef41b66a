"""The program of a worker process. It answers each message with (whether it went well, a value)."""

import contextlib
import functools
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlconform_reference.collector.backends.channel import Channel
from mlconform_reference.collector.backends.guard import fork_under_guard
from mlconform_reference.collector.errors import CollectorError

_OUR_FOLDER = f"{Path(__file__).parents[1]}/"
_MOST_FRAMES = 10


def describe(error: BaseException) -> str:
    """Text crosses to any process, which not every exception does. The cause stands first."""
    if isinstance(error, CollectorError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_OUR_FOLDER)]
    lines = traceback.format_exception_only(error) + traceback.format_list(users[-_MOST_FRAMES:])
    return "".join(lines).rstrip()


def _messages(channel: Channel) -> Iterator[Any]:
    with contextlib.suppress(EOFError):
        while channel.flush():
            yield from channel.receive()


def _serve(channel: Channel) -> None:
    messages = _messages(channel)
    try:
        function = pickle.loads(next(messages))
    except BaseException as error:
        channel.post((False, describe(error)))
        channel.flush()
        return
    channel.post((True, os.getpid()))
    unpickled = functools.lru_cache(maxsize=1)(pickle.loads)
    shared = b""
    for news, task in messages:
        if news is not None:
            shared = news
            # The same bytes give a fresh object, whatever the last round did to its own.
            unpickled.cache_clear()
        try:
            channel.post((True, function(unpickled(shared), task)))
        except BaseException as error:
            channel.post((False, describe(error)))


def main() -> None:
    # The rest is the parent's command line, which a user's module may parse when it is imported.
    _, descriptor, parent, *sys.argv = sys.argv
    os.set_inheritable(int(descriptor), False)
    fork_under_guard(int(parent))
    _serve(Channel(socket.socket(fileno=int(descriptor))))
    os._exit(0)  # A thread that a job left must not keep it alive.
