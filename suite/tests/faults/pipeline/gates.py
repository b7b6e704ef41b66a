import copy
import itertools
import threading
import time

from faults.pipeline import fault
from mlconform.contracts.pipeline import Gate, Shuffle
from toys.pipeline import Credit, Loader, Toy


@fault("PIPE-15")
class LetsOneRowTooManyPass(Credit):
    def reset(self):
        self.rows = self.window * self.size + 1


@fault("PIPE-15")
@fault("PIPE-16", "window", "count", "early", "any-order")
class HasNoGateAndNoPrefetch(Loader):
    """No stamp can show this one."""

    prefetch = 0

    def gate(self, rows, stage):
        return rows


@fault("PIPE-15", "one-batch", "three-batches", "workers", stalls=True)
class CountsRowsForBatches(Credit):
    def reset(self):
        self.rows, self.timeout = self.window, 1


@fault("PIPE-16")
class ReleasesTwice(Credit):
    def release(self, batches):
        super().release(batches)
        super().release(batches)


@fault("PIPE-16", "count", "early", "any-order")
class ReleasesAtLeastAWindow(Credit):
    def release(self, batches):
        super().release(max(batches or 0, self.window))


@fault("PIPE-17", "lockstep", "window", "slow-callback", "workers", "any-update")
class CallsBackTwice(Toy):
    def call_back(self, name, data):
        super().call_back(name, data)
        super().call_back(name, data)


@fault("PIPE-17", "lockstep", "window", "slow-callback", "workers", "any-update")
class PassesThePreviousData(Toy):
    previous = None

    def call_back(self, name, data):
        super().call_back(name, self.previous)
        self.previous = data


@fault("PIPE-17", "slow-callback")
@fault("PIPE-28", "callback")
class ReleasesBeforeTheCallback(Toy):
    def update(self, name, num_batch, data):
        self.validate(name, num_batch)
        self.release(name, num_batch)
        self.call_back(name, data)


@fault("PIPE-17", "workers")
class WorkersKeepTheirFirstCopy(Loader):
    def map_on_workers(self, rows, stage):
        return super().map_on_workers(rows, copy.deepcopy(stage))


@fault("PIPE-18")
class UpdatesEveryGate(Toy):
    def release(self, name, num_batch):
        for each in self.gates:
            super().release(each, num_batch)


@fault("PIPE-10", "gates")
class KeepsItsGatesInTheClass(Toy):
    def __init__(self, recipe, adapter):
        super().__init__(recipe, adapter)
        if self.gates:
            self.loaders = vars(adapter).setdefault("loaders", [])


@fault("PIPE-19", stalls=True)
class GatesTheSource(Loader):
    def stages(self):
        return sorted(self.recipe.stages, key=lambda stage: not isinstance(stage, Gate))


@fault("PIPE-19")
class TurnsTheShuffleOff(Loader):
    def shuffle(self, rows, stage):
        return rows if self.credits else super().shuffle(rows, stage)


@fault("PIPE-20")
class TakesAShuffleAnywhere(Toy):
    def is_refused(self, stage, before):
        return not isinstance(stage, Shuffle) and super().is_refused(stage, before)


@fault("PIPE-21")
class TakesAnyName(Toy):
    def is_refused(self, stage, before):
        return not isinstance(stage, Gate) and super().is_refused(stage, before)


@fault("PIPE-20", "after-a-map")
@fault("PIPE-21", "after-a-map")
class LooksOneStageBack(Toy):
    def is_refused(self, stage, before):
        return super().is_refused(stage, before[-1:])


@fault("PIPE-22", stalls=True)
class CarriesTheCreditToTheNextIterator(Loader):
    def __init__(self, toy):
        super().__init__(toy)
        if toy.loaders:
            self.credits = toy.loaders.pop().credits

    def renew_credits(self):
        pass


@fault("PIPE-23", "remainder", "dropped", stalls=True)
class IgnoresTheEpochsEnd(Loader):
    def renew_credits(self):
        pass


@fault("PIPE-23")
class GatesOnlyTheFirstEpoch(Loader):
    def renew_credits(self):
        for credit in self.credits.values():
            credit.open()


@fault("PIPE-24")
class TurnsTheGateOffToStopAnIterator(Toy):
    def new_credit(self, gate):
        credit = super().new_credit(gate)
        if any(loader.delivered for loader in self.loaders):
            credit.open()
        return credit


@fault("PIPE-25")
class IgnoresTheTimeout(Credit):
    def reset(self):
        super().reset()
        self.timeout = 60


@fault("PIPE-25", "later-window")
class TimesOnlyTheFirstWindow(Credit):
    def release(self, batches):
        self.timeout = 60
        super().release(batches)


@fault("PIPE-26")
class GoesOnUngated(Credit):
    def time_out(self):
        self.open()


@fault("PIPE-26")
class EndsTheEpochAtATimeout(Loader):
    def pass_on(self, error):
        return None if isinstance(error, TimeoutError) else error


@fault("PIPE-27")
class IgnoresABadUpdate(Toy):
    def update(self, name, num_batch, data):
        if name in self.gates and (num_batch is None or num_batch > 0):
            super().update(name, num_batch, data)


@fault("PIPE-27", "zero")
class TakesZeroForNoCount(Toy):
    def validate(self, name, num_batch):
        super().validate(name, num_batch or None)


@fault("PIPE-28")
class TurnsTheGatesOffOnAnError(Toy):
    def update(self, name, num_batch, data):
        try:
            super().update(name, num_batch, data)
        except ValueError:
            for each in self.gates:
                self.release(each, 10**6)
            raise


@fault("PIPE-28", "zero", "negative")
class CallsBackBeforeItValidates(Toy):
    def update(self, name, num_batch, data):
        self.call_back(name, data)
        self.validate(name, num_batch)
        self.release(name, num_batch)


@fault("PIPE-28", stalls=True)
class StaysBusyAfterAnError(Toy):
    busy = False

    def update(self, name, num_batch, data):
        if not self.busy:
            self.busy = True
            super().update(name, num_batch, data)
            self.busy = False


@fault("PIPE-29", stalls=True)
class KeepsItsIteratorsPerThread(Toy):
    def iterate(self, epochs):
        self.owner = threading.current_thread()
        return super().iterate(epochs)

    def release(self, name, num_batch):
        if threading.current_thread() is self.owner:
            super().release(name, num_batch)


@fault("PIPE-29", "racing", stalls=True)
class ChangesTheCreditWithoutALock(Toy):
    total = granted = 0

    def update(self, name, num_batch, data):
        total = self.total + (num_batch or 1)
        self.call_back(name, data)
        time.sleep(0.05)
        self.total = total
        if total > self.granted:
            news, self.granted = total - self.granted, total
            self.release(name, news)


@fault("PIPE-30", stalls=True)
class ChargesForDroppedRows(Loader):
    def refund(self, rows):
        pass


@fault("PIPE-23", "still-gated")
class GatesOnlyTheFirstEpochWithoutPrefetch(GatesOnlyTheFirstEpoch):
    prefetch = 0


@fault("PIPE-15")
class EndsTheEpochAtAClosedGate(Loader):
    prefetch = 0

    def gate(self, rows, stage):
        credit = self.credits[stage.name]
        return super().gate(itertools.takewhile(lambda row: credit.rows > 0, rows), stage)


@fault("PIPE-17", "any-update")
class CallsBackOncePerIterator(Toy):
    def call_back(self, name, data):
        for _ in self.loaders:
            super().call_back(name, data)


@fault("PIPE-17", "any-update")
class SkipsALossOfZero(Toy):
    def call_back(self, name, data):
        if data:
            super().call_back(name, data)


@fault("PIPE-17", "no-callback", stalls=True)
class ReleasesOnlyAfterACallback(Toy):
    def release(self, name, num_batch):
        if self.gates[name].callback:
            super().release(name, num_batch)


@fault("PIPE-21", "third-gate")
class ComparesWithTheLastGateOnly(Toy):
    def is_refused(self, stage, before):
        return super().is_refused(stage, [gate for gate in before if isinstance(gate, Gate)][-1:])


@fault("PIPE-25")
class HasItsOwnShortTimeout(Credit):
    def reset(self):
        super().reset()
        self.timeout = 0.2
