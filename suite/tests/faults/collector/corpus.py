import math
import random

from faults.collector import fault
from toys.collector import Toy


@fault("COL-08")
class TakesSeed0ForNone(Toy):
    def generator(self):
        return random.Random(self.config.seed or None)


@fault("COL-08", "default")
class SamplesFromASet(Toy):
    def sample(self):
        return self.random.sample(list(set(self.corpus.names)), self.config.round_size)


@fault("COL-09")
class SlicesAnySize(Toy):
    def validate(self):
        pass

    def sample(self):
        return self.left[: self.config.round_size]


@fault("COL-10")
class WaitsForTheSizeThatWasAsked(Toy):
    def begin(self):
        tally = super().begin()
        tally.queue.extend([None] * (self.config.round_size - tally.size))
        return tally

    def feed(self, tally, policy):
        for worker in self.workers:
            if tally.queue and tally.queue[0] and not worker.item:
                self.send(worker, *tally.queue.popleft(), policy)

    def cancel(self, tally):
        pass


@fault("COL-11")
class CutsSlicesWithFloats(Toy):
    def sample(self):
        names, width = self.corpus.names, len(self.corpus.names) / self.config.round_size
        slices = ((width * i, width * (i + 1)) for i in range(self.config.round_size))
        return [names[self.random.randrange(*map(math.floor, edges))] for edges in slices]


@fault("COL-11")
@fault("COL-12")
class DrawsWithReplacement(Toy):
    def sample(self):
        return self.random.choices(self.corpus.names, k=self.config.round_size)


@fault("COL-12", raises="exhausted")
class IsExhaustedWhileItReadsAhead(Toy):
    ahead = None

    def sample(self):
        current = self.ahead or super().sample()
        self.ahead = super().sample()
        return current


@fault("COL-42")
class ShufflesOnlyOnce(Toy):
    def shuffled(self):
        return list(vars(self).setdefault("order", super().shuffled()))


@fault("COL-13")
class DropsAnUnreadableItemForGood(Toy):
    def load(self, name):
        errors = vars(self).setdefault("errors", {})
        if name not in errors:
            try:
                return super().load(name)
            except OSError as error:
                errors[name] = error
        raise errors[name]
