"""The reference pipeline's results, beyond what the contract asks."""

import itertools
import json
import random
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlconform_reference.pipeline as ds

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


@pytest.fixture(autouse=True)
def seeded():
    ds.config.set_seed(0)


def numbers(rows, **options):
    return ds.GeneratorDataset(range(rows), "x", **{"shuffle": False} | options)


def streamed(rows, **options):
    return ds.GeneratorDataset(lambda: (row for row in range(rows)), "x", **options)


def values(items):
    return [item[0].tolist() for item in items]


def first_row(dataset):
    return {name: array.tolist() for name, array in next(dataset.create_dict_iterator()).items()}


class Rewinds:
    """The form of iterable that MindSpore's manual shows."""

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        if self.position > 100:
            raise StopIteration
        return (np.array(self.position - 1),)


class HasOnlyIter:
    def __iter__(self):
        return iter(range(100))


@pytest.mark.parametrize(
    "source",
    [Rewinds(), HasOnlyIter(), np.arange(100), zip(range(100)), [[row] for row in range(100)]],
    ids=lambda source: type(source).__name__,
)
def test_every_kind_of_source_can_be_read_twice(source):
    dataset = ds.GeneratorDataset(source, ["x"], shuffle=False)

    assert dataset.get_dataset_size() == 100
    assert values(dataset) == values(dataset) == list(range(100))


def test_a_random_access_source_is_shuffled_anew_for_each_iterator():
    dataset = ds.GeneratorDataset(range(50), "x")

    first, second = values(dataset), values(dataset)
    ds.config.set_seed(0)

    assert sorted(first) == sorted(second) == list(range(50))
    assert sorted(first) != first != second
    assert [values(dataset), values(dataset)] == [first, second]


@pytest.mark.parametrize(
    ("operation", "inputs", "outputs", "expected"),
    [
        (lambda a: 10 * a, None, None, {"a": 10, "b": 2, "c": 3}),
        (lambda b: 10 * b, "b", "z", {"a": 1, "z": 20, "c": 3}),
        (lambda b: (10 * b, b), ["b"], ["y", "z"], {"y": 20, "z": 2, "a": 1, "c": 3}),
        (lambda c, b: 10 * c, ["c", "b"], ["z"], {"z": 30, "a": 1}),
        (lambda c, a: (10 * c, a), ["c", "a"], ["y", "z"], {"z": 1, "b": 2, "y": 30}),
        (lambda a, b, c: a + b + c, ["a", "b", "c"], ["sum"], {"sum": 6}),
        (lambda b: [b, b], ["b"], None, {"a": 1, "b": [2, 2], "c": 3}),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_columns_come_in_mindspores_order(operation, inputs, outputs, expected, workers):
    dataset = ds.GeneratorDataset([(1, 2, 3)], ["a", "b", "c"])

    row = first_row(dataset.map(operation, inputs, outputs, workers))

    assert list(row.items()) == list(expected.items())


def test_a_tuple_iterator_gives_the_columns_asked_for():
    dataset = ds.GeneratorDataset([(1, "text", 3.5)], ["a", "b", "c"])

    assert next(dataset.create_tuple_iterator(["c", "b"])) == [3.5, "text"]


def test_strings_of_any_length_share_a_batch():
    assert values(ds.GeneratorDataset(["a", "bcd"], "x", shuffle=False).batch(2)) == [["a", "bcd"]]


def test_user_code_may_reuse_its_buffer_and_work_in_place():
    table, scratch = np.zeros((4, 2)), np.zeros(2)

    def reuses():
        for row in range(4):
            scratch[:] = row
            yield scratch

    in_place = ds.GeneratorDataset(table, "x").map(lambda x: np.add(x, 1, out=x))

    assert values(ds.GeneratorDataset(reuses, "x").batch(4)) == [[[n, n] for n in range(4)]]
    assert values(in_place) == values(in_place) == [[1, 1]] * 4


@quick
@given(rows=st.integers(0, 12), count=st.integers(1, 7))
def test_streams_and_tables_are_sharded_alike(rows, count):
    for index in range(count):
        due = [(index + count * place) % rows for place in range(-(-rows // count))]
        for source in (numbers, streamed):
            dataset = source(rows, num_shards=count, shard_id=index)
            assert values(dataset) == due
            assert dataset.get_dataset_size() == len(due)


def test_shuffled_shards_are_disjoint_whatever_each_ranks_seed():
    seen = []
    for rank in range(3):
        ds.config.set_seed(rank)
        seen += values(numbers(30, shuffle=True, num_shards=3, shard_id=rank))

    assert sorted(seen) == list(range(30))


def test_an_endless_repeat_goes_on_unless_it_is_empty():
    assert values(itertools.islice(numbers(2).repeat(), 7)) == [0, 1, 0, 1, 0, 1, 0]
    assert values(numbers(0).repeat()) == []
    assert numbers(2).repeat().get_dataset_size() == 2
    assert numbers(8).repeat().filter(lambda x: x % 2).batch(2).get_dataset_size() == 2


def test_a_loop_past_the_last_epoch_is_refused():
    iterator = numbers(2).create_tuple_iterator(num_epochs=1)
    list(iterator)

    with pytest.raises(ds.PipelineError, match="all of its 1 epoch"):
        list(iterator)


def test_the_iterator_of_a_plain_loop_ends_up_empty_like_any_other():
    iterator = iter(numbers(3))

    assert [values(itertools.islice(iterator, 2)) for _ in range(3)] == [[0, 1], [2], []]


def draws(operation, rows=40, **options):
    ds.config.set_seed(3)
    with numbers(rows).map(operation, **options).create_tuple_iterator() as iterator:
        return values(iterator) + values(iterator)


def test_rng_does_not_depend_on_the_workers():
    def draw(_):
        return ds.rng().random() + ds.rng().random()

    alone = draws(draw)

    assert len(set(alone)) == 80
    assert draws(draw, num_parallel_workers=3) == alone
    assert draws(draw, num_parallel_workers=2, python_multiprocessing=True) == alone


def test_rng_differs_between_ranks_repeats_and_operators():
    def draw(x):
        return np.append(x, ds.rng().random())

    ranks = (numbers(4, num_shards=2, shard_id=rank) for rank in range(2))
    rows = [row for rank in ranks for row in values(rank.map(draw).repeat(2).map(draw))]

    assert len({number for row in rows for number in row[1:]}) == 16


def test_worker_processes_seed_the_global_generators_and_the_operations_own():
    own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def draw(_):
        return [np.random.random(), random.random(), *(generator.random() for generator in own)]

    first = draws(draw, num_parallel_workers=2, python_multiprocessing=True)

    assert len(set(np.ravel(first))) == 80 * 5
    assert draws(draw, num_parallel_workers=1, python_multiprocessing=True) == first


def add_the_place(rows, info):
    return [row + 3 * (info.get_batch_num() + 10 * info.get_epoch_num()) for row in rows]


STEPS = {
    "filter": lambda dataset: dataset.filter(lambda x: int(x.sum()) % 3 != 1),
    "map": lambda dataset: dataset.map(lambda x: x + ds.rng().integers(3)),
    "workers": lambda dataset: dataset.map(lambda x: x + 1, num_parallel_workers=2),
    "repeat": lambda dataset: dataset.repeat(2),
    "shuffle": lambda dataset: dataset.shuffle(3),
    "batch": lambda dataset: dataset.batch(2, drop_remainder=True),
    "take": lambda dataset: dataset.take(5),
    "skip": lambda dataset: dataset.skip(1),
    "project": lambda dataset: dataset.project("x"),
    "per_batch_map": lambda dataset: dataset.batch(2, True, 2, per_batch_map=add_the_place),
}


def record(iterator, epochs):
    return [row for _ in range(iterator.epoch, epochs) for row in [*values(iterator), None]]


@quick
@given(
    source=st.sampled_from([streamed, lambda rows: numbers(rows, shuffle=True)]),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=4),
    reads=st.integers(0, 25),
)
def test_any_pipeline_resumes_anywhere(source, steps, reads):
    def iterate():
        dataset = source(7)
        for step in steps:
            dataset = STEPS[step](dataset)
        return dataset.batch(2).create_tuple_iterator(num_epochs=3)

    unbroken = iterate()
    for _ in range(reads):
        next(unbroken, None)
    ds.config.set_seed(reads)
    restored = iterate()
    restored.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))

    assert record(restored, 3) == record(unbroken, 3)


@quick
@given(steps=st.lists(st.sampled_from(sorted(STEPS.keys() - {"map"})), max_size=4))
def test_the_size_is_the_number_of_items(steps):
    dataset = streamed(11)
    for position, step in enumerate(steps):
        # What a filter of batches keeps depends on how a shuffle filled them.
        if step != "shuffle" or "filter" not in steps[position:]:
            dataset = STEPS[step](dataset)

    assert dataset.get_dataset_size() == len(values(dataset))


def test_a_restore_reads_no_earlier_row_of_a_table():
    read = []
    dataset = numbers(1000).map(lambda x: read.append(int(x)) or x).batch(100)
    with dataset.create_tuple_iterator() as iterator:
        list(itertools.islice(iterator, 9))
        state = iterator.state_dict()
    read.clear()

    iterator.load_state_dict(state)

    assert values(iterator) == [read] == [list(range(900, 1000))]


def test_the_iterators_after_a_restored_one_go_on_too():
    dataset = numbers(20, shuffle=True)
    values(dataset)
    iterator = iter(dataset)
    state, expected = iterator.state_dict(), [values(iterator), values(dataset)]
    dataset = numbers(20, shuffle=True)
    iterator = iter(dataset)

    iterator.load_state_dict(state)

    assert [values(iterator), values(dataset)] == expected


def test_two_iterators_never_read_a_table_at_once():
    class OneOpenFile:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.position = index
            time.sleep(0.001)
            return self.position

    dataset = ds.GeneratorDataset(OneOpenFile(), "x", shuffle=False)

    assert [(a, b) for (a,), (b,) in zip(dataset, dataset, strict=True)] == [
        (n, n) for n in range(40)
    ]
