"""One run of the command under the observer."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mlconform.checking import CheckContext, Command, note_progress, restart_clock
from mlconform.contracts.script import observer
from mlconform.contracts.script.harness import workspace
from mlconform.contracts.script.harness.traces import Trace
from mlconform.contracts.script.observer.events import PLAN_VARIABLE, Broke, Event, Plan, Write
from mlconform.contracts.script.protocol import OUT, Script

_Event = TypeVar("_Event", bound=Event)
_POLL_SECONDS = 0.02
_QUIET_SECONDS = 1.0
_LAST_LINES, _LONGEST_LINE = 15, 300


@dataclass
class Run:
    traces: list[Trace]
    status: int | None
    """None if the suite has ended it."""
    has_stalled: bool
    output: str
    out: Path
    folder: Path
    """The stand-in for the working directory."""

    @functools.cached_property
    def ranks(self) -> list[Trace]:
        """The processes that train. Of several with one rank, the one that got furthest."""
        ordered = sorted(self.traces, key=lambda trace: trace.steps)
        by_rank = {trace.rank: trace for trace in ordered if trace.steps}
        return [by_rank[rank] for rank in sorted(by_rank)]

    @property
    def steps(self) -> int:
        return min((trace.steps for trace in self.ranks), default=0)

    @functools.cached_property
    def saves(self) -> list[int]:
        """The steps after which it wrote a checkpoint."""
        writes = (write for trace in self.ranks for write in trace.of(Write))
        return sorted({write.step for write in writes if write.is_checkpoint and write.step})

    def of(self, kind: type[_Event]) -> list[_Event]:
        return [event for trace in self.traces for event in trace.of(kind)]

    def named(self, text: str) -> str:
        """With the run's folders as the user knows them."""
        return text.replace(str(self.out), OUT).replace(f"{self.folder}/", "")

    @property
    def last_words(self) -> str:
        lines = [
            line[:_LONGEST_LINE] for line in self.named(self.output).splitlines() if line.strip()
        ]
        # torchrun's summary comes after the error that it is about.
        ends = [at for at, line in enumerate(lines) if "elastic/multiprocessing/api.py" in line]
        lines = lines[: ends[0] if ends else None][-_LAST_LINES:]
        return "\n".join(["Its last output:", *lines]) if lines else "It printed nothing."

    @property
    def exception(self) -> str:
        """The first line of the last one that it printed, or else its last words."""
        found = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", self.output, re.M)
        own = [each for each in found if "ChildFailedError" not in each]
        return self.named(own[-1]).partition(". ")[0][:_LONGEST_LINE] if own else self.last_words


class Runner:
    """All runs have the same paths, since a checkpoint or a seed may depend on them."""

    def __init__(self, context: CheckContext, scratch: Path) -> None:
        self._script: Script = context.adapter
        self._context, self._scratch = context, scratch.resolve()
        self._root, self._temporary = self._scratch / "run", self._scratch / "t"
        self._temporary.mkdir()
        self._folder, self._count = self._root, 0
        self._scripts = workspace.scripts_in(self._script.command, self._script.folder)

    def start(
        self, title: str, *, seed: int, steps: int | None, fatal_write: list[int] | None = None
    ) -> Run:
        shutil.rmtree(self._root, ignore_errors=True)
        (self._root / "out").mkdir(parents=True)
        scripts = self._scripts.values()
        self._folder = workspace.stand_in(self._script.folder, scripts, self._root / "cwd")
        return self._run(title, self._script.command, seed, steps, fatal_write)

    def resume(self, title: str, *, seed: int, steps: int) -> Run:
        """On the files of the last run."""
        return self._run(title, self._script.command + self._script.resume_args, seed, steps, None)

    def _filled(self, word: str) -> str:
        if word in self._scripts and Path(word).is_absolute():
            return str(self._folder / self._scripts[word])
        return word.replace(OUT, str(self._root / "out"))

    def missing_for_a_resume(self) -> str | None:
        """A file under `{out}` that the arguments name, and that the last run has not made."""
        for word in self._script.resume_args:
            _, out, rest = word.partition(OUT)
            if (
                out
                and re.fullmatch(r"/[\w./=-]+", rest)
                and not Path(self._filled(out + rest)).exists()
            ):
                return out + rest
        return None

    def _run(
        self,
        title: str,
        words: Sequence[str],
        seed: int,
        steps: int | None,
        fatal: list[int] | None,
    ) -> Run:
        script, self._count = self._script, self._count + 1
        (folder := self._scratch / f"traces-{self._count}").mkdir()
        output = folder.with_suffix(".txt")
        writable = [self._root, self._temporary, folder, output, *script.writable]
        writable += workspace.usual_places(script.folder)
        plan = Plan(str(folder), str(self._root), list(map(str, writable)), seed, steps, fatal)
        variables = workspace.variables(self._temporary) | {
            PLAN_VARIABLE: json.dumps(dataclasses.asdict(plan)),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(seed),
            "PWD": str(self._folder),
        }
        with self._context.processes.open_command(
            list(map(self._filled, words)),
            folder=self._folder,
            variables=variables,
            output=output,
            first_on_path=Path(observer.__file__).with_name("startup"),
            writable=writable,
            may_be_unconfined=script.unconfined,
        ) as command:
            watch = _Watch(command, plan, [script.folder, self._folder], self._context.time_limit)
            has_stalled = not watch.wait(f"Run {self._count}: {title}")
            status, printed = command.status(), command.output()
        watch.read_on()
        run = Run(
            list(watch.traces.values()),
            status,
            has_stalled,
            printed,
            self._root / "out",
            self._folder,
        )
        for event in run.of(Broke):
            raise RuntimeError(f"The observer raised at {event.line}:\n{event.traceback}")
        return run


class _Watch:
    def __init__(
        self, command: Command, plan: Plan, folders: list[Path], time_limit: float
    ) -> None:
        self.traces: dict[Path, Trace] = {}
        self._command, self._plan, self._folders, self._limit = command, plan, folders, time_limit

    def read_on(self) -> None:
        for path in sorted(Path(self._plan.traces).iterdir()):
            if path not in self.traces:
                self.traces[path] = Trace(path, self._folders)
            self.traces[path].read_on()

    def wait(self, title: str) -> bool:
        """Until the run is over. False if it made no update within the time limit."""
        updates, deadline = -1, 0.0
        for _ in self._polls():
            if self._command.status() is not None:
                return True
            if self._is_over():
                self._let_saves_finish()
                return True
            steps = [trace.steps for trace in self.traces.values()]
            if sum(steps) > updates:
                updates, deadline = sum(steps), time.monotonic() + self._limit
                note_progress(title, f"update {max(steps, default=0)}")
            if time.monotonic() > deadline:
                break
        return any(trace.is_stopped for trace in self.traces.values())

    def _polls(self) -> Iterator[None]:
        while True:
            self.read_on()
            restart_clock()
            yield
            time.sleep(_POLL_SECONDS)

    def _is_over(self) -> bool:
        traces = self.traces.values()
        for trace in traces if self._plan.fatal_write else ():
            last = trace.events[-1] if trace.events else None
            if isinstance(last, Write) and last.is_fatal:
                return not self._command.has_process(trace.pid)
        if not (first := next((trace for trace in traces if trace.is_stopped), None)):
            return False
        # Only the rank that saves can tell that there is enough to judge. The others wait for it.
        is_exact = self._plan.steps is not None
        there = [t for t in traces if t.is_stopped or (not is_exact and t.steps >= first.steps)]
        return len(there) >= first.ranks

    def _let_saves_finish(self) -> None:
        writes = (write for trace in self.traces.values() for write in trace.of(Write))
        if self._plan.fatal_write or not any(write.is_in_background for write in writes):
            return
        earlier, since = None, time.monotonic()
        deadline = since + self._limit
        for _ in self._polls():
            if earlier != (earlier := _sizes(self._plan.root)):
                since = time.monotonic()
            if time.monotonic() > min(since + _QUIET_SECONDS, deadline):
                return


def _sizes(root: str) -> dict[str, int]:
    found = {}
    for folder, _, names in os.walk(root):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                found[str(path)] = path.lstat().st_size
    return found
