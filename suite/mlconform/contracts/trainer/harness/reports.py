"""Hold the losses and the evaluations that a run reported against the oracle's run."""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from mlconform.checking import Arrays, Violation
from mlconform.contracts.trainer.harness.metric_comparisons import assert_metrics, picked
from mlconform.contracts.trainer.harness.plots import plotted, values_plot
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import probe_models
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.protocol import Conventions, Metrics


def assert_at_intervals(what: str, got: Collection[int], every: int, start: int, end: int) -> None:
    """A resumed run may count the interval from its own start."""
    steps = [start, *sorted(step for step in got if step > start), end + 1]
    if max(got, default=0) > end or any(b - a > every for a, b in itertools.pairwise(steps)):
        raise Violation(
            f"steps with {what} in a run from step {start} to {end}: got {sorted(got)}, expected "
            f"one at least every {every} steps"
        )


def assert_losses(
    job: Job, conventions: Conventions, got: Mapping[int, float], run: oracle.Run, start: int = 0
) -> None:
    """After a resume at `start`, a mean may begin there, or where it would have without one."""
    kind, steps = conventions.reported_loss, [step for step in got if start < step <= job.steps]
    last_due = start - start % (job.log_every or 1)
    spans = {
        step: {
            "last": [step - 1],
            "window": [before, last_due if before == start else before],
            "running": [start, 0],
        }[kind]
        for before, step in zip([start, *steps], steps, strict=False)
    }
    means = {step: [float(np.mean(run.losses[at:step])) for at in spans[step]] for step in steps}
    with plotted(lambda: values_plot("loss", got, {step: means[step][0] for step in steps})):
        for step in steps:
            allowed = means[step] + run.batch_losses[step - 1][-1:] * (kind == "last")
            bounds = [(each, each) for each in allowed]
            if not _has_equal_batches(job):
                # Sound trainers weight unequal batches differently, and each takes some mean.
                batches = list(itertools.chain(*run.batch_losses[min(spans[step]) : step]))
                bounds.append((min(batches), max(batches)))
            margin = oracle.LOSS_TOLERANCE
            if not any(low - margin <= got[step] <= high + margin for low, high in bounds):
                span = f"updates {spans[step][0] + 1} to {step}"
                when = f"reported at step {step}, declared as the mean of {span}"
                assert_metrics(got={"loss": got[step]}, expected={"loss": allowed[0]}, when=when)


def assert_evaluations(
    job: Job, conventions: Conventions, got: Mapping[int, Metrics], weights: list[Arrays]
) -> None:
    """The validation data has equal batches. Its loss may include the L2 penalty."""
    seen = {step: picked(each, ["loss"])["loss"] for step, each in got.items() if step > 0}
    due = {step: probe_models.loss(each, job.validation) for step, each in enumerate(weights)}
    with plotted(lambda: values_plot("validation loss", seen, due)):
        for step in sorted(seen.keys() & due.keys()):
            penalised = due[step] + oracle.penalty(job, weights[step], conventions)
            if not abs(seen[step] - penalised) <= oracle.LOSS_TOLERANCE:
                when = f"of validation at step {step}"
                assert_metrics(got=got[step], expected={"loss": due[step]}, when=when)


def _has_equal_batches(job: Job) -> bool:
    return len(job.train) % (job.batch_size * job.accumulate) == 0 and bool(job.train.mask.all())
