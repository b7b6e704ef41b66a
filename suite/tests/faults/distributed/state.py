import dataclasses

from faults.distributed import fault
from toys.distributed import Toy


@fault("DIST-21")
class KeepsTheWrappersPrefix(Toy):
    def consolidated(self):
        return {f"module.{name}": each for name, each in super().consolidated().items()}


@fault("DIST-21")
class ConsolidatesOnlyWhatTheOptimiserHolds(Toy):
    def consolidated(self):
        return {name: each for name, each in super().consolidated().items() if name != "gain"}


@fault("DIST-22", "swap")
class LeavesTheAverageInTheModel(Toy):
    def evaluate_the_average(self):
        super().evaluate_the_average()
        self.state.weights["norm.bias"] = self.state.average["norm.bias"].copy()


@fault("DIST-22", "resume")
class RestartsTheAverageFromTheWeights(Toy):
    def restored(self, parts, states):
        state = super().restored(parts, states)
        return dataclasses.replace(state, average={n: w.copy() for n, w in state.weights.items()})


@fault("DIST-23", "default")
class StepsTheOptimiserToSaveIt(Toy):
    def snapshot(self):
        self.state.steps += 1
        return super().snapshot()


@fault("DIST-23", "default")
class DrawsANameForEachSave(Toy):
    def snapshot(self):
        self.state.random.random()
        return super().snapshot()


@fault("DIST-24")
class KeepsTheGatheredWeights(Toy):
    def update(self, window):
        self.state.gathered = self.whole(self.state.weights)
        super().update(window)
