"""What MindSpore does wrong with worker processes, besides what it does wrong with threads."""

import os
import signal
import subprocess
import sys
import time

import mindspore.dataset as ds
import numpy as np
import psutil


def on_processes(dataset, operation):
    return dataset.map(operation, num_parallel_workers=2, python_multiprocessing=True)


def numbers(rows):
    return ds.GeneratorDataset(lambda: ((np.array(row),) for row in range(rows)), ["x"])


def test_pipe_12_workers_outlive_stop():
    dataset = on_processes(numbers(10_000), lambda row: np.array(os.getpid()))
    iterator = dataset.create_tuple_iterator(num_epochs=1, output_numpy=True)
    worker = psutil.Process(int(next(iterator)[0]))

    iterator.stop()

    time.sleep(3)
    assert worker.status() != psutil.STATUS_ZOMBIE


ENDS_A_WORKER = """
import os, signal
import mindspore.dataset as ds, numpy as np

dataset = ds.GeneratorDataset(lambda: ((np.array(row),) for row in range(8)), ["x"]).map(
    lambda row: {ending} if row == 5 else row,
    num_parallel_workers=2,
    python_multiprocessing=True,
)
try:
    iterator = dataset.create_tuple_iterator(num_epochs=1)
    signal.alarm(15)
    list(iterator)
finally:
    print("a chance to save a checkpoint")
"""


def train_until(ending):
    command = [sys.executable, "-c", ENDS_A_WORKER.format(ending=ending)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return run.returncode, run.stdout


def test_pipe_13_a_worker_that_exits_cleanly_is_waited_for():
    assert train_until("os._exit(0)") == (-signal.SIGALRM, "")


def test_pipe_38_a_killed_worker_takes_the_training_process_with_it():
    assert train_until("os.kill(os.getpid(), signal.SIGKILL)") == (-signal.SIGTERM, "")


def test_pipe_17_workers_never_see_an_update():
    policy = {"state": 0}
    dataset = numbers(12).sync_wait("gate", callback=policy.update)
    dataset = on_processes(dataset, lambda row: np.array(policy["state"])).batch(4)

    seen = []
    for (batch,) in dataset.create_tuple_iterator(num_epochs=1, output_numpy=True):
        seen.append(batch.tolist())
        dataset.sync_update("gate", data={"state": len(seen)})

    assert policy == {"state": 3}
    assert seen == [[0] * 4] * 3
