"""What an Accelerator does wrong in one process, shown with Accelerate alone."""

import math

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch.utils.data import DataLoader


def start(folder, limit=None, shuffle=False):
    set_seed(0)
    config = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=limit)
    accelerator = Accelerator(cpu=True, project_config=config)
    loader = DataLoader(range(16), shuffle=shuffle)
    return accelerator, *accelerator.prepare(torch.nn.Linear(64, 1, bias=False), loader)


def unbroken_and_resumed(folder, observe, shuffle):
    """What `observe` gives for each batch after the fourth, where the checkpoint is made."""
    accelerator, _, loader = start(folder, shuffle=shuffle)
    batches = iter(loader)
    for _ in range(4):
        next(batches)
    accelerator.save_state()
    unbroken = [observe(batch) for batch in batches]

    accelerator, _, loader = start(folder, shuffle=shuffle)
    accelerator.load_state()
    return unbroken, [observe(batch) for batch in accelerator.skip_first_batches(loader, 4)]


def test_trn_15_the_rest_of_a_shuffled_epoch_has_other_rows(tmp_path):
    unbroken, resumed = unbroken_and_resumed(tmp_path, int, shuffle=True)

    assert len(resumed) == len(unbroken)
    assert set(resumed) != set(unbroken)


def test_trn_17_an_unfinished_folder_is_taken_for_the_newest(tmp_path):
    start(tmp_path)[0].save_state()
    (tmp_path / "checkpoints/checkpoint_1").mkdir()

    with pytest.raises(FileNotFoundError, match="checkpoint_1"):
        start(tmp_path)[0].load_state()


def test_trn_18_changed_bytes_are_loaded(tmp_path):
    accelerator, model, _ = start(tmp_path)
    saved = model.weight.detach().numpy().copy()
    path = accelerator.save_state() / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(saved.tobytes(), (5 * saved).tobytes()))

    accelerator.load_state()

    assert model.weight.tolist() == (5 * saved).tolist()


def test_trn_19_a_failed_save_leaves_no_checkpoint(tmp_path):
    class Unwritable(torch.nn.Module):
        def state_dict(self):
            raise OSError("disk full")

    accelerator, _, _ = start(tmp_path, limit=1)
    first = accelerator.save_state()
    accelerator.register_for_checkpointing(Unwritable())

    with pytest.raises(OSError, match="disk full"):
        accelerator.save_state()

    assert not first.exists()


def test_trn_28_a_nan_is_trained_on_and_saved(tmp_path):
    accelerator, model, _ = start(tmp_path)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 1))

    accelerator.backward(model(torch.full((64,), math.nan)).sum())
    optimizer.step()

    saved = safetensors.torch.load_file(accelerator.save_state() / "model.safetensors")
    assert saved["weight"].isnan().all()


def test_trn_44_skipping_batches_draws_from_the_restored_generator(tmp_path):
    unbroken, resumed = unbroken_and_resumed(tmp_path, lambda _: torch.rand(()).item(), False)

    # The loader's seed has 64 bits, which is two of these draws.
    assert resumed[:-2] == unbroken[2:]
