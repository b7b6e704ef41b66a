import contextlib
import signal

from faults.distributed import fault
from mlconform.contracts.distributed import Trained
from toys.distributed import Toy


@fault("DIST-13", "stream", hangs=True)
class TrainsOnAllOfItsOwnBatches(Toy):
    def as_many_as_all(self, batches):
        return batches

    def wait(self):
        self.group.all_gather("barrier")


@fault("DIST-14", "exception", "exception-on-rank-0", hangs=True)
class WaitsAtABarrierOnTheWayOut(Toy):
    def fit(self):
        try:
            super().fit()
        finally:
            self.group.all_gather("barrier")


@fault("DIST-14")
class LogsAnErrorAndReturns(Toy):
    def train(self, job, folder, observer):
        with contextlib.suppress(Exception):
            return super().train(job, folder, observer)
        return Trained(weights=job.weights)


@fault("DIST-15", "default")
class NotesTheSignalAndGoesOn(Toy):
    def listen(self):
        signal.signal(signal.SIGTERM, lambda *_: None)


@fault("DIST-15", "save")
class ExitsBeforeTheSave(Toy):
    def listen(self):
        pass


@fault("DIST-15", "save", hangs=True)
class StopsOnlyTheRankThatGotTheSignal(Toy):
    def must_stop(self):
        if self.is_terminated:
            self.group.all_gather("barrier before the save")
        return self.is_terminated
