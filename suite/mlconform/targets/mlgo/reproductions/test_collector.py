"""What MLGO does wrong, shown with MLGO alone.

The collector's own faults need no processes, so their pool is one thread. Those of the process
pool run in a script, which a deadlock would keep from ending.
"""

import collections
import contextlib
import functools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
from absl import flags

flags.FLAGS.mark_as_parsed()

import tensorflow as tf  # noqa: E402
from compiler_opt.distributed.worker import FixedWorkerPool  # noqa: E402
from compiler_opt.rl import best_trajectory, compilation_runner, corpus  # noqa: E402
from compiler_opt.rl.data_collector import EarlyExitChecker  # noqa: E402
from compiler_opt.rl.local_data_collector import LocalDataCollector  # noqa: E402
from compiler_opt.rl.policy_saver import Policy  # noqa: E402

POLICY = Policy(output_spec=b"", policy=b"")


class Runner(compilation_runner.CompilationRunner):
    def __init__(self, cost):
        super().__init__(moving_average_decay_rate=0.8)
        self.cost = cost

    def compile_fn(self, command_line, tf_policy_path, reward_only, workdir):
        example = tf.train.SequenceExample()
        example.feature_lists.feature_list["action"].feature.add().int64_list.value.append(1)
        return {"key": (example, self.cost() if tf_policy_path else 100.0)}


class OnAThread:
    def __init__(self, runner):
        jobs, urgent = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.collect_data = functools.partial(jobs.submit, runner.collect_data)
        self.cancel_all_work = functools.partial(urgent.submit, runner.cancel_all_work)
        self.enable = functools.partial(urgent.submit, runner.enable)


@pytest.fixture
def collector(tmp_path):
    def build(cost=lambda: 80.0, modules=4, size=4, deadline=60, share=1, stats=None, **options):
        specs = [corpus.ModuleSpec(name=f"m{n}", size=n + 1) for n in range(modules)]
        return LocalDataCollector(
            corpus.create_corpus_for_testing(str(tmp_path), specs, **options),
            size,
            FixedWorkerPool([OnAThread(Runner(cost))], worker_concurrency=16),
            parser=list,
            reward_stat_map=collections.defaultdict(lambda: None) if stats is None else stats,
            best_trajectory_repo=None,
            exit_checker_ctor=functools.partial(
                EarlyExitChecker, deadline=deadline, thresholds=((share, 0), (0, 1))
            ),
        )

    return build


def in_turn(*actions):
    remaining = iter(actions)
    return lambda: next(remaining, lambda: 80.0)() or 80.0


def fail():
    raise RuntimeError("the compiler broke")


def test_col_06_the_monitor_has_no_count_of_failures(collector):
    _, monitor = collector(in_turn(fail)).collect_data(POLICY, 0)

    assert monitor.keys() == {"default", "reward_distribution"}
    assert monitor["default"] == {"success_modules": 3, "total_trajectory_length": 3}


def test_col_10_a_capped_round_waits_for_the_deadline(collector):
    capped, started = collector(size=8, deadline=4, share=0.9), time.monotonic()

    examples, _ = capped.collect_data(POLICY, 0)

    assert len(examples) == 4
    assert time.monotonic() - started >= 3.5


def test_col_11_the_last_of_15_modules_is_never_among_11():
    sampler = corpus.SamplerBucketRoundRobin(tuple(range(15)))

    assert {module for _ in range(1000) for module in sampler(k=11)} == set(range(14))


def test_col_12_the_last_batch_is_lost(collector):
    two_batches = collector(size=2, sampler_type=corpus.SamplerWithoutReplacement)
    two_batches.collect_data(POLICY, 0)

    with pytest.raises(corpus.CorpusExhaustedError):
        two_batches.collect_data(POLICY, 0)


def test_col_13_a_failed_read_is_raised_for_ever(collector, tmp_path):
    opened = collector()
    (tmp_path / "m0.bc").rename(tmp_path / "away")
    for _ in range(2):
        with contextlib.suppress(tf.errors.NotFoundError):
            opened.collect_data(POLICY, 0)
    (tmp_path / "away").rename(tmp_path / "m0.bc")

    for _ in range(5):
        with pytest.raises(tf.errors.NotFoundError):
            opened.collect_data(POLICY, 0)


def test_col_15_the_error_is_dropped_and_an_exit_is_the_parents(collector, caplog):
    with caplog.at_level("INFO", "absl"):
        result = collector(in_turn(fail)).collect_data(POLICY, 0)

    assert "(1 failures)" in caplog.text
    assert "the compiler broke" not in caplog.text + repr(result)
    with pytest.raises(SystemExit):
        collector(in_turn(sys.exit)).collect_data(POLICY, 0)


def test_col_16_a_round_of_failures_returns_nothing(collector):
    examples, _ = collector(fail).collect_data(POLICY, 0)

    assert examples == []


def test_col_21_the_next_round_waits_for_a_stuck_job(collector):
    assert waits_for_a_stuck_job(collector, lambda opened: opened.collect_data(POLICY, 0))


def test_col_29_closing_waits_for_a_stuck_job(collector):
    assert waits_for_a_stuck_job(collector, LocalDataCollector.close_pool)


def waits_for_a_stuck_job(collector, call):
    release = threading.Event()
    opened = collector(release.wait, deadline=1)
    opened.collect_data(POLICY, 0)
    with ThreadPoolExecutor() as pool:
        _, late = wait([pool.submit(call, opened)], timeout=5)
        release.set()
    return late


def test_col_23_failures_meet_the_quorum(collector):
    release = threading.Event()

    examples, _ = collector(in_turn(fail, fail, release.wait), share=0.5).collect_data(POLICY, 0)

    release.set()
    assert examples == []


def test_col_27_queued_jobs_start_after_cancelling(collector):
    release, started = threading.Event(), []
    opened = collector(lambda: started.append(release.is_set()) or release.wait(), deadline=2)
    opened.collect_data(POLICY, 0)

    release.set()
    opened.close_pool()

    assert started[-3:] == [True] * 3


def test_col_30_a_second_close_raises(collector):
    opened = collector()
    opened.close_pool()

    with pytest.raises(TypeError):
        opened.close_pool()


def test_col_35_a_nan_enters_the_average(collector):
    stats = collections.defaultdict(lambda: None)

    collector(lambda: math.nan, stats=stats).collect_data(POLICY, 0)

    assert math.isnan(stats["m0"]["key"].moving_average_reward)


def test_col_36_a_merge_raises_for_a_new_key():
    ours, theirs = (best_trajectory.BestTrajectoryRepo("action") for _ in range(2))
    ours.update_if_better_trajectory("module", "f", 1.0, b"")
    theirs.update_if_better_trajectory("module", "g", 1.0, b"")

    with pytest.raises(KeyError):
        ours.combine_with_other_repo(theirs)


def test_col_20_a_child_with_much_output_runs_into_its_timeout():
    command = ["head", "-c", "200000", "/dev/zero"]

    with pytest.raises(subprocess.TimeoutExpired):
        compilation_runner.start_cancellable_process(command, 2, None, want_output=True)


def test_col_26_a_grandchild_outlives_the_timeout(tmp_path):
    command = ["sh", "-c", f"sleep 600 & echo $! > '{tmp_path}/pid'; wait"]

    with pytest.raises(subprocess.TimeoutExpired):
        compilation_runner.start_cancellable_process(command, 2, None)

    grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
    status = grandchild.status()
    grandchild.kill()
    assert status == psutil.STATUS_SLEEPING


POOL = """
import os, signal, threading, time
from concurrent.futures import wait
from compiler_opt.distributed import buffered_scheduler, worker
from compiler_opt.distributed.local.local_worker_manager import create_local_worker_pool

class Worker(worker.Worker):
    def run(self, code):
        return eval(code, {"os": os, "signal": signal, "threading": threading, "time": time})

def schedule(*jobs):
    return buffered_scheduler.schedule_on_worker_pool(lambda w, job: w.run(job), jobs, pool)[1]

pool = create_local_worker_pool(Worker, 2)
pids = [stub.run("os.getpid()").result() for stub in pool.get_currently_active()]
"""


@contextlib.contextmanager
def answer_of(script):
    """The line that it prints, while its processes are left as they are."""
    command = [sys.executable, "-u", "-c", POOL + script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as parent:
        try:
            yield parent.stdout.readline().strip(), parent
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


def test_col_17_a_death_with_jobs_to_deal_out_is_a_deadlock():
    script = """
futures = schedule("time.sleep(0.5) or os._exit(1)", "time.sleep(2)", *["1"] * 48)
print(len(wait(futures, timeout=6).not_done) > 0)
"""
    with answer_of(script) as (line, _):
        assert line == "True"


def test_col_17_a_half_sent_result_is_never_failed():
    script = """
stub = pool.get_currently_active()[0]
future = stub.run(
    "print(os.getpid(), flush=True) or os.kill(os.getppid(), signal.SIGSTOP) or bytes(8 << 20)"
)
print(len(wait([future], timeout=10).not_done))
"""
    with answer_of(script) as (pid, parent):
        worker = psutil.Process(int(pid))
        time.sleep(2)  # Its stopped parent reads nothing, so the result fills the pipe.
        worker.kill()
        parent.send_signal(signal.SIGCONT)

        assert int(parent.stdout.readline()) == 1


def test_col_18_a_dead_worker_takes_nearly_all_jobs():
    script = """
wait(schedule("os._exit(1)"))
time.sleep(1)
print(sum(future.exception() is None for future in schedule(*["1"] * 20)))
"""
    with answer_of(script) as (successes, _):
        assert int(successes) < 5


def test_col_39_rounds_stay_nearly_empty_after_a_death():
    script = """
wait(schedule("os._exit(1)"))
time.sleep(1)
print(max(sum(each.exception() is None for each in schedule(*["1"] * 20)) for _ in range(3)))
"""
    with answer_of(script) as (successes, _):
        assert int(successes) < 5


def test_col_40_a_dead_worker_is_not_replaced():
    script = """
wait(schedule("os._exit(1)"))
time.sleep(1)
print([stub.run("1").exception() is None for stub in pool.get_currently_active()])
"""
    with answer_of(script) as (alive, _):
        assert alive == "[False, True]"


def test_col_19_a_result_that_cannot_be_pickled_never_arrives():
    script = """
lost, _, later = schedule("time.sleep(0.5) or threading.Lock()", "1", "1")
print(later.result(), len(wait([lost], timeout=3).not_done))
"""
    with answer_of(script) as (line, _):
        assert line == "1 1"


def test_col_19_a_job_that_cannot_be_unpickled_ends_its_worker():
    script = """
class Unrebuildable:
    def __reduce__(self):
        return int, ("no number",)

stub = pool.get_currently_active()[0]
wait([stub.run(Unrebuildable())])
print(stub.run("1").exception() is None)
"""
    with answer_of(script) as (works, _):
        assert works == "False"


def test_col_28_jobs_wait_behind_a_stuck_one(tmp_path):
    script = """
# The second worker is held until all jobs are dealt, or it would take some of the first one's.
os.mkfifo(gate := GATE)
futures = schedule("time.sleep(600)", f"open({gate!r}).read()", *["1"] * 10)
open(gate, "w").close()
wait(futures[1::2])
print(len(wait(futures, timeout=3).not_done))
"""
    with answer_of(script.replace("GATE", repr(str(tmp_path / "gate")))) as (unfinished, _):
        assert unfinished == "6"


def test_col_31_a_busy_worker_outlives_its_parent():
    script = """
schedule("time.sleep(600)")
time.sleep(1)
print(pids[0])
"""
    with answer_of(script) as (pid, parent):
        os.kill(parent.pid, signal.SIGKILL)
        time.sleep(3)

        assert psutil.Process(int(pid)).status() == psutil.STATUS_SLEEPING
