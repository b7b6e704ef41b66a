import itertools

from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

from mlconform.targets._shared.reproductions.ranks import on_two_ranks


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(40))


def test_dist_17_a_second_resume_of_a_stream_skips_rows():
    def first_rows_of_each_run(rank):
        config, state, found = DataLoaderConfiguration(use_stateful_dataloader=True), None, []
        for _ in range(3):
            loader = Accelerator(cpu=True, dataloader_config=config).prepare(DataLoader(Stream()))
            if state:
                loader.load_state_dict(state)
            found.append([int(row) for row in itertools.islice(loader, 2)])
            state = loader.state_dict()
        return found

    first, second, third = on_two_ranks(first_rows_of_each_run)[0]

    assert (first, second) == ([0, 2], [4, 6])
    assert third[0] > 8


def test_dist_20_all_ranks_write_one_file(tmp_path):
    def files(rank):
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        accelerator.prepare(DataLoader(range(8)))
        folder = accelerator.save_state(tmp_path / str(rank))
        return [path.name for path in folder.glob("dl_*")]

    assert on_two_ranks(files) == [["dl_state_dict.bin"]] * 2
