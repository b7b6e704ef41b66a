"""A user's own command, which may write only where it is allowed to."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from mlconform.checking.exceptions import Unanswered
from mlconform.execution import landlock, reaper
from mlconform.execution.process import USERS_SEARCH_PATH

_LAST_OUTPUT_BYTES = 50_000
_HANDS_ITS_WORK_ON = {
    "docker",
    "podman",
    "kubectl",
    "ssh",
    "sbatch",
    "srun",
    "qsub",
    "tmux",
    "screen",
}


class _Command:
    def __init__(self, process: subprocess.Popen[bytes], output: IO[bytes]) -> None:
        self._process, self._output = process, output

    def status(self) -> int | None:
        return self._process.poll()

    def output(self) -> str:
        start = max(0, os.fstat(self._output.fileno()).st_size - _LAST_OUTPUT_BYTES)
        return os.pread(self._output.fileno(), _LAST_OUTPUT_BYTES, start).decode(errors="replace")

    def has_process(self, pid: int) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False


@contextlib.contextmanager
def open_command(
    words: Sequence[str],
    *,
    folder: Path,
    variables: Mapping[str, str],
    output: Path,
    first_on_path: Path,
    writable: Sequence[Path],
    may_be_unconfined: bool,
) -> Iterator[_Command]:
    program = words[0]
    if Path(program).name in _HANDS_ITS_WORK_ON:
        raise Unanswered(
            f"{program} has another process do the work, which an audit can neither see nor "
            "confine. Run mlconform itself where the training runs."
        )
    if not shutil.which(str(folder / program) if "/" in program else program):
        hint = " To run a Python file, put `python` before it." * program.endswith(".py")
        hint += " To set a variable, put `env` before it." * ("=" in program)
        raise Unanswered(f"There is no program {program!r}, or it is not executable.{hint}")
    # As in `env PYTHONPATH=src python train.py`.
    words = [re.sub("^PYTHONPATH=", lambda key: f"{key[0]}{first_on_path}:", w) for w in words]
    output.touch()
    if landlock.is_available():
        words = [sys.executable, "-IS", landlock.__file__, *map(str, writable), "--", *words]
    elif not may_be_unconfined:
        raise Unanswered(
            "This kernel cannot keep the command from changing your files. That takes Landlock, in "
            "Linux 6.2 or later. With --unconfined, only the writes of Python code are stopped."
        )
    users = os.environ.get(USERS_SEARCH_PATH, os.environ.get("PYTHONPATH"))
    path, tag = os.pathsep.join(filter(None, [str(first_on_path), users])), reaper.new_tag()
    # To a file, since a process that it leaves behind would hold a pipe open.
    with output.open("a+b") as file:
        process = subprocess.Popen(
            words,
            cwd=folder,
            env={**os.environ, **variables, "PYTHONPATH": path, tag: "1"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            yield _Command(process, file)
        finally:
            reaper.sweep(tag, process.pid)
            process.wait()
