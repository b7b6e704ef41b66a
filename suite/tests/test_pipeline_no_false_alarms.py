"""Correct pipelines pass, however they are built."""

import functools
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from mlconform.contracts.pipeline import Batch, Conventions, Filter, Gate, Shuffle, Stream
from mlconform.core.spec import specs
from mlconform.targets.reference.pipeline import ReferencePipeline
from toys.pipeline import Credit, Loader, Threaded, Toy, with_parts
from toys.pipeline_variants import (
    IteratorPerEpoch,
    LeavesTheEpochToTheUser,
    StartsTheNextEpoch,
)

REQUIREMENTS = specs()["pipeline"].requirements


class Synchronous(Loader):
    prefetch = 0


class RefusesAtTheFirstRead(Toy):
    def is_refused(self, stage, before):
        filter_after_gate = isinstance(stage, Filter) and any(isinstance(s, Gate) for s in before)
        self.refused = getattr(self, "refused", False) or filter_after_gate
        self.refused |= super().is_refused(stage, before)
        return False

    def iterate(self, epochs):
        reader = super().iterate(epochs)
        if getattr(self, "refused", False):
            reader.read = lambda: int("refused")
        return reader


class CountsOnAcrossEpochs(Loader):
    """It squares the account at a remainder, and needs no fresh window."""

    def keeps(self, remainder, stage):
        self.refund(len(remainder) - (0 if stage.drop_remainder else stage.size))
        return super().keeps(remainder, stage)

    def renew_credits(self):
        pass


class WaitsBeforeItReads(Loader):
    """So it needs an update before it can see the end."""

    def gate(self, rows, stage):
        while self.credits[stage.name].spend() or (row := next(rows, None)):
            yield row


class WholeShuffleAndEvenShards(Loader):
    def shuffle(self, rows, stage):
        return super().shuffle(rows, Shuffle())

    def shard(self, rows, stage):
        size = len(self.recipe.source.rows) // stage.count
        return itertools.islice(rows, stage.index * size, (stage.index + 1) * size)


class WorkersReadBlocks(Loader):
    def rows(self):
        rows, batch = list(self.source()), self.recipe.find(Batch)
        lanes = []
        for lane in BlocksPerWorker().lanes(len(rows), self.recipe):
            named = (dict(zip(self.recipe.names, rows[at], strict=True)) for at in lane)
            for stage in self.recipe.stages:
                named = self.batch(named, batch) if stage is batch else map(stage.apply, named)
            lanes.append(named)
        return (item for turn in itertools.zip_longest(*lanes) for item in turn if item)


class BlocksPerWorker(Threaded):
    capabilities = ("map", "batch", "stream", "parallel")
    loader = WorkersReadBlocks

    def lanes(self, rows, recipe):
        size = -(-rows // recipe.workers)
        return [range(at * size, min((at + 1) * size, rows)) for at in range(recipe.workers)]


class RaisesAtOnce(Credit):
    """Without a background, waiting at a closed gate is pointless."""

    def spend(self):
        self.timeout = 0
        super().spend()


class TakesRowsInLargeChunks(Loader):
    def map_on_workers(self, rows, stage):
        chunks = iter(lambda: list(itertools.islice(rows, 1024)), [])
        with ThreadPoolExecutor(stage.workers) as pool:
            for chunk in pool.map(lambda chunk: [stage.apply(row) for row in chunk], chunks):
                yield from chunk


class KeepsItsNewestIteratorsWorkers(Loader):
    """Until the pipeline makes the next iterator, or until it is dropped."""

    def __init__(self, toy):
        super().__init__(toy)
        for older in toy.loaders:
            Loader.close(older)

    def close(self):
        pass

    def dropped(self):
        Loader.close(self)


class SkipsBadRows(Loader):
    """It raises for each, and goes on with the next."""

    def read(self):
        self.delivered += 1
        if self.delivered > len(self.recipe.source.rows):
            return None
        row = dict(zip(self.recipe.names, self.recipe.source.rows[self.delivered - 1], strict=True))
        return functools.reduce(lambda row, stage: stage.apply(row), self.stages(), row)


class LeavesStreamsToTheUser(Loader):
    """It neither saves a stream's position nor maps a stream in parallel."""

    def restore(self, state):
        if not isinstance(self.recipe.source, Stream):
            super().restore(state)

    def map_on_workers(self, rows, stage):
        is_stream = isinstance(self.recipe.source, Stream)
        return (
            (stage.apply(row) for row in rows) if is_stream else super().map_on_workers(rows, stage)
        )


@functools.cache
def only_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


class SharesOnePool(Loader):
    """After a worker's death it raises, and so does every later pipeline."""

    def map_on_workers(self, rows, stage):
        return only_pool().map(stage.apply, rows)


class OnOnePool(Threaded):
    capabilities = ("map", "parallel", "processes")
    loader = SharesOnePool


class ClaimsProcesses(Threaded):
    capabilities = Threaded.capabilities | {"processes"}


class ReferenceOnThreads(ReferencePipeline):
    capabilities = ReferencePipeline.capabilities - {"processes"}


def only(*numbers):
    return [f"--mlconform-requirement=PIPE-{number}" for number in numbers]


def assert_nothing_broke(run):
    cases = [case for result in run.report["results"] for case in result["cases"]]
    bad = [c["message"] for c in cases if c["outcome"] not in ("passed", "unsupported", "not_run")]
    assert bad == []
    assert run.status == 0


@pytest.mark.parametrize("adapter", [Threaded, ReferenceOnThreads])
def test_passes_all_that_needs_no_processes(check, adapter):
    run = check(adapter, "--mlconform-strict")

    assert_nothing_broke(run)
    assert run.having("passed") == REQUIREMENTS.keys() - {"PIPE-13", "PIPE-38", "PIPE-39"}


def test_the_core_needs_no_capability(check):
    run = check(with_parts(Synchronous, capabilities=()), "--mlconform-strict")

    assert run.having("passed") == {name for name, each in REQUIREMENTS.items() if not each.needs}
    assert run.verdicts == {"cpu": "conformant"}


@pytest.mark.parametrize(
    ("adapter", "requirements"),
    [
        (with_parts(Synchronous), only(9, 11, 15, 17, 18, 23, 25, 26, 29, 31)),
        (with_parts(Synchronous, RaisesAtOnce), [*only(15, 16, 22, 28), "-k=not workers"]),
        (with_parts(RefusesAtTheFirstRead), only(14, 20, 21, 30)),
        (with_parts(CountsOnAcrossEpochs), only(22, 23)),
        (with_parts(WaitsBeforeItReads), only(16, 17, 19, 22, 23, 30)),
        (
            with_parts(
                WholeShuffleAndEvenShards,
                conventions=Conventions(shuffle="whole", uneven_shards="dropped"),
            ),
            only(4, 5, 32, 34, 35),
        ),
        (with_parts(TakesRowsInLargeChunks), ["-k=PIPE-06-rows"]),
        (BlocksPerWorker, [*only(1, 3, 7, 34), "-k=not pauses"]),
        (IteratorPerEpoch, only(31, 33, 34, 35, 40)),
        (with_parts(StartsTheNextEpoch, base=IteratorPerEpoch), ["-k=PIPE-31-scenarios"]),
        (with_parts(LeavesTheEpochToTheUser, base=IteratorPerEpoch), only(31)),
        (with_parts(KeepsItsNewestIteratorsWorkers), only(12)),
        (with_parts(SkipsBadRows), only(37)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_unusual_designs_are_not_blamed(check, adapter, requirements):
    assert_nothing_broke(check(adapter, "--mlconform-strict", *requirements))


def outcomes(run, requirement):
    return {case["name"]: case["outcome"] for case in run.result(requirement)["cases"]}


def test_a_killed_worker_does_not_reach_the_next_case(project):
    run = project.pytest_contracts(f"{__name__}:OnOnePool", "-k=PIPE-13-busy or PIPE-13-exit")

    assert list(outcomes(run, "PIPE-13").values()).count("passed") == 2


def test_workers_with_their_own_pipes_meet_every_death(project):
    requirements = [f"--requirement=PIPE-{number}" for number in (12, 13, 36, 38, 39)]

    run = project.run("toys.pipeline_variants:OnProcesses", "--strict", *requirements)

    assert_nothing_broke(run)
    assert set(outcomes(run, "PIPE-13").values()) == {"passed"}


@pytest.mark.parametrize(
    ("declared", "outcome"), [(set(), "unsupported"), ({"stream_state"}, "failed")]
)
def test_a_stream_must_be_restored_only_if_that_is_declared(check, declared, outcome):
    capabilities = Threaded.capabilities - {"stream_state"} | declared

    run = check(with_parts(LeavesStreamsToTheUser, capabilities=capabilities), "-k=PIPE-31-stream")

    assert outcomes(run, "PIPE-31")["stream"] == outcome


def test_a_stream_need_not_be_mapped_in_parallel(check):
    run = check(with_parts(LeavesStreamsToTheUser), "--mlconform-timeout=2", "-k=PIPE-06-stream")

    assert outcomes(run, "PIPE-06")["stream"] == "unsupported"


@pytest.mark.parametrize(("declared", "broken"), [("either", 0), ("next-epoch", 3)])
def test_new_iterators_may_replay_unless_declared_otherwise(check, declared, broken):
    adapter = with_parts(
        Loader, base=IteratorPerEpoch, conventions=Conventions(new_iterator=declared)
    )

    run = check(adapter, *only(33, 34, 35))

    assert len(run.having("failed", "error")) == broken


def test_a_wrong_unbroken_run_is_not_blamed_on_the_restore(check):
    class RepeatsTheLastBatch(Loader):
        def batch(self, rows, stage):
            batches = list(super().batch(rows, stage))
            return iter(batches + batches[-1:] * (not self.delivered))

    run = check(with_parts(RepeatsTheLastBatch), "-k=scenarios")

    assert run.having("failed") == {"PIPE-34"}


def test_a_wrong_order_is_plotted(check):
    class SkipsRowThree(Loader):
        def source(self):
            return (row for row in super().source() if row[0] != 3)

    run = check(with_parts(SkipsRowThree), "-k=PIPE-07-epochs")

    (plot,) = (c["trajectory"] for c in run.result("PIPE-07")["cases"] if c["name"] == "epochs")
    assert (plot["got"], plot["expected"]) == ([0, 1, 2, 4, 5, 6, None], list(range(7)))


def test_a_broken_callback_is_not_blamed_on_the_gate(check):
    class NeverCallsBack(Toy):
        def call_back(self, name, data):
            pass

    run = check(with_parts(NeverCallsBack), "--mlconform-timeout=40", *only(15, 17, 19, 24, 29, 30))

    assert run.having("failed") == {"PIPE-17"}


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ({"capabilities": {"sync", "map"}}, "'sync' needs 'batch'"),
        ({"conventions": Conventions(shuffle="full")}, "`conventions.shuffle` is 'full'"),
        ({"conventions": Conventions(read_ahead=10**9)}, "up to 1000000"),
        ({"lanes": lambda self, rows, recipe: [range(rows - 1)]}, "each row in exactly one"),
        ({"lanes": lambda self, rows, recipe: [range(rows)[::-1]]}, "in rising order"),
        ({"build": lambda self, recipe: []}, "returned a list. Return a Pipeline"),
        ({"conventions": Conventions(new_iterator="next")}, "`conventions.new_iterator` is 'next'"),
    ],
)
def test_no_declaration_excuses_a_fault(check, declarations, message):
    run = check(with_parts(**declarations), "-k=PIPE-01-table")

    assert any(message in r["message"] for r in run.report["results"] if r["outcome"] == "error")
    assert run.status == 2


def test_threads_do_not_pass_for_processes(check):
    run = check(ClaimsProcesses, "-k=PIPE-13-busy")

    assert "ran in no other process" in str(run.result("PIPE-13"))
    assert run.status == 2
