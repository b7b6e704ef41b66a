from torch.nn.parallel import DistributedDataParallel

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, unequal_targets, weight


def test_dist_05_each_rank_has_the_same_weight():
    def gradient(rank):
        model = DistributedDataParallel(weight())
        model(unequal_targets(rank)).mean().backward()
        return model.module.weight.grad.item()

    assert on_two_ranks(gradient) == [3, 3]
