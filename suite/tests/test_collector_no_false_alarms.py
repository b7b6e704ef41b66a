"""Sound collectors that differ from the reference pass."""

import math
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
        ("Forks", set(), 38),
        ("RetriesAndCaches", set(), 37),
        # Keeping the other results is a SHOULD that a collector which fails fast gives up.
        ("FailsFast", {"COL-15"}, 36),
        ("OnThreads", {"COL-15"}, 13),
    ],
)
def test_another_design_passes(project, name, broken, passed):
    run = project.run(f"{__name__}:{name}", "--timeout=60")

    assert run.having("failed", "hung", "crashed", "error", "not_run") == broken, run.stdout
    assert len(run.having("passed")) == passed
    assert run.verdicts == {"cpu": "conformant"}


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
