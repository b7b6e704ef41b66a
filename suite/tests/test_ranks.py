"""A rank that hangs or dies is one result, with every rank's stack, and nothing is left behind."""

import json
import re

import psutil
import pytest

from frameworks import needing

GOES_WRONG = """
import ctypes, json, os, pathlib, subprocess, sys, time
import psutil
{imports}

def note_what_it_holds():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    session = [p for p in psutil.process_iter() if p.pid > 1 and in_this_session(p.pid)]
    sockets = [c.laddr for p in session for c in connections(p)]
    held = {{"pids": [os.getpid(), child.pid], "sockets": sockets}}
    pathlib.Path({folder!r}, os.environ["RANK"] + ".json").write_text(json.dumps(held))

def in_this_session(pid):
    try:
        return os.getsid(pid) == os.getsid(0)
    except OSError:
        return False

def connections(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []

def never_comes():
    time.sleep(600)

def segfaults():
    ctypes.string_at(0)

class Adapter(Base):
    def train(self, job, folder, observer):
        updated = observer.updated

        def going_wrong(read):
            note_what_it_holds()
            read()
            if job.rank == 1:
                {fault}()
            updated(read)

        if job.ranks == 3:
            observer.updated = going_wrong
        return super().train(job, folder, observer)
"""
TOY = "from toys.distributed import Toy as Base"
TORCH = "from mlconform.targets.torch_ddp.distributed import TorchDdp as Base"


def going_wrong(project, imports, fault):
    source = GOES_WRONG.format(imports=imports, fault=fault, folder=str(project.folder))
    project.write("adapter.py", source)
    run = project.run("adapter.py:Adapter", "--requirement=DIST-07", "--timeout=20")
    held = [json.loads((project.folder / f"{rank}.json").read_text()) for rank in range(3)]
    assert not [pid for each in held for pid in each["pids"] if is_alive(pid)]
    sockets = {tuple(address) for each in held for address in each["sockets"]}
    assert {host.removeprefix("::ffff:") for host, _ in sockets} == {"127.0.0.1"}
    listening = {tuple(c.laddr) for c in psutil.net_connections() if c.status == "LISTEN"}
    assert not sockets & listening
    (case,) = (case for case in run.result("DIST-07")["cases"] if case["outcome"] != "passed")
    return case["outcome"], case["message"]


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.framework("torch")
def test_the_rank_that_never_came_is_told_from_those_that_wait(project):
    outcome, message = going_wrong(project, TORCH, "never_comes")

    assert outcome == "hung"
    assert "Waiting in a collective: ranks 0, 2. Never came to it: rank 1." in message
    states = re.findall(r"^Rank (\d) (.*):\n.*\n(?:.*\n)*? +File ", message, re.M)
    assert [rank for rank, _ in states] == ["0", "1", "2"]
    assert "in never_comes" in message


@pytest.mark.parametrize(
    "imports", [needing("none", TOY, id="toy"), needing("torch", TORCH, id="torch")]
)
def test_a_death_comes_before_the_errors_that_it_causes(project, imports):
    outcome, message = going_wrong(project, imports, "segfaults")

    assert outcome == "crashed"
    assert re.match(
        r"Rank 1 has failed:\n  The process died of SIGSEGV(.*\n)+.*in segfaults", message
    )
    assert re.findall(r"^Rank (\d)", message, re.M) == ["1", "0", "2"]


ON_RANKS = """
import os
from mlconform import on_ranks

def place():
    return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")]
"""


def test_on_ranks_works_outside_a_check(project):
    project.write("script.py", ON_RANKS)

    run = project.python("-c", "import script; print(script.on_ranks(2, script.place))")

    assert run.stdout == "[['0', '0', '2', '127.0.0.1'], ['1', '1', '2', '127.0.0.1']]\n", (
        run.stderr
    )
