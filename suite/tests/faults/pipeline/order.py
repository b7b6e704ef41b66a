import dataclasses
import itertools

from faults.pipeline import fault
from mlconform.contracts.pipeline import Shard, Shuffle
from toys.pipeline import Loader
from toys.pipeline_variants import IteratorPerEpoch, LeavesTheEpochToTheUser, OneEpochLoader


@fault("PIPE-04", "large-buffer", "whole")
class DrawsWithReplacement(Loader):
    def drain(self, buffer, random):
        return (buffer[index] for index in random.integers(len(buffer), size=len(buffer)))


@fault("PIPE-04", "large-buffer", "whole")
class EmptiesTheBufferInOrder(Loader):
    def drain(self, buffer, random):
        return buffer


@fault("PIPE-04", "large-buffer", "whole")
class RotatesTheRows(Loader):
    def drain(self, buffer, random):
        start = random.integers(len(buffer))
        return buffer[start:] + buffer[:start]


@fault("PIPE-04", "buffer")
class HoldsOneRowTooMany(Loader):
    def shuffle(self, rows, stage):
        return super().shuffle(rows, Shuffle(stage.buffer and stage.buffer + 1))


@fault("PIPE-04")
class CapsTheBuffer(Loader):
    def shuffle(self, rows, stage):
        return super().shuffle(rows, Shuffle(min(stage.buffer or 4, 4)))


@fault("PIPE-32")
class EveryRankIsRankZero(Loader):
    def shard(self, rows, stage):
        return super().shard(rows, dataclasses.replace(stage, index=0))


@fault("PIPE-32", "uneven", "shuffled")
class LosesWhatDoesNotDivide(Loader):
    def shard(self, rows, stage):
        size = len(self.recipe.source.rows) // stage.count
        return itertools.islice(rows, stage.index * size, (stage.index + 1) * size)


@fault("PIPE-32", "shuffled")
class EachRankShufflesFirstWithItsOwnSeed(Loader):
    def stages(self):
        return sorted(self.recipe.stages, key=lambda stage: not isinstance(stage, Shuffle))

    def random(self, *purpose):
        return super().random(self.recipe.find(Shard).index)


@fault("PIPE-31", "prefetch", "batches", "shuffle", "workers", "epoch-end", "later-epoch")
class SavesThePrefetchsPosition(Loader):
    def rows(self):
        self.fetched = self.delivered
        for item in super().rows():
            self.fetched += 1
            yield item

    def state(self):
        return super().state() | {"delivered": self.fetched if self.items else self.delivered}


@fault("PIPE-31", "twice", "stream", "stream-workers", "scenarios")
class CountsFromTheRestore(Loader):
    skipped = 0

    def restore(self, state):
        super().restore(state)
        self.skipped = self.delivered

    def state(self):
        return super().state() | {"delivered": self.delivered - self.skipped}


@fault("PIPE-31", "shuffle", "whole-shuffle", "workers", "random-map")
class SeedsAnewAfterARestore(Loader):
    def restore(self, state):
        super().restore(state)
        self.recipe = dataclasses.replace(self.recipe, seed=self.recipe.seed + 1)


@fault("PIPE-31", "later-epoch")
class ForgetsTheEpoch(Loader):
    def restore(self, state):
        super().restore(state | {"epoch": 0})


@fault("PIPE-01", "skip")
class SkipsOnlyInTheFirstEpoch(Loader):
    def skip(self, rows, stage):
        return rows if self.epoch else super().skip(rows, stage)


@fault("PIPE-31", "epoch-end")
class WrapsRoundAtTheEpochsEnd(Loader):
    def restore(self, state):
        super().restore(state | {"delivered": state["delivered"] % len(self.recipe.source.rows)})


@fault("PIPE-31", "going-on")
class DrainsThePrefetchToSave(Loader):
    def state(self):
        for _ in range(self.prefetch):
            next(self.items or iter(()), None)
        return super().state()


@fault("PIPE-32", "workers")
class WorkersIgnoreTheShard(Loader):
    def shard(self, rows, stage):
        return rows if self.recipe.workers > 1 else super().shard(rows, stage)


@fault("PIPE-31", "going-on-shuffled")
class DrawsASeedToSave(Loader):
    def state(self):
        self.epoch_seeds = getattr(self, "epoch_seeds", 0) + 1
        return super().state()

    def random(self, *purpose):
        return super().random(*purpose, getattr(self, "epoch_seeds", 0))


@fault("PIPE-31", "gate", stalls=True)
class ChargesTheGateForSkippedRows(Loader):
    def restore(self, state):
        self.epoch, self.delivered = state["epoch"], state["delivered"]


@fault("PIPE-31", "next-epochs", "scenarios", base=IteratorPerEpoch)
class RestoreUsesUpASeed(OneEpochLoader):
    def restore(self, state):
        super().restore(state)
        self.toy.newest_epoch += 1


fault("PIPE-40", base=IteratorPerEpoch)(LeavesTheEpochToTheUser)


@fault("PIPE-31", "long")
class SavesThePlaceInItsChunk(Loader):
    def state(self):
        return super().state() | {"delivered": self.delivered % 100}
