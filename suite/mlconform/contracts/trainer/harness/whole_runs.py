"""Judge all that a run returns and leaves behind: weights, reports, checkpoints and the best."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mlconform.checking import Arrays, Violation, assert_close, is_close
from mlconform.contracts.trainer.harness import reports
from mlconform.contracts.trainer.harness.plots import plotted, weights_plot
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import probe_models
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.protocol import Trained

Leg = tuple[Job, Trained]


def assert_as_modelled(trainer: Trainer, job: Job, legs: Sequence[Leg], folder: Path) -> None:
    """`legs` ran one after the other in the folder, and together they are `job`."""
    run = trainer.expect_nearest(job, legs[-1][1].weights)
    due, tolerance = dict(enumerate(run.weights)), oracle.tolerance(job)
    saved = trainer.checkpoints(job, folder) if job.save_every else {}
    ends = {leg.steps: trained.weights for leg, trained in legs}
    with plotted(lambda: weights_plot({0: job.weights, **saved, **ends}, due)):
        for leg, trained in legs:
            when = f"after the run to step {leg.steps}"
            assert_close(
                got=trained.weights, expected=due[leg.steps], tolerance=tolerance, when=when
            )
            if trained.step != leg.steps:
                raise Violation(f"the trainer's step counter {when}: got {trained.step}")
        for step in sorted(saved.keys() & due.keys()):
            when = f"in the checkpoint of step {step}"
            assert_close(got=saved[step], expected=due[step], tolerance=tolerance, when=when)
    for start, (leg, trained) in zip([0, *(leg.steps for leg, _ in legs)], legs, strict=False):
        _assert_reports(trainer, leg, trained, run, start, has_losses=bool(legs[0][1].losses))
    if job.save_every:
        _assert_kept(trainer, job, list(saved))
    if job.keep_best:
        evaluated = [step for _, trained in legs for step in trained.evaluations]
        _assert_best(job, trainer.best(job, folder), due, evaluated)


def _assert_reports(
    trainer: Trainer, job: Job, trained: Trained, run: oracle.Run, start: int, *, has_losses: bool
) -> None:
    conventions, batches = trainer.conventions, -(-len(job.train) // job.batch_size)
    if conventions.remainder == "dropped":
        batches = len(job.train) // job.batch_size
    is_cut = conventions.short_window != "carried" and batches % job.accumulate != 0
    # An adapter may have no losses for a job that saves or evaluates.
    if job.log_every and has_losses:
        reports.assert_at_intervals("a loss", trained.losses, job.log_every, start, job.steps)
    # A penalty may be left to the optimiser, and a scaled window's loss may be scaled too.
    if not job.l2 and not (is_cut and conventions.short_window == "scaled"):
        reports.assert_losses(job, conventions, trained.losses, run, start)
    # A trainer that counts its interval in batches is out of step after a short window.
    if job.evaluate_every and not is_cut:
        got = trained.evaluations
        reports.assert_at_intervals("an evaluation", got, job.evaluate_every, start, job.steps)
        reports.assert_evaluations(job, conventions, got, run.weights)


def _assert_kept(trainer: Trainer, job: Job, steps: list[int]) -> None:
    assert job.save_every
    if max(steps, default=0) != job.steps:
        raise Violation(f"checkpoints: got {steps}, expected the newest to be of step {job.steps}")
    # The best may be kept beside the newest, or be counted among them.
    if job.keep and not job.keep <= len(steps) <= job.keep + job.keep_best:
        raise Violation(f"checkpoints when keeping {job.keep}: got {steps}")
    if trainer.has("rotation") and not (job.keep and job.keep_best):
        oldest = steps[0] if job.keep else 0
        reports.assert_at_intervals("a checkpoint", steps, job.save_every, oldest, job.steps)


def _assert_best(job: Job, got: Arrays, due: Mapping[int, Arrays], evaluated: list[int]) -> None:
    """An evaluation that the job did not ask for may count or not."""
    assert job.evaluate_every
    scores = {step: probe_models.loss(due[step], job.validation) for step in evaluated}
    asked = [step for step in scores if step and step % job.evaluate_every == 0]
    bar = min(scores[step] for step in asked or scores) + oracle.LOSS_TOLERANCE
    allowed = sorted((step for step in scores if scores[step] <= bar), key=scores.__getitem__)
    tolerance = oracle.tolerance(job)
    if not any(is_close(got=got, expected=due[step], tolerance=tolerance) for step in allowed):
        when = f"of the best checkpoint, where step {allowed[0]} has the lowest loss"
        assert_close(got=got, expected=due[allowed[0]], tolerance=tolerance, when=when)
