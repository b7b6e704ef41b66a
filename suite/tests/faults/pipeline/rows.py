import itertools
from concurrent.futures import wait

import numpy as np

from faults.pipeline import fault
from mlconform.checking import in_thread
from mlconform.contracts.pipeline import Batch, Stream
from toys.pipeline import Loader, Toy


@fault("PIPE-01")
class EndsWithARowInHand(Loader):
    def source(self):
        return (row for row, _ in itertools.pairwise(super().source()))


@fault("PIPE-01", "stream-workers")
class EveryWorkerReadsTheWholeStream(Loader):
    def source(self):
        copies = self.recipe.workers if isinstance(self.recipe.source, Stream) else 1
        return (row for row in super().source() for _ in range(copies))


@fault("PIPE-03")
class NeverFlushesTheRemainder(Loader):
    def keeps(self, remainder, stage):
        return False


@fault("PIPE-03")
class IgnoresDropRemainder(Loader):
    def keeps(self, remainder, stage):
        return True


@fault("PIPE-07", "table", "stream", "workers", "epochs", "stream-workers")
class OpensTheSourceOnce(Loader):
    def source(self):
        return vars(self.toy).setdefault("opened", super().source())


@fault("PIPE-07", "table", "stream", "workers")
class RewindsOnlyAtTheEnd(Loader):
    def source(self):
        for row in itertools.islice(super().source(), getattr(self.toy, "position", 0), None):
            self.toy.position = getattr(self.toy, "position", 0) + 1
            yield row
        self.toy.position = 0


@fault("PIPE-07", "empty-table", "empty-stream")
class FlushesAnEmptyBatch(Loader):
    def batch(self, rows, stage):
        columns = self.recipe.source.columns
        empty = {column.name: np.zeros((0, *column.shape), column.dtype) for column in columns}
        yield from list(super().batch(rows, stage)) or [empty]


@fault("PIPE-09")
class ReusesARingOfBuffers(Loader):
    def rows(self):
        ring = {}
        for position, item in enumerate(super().rows()):
            slot = ring.setdefault(position % 32, {name: item[name].copy() for name in item})
            for name, array in item.items():
                slot[name][...] = array
            yield slot


@fault("PIPE-10", "plain", "batches", "shuffle", "workers")
class KeepsTheSourceInTheClass(Loader):
    def __init__(self, toy):
        super().__init__(toy)
        type(self).current = toy.recipe.source

    def source(self):
        return iter(self.current.rows)


@fault("PIPE-14", "ragged", "broadcast")
class PadsSilently(Loader):
    def stack(self, arrays):
        return np.stack([np.resize(array, arrays[0].shape) for array in arrays])


@fault("PIPE-14", "broadcast")
class AssignsIntoAnArray(Loader):
    def stack(self, arrays):
        batch = np.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
        for position, array in enumerate(arrays):
            batch[position] = array
        return batch


@fault("PIPE-14", "zero", "negative")
class TakesAnyBatchSize(Toy):
    def is_refused(self, stage, before):
        return not isinstance(stage, Batch) and super().is_refused(stage, before)


@fault("PIPE-01", "pauses", "pauses-workers")
class TakesATimeoutForTheEnd(Loader):
    def read(self):
        reading = in_thread(super().read)
        return reading.result() if wait([reading], 0.1).done else None


@fault("PIPE-34", "scenarios")
class CarriesTheRemainderIntoTheNextEpoch(Loader):
    remainder = ()

    def batch(self, rows, stage):
        carried, self.remainder = self.remainder, ()
        return super().batch(itertools.chain(carried, rows), stage)

    def keeps(self, remainder, stage):
        self.remainder = remainder if stage.drop_remainder else ()
        return super().keeps(remainder, stage)


@fault("PIPE-34", "scenarios")
class LosesAnEpochThatIsShorterThanAChunk(Loader):
    def map_on_workers(self, rows, stage):
        first = list(itertools.islice(rows, 4))
        return (
            super().map_on_workers(itertools.chain(first, rows), stage) if first[3:] else iter(())
        )


@fault("PIPE-34", "single-stages")
class EndsAtAChunkThatTheFilterEmpties(Loader):
    def filter(self, rows, stage):
        if stage is not self.stages()[0]:
            yield from super().filter(rows, stage)
        while chunk := list(super().filter(itertools.islice(rows, 8), stage)):
            yield from chunk
