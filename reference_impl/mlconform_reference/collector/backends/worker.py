"""The program of a worker process. It answers each message with (whether it went well, a value)."""

import contextlib
import functools
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from typing import Any

from mlconform_reference.collector.backends.channel import Channel
from mlconform_reference.collector.backends.guard import fork_under_guard
from mlconform_reference.collector.errors import describe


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
