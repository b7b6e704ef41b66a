import collections
import dataclasses
import os
import random
import time

import numpy as np

from faults.collector import fault
from mlconform.contracts.collector import Round, Trajectory
from toys.collector import Tally, Toy


@fault("COL-01", "one", "many", "sampled", "quorum")
class DoesNotWaitForTheLastJob(Toy):
    def is_over(self, tally, seconds):
        return not tally.queue and len(self.busy()) == 1


@fault("COL-01", "many", "sampled")
class DropsTheLastChunk(Toy):
    def sample(self):
        names = super().sample()
        return names[: len(names) // self.config.workers * self.config.workers]


@fault("COL-01", "deadline")
class NeverResetsItsClock(Toy):
    def is_over(self, tally, seconds):
        started = vars(self).setdefault("started", time.monotonic())
        return super().is_over(tally, time.monotonic() - started)


@fault("COL-01", "timeout", "flood", "empty")
class LosesQueuedJobs(Toy):
    """Three slips in one, since each fault is tried on every case of its requirement."""

    def begin(self):
        tally, self.queued_at = super().begin(), time.monotonic()
        tally.queue = collections.deque(tally.queue, maxlen=1024)
        return tally

    def send(self, worker, *task):
        super().send(worker, *task)
        worker.since = self.queued_at

    def is_over(self, tally, seconds):
        has_ended = not all(episodes for episodes, _ in tally.successes.values())
        return has_ended or super().is_over(tally, seconds)

    def cancel(self, tally):
        self.abandon()


@fault("COL-02")
class StripsPadding(Toy):
    def trajectory(self, episode, stat):
        return Trajectory(episode.actions, [each.rstrip(b"\0") for each in episode.observations])


@fault("COL-02")
class SortsStepsAsText(Toy):
    def trajectory(self, episode, stat):
        order = sorted(range(len(episode.actions)), key=str)
        return Trajectory(
            *([part[i] for i in order] for part in (episode.actions, episode.observations))
        )


@fault("COL-02")
class CutsLongTrajectories(Toy):
    def trajectory(self, episode, stat):
        return Trajectory(episode.actions[:1024], episode.observations[:1024])


@fault("COL-02")
class KeepsOneKeyPerItem(Toy):
    def work(self, item, policy, stats):
        episodes, stats = super().work(item, policy, stats)
        return dict([episodes.popitem()]), stats


@fault("COL-03")
class TellsOnlyTheFirstWorker(Toy):
    def send(self, worker, name, item, policy):
        if worker is self.workers[0] or not hasattr(worker, "policy"):
            worker.policy = policy
        super().send(worker, name, item, worker.policy)


@fault("COL-03")
class SortsVersionsAsText(Toy):
    def collect(self, policy):
        versions = vars(self).setdefault("versions", {})
        versions[str(len(versions))] = policy
        return super().collect(versions[max(versions)])


class LeavesStragglersRunning(Toy):
    def is_over(self, tally, seconds):
        return tally.failures or super().is_over(tally, seconds)

    def cancel(self, tally):
        pass


@fault("COL-04")
class SharesOneQueueOfResults(LeavesStragglersRunning):
    def receive(self, worker, tally):
        name = worker.item
        super().receive(worker, tally)
        if name in tally.successes:
            tally.successes[f"{name} {len(tally.successes)}"] = tally.successes.pop(name)


@fault("COL-04", "deadline-overlapping", "quorum-overlapping", "failure-overlapping")
class OnlyDrainsWhatHasArrived(LeavesStragglersRunning):
    def begin(self):
        for worker in self.busy():
            if worker.connection.poll():
                self.receive(worker, Tally(0))
        return super().begin()


@fault("COL-04", "deadline", "failure")
class UpdatesTheStatsWithLateWork(LeavesStragglersRunning):
    def begin(self):
        late = super().begin()
        for worker in self.busy():
            self.receive(worker, late)
        self.finish(late)
        return super().begin()


class Miscounts(Toy):
    def finish(self, tally):
        result = super().finish(tally)
        monitor = dataclasses.replace(result.monitor, **self.counts(tally, result))
        return dataclasses.replace(result, monitor=monitor)


@fault("COL-05", "failure", "deadline")
@fault("COL-14", "exception")
class CountsSampledItems(Miscounts):
    def counts(self, tally, result):
        return {"successes": tally.size}


@fault("COL-05", "healthy")
class NeverResetsItsSteps(Miscounts):
    steps = 0

    def counts(self, tally, result):
        self.steps += result.monitor.steps
        return {"steps": self.steps}


@fault("COL-06")
class CountsOnlySuccesses(Miscounts):
    def counts(self, tally, result):
        return {"unsuccessful": 0}


@fault("COL-07", "numpy")
class InheritsTheGenerator(Toy):
    def seed_worker(self):
        pass


@fault("COL-07", "replaced")
class SeedsAWorkerByItsPlace(Toy):
    def seed_worker(self):
        np.random.seed(len(self.workers))


@fault("COL-07", "python", "numpy")
class CachesResults(Toy):
    def collect(self, policy):
        rounds = vars(self).setdefault("rounds", {})
        return rounds.get(policy) or rounds.setdefault(policy, super().collect(policy))


@fault("COL-07", "python", "numpy")
class SeedsEveryWorkerAlike(Toy):
    def seed_worker(self):
        random.seed(0)
        np.random.seed(0)


@fault("COL-20", "policy")
class LimitsAMessage(Toy):
    def send(self, worker, name, item, policy):
        super().send(worker, name, item, policy[: 4 << 20])


@fault("COL-20", "result")
class CutsAnObservation(Toy):
    def trajectory(self, episode, stat):
        return Trajectory(episode.actions, [each[: 1 << 20] for each in episode.observations])


@fault("COL-20", "child-output")
class ReadsThePipeOnce(Toy):
    def run(self, command):
        return super().run(command)[: 1 << 16]


@fault("COL-20", "printing", hangs=True)
class NeverReadsItsWorkersOutput(Toy):
    def seed_worker(self):
        os.dup2(os.pipe()[1], 1)


@fault("COL-38")
class UsesOneListAgain(Toy):
    def finish(self, tally):
        result = super().finish(tally)
        trajectories = vars(self).setdefault("trajectories", [])
        trajectories[:] = result.trajectories
        return Round(trajectories, result.failures, result.monitor)
