"""The averaged model is usable, whatever torch's own modules keep in their buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from mlconform_reference import ema

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def train(model, inputs, steps, decay=0.9999):
    average, optimizer = ema.ModelEma(model, decay), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(inputs) - 1).abs().square().mean().backward()
        optimizer.step()
        average.update()
    return average


def after_weight_norm(layer):
    return parametrizations.spectral_norm(parametrizations.weight_norm(layer))


@pytest.mark.parametrize(
    "normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm, after_weight_norm]
)
@pytest.mark.parametrize(
    ("make", "shape", "dim"),
    [
        (lambda: nn.Linear(6, 9), (5, 6), 0),
        (lambda: nn.Conv2d(2, 3, 2), (5, 2, 4, 4), 0),
        (lambda: nn.ConvTranspose1d(3, 2, 2), (5, 3, 4), 1),
    ],
)
def test_a_spectral_norm_of_the_average_is_one(normalise, make, shape, dim):
    model, fresh, inputs = normalise(make()), normalise(make()).eval(), torch.randn(shape)
    average = train(model, inputs, 30, decay=0.95)

    def norm(layer):
        layer(inputs)
        return torch.linalg.matrix_norm(layer.weight.movedim(dim, 0).flatten(1), 2).item()

    fresh.load_state_dict(average.average())
    with average.swapped():
        assert norm(model.eval()) == pytest.approx(1, abs=1e-5)
    assert norm(fresh) == pytest.approx(1, abs=1e-5)


def test_reading_the_average_changes_neither_it_nor_the_model():
    def run(reads):
        torch.manual_seed(0)
        model = nn.utils.spectral_norm(nn.Linear(4, 4))
        average = train(model, torch.randn(3, 4), 3, decay=0.5)
        weight = model.weight
        for _ in range(reads):
            with average.swapped():
                model(torch.ones(4))
            average.load_state_dict(copy.deepcopy(average.state_dict()))
        assert model.weight is weight
        average.update()
        return model.state_dict(), average.average()

    torch.testing.assert_close(run(reads=2), run(reads=0), rtol=0, atol=0)


def test_a_stored_average_of_unit_vectors_is_mended_by_loading_it():
    model = nn.utils.spectral_norm(nn.Linear(2, 2, bias=False))
    stored = {"weight_orig": torch.tensor([[3.0, 0], [0, 1]])}
    stored |= dict.fromkeys(["weight_u", "weight_v"], torch.full([2], 0.01))
    average = ema.ModelEma(model)

    average.load_state_dict({"format": 1, "calls": 9, "updates": 9, "average": stored})

    with average.swapped():
        assert model.eval()(torch.ones(2)).tolist() == pytest.approx([1, 1 / 3])


def test_a_diverged_weight_under_spectral_norm_shows_as_nan():
    model = parametrizations.spectral_norm(nn.Linear(2, 2))
    average = train(model, torch.full([1, 2], torch.nan), 2)

    assert average.average()["parametrizations.weight.original"].isnan().all()


def test_an_orthogonal_weight_stays_orthogonal_when_its_base_moves():
    model = parametrizations.orthogonal(nn.Linear(4, 4))
    average = ema.ModelEma(model, 0.5)
    model.weight = torch.linalg.qr(torch.randn(4, 4)).Q

    average.update()

    with average.swapped():
        torch.testing.assert_close(model.weight @ model.weight.T, torch.eye(4))


def by_hook(layer, mask):
    prune.custom_from_mask(layer, "weight", mask)


def by_parametrisation(layer, mask):
    from torch.ao.pruning import FakeSparsity

    if not parametrize.is_parametrized(layer):
        parametrize.register_parametrization(layer, "weight", FakeSparsity(mask))
    layer.parametrizations.weight[0].mask = mask


@pytest.mark.parametrize("apply_mask", [by_hook, by_parametrisation])
def test_what_is_pruned_later_is_pruned_in_the_average(apply_mask):
    model = nn.Linear(3, 1, bias=False)
    nn.init.ones_(model.weight)
    apply_mask(model, torch.tensor([[0.0, 1, 1]]))
    average = ema.ModelEma(model, 0.9)
    apply_mask(model, torch.tensor([[0.0, 0, 1]]))

    average.update()

    with average.swapped():
        assert model(torch.eye(3)).flatten().tolist() == [0, 0, 1]


def quantisation_aware(version):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    return quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2"]]))


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantisation_aware_training_resumes_and_keeps_its_scales(tmp_path, version):
    def run(folder, epochs):
        torch.manual_seed(0)
        model, hook = quantisation_aware(version), ema.EmaHook()
        hooks = [ema.OptimizerHook(), hook, ema.CheckpointHook(folder)]
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        runner = ema.Runner(model, optimizer, lambda m, batch: m(batch).square().mean(), hooks)
        batches = list(torch.randn(2, 4, 2, 3, 3))
        runner.fit(batches, epochs, resume=ema.latest_checkpoint(folder))
        runner.validate(lambda model: model(batches[0]))
        return model.state_dict(), hook.ema.average()

    live, average = unbroken = run(tmp_path / "a", 2)
    run(tmp_path / "b", 1)

    torch.testing.assert_close(run(tmp_path / "b", 2), unbroken, rtol=0, atol=0)
    torch.testing.assert_close(run(tmp_path / "b", 2), unbroken, rtol=0, atol=0)
    scales = [name for name in live if name.endswith(("scale", "min_val", "max_val"))]
    assert live["1.weight_fake_quant.scale"].shape == (3,)
    assert all(torch.equal(average[name], live[name]) for name in scales)
    assert not torch.equal(average["1.bn.running_var"], live["1.bn.running_var"])
    quantisation_aware(version).load_state_dict(average)
