import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

from faults.pipeline import fault
from toys.pipeline import Loader
from toys.pipeline_variants import OnProcesses, ProcessLoader


@fault("PIPE-06")
class DeliversAsCompleted(Loader):
    def map_on_workers(self, rows, stage):
        with ThreadPoolExecutor(stage.workers) as pool:
            finished = []
            futures = [
                pool.submit(lambda row=row: finished.append(stage.apply(row))) for row in rows
            ]
            for position, _ in enumerate(as_completed(futures)):
                yield finished[position]


@fault("PIPE-11")
class HasAnUnboundedQueue(Loader):
    prefetch = 10**9


@fault("PIPE-11", "workers")
class SubmitsEverythingAtOnce(Loader):
    def map_on_workers(self, rows, stage):
        with ThreadPoolExecutor(stage.workers) as pool:
            yield from pool.map(stage.apply, rows)


class LeavesItsThreadsForAWhile(Loader):
    """Long enough to be a leak for the check, and short enough to spare the other tests."""

    def leak(self):
        timer = threading.Timer(20, Loader.close, [self])
        timer.daemon = True
        timer.start()


@fault("PIPE-12", "closed", "dropped")
class NeverStopsItsThreads(LeavesItsThreadsForAWhile):
    def close(self):
        self.leak()


@fault("PIPE-12", "dropped")
class StopsOnlyWhenClosed(LeavesItsThreadsForAWhile):
    def dropped(self):
        if not self.closed:
            self.leak()


@fault("PIPE-12", "epochs")
class OpensAPipeForEachEpoch(Loader):
    def rows(self):
        self.pipes = [*getattr(self, "pipes", ()), multiprocessing.Pipe()]
        return super().rows()


class JoinsWithoutDraining(ProcessLoader):
    def close(self):
        for process, pipe in self.workers:
            pipe.send(None)
            process.join()
        self.workers = ()


@fault("PIPE-12", "large-rows", hangs=True)
class JoinsWorkersThatAreStillWriting(OnProcesses):
    loader = JoinsWithoutDraining


class EndsAtADeath(ProcessLoader):
    def lose_a_worker(self, error):
        pass


@fault("PIPE-13")
class TakesAClosedPipeForTheEnd(OnProcesses):
    loader = EndsAtADeath


class WaitsAfterADeath(ProcessLoader):
    def lose_a_worker(self, error):
        threading.Event().wait()


class WaitsForADeadWorker(OnProcesses):
    loader = WaitsAfterADeath


class TerminatesAtADeath(ProcessLoader):
    def lose_a_worker(self, error):
        signal.raise_signal(signal.SIGTERM)


@fault("PIPE-38")
class HasAFatalWatchdog(OnProcesses):
    loader = TerminatesAtADeath


class KeepsBothEndsOfItsPipe(ProcessLoader):
    def work(self, pipe, inherited):
        super().work(pipe, [])


@fault("PIPE-39")
class LeavesOrphans(OnProcesses):
    loader = KeepsBothEndsOfItsPipe


@fault("PIPE-36")
class SkipsWhatItCannotSend(Loader):
    def map_on_workers(self, rows, stage):
        for row in rows:
            try:
                answer = stage.apply(row)
            except Exception as error:
                answer = error
            try:
                answer = pickle.loads(pickle.dumps(answer))
            except OSError:
                continue
            if isinstance(answer, Exception):
                raise answer
            yield answer
