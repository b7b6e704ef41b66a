"""A sound collector on forked workers, in small methods that a planted fault can replace."""

import contextlib
import json
import math
import os
import pickle
import random
import signal
import subprocess
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import wait

import numpy as np

from mlconform.contracts.collector import (
    Best,
    Collector,
    CollectorAdapter,
    Conventions,
    Monitor,
    Round,
    Stat,
    Trajectory,
)
from mlconform.core.spec import specs


@dataclass(eq=False)
class Worker:
    pid: int
    connection: object
    item: str | None = None
    since: float = math.inf


@dataclass
class Tally:
    size: int
    queue: deque = field(default_factory=deque)
    successes: dict = field(default_factory=dict)
    failures: list = field(default_factory=list)


class Toy(Collector):
    def __init__(self, job, corpus, config):
        self.job, self.corpus, self.config = job, corpus, config
        self.validate()
        self.random = self.generator()
        self.left = self.shuffled()
        self.stat_table, self.best_table = {}, {}
        if config.resume_from:
            self.resume(*pickle.loads((config.resume_from / "state").read_bytes()))
        self.workers = []
        for _ in range(config.workers):
            self.start_worker()

    def resume(self, stats, best):
        self.stat_table, self.best_table = stats, best

    def validate(self):
        if not self.corpus.names or self.config.round_size < 1:
            raise ValueError("nothing to sample")

    def generator(self):
        return random.Random(self.config.seed)

    def sample(self):
        size = min(self.config.round_size, len(self.corpus.names))
        if self.config.sampler == "default":
            return self.random.sample(self.corpus.names, size)
        if self.config.sampler != "epoch":
            return self.config.sampler
        if len(self.left) < size:
            self.left = self.shuffled()
            raise EOFError("exhausted")
        return [self.left.pop() for _ in range(size)]

    def shuffled(self):
        return self.random.sample(self.corpus.names, len(self.corpus.names))

    def load(self, name):
        return self.corpus.path(name).read_bytes()

    # In a worker.

    def serve(self, connection, parent):
        os.setsid()
        self.seed_worker()
        threading.Thread(target=self.watch, args=[parent], daemon=True).start()
        with contextlib.suppress(EOFError):
            while True:
                self.exchange(connection)

    def exchange(self, connection):
        connection.send_bytes(self.answer(*connection.recv()))

    def seed_worker(self):
        np.random.seed()

    def watch(self, parent):
        while os.getppid() == parent:
            time.sleep(0.05)
        os.killpg(0, signal.SIGKILL)

    def answer(self, item, policy, stats):
        try:
            packed = pickle.dumps(self.work(item, policy, stats))
            pickle.loads(packed)
        except BaseException as error:
            return pickle.dumps(repr(error))
        return packed

    def work(self, item, policy, stats):
        episodes = self.job(item, policy, stats=stats, run=self.run)
        if not stats:
            stats = {key: Stat(e.cost, e.cost) for key, e in self.job(item, None).items()}
        self.check([e.cost for e in episodes.values()], [each.default for each in stats.values()])
        return episodes, stats

    def check(self, costs, defaults):
        if not all(map(math.isfinite, costs + defaults)):
            raise ValueError("a cost is not finite")

    def run(self, command):
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout

    # The pool.

    def start_worker(self):
        (ours, theirs), parent = Pipe(), os.getpid()
        if not (pid := os.fork()):
            try:
                self.serve(theirs, parent)
            finally:
                os._exit(0)
        self.forget(theirs)
        self.workers.append(Worker(pid, ours))

    def forget(self, end):
        end.close()

    def kill(self, worker):
        os.kill(worker.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)

    def remove(self, worker):
        self.kill(worker)
        os.waitpid(worker.pid, 0)
        worker.connection.close()
        self.workers.remove(worker)

    def replace(self, worker):
        self.remove(worker)
        self.start_worker()

    def busy(self):
        return [worker for worker in self.workers if worker.item]

    def feed(self, tally, policy):
        for worker in list(self.workers):
            if tally.queue and not worker.item:
                self.send(worker, *tally.queue.popleft(), policy)

    def send(self, worker, name, item, policy):
        worker.item, worker.since = name, time.monotonic()
        with contextlib.suppress(OSError):  # Reading shows its death.
            worker.connection.send((item, policy, self.stats_for(name)))

    def stats_for(self, name):
        return self.stat_table.get(name)

    def receive(self, worker, tally):
        try:
            answer = worker.connection.recv()
        except (EOFError, OSError):
            self.on_death(worker, tally)
            return
        name, worker.item, worker.since = worker.item, None, math.inf
        if isinstance(answer, str):
            self.fail(tally, name, answer)
        else:
            tally.successes[name] = answer

    def fail(self, tally, name, why):
        tally.failures.append(f"{name}: {why}")

    def on_death(self, worker, tally):
        self.fail(tally, worker.item, "its worker died")
        self.replace(worker)

    def on_timeout(self, worker, tally):
        self.fail(tally, worker.item, "timed out")
        self.replace(worker)

    # A round.

    def is_over(self, tally, seconds):
        deadline = self.config.deadline or math.inf
        return seconds >= deadline or any(
            self.is_met(tally, share) and seconds >= (passed and passed * deadline)
            for share, passed in self.config.thresholds
        )

    def is_met(self, tally, share):
        return len(tally.successes) / tally.size >= share

    def cancel(self, tally):
        for name, _ in tally.queue:
            self.fail(tally, name, "not started")
        for worker in self.busy():
            self.fail(tally, worker.item, "cancelled")
            self.replace(worker)

    def begin(self):
        if not self.workers:
            raise RuntimeError("closed")
        names = self.sample()
        tally = Tally(len(names))
        for name in names:
            try:
                tally.queue.append((name, self.load(name)))
            except OSError as error:
                self.fail(tally, name, error)
        return tally

    def collect(self, policy):
        started, tally = time.monotonic(), self.begin()
        try:
            self.run_jobs(tally, policy, started)
        except BaseException:
            self.abandon()
            raise
        self.cancel(tally)
        return self.finish(tally)

    def abandon(self):
        for worker in self.busy():
            self.replace(worker)

    def run_jobs(self, tally, policy, started):
        while (tally.queue or self.busy()) and not self.is_over(tally, time.monotonic() - started):
            self.feed(tally, policy)
            ready = wait([worker.connection for worker in self.busy()], 0.02)
            for worker in self.busy():
                if worker.connection in ready:
                    self.receive(worker, tally)
                elif time.monotonic() - worker.since > (self.config.job_timeout or math.inf):
                    self.on_timeout(worker, tally)

    def finish(self, tally):
        trajectories, reported = [], []
        for name, (episodes, stats) in tally.successes.items():
            for key, episode in episodes.items():
                trajectories.append(self.trajectory(episode, stats[key]))
                reported.append(self.reported(episode.cost, stats[key]))
                self.stat_table.setdefault(name, {})[key] = self.updated(stats[key], episode.cost)
                self.offer(self.best_table, name, key, Best(episode.cost, episode.actions))
        monitor = Monitor(
            successes=len(tally.successes),
            steps=sum(len(each.actions) for each in trajectories),
            unsuccessful=len(tally.failures),
            mean_reward=float(np.mean(reported)) if reported else None,
        )
        return Round(trajectories, tally.failures, monitor)

    def score(self, cost, baseline):
        return 1 - (cost + 0.01) / (baseline + 0.01)

    def trajectory(self, episode, stat):
        rewards = [self.score(episode.cost, stat.average)] * len(episode.actions)
        return Trajectory(episode.actions, episode.observations, rewards)

    def reported(self, cost, stat):
        return self.score(cost, stat.default)

    def updated(self, stat, cost):
        return Stat(stat.default, cost + self.config.decay * (stat.average - cost))

    @staticmethod
    def offer(table, name, key, candidate):
        if candidate.cost < table.setdefault(name, {}).setdefault(key, candidate).cost:
            table[name][key] = candidate

    def read(self, collected):
        return collected

    def close(self):
        for worker in list(self.workers):
            self.remove(worker)

    def stats(self):
        return self.stat_table

    def best(self):
        return self.best_table

    def save_best(self, path):
        path.write_text(json.dumps(self.best_table))

    def save_state(self, folder):
        (folder / "state").write_bytes(pickle.dumps((self.stat_table, self.best_table)))

    @classmethod
    def merge(cls, merged, table):
        for name, entries in table.items():
            for key, entry in entries.items():
                cls.offer(merged, name, key, Best(*entry))


class ToyAdapter(CollectorAdapter):
    capabilities = tuple(specs()["collector"].capabilities)
    conventions = Conventions(grace=0.1)
    kind = Toy

    def open(self, job, corpus, config):
        return self.kind(job, corpus, config)

    def load_best(self, paths):
        merged = {}
        for path in paths:
            self.kind.merge(merged, json.loads(path.read_text()))
        return merged


def adapter(kind, **attributes):
    """As a decorator, it leaves the adapter under the class's name, for any process to import."""
    attributes |= {"kind": kind, "__module__": kind.__module__}
    return type(ToyAdapter)(kind.__name__, (ToyAdapter,), attributes)
