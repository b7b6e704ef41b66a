import copy
import ctypes
import dataclasses
import os

import numpy as np

from faults.distributed import fault
from toys.distributed import FEATURES, SHARDED, EveryLayout, Toy


@fault("DIST-16", "twice")
class SavesTheStateThatItLoaded(Toy):
    loaded = None

    def restored(self, parts, states):
        self.loaded = super().restored(parts, states)
        return copy.deepcopy(self.loaded)

    def snapshot(self):
        state = super().snapshot()
        return dataclasses.replace(state, square=self.loaded.square) if self.loaded else state


@fault("DIST-16", "mesh")
class LoadsTheOptimiserIntoTheFirstReplica(Toy):
    capabilities = ("hybrid_sharded", *FEATURES)

    def restored(self, parts, states):
        state = super().restored(parts, states)
        return state if self.job.rank < parts else dataclasses.replace(state, mean={}, square={})


@fault("DIST-16", "loss-scale")
class ForgetsTheLossScale(Toy):
    def restored(self, parts, states):
        return dataclasses.replace(super().restored(parts, states), scale=self.job.loss_scale or 1)


@fault("DIST-16", "scenarios")
class RestartsTheScheduleOfAShardedOptimiser(Toy):
    capabilities = ("replicated", "fully_sharded", "checkpoint", "schedule")

    def restored(self, parts, states):
        state = super().restored(parts, states)
        return dataclasses.replace(state, scheduled=0) if parts > 1 else state


@fault("DIST-17", "epoch-end", "stream-later-epoch")
class GivesAllRanksTheFirstOnesGenerator(Toy):
    def restored(self, parts, states):
        return dataclasses.replace(super().restored(parts, states), random=states[0].random)


@fault("DIST-17", "mid-epoch")
class StartsTheEpochAgain(Toy):
    def restored(self, parts, states):
        return dataclasses.replace(super().restored(parts, states), position=0)


@fault("DIST-17", "mid-epoch")
class StartsTheEpochAgainWithoutASeed(StartsTheEpochAgain):
    def seed(self):
        return None


@fault("DIST-17", "mid-epoch", "later-epoch")
class CountsThePositionFromTheLastResume(Toy):
    skipped = 0

    def restored(self, parts, states):
        self.skipped = states[0].position
        return super().restored(parts, states)

    def snapshot(self):
        return dataclasses.replace(super().snapshot(), position=self.state.position - self.skipped)


@fault("DIST-18", "more-ranks", "one-rank")
class DropsAnOptimiserStateThatDoesNotFit(Toy):
    def restored(self, parts, states):
        state = super().restored(parts, states)
        return state if parts == self.parts() else dataclasses.replace(state, mean={}, square={})


@fault("DIST-18", "layout")
class LooksOnlyForItsOwnLayoutsFiles(EveryLayout):
    def is_complete(self, paths):
        return super().is_complete(paths) and self.read(paths)[0] == self.parts()


@fault("DIST-19")
class HandsItsThreadTheLiveWeights(Toy):
    def snapshot(self):
        return dataclasses.replace(super().snapshot(), weights=self.state.weights)


@fault("DIST-19")
class NeverCompletesASaveInTheBackground(Toy):
    def write(self, path, content):
        super().write(path.with_suffix(".pending") if self.job.async_save else path, content)


@fault("DIST-20", "last-rank", raises="killed in the save")
class WritesInPlaceFromNativeCode(Toy):
    def write(self, path, content):
        with os.fdopen(ctypes.CDLL(None).creat(os.fsencode(path), 0o644), "wb") as file:
            file.write(content)


@fault("DIST-20", "first-rank", "last-rank", raises="killed in the save")
class WritesInPlace(Toy):
    def write(self, path, content):
        path.write_bytes(content)


@fault("DIST-20")
class TakesAnyShardForACheckpoint(Toy):
    def is_complete(self, paths):
        return True

    def read(self, paths):
        parts, found = super().read(paths)
        by_rank = {int(path.name.split("-")[1]): s for path, s in zip(paths, found, strict=True)}
        return parts, [by_rank.get(rank) or self.zeros(rank, found[0]) for rank in range(parts)]

    def zeros(self, rank, like):
        sizes = {name: self.job.weights[name].size for name in like.weights}
        shards = {
            n: np.array_split(np.zeros(size), self.parts())[rank] for n, size in sizes.items()
        }
        return dataclasses.replace(like, **dict.fromkeys(SHARDED, shards))
