"""Time rounds of the reference collector beside MLGO's worker pool and ProcessPoolExecutor.

All contenders take turns in one run, so that a change in the machine's load meets them alike.
The reference also samples, reads files, scores and serialises. The two pools only run the jobs.
"""

import argparse
import contextlib
import pickle
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait

import cloudpickle
from compiler_opt.distributed import buffered_scheduler, worker
from compiler_opt.distributed.local.local_worker_manager import LocalWorkerPoolManager

from mlconform_fixtures.corpora import write_corpus
from mlconform_reference.collector import Collector, Corpus, LocalBackend, Task, Trajectory

Durations = Sequence[float]
RunRound = Callable[[], object]

WORKLOADS: dict[str, Durations] = {
    "400 jobs of 5 ms": [0.005] * 400,
    "one of 0.5 s, then 200 of 5 ms": [0.5] + [0.005] * 200,
    "1,000 no-ops": [0] * 1000,
    "10,000 no-ops": [0] * 10_000,
}


def work(item: bytes) -> int:
    if seconds := float(item):
        time.sleep(seconds)
    return 1


def job(task: Task) -> dict[str, Trajectory]:
    # The heuristic is asked in the warm-up only.
    return {"main": Trajectory(1, [work(task.module.bitcode)] if task.policy else [])}


class Worker(worker.Worker):
    def work(self, item: bytes) -> int:
        return work(item)


@contextlib.contextmanager
def reference(items: list[bytes], workers: int) -> Iterator[RunRound]:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(write_corpus(folder, {f"{at:05}": item for at, item in enumerate(items)}))
        in_order = sorted(corpus.modules)
        backend = LocalBackend(workers)
        with Collector(corpus, job, backend=backend, sampler=lambda *_: in_order) as collector:
            yield lambda: collector.collect(b"policy")


@contextlib.contextmanager
def back_end(items: list[bytes], workers: int) -> Iterator[RunRound]:
    def run() -> None:
        backend.submit(pickle.dumps(None), items, timeout=60)
        left = len(items)
        while left:
            left -= len(backend.wait(60))

    with contextlib.closing(LocalBackend(workers)) as backend:
        backend.open(cloudpickle.dumps(lambda policy, item: work(item)))
        yield run


@contextlib.contextmanager
def mlgo(items: list[bytes], workers: int) -> Iterator[RunRound]:
    schedule = buffered_scheduler.schedule_on_worker_pool
    with LocalWorkerPoolManager(Worker, workers) as pool:
        yield lambda: wait(schedule(lambda stub, item: stub.work(item), items, pool)[1])


@contextlib.contextmanager
def process_pool(items: list[bytes], workers: int) -> Iterator[RunRound]:
    with ProcessPoolExecutor(workers) as pool:
        pool.submit(int).result()
        yield lambda: wait([pool.submit(work, item) for item in items])


# The pool that forks comes first, so that its workers hold no other contender's sockets.
CONTENDERS = {
    "ProcessPoolExecutor": process_pool,
    "MLGO's pool": mlgo,
    "reference": reference,
    "its back end alone": back_end,
}


def measure(durations: Durations, workers: int, rounds: int) -> dict[str, list[float]]:
    items = [str(seconds).encode() for seconds in durations]
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    shuffler = random.Random(0)
    with contextlib.ExitStack() as stack:
        runs = [
            (name, stack.enter_context(make(items, workers))) for name, make in CONTENDERS.items()
        ]
        for _ in range(1 + rounds):
            for name, run in shuffler.sample(runs, len(runs)):
                time.sleep(0.2)  # for what the last contender still does in the background
                started = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    for title, durations in WORKLOADS.items():
        ideal = max(*durations, sum(durations) / flags.workers)
        unit, scale = ("x ideal", 1 / ideal) if ideal else ("us a job", 1e6 / len(durations))
        seconds = measure(durations, flags.workers, flags.rounds)
        print(title)
        for name, times in seconds.items():
            ratios = [ours / each for ours, each in zip(seconds["reference"], times, strict=True)]
            print(
                f"  {name:20} {statistics.median(times) * scale:7.2f} {unit}; the reference takes "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of that"
            )


if __name__ == "__main__":
    main()
