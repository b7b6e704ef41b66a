"""Processes that escape, stall and die, on both back ends."""

import contextlib
import ctypes
import os
import signal
import socket
import tempfile
import time

import dask
import psutil
import pytest
from distributed import Client, Future, LocalCluster

from collector_jobs import (
    eventually,
    idle,
    is_running,
    note_pid,
    noted,
    obey,
    start_daemon,
    start_python,
)
from mlconform_reference.collector import (
    Collector,
    CollectorError,
    Corpus,
    EarlyExit,
    LocalBackend,
    NoSuccess,
)
from mlconform_reference.collector.backends.dask import DaskBackend


def local_cluster(workers=2):
    """Dask's workers are processes of their own here."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    return LocalCluster(n_workers=workers, threads_per_worker=1, **options)


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture(params=["local", "dask"])
def backend(request):
    if request.param == "local":
        return LocalBackend(2)
    return DaskBackend(request.getfixturevalue("cluster").scheduler_address)


def assert_all_end(folder):
    assert noted(folder)
    eventually(lambda: not any(map(is_running, noted(folder))))


def test_a_timeout_ends_a_daemon_and_a_worker_that_is_stuck_in_c(dummy_corpus, tmp_path, backend):
    def policy(task):
        if task.module.name == "module-00007":
            start_daemon(tmp_path)
            note_pid(tmp_path)
            ctypes.PyDLL(None).sleep(3600)  # with the GIL

    with Collector(Corpus(dummy_corpus), obey, backend=backend, job_timeout=3) as opened:
        (failure,) = opened.collect(policy).failures

        assert failure[:2] == ("module-00007", "timed_out")
        assert_all_end(tmp_path)
        assert not opened.collect(idle).failures


def test_a_crash_names_its_signal_and_leaves_nothing(dummy_corpus, tmp_path, backend):
    def policy(task):
        if task.module.name == "module-00007":
            start_daemon(tmp_path)
            (tmp_path / "scratch").symlink_to(tempfile.mkdtemp())
            os.kill(os.getpid(), signal.SIGBUS)

    with Collector(Corpus(dummy_corpus), obey, backend=backend) as opened:
        (failure,) = opened.collect(policy).failures

        assert str(failure) == "module-00007: Its worker was ended by signal 7 (Bus error)."
        assert_all_end(tmp_path)
        assert not (tmp_path / "scratch").exists()


def test_the_cancelled_jobs_are_reported_as_killed(dummy_corpus, tmp_path, backend):
    def policy(task):
        start_daemon(tmp_path)
        time.sleep(3600)

    options = {"round_size": 3, "early_exit": EarlyExit(deadline=3)}
    with Collector(Corpus(dummy_corpus), obey, backend=backend, **options) as opened:
        with pytest.raises(NoSuccess) as caught:
            opened.collect(policy)

        assert [each.kind for each in caught.value.failures] == ["killed", "killed", "not_started"]
        assert_all_end(tmp_path)


def test_an_interrupted_round_is_cancelled(dummy_corpus, tmp_path, backend):
    def policy(task):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "first").mkdir()
            return
        note_pid(tmp_path)
        time.sleep(3600)

    def interrupt(done, total):
        eventually(lambda: noted(tmp_path))
        raise KeyboardInterrupt

    with Collector(Corpus(dummy_corpus), obey, backend=backend) as opened:
        with pytest.raises(KeyboardInterrupt):
            opened.collect(policy, progress=interrupt)

        assert_all_end(tmp_path)
        assert len(opened.collect(idle).results) == 20


def test_a_job_that_workers_cannot_load_is_named(dummy_corpus, backend):
    class Unloadable:
        def __call__(self, task):
            pass

        def __reduce__(self):
            return __import__, ("absent_module",)

    with pytest.raises(CollectorError, match=r"cannot load the job.*absent_module"):
        Collector(Corpus(dummy_corpus), Unloadable(), backend=backend)


PARENT = """
import sys, time
from pathlib import Path
from collector_jobs import note_pid, obey, start_daemon
from mlconform_reference.collector import Collector, Corpus, LocalBackend

corpus, folder, *scheduler = sys.argv[1:]
def policy(task):
    start_daemon(Path(folder))
    note_pid(Path(folder))
    time.sleep(3600)

backend = LocalBackend(2)
if scheduler:
    from mlconform_reference.collector.backends.dask import DaskBackend
    backend = DaskBackend(*scheduler)
Collector(Corpus(corpus), obey, backend=backend, job_timeout=None).collect(policy)
"""


@pytest.mark.parametrize("on_dask", [False, True])
def test_a_killed_parent_leaves_nothing(dummy_corpus, tmp_path, request, on_dask):
    scheduler = [request.getfixturevalue("cluster").scheduler_address] if on_dask else []

    with start_python("-c", PARENT, dummy_corpus, tmp_path, *scheduler) as parent:
        try:
            eventually(lambda: len(noted(tmp_path)) == 4)
        finally:
            parent.kill()

    assert_all_end(tmp_path)


def test_a_lost_dask_worker_costs_one_job(dummy_corpus, tmp_path, cluster, monkeypatch):
    def fetch_slowly(future, fetch=Future.result, **options):
        time.sleep(0.2)  # A job that had been sent by now would kill the worker first.
        return fetch(future, **options)

    monkeypatch.setattr(Future, "result", fetch_slowly)

    def policy(task):
        if task.module.name == "module-00007":
            note_pid(tmp_path)
            psutil.Process().parent().parent().kill()  # beyond the guard
            time.sleep(3600)

    with (
        Client(cluster, set_as_default=False) as client,
        Collector(Corpus(dummy_corpus), obey, backend=DaskBackend(client)) as opened,
    ):
        (failure,) = opened.collect(policy).failures

        assert failure.module == "module-00007"
        assert "was lost" in failure.message
        assert_all_end(tmp_path)
        client.wait_for_workers(2, timeout=60)  # Its nanny starts another.
        assert not opened.collect(idle).failures


def test_a_retired_dask_worker_costs_one_job(dummy_corpus, tmp_path):
    def policy(task):
        if task.module.name == "module-00007":
            note_pid(tmp_path)
            time.sleep(3600)

    def retire(done, total):
        if done == total - 1:
            eventually(
                lambda: noted(tmp_path) and sum(map(bool, client.processing().values())) == 1
            )
            client.retire_workers(
                [address for address, keys in client.processing().items() if keys]
            )

    with (
        local_cluster() as cluster,
        Client(cluster, set_as_default=False) as client,
        Collector(
            Corpus(dummy_corpus), obey, backend=DaskBackend(client), job_timeout=None
        ) as opened,
    ):
        (failure,) = opened.collect(policy, progress=retire).failures

        assert failure.module == "module-00007"
        assert_all_end(tmp_path)


@pytest.fixture
def fixed_port():
    """A client, and a function that puts a new worker in the place of the one on a fixed port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, workers = f"tcp://127.0.0.1:{port}", []

    def end_worker():
        for worker in workers:
            worker.kill()
            worker.wait()

    def restart(threads=1):
        end_worker()
        eventually(lambda: address not in client.nthreads())
        flags = "--host=127.0.0.1", f"--worker-port={port}", f"--nthreads={threads}"
        flags += "--no-nanny", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        workers.append(start_python("-m", "dask", "worker", cluster.scheduler_address, *flags))
        eventually(lambda: client.nthreads().get(address) == threads)

    with (
        local_cluster(workers=0) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        try:
            restart()
            yield client, restart
        finally:
            end_worker()


def test_a_dask_worker_that_restarts_on_its_port_is_a_new_one(dummy_corpus, tmp_path, fixed_port):
    def meet(task):
        note_pid(tmp_path)
        eventually(lambda: len(noted(tmp_path)) == 2)

    client, restart = fixed_port
    with Collector(Corpus(dummy_corpus), obey, round_size=4, backend=DaskBackend(client)) as opened:
        assert not opened.collect(idle).failures

        restart(threads=2)

        assert len(opened.collect(meet).results) == 4


def test_a_retired_dask_workers_job_is_not_run_again_on_its_port(
    dummy_corpus, tmp_path, fixed_port
):
    def policy(task):
        if (tmp_path / "began").exists():
            note_pid(tmp_path)
            if len(noted(tmp_path)) == 1:
                time.sleep(3600)
        (tmp_path / "began").touch()

    def retire(done, total):
        if done == 1:
            eventually(lambda: noted(tmp_path))
            (address,) = client.nthreads()
            client.cluster.scale(1)  # Dask moves the data there, and so keeps the task.
            client.wait_for_workers(2, timeout=60)
            assert client.retire_workers([address])
            restart()

    client, restart = fixed_port
    with Collector(Corpus(dummy_corpus), obey, round_size=2, backend=DaskBackend(client)) as opened:
        (failure,) = opened.collect(policy, progress=retire).failures

        assert "was lost" in failure.message
        assert len(noted(tmp_path)) == 1
        assert not opened.collect(idle).failures


def test_a_frozen_dask_worker_costs_one_job(dummy_corpus, tmp_path, cluster, monkeypatch):
    def policy(task):
        if task.module.name == "module-00007":
            frozen = psutil.Process().parent().parent()
            note_pid(tmp_path, frozen.pid)
            frozen.suspend()

    monkeypatch.setattr("mlconform_reference.collector.backends.dask._SILENCE_SECONDS", 2)
    backend = DaskBackend(cluster.scheduler_address)
    with Collector(Corpus(dummy_corpus), obey, backend=backend, job_timeout=3) as opened:
        try:
            (failure,) = opened.collect(policy).failures
        finally:
            psutil.Process(*noted(tmp_path)).resume()

    assert failure.module == "module-00007"
    assert "stopped answering" in failure.message


def test_a_worker_that_never_loads_the_job_is_given_up(dummy_corpus, monkeypatch):
    class Stalls:
        def __call__(self, task):
            pass

        def __reduce__(self):
            return time.sleep, (3600,)

    monkeypatch.setattr("mlconform_reference.collector.backends.local._START_SECONDS", 1)

    with pytest.raises(CollectorError, match="did not load the job in 1 s"):
        Collector(Corpus(dummy_corpus), Stalls())


def test_the_cluster_listens_on_loopback_only(cluster):
    me = psutil.Process()
    addresses = set()
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
            addresses |= {connection.laddr.ip for connection in listening}

    assert addresses == {"127.0.0.1"}


def test_an_absent_scheduler_is_named(dummy_corpus):
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"

        with pytest.raises(CollectorError, match=f"Cannot reach the Dask scheduler {address}"):
            Collector(Corpus(dummy_corpus), obey, backend=DaskBackend(address))
