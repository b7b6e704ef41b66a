import contextlib
import os
import signal
import subprocess
import time

import psutil

from faults.collector import fault
from toys.collector import Tally, Toy


@fault("COL-21", "stuck")
@fault("COL-25", "scenario", "quorum")
class WaitsForCancelledJobs(Toy):
    def cancel(self, tally):
        for worker in self.busy():
            self.receive(worker, Tally(0))


@fault("COL-21", "trickle")
class RestartsTheClockAtEachAnswer(Toy):
    def is_over(self, tally, seconds):
        latest = max((worker.since for worker in self.busy()), default=time.monotonic())
        return super().is_over(tally, time.monotonic() - latest)


@fault("COL-21", "stuck")
class GivesEachJobTheWholeDeadline(Toy):
    def is_over(self, tally, seconds):
        return super().is_over(tally, seconds / (tally.size - len(tally.successes)))


@fault("COL-21", "next-round")
class WaitsForThemInTheNextRound(Toy):
    def cancel(self, tally):
        pass

    def begin(self):
        for worker in self.busy():
            self.receive(worker, Tally(0))
        return super().begin()


@fault("COL-22", "met", "timed")
class WantsMoreThanTheShare(Toy):
    def is_met(self, tally, share):
        return len(tally.successes) > share * tally.size


@fault("COL-22", "not-before")
class RoundsDown(Toy):
    def is_met(self, tally, share):
        return len(tally.successes) >= int(share * tally.size)


@fault("COL-22", "timed")
class IgnoresTheShareOfTheDeadline(Toy):
    def is_over(self, tally, seconds):
        return any(self.is_met(tally, share) for share, _ in self.config.thresholds)


@fault("COL-22", "out-of-reach", hangs=True)
class WaitsForMoreSuccesses(Toy):
    def run_jobs(self, tally, policy, started):
        super().run_jobs(tally, policy, started)
        while self.config.thresholds and not self.is_over(tally, 0):
            time.sleep(0.1)


@fault("COL-23")
class CountsFailuresAsDone(Toy):
    def is_met(self, tally, share):
        return (len(tally.successes) + len(tally.failures)) / tally.size >= share


@fault("COL-24")
@fault("COL-25")
class KillsOnlyTheWorker(Toy):
    def kill(self, worker):
        os.kill(worker.pid, signal.SIGKILL)


@fault("COL-24", "ignores-sigterm")
@fault("COL-25", "ignores-sigterm")
class AsksChildrenPolitely(Toy):
    def kill(self, worker):
        os.kill(worker.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGTERM)


@fault("COL-24")
class ReturnsTheOutputSoFar(Toy):
    def on_timeout(self, worker, tally):
        pass

    def run(self, command):
        try:
            options = {"stdout": subprocess.PIPE, "timeout": self.config.job_timeout}
            return subprocess.run(command, **options).stdout
        except subprocess.TimeoutExpired as error:
            return error.stdout or b""


@fault("COL-25", "scenario")
class StaysCancelled(Toy):
    is_cancelled = False

    def cancel(self, tally):
        self.is_cancelled |= bool(self.busy())
        super().cancel(tally)

    def is_over(self, tally, seconds):
        return self.is_cancelled or super().is_over(tally, seconds)


@fault("COL-26")
class KillsOnlyTheChild(Toy):
    def kill(self, worker):
        for process in [*psutil.Process(worker.pid).children(), psutil.Process(worker.pid)]:
            process.kill()


@fault("COL-27")
class DrainsItsQueue(Toy):
    def feed(self, tally, policy):
        self.policy = policy
        super().feed(tally, policy)

    def cancel(self, tally):
        super().cancel(tally)
        super().feed(tally, self.policy)
