import contextlib
import dataclasses
import itertools

import numpy as np

from faults.pipeline import fault
from toys.pipeline import Loader


@fault("PIPE-02", "chain", "workers")
class ComposesFromTheInsideOut(Loader):
    def apply(self, stage, row):
        return dataclasses.replace(stage, operations=stage.operations[::-1]).apply(row)


@fault("PIPE-02", "columns")
class PassesColumnsInTheRowsOrder(Loader):
    def apply(self, stage, row):
        columns = tuple(name for name in row if name in stage.columns)
        return dataclasses.replace(stage, columns=columns).apply(row)


@fault("PIPE-02")
class NarrowsEveryDouble(Loader):
    def apply(self, stage, row):
        doubles = [name for name, array in row.items() if array.dtype == np.float64]
        return stage.apply(row) | {name: row[name].astype(np.float32) for name in doubles}


@fault("PIPE-08")
class EndsInAFinallyBlock(Loader):
    def pass_on(self, error):
        return None


@fault("PIPE-08", "index-error")
class ReadsUntilIndexError(Loader):
    def source(self):
        with contextlib.suppress(IndexError):
            yield from super().source()


@fault("PIPE-08", "stop-iteration")
class UsesTheBuiltinMap(Loader):
    """Lightning-AI/pytorch-lightning#5055"""

    def map(self, rows, stage):
        return map(stage.apply, rows)


@fault("PIPE-33", "epochs", "workers")
@fault("PIPE-35")
class SeedsAlikeEveryEpoch(Loader):
    def random(self, *purpose):
        return np.random.default_rng([self.recipe.seed, *purpose])


@fault("PIPE-33", "workers")
class WorkersInheritOneGenerator(Loader):
    def randommap(self, rows, stage):
        copies = [self.random(1) for _ in range(stage.workers)]
        for position, row in enumerate(rows):
            yield row | {stage.column: np.array(copies[position % stage.workers].random())}


@fault("PIPE-05")
@fault("PIPE-33", "seed", "seed-workers")
class TakesZeroForNoSeed(Loader):
    def random(self, *purpose):
        return super().random(*purpose) if self.recipe.seed else np.random.default_rng()


@fault("PIPE-04", "buffer", "large-buffer", "whole")
@fault("PIPE-33", "seed", "seed-workers")
class HasAFixedSeed(Loader):
    def random(self, *purpose):
        return np.random.default_rng([self.epoch, *purpose])


@fault("PIPE-08", "table-workers", "stream-workers")
class FeederSwallowsTheSourcesError(Loader):
    def map_on_workers(self, rows, stage):
        def fed():
            with contextlib.suppress(ValueError):
                yield from rows

        return super().map_on_workers(fed(), stage)


@fault("PIPE-02", "batches")
class StacksIntoFloats(Loader):
    def stack(self, arrays):
        return np.array(arrays, float).astype(arrays[0].dtype)


@fault("PIPE-08", "io-error", "io-error-workers")
class TakesEOFErrorForAClosedPipe(Loader):
    def pass_on(self, error):
        return None if isinstance(error, EOFError) else error


@fault("PIPE-37")
class KeepsAFailedEpochsPosition(Loader):
    def __init__(self, toy):
        super().__init__(toy)
        self.delivered = getattr(toy, "failed_at", 0)

    def read(self):
        try:
            return super().read()
        except ValueError:
            self.toy.failed_at = self.delivered
            raise


@fault("PIPE-37", "workers")
class LosesAPlaceInThePrefetchToEachError(Loader):
    prefetch = 0
    places = 4

    def map_on_workers(self, rows, stage):
        return map(stage.apply, itertools.takewhile(lambda row: self.places, rows))

    def rows(self):
        rows = (dict(zip(self.recipe.names, row, strict=True)) for row in self.source())
        return self.map_on_workers(rows, *self.stages()) if self.stages() else rows

    def read(self):
        try:
            return super().read()
        except ValueError:
            self.places -= 1
            raise
