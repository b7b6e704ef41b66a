"""The example under real torchrun. It downloads distilgpt2, and writes 4 GB: tox -e example"""

import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

from mlconform.checking import wait_until
from mlconform_reference import ema


def torchrun(folder):
    """Through files, since torchrun's own store would listen on every interface."""
    meeting = folder.with_name(uuid.uuid4().hex)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={meeting}.agent", "--rdzv-conf=store_type=file"),
        "--local-addr=127.0.0.1",
        *(Path(__file__).with_name("finetune_gpt2.py"), folder, f"--init-method=file://{meeting}"),
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    return psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finished(job):
    output, _ = job.communicate()
    print(output)
    assert job.returncode == 0
    return dict(re.findall(r"step (\d+): loss (\S+)", output)), output.splitlines()[-1]


def test_a_killed_job_ends_with_the_weights_of_the_unbroken_one(tmp_path):
    losses, validation = finished(torchrun(tmp_path / "unbroken"))

    job = torchrun(tmp_path / "killed")
    wait_until(lambda: ema.latest_checkpoint(tmp_path / "killed") or job.poll() is not None, 900)
    job.children()[-1].kill()
    job.communicate()
    saved = ema.latest_checkpoint(tmp_path / "killed").name
    later_losses, later_validation = finished(torchrun(tmp_path / "killed"))

    assert (job.returncode, saved) == (1, "epoch_0_step_3")
    assert later_losses == {step: losses[step] for step in "45678"}
    assert later_validation == validation
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").state_dict()
    for name in ("ema", None):
        got, due = (
            ema.load_weights(tmp_path / run / "epoch_1", name) for run in ("killed", "unbroken")
        )
        torch.testing.assert_close(got, due, rtol=0, atol=0)
        assert got.keys() == pretrained.keys()
        assert not any(torch.equal(got[key], pretrained[key]) for key in got)
