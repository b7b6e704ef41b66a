"""The runner, its hooks and its checkpoints."""

import errno
import fcntl
import math
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mlconform.checking import slow_threads
from mlconform_fixtures.datasets import LinearRegression
from mlconform_reference.ema import (
    CheckpointError,
    CheckpointHook,
    EmaHook,
    Hook,
    OptimizerHook,
    Runner,
    latest_checkpoint,
    load_weights,
)

DATA = LinearRegression(64, noise=0.5)


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def files(folder):
    return {path.name for path in folder.iterdir()} - {".lock"}


def counting(*hooks, **options):
    """A runner whose one weight goes up by the mean of each step's batches."""
    model = nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    hooks = [*hooks, OptimizerHook(**options)]
    return Runner(model, optimizer, lambda model, batch: -batch * model[0].sum(), hooks)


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


def test_the_newest_checkpoints_are_kept(tmp_path):
    (tmp_path / "epoch_best.pt").write_text("the user's own")

    counting(CheckpointHook(tmp_path, keep=2)).fit([1.0], 10)

    assert files(tmp_path) == {"epoch_9.pt", "epoch_10.pt", "epoch_best.pt"}
    assert latest_checkpoint(tmp_path).name == "epoch_10.pt"


def test_a_fresh_run_does_not_overwrite_an_earlier_one(tmp_path):
    counting(CheckpointHook(tmp_path)).fit([1.0], 1)

    with pytest.raises(CheckpointError, match=r"epoch_1\.pt is ahead of this run"):
        counting(CheckpointHook(tmp_path)).fit([5.0], 1)

    assert load_weights(tmp_path / "epoch_1.pt", None)["0"] == 1


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from mlconform_reference.ema import *

def save_half(content, file, save=torch.save):
    save(content, file)
    if content["epoch"] == 2:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_half
model = torch.nn.ParameterList([torch.zeros(1)])
hooks = [OptimizerHook(), CheckpointHook(sys.argv[1], keep=1)]
Runner(model, torch.optim.SGD(model.parameters(), 1), lambda m, b: -m[0].sum(), hooks).fit([1], 3)
"""


def test_a_kill_during_a_save_loses_no_checkpoint(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path]
    assert subprocess.run(command, env=environment, check=False).returncode == -signal.SIGKILL
    assert len(files(tmp_path)) == 2
    runner = counting(CheckpointHook(tmp_path, keep=1))

    runner.fit([10.0], 2, resume=latest_checkpoint(tmp_path))

    assert runner.model[0] == 11
    assert files(tmp_path) == {"epoch_2.pt"}


def test_a_second_run_in_a_folder_is_refused_and_removes_no_draft(tmp_path):
    draft, second = tmp_path / ".epoch_1.pt.0.partial", counting(CheckpointHook(tmp_path))

    class StartsAnother(Hook):
        def after_batch(self, runner):
            draft.touch()
            with pytest.raises(CheckpointError, match="Another run is writing"):
                second.fit([5.0], 1)

    counting(StartsAnother(), CheckpointHook(tmp_path)).fit([1.0], 1)

    assert (second.step, draft.exists()) == (0, True)
    assert load_weights(tmp_path / "epoch_1.pt", None)["0"] == 1


def test_the_folder_is_free_after_a_run_that_raised(tmp_path):
    with pytest.raises(FloatingPointError):
        counting(CheckpointHook(tmp_path)).fit([math.nan], 1)

    counting(CheckpointHook(tmp_path)).fit([1.0], 1)

    assert files(tmp_path) == {"epoch_1.pt"}


KILLED_BEFORE_ITS_WORKER = """
import os, pathlib, signal, sys
from mlconform_reference._folder_lock import lock_folder

with lock_folder(pathlib.Path(sys.argv[1]), OSError):
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    print("forked", flush=True)
    sys.stdin.read()
"""


def test_a_killed_runs_worker_does_not_keep_the_folder(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILLED_BEFORE_ITS_WORKER, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as killed:
        assert (killed.stdout.readline(), killed.wait()) == (b"forked\n", -signal.SIGKILL)

        counting(CheckpointHook(tmp_path)).fit([1.0], 1)

    assert files(tmp_path) == {"epoch_1.pt"}


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_takes_checkpoints(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)

    counting(CheckpointHook(tmp_path)).fit([1.0], 1)

    assert files(tmp_path) == {"epoch_1.pt"}


def test_a_lock_that_cannot_be_opened_stops_the_run(tmp_path):
    (tmp_path / ".lock").mkdir()

    with pytest.raises(CheckpointError, match=r"Cannot write to .*: Is a directory"):
        counting(CheckpointHook(tmp_path)).fit([1.0], 1)


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(tmp_path):
    runner = counting(CheckpointHook(tmp_path, keep=1))
    runner.fit([1.0], 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            runner.fit([1.0], 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert files(tmp_path) == {"epoch_1.pt"}


def test_no_flipped_bit_in_the_zip_directory_gives_other_weights(tmp_path):
    counting(CheckpointHook(tmp_path)).fit([7.0], 1)
    whole = (path := tmp_path / "epoch_1.pt").read_bytes()
    entry = whole.rindex(b"PK\x01\x02", 0, whole.rindex(b"/data/0"))
    outcomes = set()

    for byte in (*range(entry, entry + 46), *range(whole.rindex(b"PK\x06\x06"), len(whole))):
        for bit in range(8):
            path.write_bytes(whole[:byte] + bytes([whole[byte] ^ 1 << bit]) + whole[byte + 1 :])
            try:
                outcomes.add(load_weights(path, None)["0"].item())
            except CheckpointError:
                outcomes.add("refused")

    assert outcomes == {7.0, "refused"}


def flip_a_weight(path):
    seven = torch.tensor([7.0]).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(seven, bytes(4)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "It is damaged"),
        (flip_a_weight, "fails its checksum"),
        (lambda path: torch.save({"weight": 1}, path), "not written by this Runner"),
        (lambda path: torch.save(torch.load(path) | {"format": 3}, path), "format 3.*upgrade"),
        (lambda path: torch.save(torch.load(path) | {"model": {}}, path), "0 is missing"),
        (lambda path: torch.save(torch.load(path) | {"hooks": {}}, path), "ema is missing"),
    ],
)
def test_an_unusable_checkpoint_is_named_and_the_model_is_untouched(tmp_path, damage, message):
    counting(EmaHook(), CheckpointHook(tmp_path)).fit([7.0], 1)
    damage(tmp_path / "epoch_1.pt")
    runner = counting(EmaHook())

    with pytest.raises(CheckpointError, match=rf"epoch_1\.pt.*{message}"):
        runner.fit([1.0], 2, resume=tmp_path / "epoch_1.pt")

    assert (runner.model[0], runner.epoch) == (0, 0)


def test_state_that_could_not_be_loaded_is_not_saved(tmp_path):
    class Pickling(Hook):
        def state_dict(self):
            return {"folder": tmp_path}

    with pytest.raises(CheckpointError, match="PosixPath"):
        counting(Pickling(), CheckpointHook(tmp_path)).fit([1.0], 1)

    assert not files(tmp_path)


@pytest.mark.parametrize(("name", "message"), [("ema", "never updated"), ("x", "no average named")])
def test_only_a_real_average_is_handed_out(tmp_path, name, message):
    counting(EmaHook(delay=5), CheckpointHook(tmp_path)).fit([1.0], 1)

    with pytest.raises(CheckpointError, match=message):
        load_weights(tmp_path / "epoch_1.pt", name)


def test_a_checkpoint_written_during_validation_has_the_live_weights(tmp_path):
    model, hook = nn.Linear(4, 1), EmaHook(0.9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    runner = Runner(model, optimizer, squared_error, [OptimizerHook(), hook])

    def validate(model):
        runner.save(tmp_path / "best.pt")
        return model.weight.clone()

    runner.fit(DataLoader(DATA, batch_size=8), 1, validate=validate)

    assert torch.equal(load_weights(tmp_path / "best.pt", ema=None)["weight"], model.weight)
    assert torch.equal(load_weights(tmp_path / "best.pt")["weight"], runner.metrics)
    assert not torch.equal(runner.metrics, model.weight)


def test_saves_within_epochs_count_towards_those_that_are_kept(tmp_path):
    counting(CheckpointHook(tmp_path, keep=4, every=2)).fit([1.0] * 3, 3)

    names = {"epoch_1_step_4.pt", "epoch_2.pt", "epoch_2_step_8.pt", "epoch_3.pt"}
    assert (files(tmp_path), latest_checkpoint(tmp_path).name) == (names, "epoch_3.pt")


def test_each_save_in_the_background_has_its_own_step(tmp_path):
    hook = CheckpointHook(tmp_path, keep=None, every=1, in_background=True)

    with slow_threads():
        counting(hook).fit([1.0] * 3, 1)

    names = "epoch_0_step_1.pt", "epoch_0_step_2.pt", "epoch_1.pt"
    assert [load_weights(tmp_path / name, None)["0"].item() for name in names] == [1, 2, 3]


def test_a_save_that_fails_in_the_background_fails_the_run(tmp_path):
    class Unloadable(Hook):
        def state_dict(self):
            return {"path": tmp_path}

    with pytest.raises(CheckpointError, match="weights_only"):
        counting(CheckpointHook(tmp_path, in_background=True), Unloadable()).fit([1.0], 1)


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


TERMINATED = """
import os, signal, sys, time, torch
from mlconform_reference import ema

class Preempts(ema.Hook):
    def after_batch(self, runner):
        if runner.step == 2:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.3)  # For the loader's worker to die of it.

model = torch.nn.Linear(1, 1)
hooks = [ema.OptimizerHook(), Preempts(), ema.CheckpointHook(sys.argv[1])]
runner = ema.Runner(model, torch.optim.SGD(model.parameters()), lambda m, b: m(b).sum(), hooks)
runner.fit(torch.utils.data.DataLoader(torch.ones(9, 1), num_workers=1), 1)
"""


def test_sigterm_to_the_whole_process_group_ends_in_a_checkpoint(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", TERMINATED, tmp_path]

    status = subprocess.call(command, env=environment, start_new_session=True, timeout=120)

    assert (status, files(tmp_path)) == (143, {"epoch_0_step_2.pt"})


@pytest.mark.parametrize("step", [1, 3])
def test_a_save_from_any_hook_repeats_no_batch(tmp_path, step):
    class Saves(Hook):
        def after_step(self, runner):
            if runner.step == step:
                runner.save(tmp_path / "own.pt")

    counting(Saves(), accumulate=2).fit([1.0] * 5, 1)

    (runner := counting(accumulate=2)).fit([1.0] * 5, 2, resume=tmp_path / "own.pt")

    assert (runner.step, runner.model[0].item()) == (6, 6)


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
