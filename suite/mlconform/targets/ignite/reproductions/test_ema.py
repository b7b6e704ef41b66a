"""What Ignite's EMAHandler does wrong, shown with Ignite alone."""

import pytest
import torch
from ignite.engine import Engine, create_supervised_trainer
from ignite.handlers import EMAHandler
from torch import nn


def averaging(model, momentum):
    """An engine whose step does nothing, and the average that it updates."""
    engine, handler = Engine(lambda engine, batch: None), EMAHandler(model, momentum)
    handler.attach(engine)
    return engine, handler.ema_model


def test_ema_05_the_average_of_a_constant_drifts():
    model = nn.ParameterList([torch.linspace(1, 4, 512)])
    engine, average = averaging(model, 0.1)

    engine.run(range(20))

    assert not torch.equal(average[0], model[0])


def test_ema_14_a_bfloat16_average_never_moves():
    model = nn.ParameterList([torch.ones(1, dtype=torch.bfloat16)])
    engine, average = averaging(model, 0.001)
    model[0].data.fill_(1.25)

    engine.run(range(1000))

    assert average[0] == 1


def test_ema_16_the_average_shares_its_buffers_with_the_live_model():
    model = nn.BatchNorm1d(1)
    engine, average = averaging(model, 0.1)
    engine.run(range(1))

    # This is how batch norm's statistics are recomputed for an average.
    torch.optim.swa_utils.update_bn([torch.full((2, 1), 7.0)], average)

    assert model.running_mean == 7


def test_ema_19_a_tensor_is_averaged_with_its_neighbour():
    model = nn.ParameterDict([("first", torch.zeros(1)), ("last", torch.zeros(1))])
    engine, average = averaging(model, 0.5)
    del model["first"]
    model.last.data.fill_(1)

    engine.run(range(1))

    assert (average.first, average.last) == (0.5, 0)


def test_ema_28_the_average_is_updated_on_each_micro_batch():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = create_supervised_trainer(
        model, optimizer, lambda outputs, _: -outputs.sum(), gradient_accumulation_steps=2
    )
    handler = EMAHandler(model, momentum=0.5)
    handler.attach(trainer)

    trainer.run([(torch.ones(1), torch.ones(1))] * 3)

    assert model.weight == 1
    assert handler.ema_model.weight.item() == pytest.approx(1 - 0.5**2)
