from faults.collector import fault
from toys.collector import Toy


@fault("COL-39", "death", "timeout", "deadline")
class GivesAReplacementTheFirstPolicy(Toy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.first = list(self.workers)

    def send(self, worker, name, item, policy):
        initial = vars(self).setdefault("initial", policy)
        super().send(worker, name, item, policy if worker in self.first else initial)


@fault("COL-39", "failure", "timeout")
class OnlyCleansUpTheFirstTime(Toy):
    has_timed_out = False

    def begin(self):
        tally = super().begin()
        if not self.has_timed_out:
            tally.failures = vars(self).setdefault("failures", [])
        return tally

    def on_timeout(self, worker, tally):
        if not self.has_timed_out:
            self.has_timed_out = True
            super().on_timeout(worker, tally)


@fault("COL-40")
class RetiresAWorkerAfterAnyFailure(Toy):
    def begin(self):
        if vars(self).get("has_failed") and len(self.workers) > 1:
            self.remove(self.workers[0])
        return super().begin()

    def fail(self, tally, name, why):
        self.has_failed = True
        super().fail(tally, name, why)


@fault("COL-41")
class LeavesAnswersInThePipes(Toy):
    def abandon(self):
        pass

    def receive(self, worker, tally):
        name = worker.item
        super().receive(worker, tally)
        if name in tally.successes:
            tally.successes[f"{name} {len(tally.successes)}"] = tally.successes.pop(name)
