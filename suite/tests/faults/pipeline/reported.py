"""Faults that real pipelines had, each in as few lines as its mechanism allows."""

import contextlib
import itertools
import pickle
import queue
import threading

import numpy as np

from faults.pipeline import fault
from mlconform.contracts.pipeline import Conventions, Filter, Shard, Shuffle, Stream
from toys.pipeline import Loader, Threaded
from toys.pipeline_variants import IteratorPerEpoch, OneEpochLoader, StartsTheNextEpoch


@fault("PIPE-31", "stream", "stream-workers", "scenarios")
class StateStopsFollowingARestoredStream(Loader):
    """huggingface/datasets#8295"""

    frozen = None

    def restore(self, state):
        super().restore(state)
        self.frozen = isinstance(self.recipe.source, Stream) and state

    def state(self):
        return self.frozen or super().state()


@fault("PIPE-31", "next-epochs", "stream", base=IteratorPerEpoch)
class SkipsAgainInLaterEpochs(OneEpochLoader):
    """huggingface/datasets#7451"""

    def __init__(self, toy):
        super().__init__(toy)
        self.delivered = getattr(toy, "loaded", 0)

    def restore(self, state):
        super().restore(state)
        self.toy.loaded = self.delivered


@fault("PIPE-01", "skip-chunks")
class SkipsWithinTheFirstChunk(Loader):
    """huggingface/datasets#8236"""

    def skip(self, rows, stage):
        return itertools.islice(rows, min(stage.count, 1000), None)


@fault("PIPE-31", "after-end", "after-end-batches", "scenarios", base=IteratorPerEpoch)
class ResumesIntoAnEmptyEpoch(StartsTheNextEpoch):
    """meta-pytorch/data#1437"""

    def restore(self, state):
        is_spent = state["epoch"] and not state["delivered"] and self.recipe.find(Shuffle)
        super().restore({"epoch": state["epoch"] - 1, "delivered": 99} if is_spent else state)


@fault("PIPE-31", "scenarios")
class WindsAShardBack(Loader):
    """huggingface/accelerate#3952"""

    def state(self):
        ranks = shard.count if (shard := self.recipe.find(Shard)) else 1
        return super().state() | {"delivered": max(self.delivered - (ranks - 1), 0)}


@fault("PIPE-31", "shuffle-window")
class RepeatsAWindowsNumber(Loader):
    """google/grain#1178"""

    def shuffle(self, rows, stage):
        restored_in = self.delivered // (stage.buffer or 10**6) if self.delivered else 10**6
        windows = iter(lambda: list(itertools.islice(rows, stage.buffer)), [])
        for number, window in enumerate(windows):
            yield from self.drain(window, self.random(number - (number > restored_in)))


@fault("PIPE-35", "workers", base=IteratorPerEpoch)
@fault("PIPE-33", "workers", base=IteratorPerEpoch)
class PersistentWorkersKeepTheFirstEpoch(OneEpochLoader):
    """huggingface/datasets#6710"""

    def random(self, *purpose):
        epoch = 0 if self.recipe.workers > 1 else self.epoch
        return np.random.default_rng([self.recipe.seed, epoch, *purpose])


@fault("PIPE-05", "shards")
class NeverSeedsTheRanksGenerator(Loader):
    """huggingface/accelerate#3459"""

    def random(self, *purpose):
        seed = 0 if self.recipe.find(Shard) else self.recipe.seed
        return np.random.default_rng([seed, self.epoch, *purpose])


@fault("PIPE-36", "result")
class WaitsForARowThatFailedToPickle(Loader):
    """pytorch/pytorch#142884"""

    prefetch = 0

    def map_on_workers(self, rows, stage):
        for row in rows:
            pickle.dumps(row)
            result, sent = stage.apply(row), threading.Event()
            with contextlib.suppress(OSError):
                pickle.dumps(result)
                sent.set()
            sent.wait()
            yield result


@fault("PIPE-31", "single-stages")
class ResumesAfterTheFiltersChunk(Loader):
    """huggingface/datasets#8359"""

    def restore(self, state):
        reads_chunks = self.stages() and isinstance(self.stages()[0], Filter)
        super().restore(state | {"delivered": 1000} if reads_chunks else state)


@fault("PIPE-01", "pauses", "pauses-workers")
class DropsARowAfterWaitingForRoom(Loader):
    """antonioterpin/synthpix#101"""

    def ahead(self, items, size):
        ready = queue.Queue(size)

        def fill():
            for item in items:
                with contextlib.suppress(queue.Full):
                    ready.put(item, timeout=1.5)
            ready.put(None)

        threading.Thread(target=fill, daemon=True).start()
        return iter(ready.get, None)


@fault("PIPE-33", "workers")
@fault("PIPE-34", "scenarios")
class ForksAGeneratorThatNeverAdvances(Loader):
    """pytorch/pytorch#5059"""

    def randommap(self, rows, stage):
        if stage.workers == 1:
            return super().randommap(rows, stage)
        copies = [np.random.default_rng(self.recipe.seed) for _ in range(stage.workers)]
        turns = zip(rows, itertools.cycle(copies))
        return (row | {stage.column: np.array(copy.random())} for row, copy in turns)


@fault("PIPE-05", "buffer")
class NeverSeedsItsShuffleBuffer(Loader):
    """mlfoundations/open_clip#734"""

    def random(self, *purpose):
        is_for_the_buffer = not purpose and self.recipe.find(Shuffle).buffer
        return np.random.default_rng() if is_for_the_buffer else super().random(*purpose)


@fault("PIPE-02", "batches")
@fault("PIPE-14", "ragged", "broadcast")
class BatchesIntoAnArrayOfObjects(Loader):
    """huggingface/datasets#8664"""

    def stack(self, arrays):
        batch = np.empty(len(arrays), object)
        for position, array in enumerate(arrays):
            batch[position] = array[()]
        return batch


class Padded(Threaded):
    conventions = Conventions(uneven_shards="padded")


@fault("PIPE-32", "uneven", base=Padded)
class PadsNoEmptyShard(Loader):
    """bghira/SimpleTuner#2897"""

    def shard(self, rows, stage):
        rows = list(rows)
        padded = (rows * stage.count)[: -(-len(rows) // stage.count) * stage.count]
        return iter(padded[stage.index :: stage.count] if stage.index < len(rows) else [])


@fault("PIPE-31", "later-epoch", "next-epochs")
class ShufflesByTheEpochsSinceTheLoad(Loader):
    """huggingface/accelerate#4012"""

    loaded_in = 0

    def restore(self, state):
        super().restore(state)
        self.loaded_in = self.epoch

    def random(self, *purpose):
        return np.random.default_rng([self.recipe.seed, self.epoch - self.loaded_in, *purpose])
