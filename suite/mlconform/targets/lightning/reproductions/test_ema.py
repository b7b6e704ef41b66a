"""What Lightning's EMAWeightAveraging does wrong, shown with Lightning alone."""

import math

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch.utils.data import DataLoader


class Model(LightningModule):
    """A training batch is a function that may change the model; the optimiser changes nothing."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def training_step(self, action):
        return None if action == "skip" else action() or 0 * self.weight.sum()

    def validation_step(self, action):
        action()

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0)


def trainer(callback):
    return Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )


def fit(model, actions, **options):
    """When this returns, the model holds the average."""
    callback = EMAWeightAveraging(**options)
    trainer(callback).fit(model, iter(actions))
    return callback


def setting(tensor, value):
    def action():
        tensor.data.fill_(value)

    return action


def nothing():
    pass


def test_ema_05_a_constant_drifts():
    model = Model(torch.linspace(1, 2, 100))

    fit(model, [nothing] * 2, decay=0.9)

    assert not torch.equal(model.weight, torch.linspace(1, 2, 100))


def test_ema_06_a_nan_decay_is_accepted():
    model = Model(torch.ones(1))

    fit(model, [nothing] * 2, decay=math.nan)

    assert model.weight.isnan()


def test_ema_10_constant_position_ids_change():
    model = Model(torch.ones(1))
    model.register_buffer("position_ids", torch.arange(4))

    fit(model, [nothing] * 2, decay=0.9)

    assert model.position_ids.tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    model = Model(torch.ones(1, dtype=dtype))

    fit(model, [nothing] + [setting(model.weight, 1.25)] * 200, decay=0.999)

    assert model.weight == 1


def test_ema_19_a_tensor_is_averaged_with_its_neighbour():
    model = Model(torch.ones(1))
    model.rest = nn.ParameterDict([("first", torch.zeros(1)), ("last", torch.ones(1))])

    fit(model, [nothing, lambda: model.rest.__delitem__("first")], decay=0.5)

    assert model.rest.last == 0.5


def averaged_at_one_and_live_at_two():
    model = Model(torch.ones(1))
    callback = fit(model, [nothing])
    model.weight.data.fill_(2)
    return model, callback


def test_ema_25_an_exception_leaves_the_average_in_the_model():
    model, callback = averaged_at_one_and_live_at_two()

    with pytest.raises(ZeroDivisionError):
        trainer(callback).validate(model, iter([lambda: 1 / 0]))

    assert model.weight == 1


def test_ema_26_a_nested_validation_sees_the_live_weights():
    model, callback = averaged_at_one_and_live_at_two()
    seen = []

    def look():
        seen.append(model.weight.item())

    def nest():
        look()
        trainer(callback).validate(model, iter([look]))

    trainer(callback).validate(model, iter([nest]))

    assert seen == [1, 2]


def test_ema_28_it_updates_on_a_skipped_batch():
    model = Model(torch.zeros(1))

    fit(model, [nothing, setting(model.weight, 1), "skip"], decay=0.5)

    assert model.weight == 0.75


def test_ema_29_a_run_shorter_than_the_delay_ends_untrained():
    model = Model(torch.zeros(1))

    fit(model, [setting(model.weight, 1)] * 3, update_starting_at_step=100)

    assert model.weight == 0


def test_ema_34_a_checkpoint_from_validation_has_the_weights_exchanged(tmp_path):
    model, callback = averaged_at_one_and_live_at_two()
    validator = trainer(callback)

    validator.validate(model, iter([lambda: validator.save_checkpoint(tmp_path / "during.ckpt")]))

    saved = torch.load(tmp_path / "during.ckpt")
    assert (saved["state_dict"]["weight"], saved["current_model_state"]["weight"]) == (2, 1)


def test_ema_35_validation_during_the_delay_sees_the_initial_weights():
    model, seen = Model(torch.zeros(1)), []
    training = DataLoader([setting(model.weight, 1)] * 3, batch_size=None)
    validation = DataLoader([lambda: seen.append(model.weight.item())], batch_size=None)

    trainer(EMAWeightAveraging(update_starting_at_step=100)).fit(model, training, validation)

    assert seen == [0, 0]  # The sanity check, and then the end of the epoch.


def test_ema_39_a_spectral_norm_no_longer_normalises():
    torch.manual_seed(0)
    model = Model(torch.ones(1))
    model.layer = nn.utils.spectral_norm(nn.Linear(16, 16, bias=False))

    fit(model, [lambda: model.layer(torch.zeros(16)).sum() * 0] * 100)

    assert torch.linalg.matrix_norm(model.layer.eval()(torch.eye(16)), 2) > 1.05
