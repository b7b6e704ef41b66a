"""Correct variants of the toy pipeline: with worker processes, and with an iterator per epoch."""

import collections
import itertools
import multiprocessing
import os
import pickle

from toys.pipeline import Loader, Threaded

FORK = multiprocessing.get_context("fork")


class ProcessLoader(Loader):
    """Its workers outlive an epoch. Each has its own pipe, and one row at a time."""

    prefetch = 0
    workers = ()

    def serve(self, pipe):
        while True:
            stage, row = pipe.recv()
            try:
                answer = pickle.dumps((stage.apply(row), None))
            except Exception as error:
                answer = pickle.dumps((None, repr(error)))
            pipe.send_bytes(answer)

    def work(self, pipe, inherited):
        try:
            for other in inherited:
                other.close()
            self.serve(pipe)
        finally:
            os._exit(1)

    def start_worker(self):
        mine, theirs = FORK.Pipe()
        inherited = [mine, *(pipe for _, pipe in self.workers)]
        process = FORK.Process(target=self.work, args=(theirs, inherited), daemon=True)
        process.start()
        theirs.close()
        self.workers = (*self.workers, (process, mine))

    def exchange(self, stage, rows):
        busy = collections.deque()
        for row, (_, pipe) in zip(rows, itertools.cycle(self.workers)):
            if len(busy) == len(self.workers):
                yield busy.popleft().recv()
            pipe.send((stage, row))
            busy.append(pipe)
        yield from (pipe.recv() for pipe in busy)

    def map_on_workers(self, rows, stage):
        while len(self.workers) < stage.workers:
            self.start_worker()
        try:
            for row, error in self.exchange(stage, rows):
                if error:
                    raise RuntimeError(error)
                yield row
        except (EOFError, ConnectionError) as error:
            self.lose_a_worker(error)

    def lose_a_worker(self, error):
        raise RuntimeError("a worker has died") from error

    def close(self):
        super().close()
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = ()


class OnProcesses(Threaded):
    capabilities = ("map", "batch", "stream", "epochs", "parallel", "processes")
    loader = ProcessLoader


class OneEpochLoader(Loader):
    """The pipeline numbers its iterators. One that has ended stays so, also once restored."""

    def __init__(self, toy):
        super().__init__(toy)
        self.epoch = toy.newest_epoch = getattr(toy, "newest_epoch", -1) + 1

    def read(self):
        position = self.state()
        if (item := super().read()) is None:
            Loader.restore(self, position)
        return item

    def restore(self, state):
        super().restore(state)
        self.toy.newest_epoch = self.epoch


class IteratorPerEpoch(Threaded):
    capabilities = Threaded.capabilities - {"epochs", "sync", "timeout"}
    loader = OneEpochLoader


class StartsTheNextEpoch(OneEpochLoader):
    """Saved after its end, it is restored as the next epoch."""

    read = Loader.read


class LeavesTheEpochToTheUser(OneEpochLoader):
    """As with set_epoch(), the number is not in the saved position."""

    def restore(self, state):
        super().restore(state | {"epoch": self.epoch})
