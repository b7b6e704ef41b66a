import pickle
import subprocess
import threading

from faults.collector import fault
from toys.collector import Tally, Toy


@fault("COL-14", "exception", "stop-iteration")
class TakesAFailureForAnEmptyResult(Toy):
    def fail(self, tally, name, why):
        tally.successes[name] = {}, {}


@fault("COL-14", "child")
class IgnoresTheExitStatus(Toy):
    def run(self, command):
        return subprocess.run(command, stdout=subprocess.PIPE).stdout


@fault("COL-15")
class FailsFast(Toy):
    def is_over(self, tally, seconds):
        return tally.failures or super().is_over(tally, seconds)


@fault("COL-15")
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


@fault("COL-17", hangs=True)
class WaitsForADeadWorkersAnswer(Toy):
    def on_death(self, worker, tally):
        threading.Event().wait()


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


@fault("COL-19")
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
