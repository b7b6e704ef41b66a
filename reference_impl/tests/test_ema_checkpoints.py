"""The runner's checkpoints."""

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

from ema_runs import DATA, counting, squared_error
from mlconform.checking import slow_threads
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


def files(folder):
    return {path.name for path in folder.iterdir()} - {".lock"}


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
