"""What ProcessPoolExecutor does wrong as a collector's pool, shown with that alone."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import psutil
import pytest


def draw(_):
    time.sleep(0.5)
    return os.getpid(), np.random.random()


def test_col_07_workers_draw_the_same_numbers():
    np.random.random()

    with ProcessPoolExecutor(2) as pool:
        first_draws = dict(reversed(list(pool.map(draw, range(4)))))

    assert len(first_draws) == 2
    assert len(set(first_draws.values())) == 1


class EmptyError(Exception):
    def __len__(self):
        return 0


def fail():
    raise EmptyError


@pytest.mark.skipif(sys.version_info >= (3, 13, 4), reason="This Python has the fix.")
def test_col_14_a_falsy_exception_becomes_none():
    with ProcessPoolExecutor(1) as pool:
        future = pool.submit(fail)

        assert (future.exception(), future.result()) == (None, None)


def test_col_15_one_exit_fails_the_other_jobs():
    with ProcessPoolExecutor(2) as pool:
        innocent = pool.submit(time.sleep, 30)
        pool.submit(os._exit, 3)

        assert isinstance(innocent.exception(), BrokenProcessPool)


LARGE_RESULT = """
import concurrent.futures, os, signal

def work():
    os.kill(os.getppid(), signal.SIGSTOP)  # so that the result fills the pipe
    print(os.getpid(), flush=True)
    return bytes(1 << 20)

future = concurrent.futures.ProcessPoolExecutor(1).submit(work)
print(len(concurrent.futures.wait([future], timeout=10).not_done), flush=True)
os._exit(0)
"""


def test_col_17_a_half_sent_result_is_awaited_for_ever():
    with subprocess.Popen([sys.executable, "-c", LARGE_RESULT], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        while worker.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        worker.kill()
        parent.send_signal(signal.SIGCONT)

        assert int(parent.stdout.readline()) == 1


PARENT = """
import concurrent.futures, os, time
pool = concurrent.futures.ProcessPoolExecutor(1)
print(pool.submit(os.getpid).result(), flush=True)
time.sleep(600)
"""


def test_col_31_a_worker_outlives_its_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    time.sleep(3)

    status = worker.status()
    worker.kill()
    assert status == psutil.STATUS_SLEEPING
