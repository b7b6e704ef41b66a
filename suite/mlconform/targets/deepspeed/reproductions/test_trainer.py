import math

import deepspeed
import pytest
import torch

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, weight


def moves(rank, gradient, **config):
    """How far each of four updates moves a weight, at a rate of 1."""
    model, found = weight(), []
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 1),
        config={"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, **config},
    )
    for _ in range(4):
        before = model.weight.item()
        engine.backward(engine(torch.tensor([[gradient]])).sum())
        engine.step()
        found.append(before - model.weight.item())
    return found


def warm_up(steps):
    settings = {"warmup_num_steps": steps, "warmup_type": "linear"}
    scheduler = {"type": "WarmupLR", "params": settings}
    return on_two_ranks(lambda rank: moves(rank, 1.0, scheduler=scheduler))[0]


def test_trn_28_a_nan_is_trained_on():
    assert all(map(math.isnan, on_two_ranks(moves, math.nan)[0]))


def test_trn_42_a_warm_up_ends_one_update_late():
    assert warm_up(2) == [0, 0, 0.5, 1]


def test_trn_51_the_first_two_updates_have_a_rate_of_0():
    assert warm_up(4) == pytest.approx([0, 0, 0.25, 0.5])
