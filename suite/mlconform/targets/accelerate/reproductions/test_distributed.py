import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch.utils.data import DataLoader

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, weight


def train(rank, batches, accumulate=1, factor=lambda step: 1):
    """Each batch has a gradient of 1. Returns the weight, and the scheduler's count."""
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulate), weight()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    loader = DataLoader(torch.ones(2 * batches, 1))
    model, optimizer, loader, prepared = accelerator.prepare(model, optimizer, loader, scheduler)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).mean())
            optimizer.step()
            prepared.step()
            optimizer.zero_grad()
    return model.module.weight.item(), scheduler.last_epoch


def test_dist_01_a_schedule_skips_every_other_rate():
    assert on_two_ranks(train, 2, 1, lambda step: 10**step)[0][0] == -(1 + 100)


def test_dist_04_a_short_window_is_divided_like_a_whole_one():
    assert on_two_ranks(train, 3, 2)[0][0] == -(1 + 0.5)


def test_dist_07_the_scheduler_steps_once_for_each_rank():
    assert on_two_ranks(train, 3)[0][1] == 6


def saving(folder):
    set_seed(0)
    config = ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=config)
    _, loader = accelerator.prepare(weight(), DataLoader(range(16), 8, shuffle=True))
    return accelerator, loader


def test_dist_17_a_resumed_run_shuffles_as_in_the_first_epoch(tmp_path):
    def unbroken(rank):
        accelerator, loader = saving(tmp_path)
        first = [batch.tolist() for batch in loader]
        accelerator.save_state()
        return first, [batch.tolist() for batch in loader]

    def resumed(rank):
        accelerator, loader = saving(tmp_path)
        accelerator.load_state()
        loader.set_epoch(1)
        return [batch.tolist() for batch in loader]

    first, second = on_two_ranks(unbroken)[0]

    assert on_two_ranks(resumed)[0] == first != second


def test_dist_17_skipping_batches_draws_from_the_restored_generator(tmp_path):
    def draws(rank):
        accelerator, loader = saving(tmp_path)
        accelerator.save_state()
        due = torch.rand(()).item()
        accelerator.wait_for_everyone()
        accelerator.load_state()
        next(iter(accelerator.skip_first_batches(loader, 0)))
        return torch.rand(()).item() == due

    assert on_two_ranks(draws) == [False, False]


def test_dist_20_an_unfinished_folder_is_taken_for_the_newest(tmp_path):
    on_two_ranks(lambda rank: str(saving(tmp_path)[0].save_state()))
    (tmp_path / "checkpoints/checkpoint_1").mkdir()

    error, _ = on_two_ranks(lambda rank: saving(tmp_path)[0].load_state())

    assert error.startswith("FileNotFoundError")
    assert "checkpoint_1" in error
