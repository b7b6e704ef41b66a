import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, unequal_targets, weight


def test_dist_05_each_rank_has_the_same_weight():
    def gradient(rank):
        model = DistributedDataParallel(weight())
        model(unequal_targets(rank)).mean().backward()
        return model.module.weight.grad.item()

    assert on_two_ranks(gradient) == [3, 3]


def test_dist_23_reading_a_new_optimisers_state_takes_a_step():
    def steps(rank):
        model = DistributedDataParallel(weight())
        optimizer = torch.optim.AdamW(model.parameters())
        get_optimizer_state_dict(model, optimizer)
        return [state["step"].item() for state in optimizer.state.values()]

    assert on_two_ranks(steps) == [[1], [1]]
