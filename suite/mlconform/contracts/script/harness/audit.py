"""The runs of one audit. Each is made when a check first asks for it, and then shared."""

import contextlib
import functools
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mlconform.checking import (
    CheckContext,
    CheckEnded,
    Harness,
    NotApplicable,
    Unanswered,
    requirement,
)
from mlconform.contracts.script.harness.runs import Run, Runner
from mlconform.contracts.script.harness.traces import Trace
from mlconform.contracts.script.observer.events import Read, Refused, Seeded, TorchImported, Write
from mlconform.contracts.script.protocol import OUT, Script

_Value = TypeVar("_Value")
_SEED, _OTHER_SEED, _RESUMED_SEED = 1, 2, 3
_STEPS_AFTER_A_RESUME = 3

audited = functools.partial(requirement, shares="runs")


class Resume(NamedTuple):
    first: Run
    second: Run


def _once(method: Callable[["Audit"], _Value]) -> Callable[["Audit"], _Value]:
    """Its value, or how it ended, holds for all checks."""

    @functools.wraps(method)
    def shared(audit: "Audit") -> _Value:
        if method not in audit.outcomes:
            try:
                audit.outcomes[method] = method(audit)
            except CheckEnded as error:
                audit.outcomes[method] = error
        if isinstance(outcome := audit.outcomes[method], CheckEnded):
            raise outcome
        value: _Value = outcome
        return value

    return shared


class Audit(Harness[Script]):
    def __init__(self, context: CheckContext) -> None:
        super().__init__(context.adapter)
        self.outcomes: dict[object, Any] = {}
        self.time_limit, self.is_thorough = context.time_limit, context.for_all.thorough
        # Its name is short, since a loader's workers make sockets in it.
        scratch = Path(tempfile.mkdtemp(prefix=""))
        # TemporaryDirectory may change the mode of what a link in it leads to.
        self.callback(shutil.rmtree, scratch, ignore_errors=True)
        self._runner = Runner(context, scratch)
        self._last: Run | None = None

    @classmethod
    def for_check(cls, context: CheckContext) -> AbstractContextManager["Audit"]:
        key = cls, id(context.adapter)
        return contextlib.nullcontext(context.cache.get(key, lambda: cls(context)))

    @property
    def ranks(self) -> list[Trace]:
        return self.unbroken().ranks

    @_once
    def unbroken(self) -> Run:
        return self._start("without a break", _SEED, self.adapter.steps)

    def _start(self, title: str, seed: int, steps: int | None) -> Run:
        self._last = run = self._runner.start(title, seed=seed, steps=steps)
        if problem := self.why_it_failed(run):
            raise Unanswered(f"The command {problem}\n{run.last_words}")
        return run

    def why_it_failed(self, run: Run) -> str | None:
        steps = max((trace.steps for trace in run.traces), default=0)
        when = f"after update {steps}" if steps else "before its first update"
        if not run.status and not run.of(TorchImported):
            ending = f"ran for {self.time_limit:g} s" if run.has_stalled else "ended"
            what = (
                f"{ending}, and none of its processes imported torch. Python's -I, -E and -S keep "
                "the audit out, and so does a shell script that replaces PYTHONPATH."
            )
        elif run.has_stalled:
            lines = [trace.events[-1].line for trace in run.traces if trace.events][-1:]
            where = f" It was last seen at {lines[0]}." if lines and lines[0] else ""
            what = (
                f"made no update for {self.time_limit:g} s, {when}.{where} If it is only slow, "
                "raise --timeout."
            )
        elif run.status:
            how = f"status {run.status}" if run.status > 0 else f"signal {-run.status}"
            what = f"ended with {how}, {when}.{_advice(run)}"
        elif not steps:
            what = (
                "ended without an update. The audit looks for `step()` of a torch.optim optimiser."
            )
        else:
            return None
        return what

    def _stop(self) -> int | None:
        """A save that the unbroken run goes on after. A later one is also in a later epoch."""
        run = self.unbroken()
        saves = (
            [s for s in run.saves if s + more <= run.steps] for more in (_STEPS_AFTER_A_RESUME, 1)
        )
        return next((found[-1] for found in saves if found), None)

    @_once
    def reseeded(self) -> Run:
        """With other states in the generators, and in Python's hashes, before the script starts."""
        return self._start(
            "from other random states", _OTHER_SEED, self._stop() or self.unbroken().steps
        )

    @_once
    def repeated(self) -> Run:
        return self._start("the same again", _SEED, self._stop() or self.unbroken().steps)

    @_once
    def resumed(self) -> Resume:
        unbroken = self.unbroken()
        if not (stop := self._stop()):
            raise NotApplicable(_why_no_save(unbroken))
        # If the script's own seed decides all, the run for RUN-13 serves here too.
        first = self.reseeded() if unbroken.ranks[0].of(Seeded) else self.repeated()
        if first is not self._last or not agree(first, unbroken):
            first = self.repeated()
        if first is not self._last:
            first = self._start("up to a save", _SEED, stop)
        self._last = None
        if missing := self._runner.missing_for_a_resume():
            raise NotApplicable(
                f"--resume-args names {missing}, which is not there after update {stop}. Correct "
                "that, have it save more often, or raise --steps."
            )
        second = self._runner.resume("resumed", seed=_RESUMED_SEED, steps=unbroken.steps - stop)
        if not self.adapter.resume_args and not (
            checkpoints_read(first, second) or (second.status == 0 and not second.ranks)
        ):
            raise NotApplicable(
                "Started again in the same folder, it reads no checkpoint. Give --resume-args."
            )
        return Resume(first, second)

    def killed_in_a_save(self) -> Iterator[Resume]:
        first, second = self.resumed()
        if len(first.saves) < 2:
            raise NotApplicable(
                "It saves only once, with updates left. Save more often, or raise --steps."
            )
        read = checkpoints_read(first, second)
        if _names_one_save(self.adapter.resume_args, first, read):
            raise NotApplicable(
                "--resume-args names one save, so the script has no choice after a kill. Have it "
                "find its newest checkpoint."
            )
        moments = _moments(first, {_kind_of(path) for path in read})
        for moment in moments if self.is_thorough else moments[-1:]:
            self._last = None
            title, steps = "killed in a save", first.saves[-1] + 2
            killed = self._runner.start(title, seed=_SEED, steps=steps, fatal_write=moment)
            if not any(write.is_fatal for write in killed.of(Write)):
                raise NotApplicable("It saves at other updates in each run, so no kill hit a save.")
            yield Resume(
                killed, self._runner.resume("resumed after that", seed=_RESUMED_SEED, steps=1)
            )


def agree(one: Run, other: Run) -> bool:
    """Whether they have the same weights and inputs, as far as both go."""
    return all(
        (a.update.weights, a.inputs) == (b.update.weights, b.inputs)
        for ours, theirs in zip(one.ranks, other.ranks, strict=False)
        for a, b in zip(ours.windows, theirs.windows, strict=False)
        if a.update and b.update
    )


def checkpoints_read(first: Run, second: Run) -> dict[str, Read]:
    """The files of the first run's saves that the second has read, by their paths."""
    saved = [write for write in first.of(Write) if write.step in first.saves]
    places = tuple(f"{write.path}/" for write in saved)
    reads = (read for read in second.of(Read) if not read.step)
    return {read.path: read for read in reads if f"{read.path}/".startswith(places)}


def _names_one_save(arguments: list[str], run: Run, read: Iterable[str]) -> bool:
    """As in `--resume {out}/checkpoint-8`, where each save has another number."""
    steps = defaultdict[str, set[int]](set)
    for write in run.of(Write):
        steps[write.path].add(write.step)
    once = (Path(run.named(path)) for path in read if len(steps[path]) <= 1)
    numbered = {part for path in once for part in path.parts if re.search(r"\d", part)}
    return any(Path(argument).name in numbered for argument in arguments)


def _kind_of(path: str) -> str:
    return re.sub(r"\d+", "", Path(path).name)


def _moments(run: Run, needed: set[str]) -> list[list[int]]:
    """The last save's writes, as `Plan.fatal_write` has them, with the most dangerous last."""
    found = []
    for trace in run.ranks:
        writes = [write for write in trace.of(Write) if write.step == run.saves[-1]]
        moved = {write.source: write.path for write in writes if write.source}
        for number, write in enumerate(writes, 1):
            is_needed = _kind_of(moved.get(write.path, write.path)) in needed
            if is_needed or write.is_checkpoint:
                danger = not write.source, is_needed, write.path not in moved
                found.append((danger, [trace.rank, write.step, number]))
    return [moment for _, moment in sorted(found)]


def _advice(run: Run) -> str:
    if refused := run.of(Refused):
        return (
            f" It may not write to {refused[-1].path} ({refused[-1].line}). Have it write under "
            f"{OUT}, or allow that path with --writable."
        )
    if "Permission denied" in run.output:
        return f" It may write only under {OUT}, and where --writable allows."
    return " It waits for input, and an audit gives none." if "EOFError" in run.output else ""


def _why_no_save(run: Run) -> str:
    what = "only after its last update" if run.saves else f"nothing in {run.steps} updates"
    longer = ", or raise --steps" if run.status is None else ""
    refusal = _advice(run) if run.of(Refused) else ""
    return f"It saves {what}. Have it save a checkpoint on the way{longer}.{refusal}"
