import itertools

import pytest
from datasets import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader


def table(files=1):
    return Dataset.from_dict({"row": range(40)}).to_iterable_dataset(files)


def read(dataset, count=None):
    return [example["row"] for example in itertools.islice(dataset, count)]


def test_pipe_31_a_restore_loses_the_shuffle_buffer():
    first, second = (table().shuffle(0, buffer_size=8) for _ in range(2))
    before = read(first, 12)

    second.load_state_dict(first.state_dict())

    assert len(set(before + read(second))) < 40


def test_pipe_31_a_position_saved_right_after_a_restore_is_the_start():
    first, second, third = table(), table(), table()
    read(first, 5)

    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())

    assert (read(second, 1), read(third, 1)) == ([5], [0])


def test_pipe_31_a_shuffled_position_does_not_load_into_its_workers():
    def loader():
        return StatefulDataLoader(table(2).shuffle(1, buffer_size=40), None, num_workers=2)

    first, second = loader(), loader()
    read(first, 1)
    second.load_state_dict(first.state_dict())

    with pytest.raises(IndexError):
        read(second)


def test_pipe_34_set_epoch_reorders_a_dataset_that_is_not_shuffled():
    dataset = table(4)

    dataset.set_epoch(2)

    assert read(dataset) != list(range(40))


def test_pipe_34_without_it_a_loaded_position_cuts_every_epoch():
    first, second = table(), table()
    read(first, 5)

    second.load_state_dict(first.state_dict())

    assert read(second) == read(second) == list(range(5, 40))
