"""`take`, `skip`, `project`, `per_batch_map`, and workers outside `map`."""

import itertools
import os
import threading

import numpy as np
import pytest

import mlconform_reference.pipeline as ds


def numbers(rows):
    return ds.GeneratorDataset(range(rows), "x", shuffle=False)


def values(items):
    return [item[0].tolist() for item in items]


@pytest.mark.parametrize(
    ("build", "due"),
    [
        (lambda: numbers(5).skip(1).take(2).repeat(2), [1, 2, 1, 2]),
        (lambda: numbers(5).batch(2).skip(1).take(9), [[2, 3], [4]]),
        (lambda: numbers(2).take().skip(0), [0, 1]),
        (lambda: numbers(2).skip(9), []),
        (lambda: numbers(2).repeat().skip(3).batch(2, True).take(2), [[1, 0], [1, 0]]),
        (lambda: numbers(0).repeat().take(3), []),
        (lambda: numbers(3).repeat().filter(bool).take(5), [1, 2, 1, 2, 1]),
        (lambda: ds.GeneratorDataset(lambda: itertools.count(), "x").take(3), [0, 1, 2]),
    ],
)
def test_take_and_skip_count_the_items_of_each_pass(build, due):
    dataset = build()

    assert values(dataset) == due
    assert dataset.get_dataset_size() == len(due)


def test_take_leaves_no_worker_running_behind_it():
    before = set(threading.enumerate())
    dataset = numbers(9999).map(abs, num_parallel_workers=2).take(2).repeat(20)
    iterator = dataset.create_tuple_iterator()

    assert values(iterator) == [0, 1] * 20

    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_passes_that_take_cuts_short_share_their_processes():
    dataset = numbers(999).map(lambda x: 2 * x, None, None, 2, python_multiprocessing=True)

    assert values(dataset.take(3).repeat(20)) == [0, 2, 4] * 20


def test_project_chooses_and_orders_columns():
    dataset = ds.GeneratorDataset([(1, 2, 3)], ["a", "b", "c"]).project(["c", "a"])

    assert list(next(dataset.create_dict_iterator()).items()) == [("c", 3), ("a", 1)]


def padded(tokens, info):
    longest = max(map(len, tokens))
    return [np.pad(row, (0, longest - len(row))) for row in tokens], np.array(longest)


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_parallel_workers": 2}, {"num_parallel_workers": 2, "python_multiprocessing": True}],
)
def test_a_per_batch_map_can_pad_rows_of_unlike_lengths(workers):
    rows = [(length, np.ones(length, int)) for length in (1, 2, 3)]
    dataset = ds.GeneratorDataset(rows, ["label", "tokens"], shuffle=False).batch(
        2, per_batch_map=padded, input_columns="tokens", output_columns=["ids", "width"], **workers
    )

    batches = [[(k, v.tolist()) for k, v in b.items()] for b in dataset.create_dict_iterator()]

    assert batches == [
        [("ids", [[1, 0], [1, 1]]), ("width", 2), ("label", [1, 2])],
        [("ids", [[1, 1, 1]]), ("width", 3), ("label", [3])],
    ]


def test_batch_info_counts_from_each_epoch_and_each_repeat():
    def place(_, info):
        return np.array([info.get_epoch_num(), info.get_batch_num()])

    iterator = numbers(3).batch(2, per_batch_map=place).repeat(2).create_tuple_iterator()

    for epoch in range(2):
        assert values(iterator) == [[epoch, 0], [epoch, 1]] * 2


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index)


@pytest.mark.parametrize("step", ["source", "filter", "per_batch_map"])
def test_two_workers_are_inside_the_users_code_at_once(step):
    both = threading.Barrier(2, timeout=30)

    def meet(x):
        if np.max(x) < 2:
            both.wait()
        return x

    source = {"shuffle": False, "num_parallel_workers": 2, "python_multiprocessing": False}
    dataset = {
        "source": ds.GeneratorDataset(Rows(meet), "x", **source),
        "filter": numbers(12).filter(lambda x: meet(x) >= 0, num_parallel_workers=2),
        "per_batch_map": numbers(12).batch(1, False, 2, per_batch_map=lambda x, _: meet(x)),
    }[step]

    assert np.ravel(values(dataset)).tolist() == list(range(12))


def test_a_sources_workers_are_processes_that_change_neither_order_nor_rng():
    def read(workers):
        ds.config.set_seed(1)
        rows = Rows(lambda index: (index, ds.rng().random(), os.getpid()))
        dataset = ds.GeneratorDataset(rows, ["x", "draw", "pid"], num_parallel_workers=workers)
        with dataset.create_tuple_iterator() as iterator:
            next(iterator)
            iterator.load_state_dict(iterator.state_dict())
            return np.array([*iterator, *iterator])

    alone, shared = read(1), read(2)

    assert alone[:, :2].tolist() == shared[:, :2].tolist()
    assert set(alone[:, 2]) == {os.getpid()}
    assert os.getpid() not in shared[:, 2]
