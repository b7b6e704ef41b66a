import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, unequal_targets, weight


def engine_of(model, stage):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    optimizer = torch.optim.SGD([model.weight], 1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def test_dist_02_buffers_are_not_broadcast():
    def held(rank):
        (model := weight(rank)).register_buffer("buffer", torch.tensor(rank))
        engine_of(model, 1)
        return model.weight.item(), model.buffer.item()

    assert on_two_ranks(held) == [(0, 0), (0, 1)]


def test_dist_05_each_rank_has_the_same_weight():
    def trained(rank):
        engine = engine_of(weight(), 1)
        engine.backward(engine(unequal_targets(rank)).mean())
        engine.step()
        return engine.module.weight.item()

    assert on_two_ranks(trained) == [-3, -3]


def test_dist_21_stage_1_leaves_frozen_parameters_out(tmp_path):
    def names(rank, stage):
        (model := weight()).frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        engine_of(model, stage).save_checkpoint(tmp_path / str(stage))
        return sorted(get_fp32_state_dict_from_zero_checkpoint(tmp_path / str(stage)))

    assert on_two_ranks(names, 1)[0] == ["weight"]
    assert on_two_ranks(names, 2)[0] == ["frozen", "weight"]
