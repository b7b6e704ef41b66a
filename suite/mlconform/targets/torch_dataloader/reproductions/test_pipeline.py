"""What PyTorch's DataLoader does wrong, shown with PyTorch alone."""

import pytest
from torch.utils.data import DataLoader, Dataset


@pytest.mark.parametrize("workers", [0, 1])
def test_pipe_08_stop_iteration_in_the_dataset_ends_the_epoch(workers):
    class Labelled(Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            labels = [] if index == 5 else [index]
            return next(iter(labels))

    assert [int(row) for row in DataLoader(Labelled(), num_workers=workers)] == [0, 1, 2, 3, 4]


def test_pipe_36_a_row_that_cannot_be_pickled_is_waited_for():
    rows = iter(DataLoader([0, lambda: 1, 2], batch_size=None, num_workers=1, timeout=5))

    assert next(rows) == 0
    with pytest.raises(RuntimeError, match="timed out"):
        next(rows)
