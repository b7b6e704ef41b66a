"""Sound collectors that differ from the reference pass."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlconform.contracts.collector import Collector, CollectorAdapter, Round, Stat, Trajectory
from toys.collector import Toy, adapter


@adapter
class Forks(Toy):
    pass


@adapter
class FailsFast(Toy):
    """Any failure ends the round with an exception, and a worker's death ends the collector."""

    def fail(self, tally, name, why):
        for worker in self.busy():
            self.replace(worker)
        raise RuntimeError(f"{name}: {why}")

    def on_timeout(self, worker, tally):
        self.fail(tally, worker.item, "timed out")

    def on_death(self, worker, tally):
        self.close()
        raise RuntimeError("a worker died")

    def cancel(self, tally):
        tally.failures += [name for name, _ in tally.queue]
        for worker in self.busy():
            tally.failures.append(worker.item)
            self.replace(worker)

    def validate(self):
        super().validate()
        if self.config.round_size > len(self.corpus.names):
            raise ValueError("the round is larger than the corpus")


class RetriesAndCaches(Toy):
    """With formulas of its own, too."""

    def begin(self):
        self.retried = set()
        return super().begin()

    def load(self, name):
        items = vars(self).setdefault("items", {})
        return items.get(name) or items.setdefault(name, super().load(name))

    def receive(self, worker, tally):
        name, failures = worker.item, len(tally.failures)
        super().receive(worker, tally)
        if len(tally.failures) > failures and name not in self.retried:
            self.retried.add(name)
            tally.failures.pop()
            tally.queue.append((name, self.load(name)))

    def score(self, cost, baseline):
        return math.log1p(baseline) - math.log1p(cost)

    def updated(self, stat, cost):
        return Stat(stat.default, min(stat.average, cost) / 2 + cost / 2)


RetriesAndCaches = adapter(
    RetriesAndCaches,
    score=lambda self, cost, baseline: math.log1p(baseline) - math.log1p(cost),
    average=lambda self, before, cost, decay, count: min(before, cost) / 2 + cost / 2,
)


class Threads(Collector):
    def __init__(self, job, corpus, config):
        self.job, self.items = job, [corpus.path(name).read_bytes() for name in corpus.names]
        self.pool = ThreadPoolExecutor(config.workers)

    def collect(self, policy):
        futures = [self.pool.submit(self.job, item, policy) for item in self.items]
        return [episode for future in futures for episode in future.result().values()]

    def read(self, collected):
        return Round([Trajectory(each.actions, each.observations) for each in collected])

    def close(self):
        self.pool.shutdown()


class OnThreads(CollectorAdapter):
    def open(self, job, corpus, config):
        return Threads(job, corpus, config)


@pytest.mark.parametrize(
    ("name", "broken", "passed"),
    [
        ("Forks", set(), 44),
        ("RetriesAndCaches", set(), 43),
        # Keeping the other results is a SHOULD that a collector which fails fast gives up.
        ("FailsFast", {"COL-15"}, 42),
        ("OnThreads", {"COL-15"}, 17),
    ],
)
def test_another_design_passes(project, name, broken, passed):
    run = project.run(f"{__name__}:{name}", "--timeout=60")

    assert run.having("failed", "hung", "crashed", "error", "not_run") == broken, run.stdout
    assert len(run.having("passed")) == passed
    assert run.verdicts == {"cpu": "conformant"}


class Overtaken(OnThreads):
    """As on a busy machine, one job starts after those that were submitted later."""

    item = b"item-000"

    def open(self, job, corpus, config):
        def delayed(item, policy):
            time.sleep(0.2 * (self.item in item))
            return job(item, policy)

        return Threads(delayed, corpus, config)


class SecondOvertaken(Overtaken):
    item = b"item-001"


@pytest.mark.parametrize("name", ["Overtaken", "SecondOvertaken"])
def test_late_work_is_checked_whichever_job_starts_first(project, name):
    run = project.pytest_contracts(f"{__name__}:{name}", "-k", "COL-04 and failure")

    assert [case["outcome"] for case in run.result("COL-04")["cases"]].count("passed") == 2


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"capabilities": ("processes",)}, "a job ran in the caller's process"),
        ({"capabilities": ("children",)}, "the job was not given `run`"),
        ({"capabilities": ("monitor",)}, "a round's monitor is None"),
        ({"capabilities": ("cancel",)}, "'cancel' needs 'deadline'"),
        ({"capabilities": ("stats",)}, "lacks stats()"),
    ],
)
def test_a_false_declaration_is_an_error(check, attributes, message):
    run = check(type("Boastful", (OnThreads,), attributes))

    assert run.status == 2
    assert message in str(run.report)


SHARED_POOL = """
import functools, multiprocessing
from concurrent.futures import ProcessPoolExecutor
from mlconform.contracts.collector import *

pool = functools.cache(lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")))

class Borrows(Collector):
    def __init__(self, job, corpus, config):
        self.job, self.map = job, map if config.workers == 1 else pool().map
        self.items = [corpus.path(name).read_bytes() for name in corpus.names]
    def collect(self, policy):
        return list(self.map(self.job, self.items, [policy] * len(self.items)))
    def read(self, results):
        return Round([Trajectory(e.actions, e.observations) for r in results for e in r.values()])
    def close(self):
        pass

class Shares(CollectorAdapter):
    capabilities = ("processes",)
    conventions = Conventions(inline_when_alone=True)
    def open(self, job, corpus, config):
        return Borrows(job, corpus, config)
"""


def test_a_pool_that_outlives_close_breaks_only_that_requirement(project):
    """As joblib's does, which also runs a lone worker's jobs in the caller."""
    project.write("shared.py", SHARED_POOL)
    chosen = "COL-02 or COL-38 or COL-16 or COL-18-last"

    run = project.pytest_contracts("shared.py:Shares", "-k", chosen)

    assert run.having("passed") == {"COL-02", "COL-16", "COL-38"}, run.stdout
    assert {"unsupported", "not_run"} == {case["outcome"] for case in run.result("COL-18")["cases"]}
