import dataclasses

from faults.ema import fault
from mlconform_reference.ema import EmaHook, Priority


@fault("EMA-21", "default")
class ResumesTrainingFromTheAverage(EmaHook):
    was_loaded = False

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.was_loaded = True

    def before_epoch(self, runner):
        if self.was_loaded:
            self.ema.write_back()
        self.was_loaded = False


@fault("EMA-21")
class StartsTheAverageAgainFromTheWeights(ResumesTrainingFromTheAverage):
    def before_epoch(self, runner):
        if self.was_loaded:
            live = runner.model.module.state_dict()
            self.ema.load_state_dict(self.ema.state_dict() | {"average": live})
        self.was_loaded = False


@fault("EMA-21", "default")
class TrainsAgainFromScratch:
    def train(self, job):
        folder = job.folder / str(job.resume)
        folder.mkdir()
        return super().train(dataclasses.replace(job, folder=folder))


class OnEveryBatch(EmaHook):
    def after_step(self, runner):
        pass

    def after_batch(self, runner):
        self.ema.update()


@fault("EMA-30")
@fault("EMA-27")
class RunsBeforeTheOptimiser(OnEveryBatch):
    priority = Priority.OPTIMIZER - 1


@fault("EMA-27")
class AlsoUpdatesAfterEachEpoch(EmaHook):
    def after_epoch(self, runner):
        self.ema.update()


@fault("EMA-28", "accumulate", "skipped-step")
@fault("EMA-27", "accumulate")
class TicksOnBatches(OnEveryBatch):
    """SWivid/F5-TTS#631"""


@fault("EMA-29")
class AlwaysWritesBack(EmaHook):
    def after_run(self, runner):
        runner.model.module.load_state_dict(self.ema.average())


@fault("EMA-30")
class IgnoresItsDecayArgument(EmaHook):
    """Under the ramp this moves the result by 1.4e-4."""

    def __init__(self, decay, **options):
        default = dataclasses.replace(decay, decay=0.9999) if callable(decay) else 0.9999
        super().__init__(default, **options)


@fault("EMA-30")
class WritesBackWithoutSayingSo(EmaHook):
    def after_run(self, runner):
        self.ema.write_back()
