import numpy as np

from faults.distributed import fault
from toys.distributed import Toy


@fault("DIST-11", "table", "stream")
class GivesEachRankAllRows(Toy):
    def share(self, rows):
        return rows


@fault("DIST-11", "uneven", "shuffled")
class DropsTheRemainderUndeclared(Toy):
    def share(self, rows):
        return super().share(rows[: len(rows) - len(rows) % self.job.ranks])


@fault("DIST-11", "rank-seeds")
class ShufflesWithTheRanksSeed(Toy):
    def shuffle_seed(self):
        return [self.job.seed, self.state.epoch]


@fault("DIST-11", "unseeded")
class DrawsAShufflesSeedOnEachRank(Toy):
    """Lightning-AI/pytorch-lightning#17713"""

    def shuffle_seed(self):
        return super().shuffle_seed() if self.job.is_seeded else np.random.randint(2**31)


@fault("DIST-11", "workers", "stream-workers")
class EachWorkerReadsTheWholeShare(Toy):
    def share(self, rows):
        return np.tile(super().share(rows), self.job.loader_workers or 1)


@fault("DIST-12", "epoch")
class NeverSetsTheEpoch(Toy):
    def shuffle_seed(self):
        return self.job.shuffle_seed


@fault("DIST-12", "seed")
class KeepsTheSamplersDefaultSeed(Toy):
    def shuffle_seed(self):
        return self.state.epoch


@fault("DIST-12", "dropout")
class SeedsAllRanksAlike(Toy):
    def seed(self):
        return self.job.seed
