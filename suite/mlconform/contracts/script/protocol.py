"""A command as a target. `mlconform audit` makes one from its options."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from mlconform.checking import Adapter, ProtocolError

OUT = "{out}"


def _words(command: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [os.fspath(w) for w in command]


class Script(Adapter):
    """A training command, in which `{out}` stands for a new folder of each run.

    Args:
        command: Its words, or one string that is split as a shell would.
        resume_args: What is added to the command to resume from `{out}`.
        steps: The updates after which a run is stopped. By default, once there is enough to judge.
        writable: Further files and folders that it may change.
        unconfined: Run it even where the kernel cannot stop its writes.
        folder: Its working directory. By default, the current one.
    """

    component = "script"

    def __init__(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        resume_args: str | Sequence[str] = (),
        steps: int | None = None,
        writable: Sequence[str | os.PathLike[str]] = (),
        unconfined: bool = False,
        folder: str | os.PathLike[str] = ".",
    ) -> None:
        self.command, self.resume_args = _words(command), _words(resume_args)
        if not self.command or (steps is not None and steps < 1) or isinstance(writable, str):
            raise ProtocolError(
                "A Script takes a command, steps from 1 on, and a list as `writable`."
            )
        self.steps, self.unconfined, self.folder = steps, unconfined, Path(folder).resolve()
        self.writable = [Path(each).expanduser().resolve() for each in writable]
