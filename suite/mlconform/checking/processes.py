"""The further processes that a check can ask for. `mlconform.execution` starts them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from mlconform.checking.ranks import Ranks


class Subprocess(Protocol):
    """A process with the adapter imported, for one call. It leads a process group."""

    @property
    def pid(self) -> int: ...

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        """Have it call `function(adapter, *arguments)`. All of these are pickled."""

    def has_ended(self, seconds: float = 0) -> bool:
        """Whether the call has returned or the process has died, within `seconds`."""

    def result(self) -> Any:
        """Wait for the call's value, or raise what it raised."""

    def pause(self) -> None:
        """Stop its process group, and wait until it stands still."""

    def resume(self) -> None: ...

    def kill(self) -> None: ...


class Command(Protocol):
    """A user's own command, with all that it starts."""

    def status(self) -> int | None:
        """None while it runs."""

    def output(self) -> str:
        """The end of what it has printed, on both streams."""

    def has_process(self, pid: int) -> bool: ...


class Processes(Protocol):
    def open(self, *, new_interpreter: bool = False) -> AbstractContextManager[Subprocess]:
        """A process in which the adapter has not been used. Leaving the block kills it.

        It is forked, if that is safe, from one that has only imported the target. With
        `new_interpreter` it imports the target itself and has another hash seed, which is slow.
        """

    def run_ranks(
        self,
        count: int,
        function: Callable[..., object],
        *arguments: object,
        outlive_a_failure: bool = False,
    ) -> Ranks:
        """Call `function(adapter, rank, note, *arguments)` in processes that torchrun might start.

        Each `note(value)` is kept, and counts as progress. When a rank fails, the others are ended
        as a launcher would do it. With `outlive_a_failure` they have to end by themselves, as ranks
        on another machine do. No process is left when this returns.
        """

    def open_command(
        self,
        words: Sequence[str],
        *,
        folder: Path,
        variables: Mapping[str, str],
        output: Path,
        first_on_path: Path,
        writable: Sequence[Path],
        may_be_unconfined: bool,
    ) -> AbstractContextManager[Command]:
        """Start it without input, and with the user's own PYTHONPATH after `first_on_path`.

        The kernel lets it write only beneath `writable`. Leaving the block kills all its processes.
        """

    def run_script(self, script: Path, *arguments: str, folder: Path) -> tuple[int, str]:
        """Run a Python file in `folder`, without the target. Gives its status and its output."""
