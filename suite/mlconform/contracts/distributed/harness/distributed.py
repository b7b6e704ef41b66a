"""An adapter as the checks see it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from mlconform.checking import (
    CheckContext,
    CheckEnded,
    Harness,
    NotApplicable,
    NotOnTheDevice,
    PartsFailed,
    ProtocolError,
    Raised,
    Violation,
    classify,
    require_placement,
)
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.observer import Plan, train_as_rank
from mlconform.contracts.distributed.harness.records import Run
from mlconform.contracts.distributed.job import LAYOUTS, MESHES, Job, Layout
from mlconform.contracts.distributed.protocol import DistributedAdapter

_USUAL = Plan()


class Refused(Raised):
    """A new job raised before its first update."""


class Distributed(Harness[DistributedAdapter]):
    def __init__(self, context: CheckContext) -> None:
        super().__init__(adapter := context.adapter)
        self.conventions = adapter.conventions
        self.device = context.device
        self.is_thorough = context.for_all.thorough
        self.patience = context.time_limit / 16
        """Seconds to wait for an event that takes milliseconds on an idle machine."""
        self._processes = context.processes
        refused = adapter.gpu_only if self.device == "cpu" else ()
        self.layouts = [each for each in LAYOUTS if self.has(each) and each not in refused]

    @classmethod
    def for_check(cls, context: CheckContext) -> Self:
        return cls(context)

    @property
    def plain_layouts(self) -> list[Layout]:
        """A mesh takes four times as long, so most checks leave it to a thorough run."""
        return self._usually(each for each in self.layouts if each not in MESHES)

    @property
    def data_layouts(self) -> list[Layout]:
        """Those in which ranks have different rows."""
        found: list[Layout] = [each for each in self.layouts if each != "tensor_parallel"]
        return [each for each in found if each in self.plain_layouts] or found

    @property
    def outer_layouts(self) -> list[Layout]:
        """The least and the most sharded, for what seldom depends on the layout."""
        found = self.data_layouts or self.layouts
        return self._usually(dict.fromkeys(found[:1] + found[-1:]))

    def _usually(self, layouts: Iterable[Layout]) -> list[Layout]:
        return self.layouts if self.is_thorough else list(layouts) or self.layouts

    def on_each(
        self, layouts: Iterable[Layout], check: Callable[[Layout], None], *, may_refuse: bool = True
    ) -> None:
        """Each layout that does not pass is a part of the case.

        A framework may refuse a feature in some layouts, since that is not silent, but not in all.
        """
        errors: dict[str, Exception] = {}
        for layout in (layouts := list(layouts)):
            try:
                check(layout)
            except (CheckEnded, ProtocolError) as error:
                errors[layout] = error
        if sum(isinstance(each, NotApplicable) for each in errors.values()) == len(layouts):
            raise next(iter(errors.values()), NotApplicable("None of its layouts has this."))
        refused = [name for name, error in errors.items() if isinstance(error, Refused)]
        if may_refuse and len(refused) < len(layouts):
            errors |= {name: NotApplicable(f"It refuses this. {errors[name]}") for name in refused}
        if errors:
            raise PartsFailed({name: classify(error) for name, error in errors.items()})

    def job(self, layout: Layout, ranks: int = 2, *, batches: int = 3, **settings: Any) -> Job:
        """With `batches` whole ones per rank and epoch, unless `train` is given."""
        job = Job(
            layout=layout,
            ranks=4 if layout in MESHES else ranks,
            device=self.device,
            weights=problems.weights(),
            train=problems.rows(0),
        )
        return replace(problems.with_batches(job, batches), **settings)

    def start(
        self, job: Job, folder: Path | None = None, plan: Plan = _USUAL, *, outlive: bool = False
    ) -> Run:
        """However it ends. With `outlive`, no rank is ended because another has failed."""
        if job.device != "cpu" and (count := self.adapter.device_count(job.device)) < job.ranks:
            raise NotOnTheDevice(f"{job.ranks} ranks need as many devices, and there are {count}.")
        arguments = job, folder or self.folder(), plan
        ranks = self._processes.run_ranks(
            job.ranks, train_as_rank, *arguments, outlive_a_failure=outlive
        )
        for rank in ranks.each:
            if rank.has_returned:
                require_placement(rank.value.devices, job.device)
        return Run(job, ranks)

    def train(self, job: Job, folder: Path | None = None, plan: Plan = _USUAL) -> Run:
        """A run that has no reason to fail, except for the kill that `plan` may end it with."""
        is_new = not (folder and any(folder.iterdir()))
        run = self.start(job, folder, plan)
        if plan.killed_after in run.counts:
            return run
        try:
            run.ranks.values()
        except CheckEnded as error:
            is_refusal = type(error) is Raised and is_new and not any(run.counts)
            ending = Refused(str(error)) if is_refusal else error
            ending.add_note(f"The job was {problems.described(job)}.")
            raise ending from None
        if len(set(run.counts)) > 1:
            raise Violation(f"the updates of each rank: got {run.counts}, expected equal numbers")
        return run
