"""Small runs for the tests of the runner."""

import torch
from torch import nn

from mlconform_fixtures.datasets import LinearRegression
from mlconform_reference.ema import (
    OptimizerHook,
    Runner,
)

DATA = LinearRegression(64, noise=0.5)


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def counting(*hooks, **options):
    """A runner whose one weight goes up by the mean of each step's batches."""
    model = nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    hooks = [*hooks, OptimizerHook(**options)]
    return Runner(model, optimizer, lambda model, batch: -batch * model[0].sum(), hooks)
