import itertools

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


class Computed(torch.utils.data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.function(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


def loader(dataset, state=None, **options):
    torch.manual_seed(0)
    made = StatefulDataLoader(dataset, batch_size=None, **options)
    if state:
        made.load_state_dict(state)
    return made


def state_after(rows, made):
    list(itertools.islice(made, rows))
    return made.state_dict()


def test_pipe_08_stop_iteration_in_a_row_ends_the_epoch():
    rows = Computed(lambda index: next(iter(())) if index == 5 else index)

    assert list(loader(rows)) == [0, 1, 2, 3, 4]


def test_pipe_31_random_numbers_differ_after_a_restore():
    rows = Computed(lambda index: torch.rand(()).item())
    unbroken = list(loader(rows))

    assert list(loader(rows)) == unbroken
    assert list(loader(rows, state_after(4, loader(rows)))) != unbroken[4:]


def test_pipe_31_a_shard_saved_after_its_epoch_resumes_into_an_empty_one():
    def shard(state=None):
        return loader(range(10), state, sampler=StatefulDistributedSampler(range(10), 2, 0))

    resumed = shard(state_after(99, shard()))
    resumed.sampler.set_epoch(1)

    assert list(resumed) == []
    assert len(list(loader(range(10), state_after(99, loader(range(10)))))) == 10


def test_pipe_31_a_second_restore_of_a_stream_skips_rows():
    after_two = state_after(2, loader(Stream()))
    after_five = state_after(3, loader(Stream(), after_two))

    assert list(loader(Stream(), after_five)) == [7, 8, 9]


def test_pipe_36_a_row_that_cannot_be_pickled_never_arrives():
    rows = Computed(lambda index: (lambda: 0) if index == 5 else index)

    with pytest.raises(RuntimeError, match="timed out"):
        list(loader(rows, num_workers=1, timeout=3))
