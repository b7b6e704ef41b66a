import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, unequal_targets, weight


def test_dist_02_replicas_and_buffers_are_not_broadcast():
    def held(rank):
        model = weight(rank)
        model.register_buffer("buffer", torch.tensor(rank))
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))
        return model(torch.ones(1)).item(), model.buffer.item()

    assert on_two_ranks(held) == [(0, 0), (1, 1)]


def test_dist_05_each_rank_has_the_same_weight():
    def gradient(rank):
        model = fully_shard(weight(), mesh=init_device_mesh("cpu", (2,)))
        model(unequal_targets(rank)).mean().backward()
        return model.weight.grad.full_tensor().item()

    assert on_two_ranks(gradient) == [3, 3]


def test_dist_23_reading_a_new_optimisers_state_takes_a_step():
    def steps(rank):
        model = fully_shard(weight(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        get_optimizer_state_dict(model, optimizer)
        return [state["step"].item() for state in optimizer.state.values()]

    assert on_two_ranks(steps) == [[1], [1]]
