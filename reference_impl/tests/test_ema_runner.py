"""The runner and its hooks."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ema_runs import DATA, counting, squared_error
from mlconform_reference.ema import (
    CheckpointHook,
    EmaHook,
    Hook,
    OptimizerHook,
    Runner,
    latest_checkpoint,
    load_weights,
)


def test_the_average_beats_the_noisy_weights():
    torch.manual_seed(0)
    model, hook = nn.Linear(4, 1, bias=False), EmaHook(0.99)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    runner = Runner(model, optimizer, squared_error, [hook, OptimizerHook()])
    everything = torch.tensor(DATA.inputs), torch.tensor(DATA.targets)

    runner.fit(DataLoader(DATA, shuffle=True), 10, validate=lambda m: squared_error(m, everything))

    assert runner.metrics < 0.3 < squared_error(model, everything)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def run(folder, epochs, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        hooks = [
            OptimizerHook(accumulate=3, max_norm=1.0, scheduler=scheduler, scaler=scaler),
            EmaHook(0.9, interval=2, delay=1),
            EmaHook(0.5, name="fast", validate=False),
            CheckpointHook(folder),
        ]
        Runner(nn.DataParallel(model), optimizer, squared_error, hooks).fit(
            DataLoader(DATA, 8, shuffle=True), epochs, resume=latest_checkpoint(folder)
        )
        return [load_weights(latest_checkpoint(folder), ema) for ema in (None, "ema", "fast")]

    unbroken = run(tmp_path / "a", 4, seed=0)
    halfway = run(tmp_path / "b", 1, seed=0)
    resumed = run(tmp_path / "b", 4, seed=1)

    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not torch.equal(halfway[1]["0.weight"], unbroken[1]["0.weight"])


def test_hooks_run_by_priority_then_in_the_order_given():
    order = []

    def hook(label, priority):
        after_batch = lambda self, runner: order.append((label, runner.step))  # noqa: E731
        return type(label, (Hook,), {"priority": priority, "after_batch": after_batch})()

    counting(hook("late", 90), hook("z", 50), hook("a", 50), hook("early", 0)).fit([1.0], 1)

    assert order == [("early", 0), ("z", 1), ("a", 1), ("late", 1)]


def test_a_short_last_window_is_a_mean_too():
    runner = counting(accumulate=2)

    runner.fit(iter([1.0, 3.0, 10.0]), 1)

    assert (runner.model[0], runner.step) == (12, 2)


def test_a_batch_is_drawn_only_after_the_step_before_it():
    runner = counting()

    runner.fit((1 + runner.model[0].item() for _ in range(3)), 1)

    assert runner.model[0] == 7


def test_gradients_are_clipped():
    runner = counting(max_norm=0.5)

    runner.fit([100.0], 1)

    assert runner.model[0].item() == pytest.approx(0.5)


def test_a_non_finite_gradient_stops_the_run_before_it_does_harm():
    runner = counting()

    with pytest.raises(FloatingPointError, match="step 2, in epoch 1"):
        runner.fit([1.0, math.nan], 1)

    assert runner.model[0] == 1


def test_a_step_that_the_scaler_skips_is_no_tick():
    hook, scaler = EmaHook(0.5), torch.amp.GradScaler("cpu", init_scale=4.0)
    runner = counting(hook, scaler=scaler)

    runner.fit([1.0, math.inf, 1.0], 1)

    assert (runner.model[0], hook.ema.updates, scaler.get_scale()) == (2, 2, 2.0)


def test_validation_sees_the_average_and_leaves_no_trace():
    runner = counting(EmaHook(0.5))
    runner.fit([4.0], 1)

    seen = runner.validate(lambda model: (model[0].item(), model.training, torch.is_grad_enabled()))

    assert seen == (2, False, False)
    assert (runner.model[0], runner.model.training) == (4, True)


@pytest.mark.parametrize(("delay", "final"), [(0, 2), (10, 4)])
def test_write_back(delay, final):
    runner = counting(EmaHook(0.5, delay=delay, write_back=True))

    runner.fit([4.0], 1)

    assert runner.model[0] == final


def test_an_exhausted_iterator_is_no_empty_epoch():
    with pytest.raises(ValueError, match="Epoch 2 has no batches"):
        counting().fit(iter([1.0]), 2)


def test_a_run_that_could_not_train_is_refused():
    runner = counting()

    with pytest.raises(ValueError, match="Add an OptimizerHook"):
        Runner(runner.model, runner.optimizer, squared_error, [EmaHook()]).fit([1.0], 1)


def test_two_averages_need_two_names():
    with pytest.raises(ValueError, match="2 hooks with state are named 'ema'"):
        counting(EmaHook(), EmaHook()).fit([1.0], 1)


def test_a_summed_loss_gives_each_target_the_same_weight():
    runner = counting(accumulate=3)
    summed = Runner(
        runner.model,
        runner.optimizer,
        lambda model, batch: (-sum(batch) * model[0].sum(), len(batch)),
        runner.hooks,
    )

    summed.fit([[1.0, 2.0, 3.0], [], [10.0]], 1)

    assert summed.model[0].item() == pytest.approx(4)
    assert summed.validate(lambda _: summed.mean_loss([[1.0], [2.0, 6.0]])) == pytest.approx(-12)


def test_a_huge_loss_scale_does_not_show_in_the_clipped_gradient():
    runner = counting(max_norm=1, scaler=torch.amp.GradScaler("cpu", 2.0**70))

    runner.fit([5.0], 1)

    assert runner.model[0].item() == pytest.approx(1)


def test_data_may_refuse_to_say_its_length():
    class Rows(list):
        def __len__(self):
            raise NotImplementedError

    (runner := counting()).fit(Rows([1.0, 2.0]), 1)

    assert runner.model[0].item() == 3
