"""Worker processes, each of which holds a copy of a map's operations.

They are fresh interpreters: a fork of a process with threads can hang, and `multiprocessing`'s
spawn would run a script again that has no `__main__` guard.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing import Pipe

from mlconform_reference.pipeline.errors import BadRow
from mlconform_reference.pipeline.parallel import Worker
from mlconform_reference.pipeline.transform import Answer, Task

_ONE_THREAD_EACH = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.5


class ProcessPool:
    def __init__(self, size: int, pack: Callable[[], bytes]) -> None:
        self._pack = pack
        self._package = pack()
        self._owner = os.getpid()
        self._processes = [_Process(lambda: self._package) for _ in range(size)]

    def refresh(self) -> None:
        """Copy the operations as they are now. Each worker gets them with its next rows."""
        self._package = self._pack()

    def workers(self) -> list[Worker]:
        return [process.answer for process in self._processes]

    def close(self) -> None:
        if os.getpid() == self._owner:  # A forked child inherits the pool, but not the workers.
            for process in self._processes:
                process.kill()


class _Process:
    def __init__(self, package: Callable[[], bytes]) -> None:
        self._package = package
        self._sent = b""
        self._connection, theirs = Pipe()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), *sys.argv]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is the consumer's to handle.
                env=_ONE_THREAD_EACH | os.environ | {"PYTHONPATH": search_path},
            )

    def answer(self, tasks: Sequence[Task]) -> Answer:
        package = self._package()
        news = None if package == self._sent else package
        self._sent = package
        try:
            self._connection.send_bytes(pickle.dumps((news, tasks), pickle.HIGHEST_PROTOCOL))
            # The pid as well as the pipe, which a child of the worker may hold open.
            while not self._connection.poll(_POLL_SECONDS):
                if self._process.poll() is not None:
                    raise EOFError
            answer: Answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            later = f" It had this row and {len(tasks) - 1} more." if len(tasks) > 1 else ""
            raise BadRow(f"Its worker process {self._fate()}.{later}") from None
        return answer

    def _fate(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
