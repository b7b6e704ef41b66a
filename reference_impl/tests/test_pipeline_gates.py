"""The reference pipeline's gates, beyond what the contract asks."""

import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlconform_reference.pipeline as ds


@pytest.fixture(autouse=True)
def default_timeout_afterwards():
    before = ds.config.get_callback_timeout()
    yield
    ds.config.set_callback_timeout(before)


class Policy:
    state = 0

    def stamp(self, row):
        return np.stack([row, np.full_like(row, self.state)], axis=-1)

    def update(self, state):
        self.state = state


def numbers(rows):
    return ds.GeneratorDataset(range(rows), "x", shuffle=False)


def gated(rows, policy, window=1):
    return numbers(rows).sync_wait("policy", window, policy.update)


def train(dataset, iterator, first=0):
    """The states that each batch saw, with an update after each."""
    seen = []
    for (batch,) in iterator:
        seen.append(set(batch[..., 1].ravel().tolist()))
        time.sleep(0.001)
        dataset.sync_update("policy", data=first + len(seen))
    return seen


STEPS = {
    "filter": lambda dataset: dataset.filter(lambda x: int(x[..., 0].sum()) % 3 != 1),
    "workers": lambda dataset: dataset.map(lambda x: x, num_parallel_workers=2),
    "repeat": lambda dataset: dataset.repeat(2),
    "batch": lambda dataset: dataset.batch(2, drop_remainder=True),
    "take": lambda dataset: dataset.take(3),
    "skip": lambda dataset: dataset.skip(2),
    "parallel filter": lambda dataset: dataset.filter(lambda x: x[..., 0].sum() % 4 != 2, None, 2),
    "per_batch_map": lambda dataset: dataset.batch(2, True, 2, per_batch_map=lambda x, info: x),
}


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    rows=st.integers(1, 14),
    workers=st.integers(1, 2),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=4),
    size=st.integers(1, 3),
    drop_remainder=st.booleans(),
    repeats=st.integers(1, 2),
)
def test_each_batch_sees_its_own_update_whatever_follows_the_gate(
    rows, workers, steps, size, drop_remainder, repeats
):
    ds.config.set_callback_timeout(5)
    policy = Policy()
    dataset = gated(rows, policy).map(policy.stamp, num_parallel_workers=workers)
    for step in steps:
        dataset = STEPS[step](dataset)
    dataset = dataset.batch(size, drop_remainder).repeat(repeats)
    iterator = dataset.create_tuple_iterator(num_epochs=2)

    seen = train(dataset, iterator)
    seen += train(dataset, iterator, first=len(seen))

    assert seen == [{state} for state in range(2 * dataset.get_dataset_size())]


def test_disable_sync_opens_every_gate_for_good():
    ds.config.set_callback_timeout(5)
    policy = Policy()
    dataset = gated(8, policy).sync_wait("other").batch(2)
    iterator = dataset.create_tuple_iterator()
    next(iterator)

    dataset.disable_sync()

    next(iterator)
    restored = dataset.create_tuple_iterator()
    restored.load_state_dict(iterator.state_dict())
    assert [len(list(each)) for each in (iterator, iterator, restored, dataset)] == [2, 4, 2, 4]
    dataset.sync_update("policy", data=7)
    assert policy.state == 7


def test_a_gate_after_the_batch_counts_batches():
    policy = Policy()
    dataset = numbers(10).batch(4).sync_wait("policy", callback=policy.update).map(policy.stamp)

    assert train(dataset, dataset) == [{0}, {1}, {2}]


def test_two_datasets_on_one_gate_keep_their_own_batch_sizes():
    policy = Policy()
    stamped = gated(12, policy).map(policy.stamp)
    small, large = stamped.batch(3), stamped.batch(6)

    assert train(small, small) == [{0}, {1}, {2}, {3}]
    assert train(large, large, first=4) == [{4}, {5}]


def test_it_prefetches_up_to_the_gate_and_the_window_beyond_it():
    read, mapped = threading.Semaphore(0), threading.Semaphore(0)
    dataset = numbers(40).map(lambda x: read.release() or x).sync_wait("policy", 3)
    iterator = iter(dataset.map(lambda x: mapped.release() or x).batch(4))

    next(iterator)

    assert all(read.acquire(timeout=30) for _ in range(32))
    assert all(mapped.acquire(timeout=30) for _ in range(12))
    assert not mapped.acquire(timeout=0.1)


def test_a_gate_without_its_update_is_named_and_can_go_on():
    ds.config.set_callback_timeout(0.1)
    dataset = numbers(8).sync_wait("wide", 2).sync_wait("narrow").batch(4)
    iterator = iter(dataset)
    next(iterator)

    with pytest.raises(ds.GateTimeoutError, match=r"'narrow' got no update in 0\.1 s"):
        next(iterator)

    dataset.sync_update("narrow")
    assert [batch.tolist() for (batch,) in iterator] == [[4, 5, 6, 7]]


@pytest.mark.parametrize("slow", ["step", "source", "map", "workers"])
def test_being_slow_does_not_trip_the_timeout(slow):
    def dawdles(where):
        return lambda x: time.sleep(0.3 if slow in where and x == 2 else 0) or x

    ds.config.set_callback_timeout(0.05)
    dataset = numbers(6).map(dawdles(["source"])).sync_wait("policy").map(dawdles(["map"]))
    dataset = dataset.map(dawdles(["workers"]), num_parallel_workers=2).batch(2)

    seen = []
    for (batch,) in dataset:
        seen += batch.tolist()
        dawdles(["step"])(batch[0])
        dataset.sync_update("policy")

    assert seen == list(range(6))


def test_an_update_between_epochs_can_open_the_whole_of_the_next():
    ds.config.set_callback_timeout(5)
    dataset = numbers(8).sync_wait("policy").batch(2)
    iterator = dataset.create_tuple_iterator()

    for _ in range(2):
        dataset.sync_update("policy", num_batch=4)
        assert len(list(iterator)) == 4


def test_an_update_between_epochs_does_not_make_the_next_one_stale():
    policy = Policy()
    dataset = gated(6, policy).map(policy.stamp).batch(2)
    iterator = dataset.create_tuple_iterator()
    train(dataset, iterator)

    dataset.sync_update("policy", data=10)

    assert train(dataset, iterator, first=10) == [{10}, {11}, {12}]


def test_a_slow_callback_in_another_thread_does_not_trip_the_timeout():
    ds.config.set_callback_timeout(0.05)
    began = threading.Event()
    dataset = numbers(2).sync_wait("policy", callback=lambda _: began.set() or time.sleep(0.4))
    iterator = iter(dataset)
    next(iterator)

    threading.Thread(target=dataset.sync_update, args=["policy"]).start()
    began.wait()

    assert next(iterator) == [1]


def test_the_prefetch_size_bounds_every_buffer(monkeypatch):
    monkeypatch.setattr(ds.config._settings, "prefetch_size", 1)
    read = []
    dataset = numbers(1000).map(lambda x: read.append(x) or x).sync_wait("policy", 500)
    iterator = iter(dataset.map(abs, num_parallel_workers=2).batch(10))

    next(iterator)
    time.sleep(0.2)

    # One batch delivered, and one in each of three buffers, with a row in hand here and there.
    assert 20 <= len(read) <= 43


@pytest.mark.parametrize("saved_before_the_update", [False, True])
def test_a_restored_gate_neither_stalls_nor_runs_ahead(saved_before_the_update):
    ds.config.set_callback_timeout(5)
    policy = Policy()
    dataset = gated(16, policy).map(policy.stamp).batch(4)
    iterator = iter(dataset)
    next(iterator)
    states = [iterator.state_dict(), dataset.sync_update("policy", data=1), iterator.state_dict()]

    iterator.load_state_dict(states[0 if saved_before_the_update else 2])

    assert train(dataset, iterator, first=1) == [{1}, {2}, {3}]


def test_worker_processes_see_changes_between_epochs():
    policy = Policy()
    dataset = numbers(2).map(policy.stamp, python_multiprocessing=True)
    with dataset.create_tuple_iterator() as iterator:
        for policy.state in range(2):
            assert [row[1] for (row,) in iterator] == [policy.state] * 2


def test_an_update_that_cannot_reach_the_workers_raises_and_releases_nothing():
    ds.config.set_callback_timeout(0.1)
    policy = Policy()
    dataset = gated(8, policy).map(policy.stamp, python_multiprocessing=True).batch(4)
    with iter(dataset) as iterator:
        next(iterator)

        with pytest.raises(ds.PipelineError, match=r"cannot copy its operations.*lock"):
            dataset.sync_update("policy", data=threading.Lock())
        policy.state = 0
        with pytest.raises(ds.GateTimeoutError):
            next(iterator)

        dataset.sync_update("policy", data=1)
        assert train(dataset, itertools.islice(iterator, 1)) == [{1}]
