import numpy as np

from faults.distributed import fault
from toys.distributed import CONSTANT, FEATURES, Replicated, Toy


@fault("DIST-01", "two-ranks", "three-ranks", "four-ranks")
class SumsOverTheRanks(Toy):
    def mean(self, parts):
        return {name: each * self.job.ranks for name, each in super().mean(parts).items()}


@fault("DIST-01", "one-rank")
class SkipsTheMeanWithTheReduction(Toy):
    def mean(self, parts):
        return parts[0][2] if self.job.ranks == 1 else super().mean(parts)


@fault("DIST-01", "scenarios")
class ClipsBeforeUnscalingItsShards(Toy):
    capabilities = ("replicated", "fully_sharded", "clip", "loss_scaling")

    def norm(self, own):
        return super().norm(own) * (self.state.scale if self.parts() > 1 else 1)


@fault("DIST-02", "parameters")
class BroadcastsNothing(Replicated):
    def initial(self):
        return self.job.weights


@fault("DIST-02", "buffer")
class BroadcastsOnlyWhatTrains(Toy):
    def initial(self):
        return super().initial() | {name: self.job.weights[name] for name in CONSTANT}


@fault("DIST-03")
class LeavesTheNormOutOfTheReduction(Replicated):
    def of_all_ranks(self, parts):
        self.own_parts = parts
        return super().of_all_ranks(parts)

    def mean(self, parts):
        return super().mean(parts) | {"norm.bias": super().mean(self.own_parts)["norm.bias"]}


@fault("DIST-03")
class GivesTheOutputACopy(Toy):
    def tied(self, tensors):
        return tensors | {"output.weight": self.job.weights["output.weight"]}


@fault("DIST-04", "whole-windows")
class DividesByTheWindowAgain(Toy):
    def mean(self, parts):
        return {name: each / self.job.accumulate for name, each in super().mean(parts).items()}


@fault("DIST-04", "whole-windows", "deferred")
class KeepsOnlyTheEndsOfAWindow(Toy):
    """deepspeedai/DeepSpeed#7967"""

    def of_all_ranks(self, parts):
        return super().of_all_ranks([parts[0], *parts[1:][-1:]])


@fault("DIST-04", "short-window")
class DropsTheShortWindow(Toy):
    def windows(self):
        return [window for window in super().windows() if len(window) == self.job.accumulate]


@fault("DIST-04", "deferred")
class ReducesOnlyTheLastMicroBatch(Toy):
    def of_all_ranks(self, parts):
        if not self.job.defer_sync:
            return super().of_all_ranks(parts)
        return parts[:-1] * self.job.ranks + super().of_all_ranks(parts[-1:])


@fault("DIST-04", "deferred-short-window")
class NeverSynchronisesAShortWindow(Toy):
    def of_all_ranks(self, parts):
        is_short = self.job.defer_sync and len(parts) < self.job.accumulate
        return parts if is_short else super().of_all_ranks(parts)


@fault("DIST-05")
class AveragesTheRanksMeans(Toy):
    def backward(self, weights, rows):
        loss, count, gradients = super().backward(weights, rows)
        return loss, 1, {name: each / max(count, 1) for name, each in gradients.items()}


@fault("DIST-06")
class ClipsByItsOwnShard(Toy):
    def norm(self, own):
        return np.sqrt(sum((each**2).sum() for each in own.values()))


@fault("DIST-06")
class CountsEachReplica(Toy):
    """ByteDance-Seed/VeOmni#184"""

    capabilities = ("hybrid_sharded", *FEATURES)

    def norm(self, own):
        return super().norm(own) * np.sqrt(self.job.ranks / self.parts())


@fault("DIST-07")
class StepsTheScheduleForEachRank(Toy):
    def descend(self, gradients):
        super().descend(gradients)
        self.state.scheduled += self.job.ranks - 1


@fault("DIST-08")
class AveragesOverTheBatchesThatHaveAGradient(Toy):
    def mean(self, parts):
        users = [part for part in parts if part[2]["branch.weight"].any()]
        return super().mean(parts) | {"branch.weight": super().mean(users)["branch.weight"]}


@fault("DIST-08", "default", hangs=True)
class ReducesOnlyTheGradientsThatItHas(Toy):
    def of_all_ranks(self, parts):
        if parts[0][2]["branch.weight"].any():
            self.group.all_gather("reduce the branch")
        return super().of_all_ranks(parts)


@fault("DIST-09")
class LooksForAnOverflowInItsOwnShard(Toy):
    def overflowed(self, own):
        return not all(np.isfinite(each).all() for each in own.values())


@fault("DIST-09")
class IgnoresTheLossScale(Toy):
    def new_state(self):
        (state := super().new_state()).scale = 1.0
        return state


@fault("DIST-10", "loss")
class LogsItsOwnLoss(Toy):
    def logged(self, own_parts, parts):
        return super().logged(own_parts, own_parts or parts)


@fault("DIST-10", "evaluation")
class EvaluatesThePaddingToo(Toy):
    def validation_rows(self):
        return self.share(np.arange(len(self.job.validation)))
