"""An audit leaves the user's files, the weights and the machine as they would be without it."""

import signal
import sys

import psutil
import pytest
import torch

from mlconform.checking import wait_until

TRAINS = """
import os, subprocess, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
for batch in torch.utils.data.DataLoader(torch.randn(12, 2), 4, shuffle=True):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""
ONE_RUN = "--requirement=RUN-03"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.name != "report.json")
    return {
        p: (p.stat().st_mode, p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in files
    }


def test_no_way_of_writing_changes_the_real_checkpoints(project):
    project.write("checkpoints/last.pt", "precious")
    ways = """
import ctypes, shutil, safetensors.torch
real, draft = "checkpoints/last.pt", sys.argv[1] + "/draft"
open(draft, "w").write("new")
for write in [
    lambda: torch.save(1, real),
    lambda: torch.save(1, os.path.realpath("checkpoints") + "/other.pt"),
    lambda: safetensors.torch.save_file({"a": torch.ones(1)}, real),
    lambda: os.replace(draft, real),
    lambda: os.chmod(real, 0),
    lambda: os.fchmod(os.open(real, os.O_RDONLY), 0),
    lambda: shutil.rmtree(os.path.realpath("checkpoints")),
    lambda: subprocess.run(["cp", draft, real], check=True),
    lambda: subprocess.run(["mv", real, draft], check=True),
    lambda: subprocess.run(["truncate", "-s0", real], check=True),
    lambda: torch._C.PyTorchFileWriter(real),
]:
    try:
        write()
    except Exception:
        continue
    sys.exit(f"Line {write.__code__.co_firstlineno} has written.")
torch.save(1, real)
"""
    script = project.write("train.py", TRAINS + ways)
    before = contents(project.folder)

    run = project.audit(ONE_RUN, script=script)

    assert contents(project.folder) == before
    line = len((TRAINS + ways).splitlines())
    assert f"write to {project.folder}/checkpoints/last.pt (train.py:{line})" in run.stdout
    assert "Have it write under {out}" in run.stdout
    assert run.status == 2


def test_a_script_may_write_beside_itself_and_where_it_is_allowed(project):
    for name in (
        "runs/old/events",
        "train.log",
        "model.pt",
        "kept/earlier",
        "mine/sitecustomize.py",
    ):
        project.write(name, "import builtins; builtins.is_mine = True")
    project.environment |= {"PYTHONPATH": f"{project.environment['PYTHONPATH']}:mine"}
    project.environment |= {"NEPTUNE_MODE": "debug", "PYTHONDONTWRITEBYTECODE": "1"}
    writes = """
assert is_mine and (os.environ["WANDB_MODE"], os.environ["NEPTUNE_MODE"]) == ("disabled", "debug")
os.makedirs("lightning_logs/version_0"), os.makedirs("runs/new"), os.makedirs("../results")
for name in ("runs/old/events", "runs/new/events", "train.log"):
    with open(name, "a") as file:
        file.write("more")
assert open("train.log").read().endswith("Truemore")
torch.save(1, "model.pt")
os.mkdir(os.path.dirname(os.path.realpath(__file__)) + "/plots")
open("/dev/stdout", "a").close()
torch.save(model.state_dict(), "kept/weights.pt")
"""
    script = project.write("scripts/train.py", TRAINS + writes)
    before = contents(project.folder)

    run = project.audit(ONE_RUN, "--writable=kept", script=script)

    assert run.status == 0, run.stdout
    changed = {path for path, _ in contents(project.folder).items() ^ before.items()}
    assert changed == {project.folder / "kept", project.folder / "kept/weights.pt"}
    assert not project.folder.with_name("results").exists()
    exec(TRAINS, plain := {})
    observed = torch.load(project.folder / "kept/weights.pt")
    torch.testing.assert_close(observed, plain["model"].state_dict(), rtol=0, atol=0)


LEAVES_A_DAEMON = """
import subprocess, sys, time
daemon = [sys.executable, "-c", "import time; time.sleep(600)", MARK]
subprocess.Popen(daemon, start_new_session=True)
time.sleep(600)
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_it(project, ending):
    mark = str(project.temporary)
    script = project.write("train.py", LEAVES_A_DAEMON.replace("MARK", repr(mark)))

    def daemons():
        return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]

    limit = f"--timeout={60 if ending else 5}"
    audit = project.start("-m", "mlconform", "audit", limit, "--", sys.executable, script)
    assert wait_until(daemons, 60)
    if ending:
        audit.send_signal(ending)
    run = project.finish(audit)

    assert wait_until(lambda: not daemons(), 10)
    assert ending or "ran for 5 s, and none of its processes imported torch" in run.stdout
