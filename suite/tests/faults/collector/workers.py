import os
import tempfile
import threading
import time
from pathlib import Path
from typing import ClassVar

from faults.collector import fault
from toys.collector import Tally, Toy


@fault("COL-28")
class RunsOneJobAtATime(Toy):
    def feed(self, tally, policy):
        if tally.queue and not self.busy():
            self.send(self.workers[0], *tally.queue.popleft(), policy)


@fault("COL-28", "stuck")
class DealsTheJobsOut(Toy):
    def feed(self, tally, policy):
        for place, worker in enumerate(self.workers):
            own = [e for e in tally.queue if int(e[0][-3:]) % len(self.workers) == place]
            if own and not worker.item:
                tally.queue.remove(own[0])
                self.send(worker, *own[0], policy)


@fault("COL-29", "idle", "one-dead")
class OnlyDropsItsConnections(Toy):
    """A forked worker holds the other end of its own pipe too, and never sees it close."""

    def close(self):
        for worker in self.workers:
            worker.connection.close()


@fault("COL-29", "replaced")
class ClosesOnlyItsFirstWorkers(Toy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.first = list(self.workers)

    def close(self):
        for worker in set(self.first) & set(self.workers):
            self.remove(worker)


@fault("COL-29", "stuck")
class WaitsForStuckJobsToClose(Toy):
    def cancel(self, tally):
        pass

    def close(self):
        for worker in self.busy():
            self.receive(worker, Tally(0))
        super().close()


@fault("COL-29", "unread", hangs=True)
class AsksItsWorkersToEnd(Toy):
    def cancel(self, tally):
        pass

    def close(self):
        for worker in self.workers:
            worker.connection.send(())  # which it cannot take for a job
            os.waitpid(worker.pid, 0)


@fault("COL-30", "twice", raises="not iterable")
class SetsItsWorkersToNone(Toy):
    def close(self):
        super().close()
        self.workers = None


@fault("COL-30", "collect")
class ReturnsAnEmptyRoundWhenClosed(Toy):
    def begin(self):
        return super().begin() if self.workers else Tally(0)


@fault("COL-31")
class DoesNotWatchItsParent(Toy):
    def watch(self, parent):
        pass


@fault("COL-31", "child")
class ExitsWithoutItsChildren(Toy):
    def watch(self, parent):
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)


@fault("COL-32", "healthy")
class KeepsAThreadPerRound(Toy):
    def begin(self):
        closed = vars(self).setdefault("closed", threading.Event())
        threading.Thread(target=closed.wait, daemon=True).start()
        return super().begin()

    def close(self):
        super().close()
        self.closed.set()


@fault("COL-32", "failing")
class CleansUpOnlyAfterASuccess(Toy):
    def __init__(self, *arguments):
        self.scratch = tempfile.TemporaryDirectory()
        super().__init__(*arguments)

    def work(self, item, policy, stats):
        folder = tempfile.mkdtemp(dir=self.scratch.name)
        answer = super().work(item, policy, stats)
        Path(folder).rmdir()
        return answer

    def close(self):
        super().close()
        self.scratch.cleanup()


@fault("COL-32", "cancelled", "dying")
class KeepsAKilledWorkersPipe(Toy):
    def remove(self, worker):
        self.kill(worker)
        os.waitpid(worker.pid, 0)
        self.workers.remove(worker)
        vars(self).setdefault("retired", []).append(worker)


@fault("COL-32", "cancelled")
class NeverReapsAKilledWorker(Toy):
    def remove(self, worker):
        self.kill(worker)
        worker.connection.close()
        self.workers.remove(worker)


@fault("COL-32", "memory")
class KeepsEveryRound(Toy):
    def finish(self, tally):
        vars(self).setdefault("history", []).append(tally)
        return super().finish(tally)


@fault("COL-44", raises="KeyError")
class KeepsItsItemsInTheClass(Toy):
    items: ClassVar = {}

    def __init__(self, job, corpus, config):
        self.items.update({name: corpus.path(name).read_bytes() for name in corpus.names})
        super().__init__(job, corpus, config)

    def load(self, name):
        return self.items[name]
