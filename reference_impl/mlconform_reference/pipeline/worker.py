"""The program of a worker process: answer tasks until the parent is gone."""

import contextlib
import functools
import os
import pickle
import random
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from mlconform_reference.pipeline.errors import BadRow
from mlconform_reference.pipeline.packing import unpack
from mlconform_reference.pipeline.randomness import seed_from
from mlconform_reference.pipeline.transform import Task


def _seeding(tasks: Sequence[Task], generators: Sequence[Any]) -> Iterator[Task]:
    """Seed all generators before each row, so that no draw depends on which worker got the row."""
    for key, values in tasks:
        seed = seed_from((key, "global"))
        random.seed(seed >> 32)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed >> 64)
        for position, generator in enumerate(generators):
            seed = seed_from((key, position))
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif hasattr(generator, "manual_seed"):
                generator.manual_seed(seed >> 64)
            else:
                generator.seed(seed % 2**32)
        yield key, values


def _portable(error: BaseException) -> BaseException:
    """Pickling drops an exception's traceback, and some exceptions do not survive it at all."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    copy: BaseException = BadRow(f"{type(error).__name__}: {error}")
    with contextlib.suppress(Exception):
        # A class that came by value from the parent's script is not found by name here.
        restored = pickle.loads(pickle.dumps(error))
        copy = restored if str(restored) == str(error) else copy
    copy.add_note(f"In the worker process:\n{trace}")
    return copy


def _exit_with(parent: int) -> None:
    """The pipe closes too, but a worker inside user code would not notice."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(descriptor: int, parent: int) -> None:
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    unpacked = functools.lru_cache(maxsize=1)(unpack)
    package = b""
    while True:
        news, tasks = pickle.loads(connection.recv_bytes())
        package = news or package
        try:
            transform, generators = unpacked(package)
            results, failure = transform.answer(_seeding(tasks, generators))
        except BaseException as error:
            results, failure = [], error
        answer = results, None if failure is None else _portable(failure)
        connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))


if __name__ == "__main__":
    # The rest is the parent's command line, which a user's module may parse when it is imported.
    _, descriptor, parent, *sys.argv = sys.argv
    with contextlib.suppress(EOFError, ConnectionError):
        main(int(descriptor), int(parent))
