import itertools
import multiprocessing
import pickle
import subprocess
import threading
import time
from dataclasses import replace

from faults.collector import fault
from toys.collector import Tally, Toy


@fault("COL-14", "exception", "stop-iteration", "mistakable", "falsy", "base-exception")
class TakesAFailureForAnEmptyResult(Toy):
    def fail(self, tally, name, why):
        tally.successes[name] = {}, {}


@fault("COL-14", "child")
class TakesASignalForSuccess(Toy):
    def run(self, command):
        if (child := subprocess.run(command, stdout=subprocess.PIPE)).returncode > 0:
            child.check_returncode()
        return child.stdout


@fault("COL-15", "deadline")
class ReadsResultsInOrder(Toy):
    def begin(self):
        tally = super().begin()
        self.order = [name for name, _ in tally.queue]
        return tally

    def finish(self, tally):
        if any("cancelled" in failure for failure in tally.failures):
            read = itertools.takewhile(tally.successes.__contains__, self.order)
            tally.successes = {name: tally.successes[name] for name in read}
        return super().finish(tally)


@fault("COL-15", "raises", "exits", "exits-at-once", "nonsense", "timeout")
class FailsFast(Toy):
    def is_over(self, tally, seconds):
        return tally.failures or super().is_over(tally, seconds)


@fault("COL-15", "raises", "exits", "exits-at-once", "nonsense")
class DoesNotNameTheItem(Toy):
    def fail(self, tally, name, why):
        tally.failures.append(str(why))


@fault("COL-15", "raises")
class DoesNotNameTheError(Toy):
    def fail(self, tally, name, why):
        tally.failures.append(name)


@fault("COL-16")
class DropsFailures(Toy):
    def fail(self, tally, name, why):
        pass


@fault("COL-17", "few", "many", "idle", "every-job", hangs=True)
class WaitsForADeadWorkersAnswer(Toy):
    def on_death(self, worker, tally):
        time.sleep(0.02)


@fault("COL-17", "idle", hangs=True)
class WaitsForADeadWorkerToClose(Toy):
    running = None

    def on_death(self, worker, tally):
        self.running = threading.Event()
        super().on_death(worker, tally)

    def close(self):
        if self.running:
            self.running.wait()
        super().close()


@fault("COL-17", "receiving-large", hangs=True)
class KeepsTheWorkersEndOfThePipe(Toy):
    def forget(self, end):
        vars(self).setdefault("ends", []).append(end)


@fault("COL-17", "starting", "replacement", hangs=True)
class WaitsForAReadySignal(Toy):
    def start_worker(self):
        self.ready = multiprocessing.get_context("fork").Event()
        super().start_worker()
        self.ready.wait()

    def seed_worker(self):
        super().seed_worker()
        self.ready.set()


@fault("COL-17", "few", "receiving")
class DropsADeadWorkersJob(Toy):
    def on_death(self, worker, tally):
        self.replace(worker)

    def finish(self, tally):
        result = super().finish(tally)
        return replace(result, monitor=replace(result.monitor, successes=tally.size))


@fault("COL-18")
class KeepsADeadWorker(Toy):
    def on_death(self, worker, tally):
        self.fail(tally, worker.item, "its worker died")
        worker.item = None


@fault("COL-18", "last")
class OnlyShrinks(Toy):
    def on_death(self, worker, tally):
        self.fail(tally, worker.item, "its worker died")
        self.remove(worker)

    def is_over(self, tally, seconds):
        return not self.workers or super().is_over(tally, seconds)

    def begin(self):
        return super().begin() if self.workers else Tally(0)


@fault("COL-19", "policy", hangs=True)
class KeepsAWorkerBusyAfterAFailedSend(Toy):
    def abandon(self):
        pass


@fault("COL-19", "job", hangs=True)
class RestartsAWorkerThatCannotLoadTheJob(Toy):
    def __init__(self, job, *arguments):
        self.packed = pickle.dumps(job)
        super().__init__(job, *arguments)

    def seed_worker(self):
        self.job = pickle.loads(self.packed)

    def on_death(self, worker, tally):
        tally.queue.append((worker.item, self.load(worker.item)))
        time.sleep(0.1)
        self.replace(worker)


@fault(
    "COL-19",
    *("result-unserialisable", "result-unrebuildable"),
    *("exception-unserialisable", "exception-unrebuildable"),
)
class TakesWhatCannotCrossForAnEmptyResult(Toy):
    def answer(self, item, policy, stats):
        try:
            answer = self.work(item, policy, stats)
        except Exception as error:
            answer = error
        try:
            pickle.loads(pickle.dumps(answer))
        except Exception:
            answer = {}, {}
        return pickle.dumps(repr(answer) if isinstance(answer, Exception) else answer)
