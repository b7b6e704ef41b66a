"""Several replicas, several processes, and XLA."""

import json
import subprocess
import sys
import textwrap

import pytest

from mlconform_reference.trainer import ConfigError, read_checkpoint, run_experiment, training
from trainer_runs import (
    ENVIRONMENT,
    assert_same,
    probe_config,
    probe_settings,
    video_config,
    weights,
)

PLAIN_SGD = {
    "trainer.optimizer_config": {
        "optimizer.type": "sgd",
        "learning_rate.type": "constant",
        "warmup.type": None,
    }
}


@pytest.mark.parametrize("is_fused", [False, True])
def test_two_replicas_train_the_video_model_like_one(
    video_records, tmp_path, monkeypatch, is_fused
):
    def run(name, *more):
        config = video_config(
            video_records, None, PLAIN_SGD, "task.model.add_batch_norm=false", *more
        )
        return run_experiment(config, "train_and_eval", tmp_path / name)

    one = run("one")
    if is_fused:
        monkeypatch.setattr(training, "_WORTH_FUSING", 0)
    two = run("two", "runtime.num_cpus=2")

    assert len(two.task.variables["cluster.kernel"].values) == 2
    assert_same(weights(two), weights(one), 1e-5)
    assert two.evaluations[4] == pytest.approx(one.evaluations[4], abs=1e-4)


def test_the_replicas_moving_statistics_stay_equal(video_records, tmp_path):
    result = run_experiment(
        video_config(video_records, None, "runtime.num_cpus=2"), "train", tmp_path
    )

    first, second = (each.numpy() for each in result.task.variables["cluster_bn.mean"].values)
    assert first.any()
    assert (first == second).all()


@pytest.mark.parametrize(
    "more", ["trainer.seed=0", "runtime.num_cpus=2", "trainer.accumulation_steps=2"]
)
def test_xla_gives_the_same(video_records, tmp_path, more):
    plain, compiled = (
        run_experiment(
            video_config(video_records, None, PLAIN_SGD, more, {"runtime.enable_xla": use}),
            "train_and_eval",
            tmp_path / str(use),
        )
        for use in (False, True)
    )

    assert_same(weights(compiled), weights(plain), 1e-4)


def in_own_network(script, flags):
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c"]
    run = subprocess.run(
        [*command, textwrap.dedent(script), *flags], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run


# TensorFlow's servers listen on every address, so these get a network that has only loopback.
TWO_WORKERS = """
    import fcntl, json, os, socket, struct, subprocess, sys

    SIOCSIFFLAGS, UP = 0x8914, 1
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
    cluster = {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]}
    for steps in (3, 6):
        workers = [
            subprocess.Popen(
                [sys.executable, "-m", "mlconform_reference.trainer", *sys.argv[1:],
                 f"--params_override=trainer.train_steps={steps}"],
                env=os.environ | {"TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                )},
            )
            for index in range(2)
        ]
        try:
            assert [worker.wait(240) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()
"""


def test_two_workers_train_resume_and_evaluate_like_one(tmp_path):
    more = {"task.train_data.shuffle_buffer_size": 8, "task.validation_data.global_batch_size": 5}
    alone = run_experiment(probe_config(tmp_path, more), "train_and_eval", tmp_path / "alone")
    flags = [
        *("--experiment=probe", "--mode=train_and_eval", f"--model_dir={tmp_path / 'both'}"),
        *(f"--params_override={json.dumps(each)}" for each in (probe_settings(tmp_path), more)),
        "--params_override=runtime.distribution_strategy=multi_worker_mirrored",
    ]

    run = in_own_network(TWO_WORKERS, flags)

    assert_same(read_checkpoint(tmp_path / "both" / "ckpt-6.npz").weights, weights(alone), 1e-6)
    last_two = [json.loads(line) for line in run.stdout.splitlines()[-2:]]
    assert last_two == [pytest.approx({"step": 6, **alone.evaluations[6]}, abs=1e-6)] * 2


# In a network of its own, with one address that is not loopback.
REACHABLE = """
    import fcntl, json, os, socket, struct, sys
    import psutil
    from mlconform_reference.trainer import main

    SIOCSIFFLAGS, SIOCSIFADDR, UP = 0x8914, 0x8916, 1
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
    address = struct.pack("16sH2x4s16x", b"lo:outward", socket.AF_INET, bytes([192, 0, 2, 1]))
    fcntl.ioctl(socket.socket(), SIOCSIFADDR, address)

    def run(hosts, *more):
        cluster = {"worker": [f"{host}:{20001 + at}" for at, host in enumerate(hosts)]}
        task = {"type": "worker", "index": 0}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        status = main([*sys.argv[1:], *more])
        ports = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        print("result", status, len(ports))

    run(["127.0.0.1", "127.0.0.2"])
    run(["localhost", "[::1]"])
    run(["localhost"], "--tpu=grpc://127.0.0.1:20002")
    run(["localhost"], "--params_override=runtime.allow_open_ports=true")
"""


def test_a_loopback_cluster_that_others_can_reach_opens_no_port_unasked(tmp_path):
    flags = [
        *("--experiment=probe", "--mode=train", f"--model_dir={tmp_path / 'model'}"),
        f"--params_override={json.dumps(probe_settings(tmp_path))}",
        "--params_override=runtime.distribution_strategy=multi_worker_mirrored",
    ]

    run = in_own_network(REACHABLE, flags)

    results = [line for line in run.stdout.splitlines() if line.startswith("result")]
    assert results == ["result 2 0"] * 3 + ["result 0 1"]
    assert run.stderr.count("reaches this machine over lo:outward") == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("runtime.distribution_strategy=tpu", "Name the TPU"),
        ("runtime.distribution_strategy=multi_worker_mirrored", "TF_CONFIG"),
        ("runtime.num_gpus=64", "num_gpus is 64, and TensorFlow finds"),
        ("runtime.num_cpus=2,task.train_data.global_batch_size=3", "cannot share equally"),
    ],
)
def test_a_strategy_that_cannot_be_had_is_refused(tmp_path, override, message):
    with pytest.raises(ConfigError, match=message):
        run_experiment(probe_config(tmp_path, override), "train", tmp_path / "model")
