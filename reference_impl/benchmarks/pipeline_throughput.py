"""Time the reference pipeline beside its peers, and watch its memory as the rows grow.

A whole epoch runs from building the pipeline to the end of its workers; "running" is from its first
batch to its last. The contenders take turns in a shuffled order, so that a change in the machine's
load meets them alike.
"""

import argparse
import functools
import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import mlconform_reference.pipeline as reference

BATCH = 32
WORKERS = 2
MAP_SECONDS = 0.002
Array = NDArray[Any]
Operation = Callable[[Array], Array]
Batches = Iterator[Array]
Epoch = Callable[[int], Batches]
"""One epoch over so many rows."""


def numbers(rows: int) -> Iterator[tuple[Array]]:
    return ((np.array(number),) for number in range(rows))


class Policy:
    def __init__(self) -> None:
        self.loss = 0

    def apply(self, value: Array) -> Array:
        return value

    def update(self, data: dict[str, int]) -> None:
        self.loss = data["loss"]


def gated(ds: Any, rows: int) -> Batches:
    policy = Policy()
    dataset = ds.GeneratorDataset(lambda: numbers(rows), ["x"])
    dataset = dataset.sync_wait("policy", callback=policy.update)
    dataset = dataset.map(policy.apply, ["x"], num_parallel_workers=1).batch(BATCH)
    for batch in dataset.create_dict_iterator(num_epochs=1, output_numpy=True):
        yield batch["x"]
        dataset.sync_update("policy", data={"loss": 1})


def plain_loop(rows: int) -> Batches:
    policy = Policy()
    values = (policy.apply(value) for (value,) in numbers(rows))
    while group := list(itertools.islice(values, BATCH)):
        yield np.array(group)
        policy.update({"loss": 1})


def compute(value: Array) -> Array:
    """Counts this thread's own time, so that waiting for the GIL does not shorten the work."""
    end = time.thread_time() + MAP_SECONDS
    while time.thread_time() < end:
        sum(range(500))
    return value


def wait(value: Array) -> Array:
    time.sleep(MAP_SECONDS)
    return value


def mapped(ds: Any, operation: Operation, processes: bool, rows: int) -> Batches:
    dataset = ds.GeneratorDataset(lambda: numbers(rows), ["x"]).map(
        operation, ["x"], num_parallel_workers=WORKERS, python_multiprocessing=processes
    )
    batches = dataset.batch(BATCH).create_dict_iterator(num_epochs=1, output_numpy=True)
    return (batch["x"] for batch in batches)


def tf_data(operation: Operation, rows: int) -> Batches:
    import tensorflow as tf

    # TensorFlow marks the function that it is given, and our workers would import it for that.
    own = functools.partial(operation)
    dataset = tf.data.Dataset.range(rows).map(
        lambda x: tf.numpy_function(own, [x], tf.int64), num_parallel_calls=WORKERS
    )
    return dataset.batch(BATCH).prefetch(8).as_numpy_iterator()


class MappedRange:
    def __init__(self, operation: Operation, rows: int) -> None:
        self.operation, self.rows = operation, rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, number: int) -> Array:
        return self.operation(np.array(number))


def data_loader(operation: Operation, rows: int) -> Batches:
    from torch.utils.data import DataLoader

    dataset: Any = MappedRange(operation, rows)
    return (batch.numpy() for batch in DataLoader(dataset, BATCH, num_workers=WORKERS))


class Timing(NamedTuple):
    whole: float
    running: float
    """Both in rows per second."""
    seconds_to_start: float


def timed(epoch: Epoch, rows: int) -> Timing:
    start, total, arrivals = time.perf_counter(), 0, []
    for batch in epoch(rows):
        total += int(batch.sum())
        arrivals.append(time.perf_counter())
    whole = time.perf_counter() - start
    assert total == rows * (rows - 1) // 2, "rows were lost"
    # From the second batch: a DataLoader's two workers deliver their first ones together.
    running = (rows - WORKERS * BATCH) / (arrivals[-1] - arrivals[WORKERS - 1])
    return Timing(rows / whole, running, arrivals[0] - start)


def medians(epochs: dict[str, Epoch], rows: int, rounds: int) -> dict[str, Timing]:
    timings: dict[str, list[Timing]] = {name: [] for name in epochs}
    shuffler = random.Random(0)
    for epoch in epochs.values():
        timed(epoch, 4 * BATCH)  # Past the imports.
    for _ in range(rounds):
        for name, epoch in shuffler.sample(list(epochs.items()), len(epochs)):
            timings[name].append(timed(epoch, rows))
    return {
        name: Timing(*map(statistics.median, zip(*each, strict=True)))
        for name, each in timings.items()
    }


def compare(title: str, epochs: dict[str, Epoch], rows: int, rounds: int, target: float) -> None:
    timings = medians(epochs, rows, rounds)
    print(f"\n{f'{title}, {rows} rows':<44}{'whole, rows/s':>15}{'running':>10}{'start, s':>10}")
    for name, (whole, running, start) in timings.items():
        print(f"{name:<44}{whole:>15.0f}{running:>10.0f}{start:>10.2f}")
    for measure in ("whole", "running"):
        rates = {name: getattr(timing, measure) for name, timing in timings.items()}
        ours = max(rate for name, rate in rates.items() if name.startswith("reference"))
        peer = max(
            (n for n in rates if not n.startswith(("reference", "plain"))), key=rates.__getitem__
        )
        ratio = ours / rates[peer]
        verdict = "met" if ratio >= target else "MISSED"
        print(f"{measure}: {ratio:.3f} times {peer}; the target is {target:g}, {verdict}")


def speed(rounds: int) -> None:
    import mindspore.dataset as mindspore

    both = {"reference": reference, "mindspore": mindspore}
    epochs: dict[str, Epoch] = {name: functools.partial(gated, ds) for name, ds in both.items()}
    compare("A gate and a trivial map", epochs | {"plain loop": plain_loop}, 50_000, rounds, 15)
    for title, operation in (("computes", compute), ("waits", wait)):
        epochs = {
            f"{name}, {kind}": functools.partial(mapped, ds, operation, kind == "processes")
            for name, ds in both.items()
            for kind in ("threads", "processes")
        }
        epochs["tf.data"] = functools.partial(tf_data, operation)
        epochs["DataLoader"] = functools.partial(data_loader, operation)
        compare(f"A map that {title} for 2 ms", epochs, 4096, rounds, 1)


def peak_megabytes(rows: int) -> float:
    """Of a shuffle, a gate, a map on two threads and a batch, in this process."""
    policy = Policy()
    dataset = reference.GeneratorDataset(lambda: numbers(rows), ["x"]).shuffle(1000)
    dataset = dataset.sync_wait("policy", callback=policy.update)
    dataset = dataset.map(policy.apply, num_parallel_workers=WORKERS).batch(BATCH)
    for _ in dataset:
        dataset.sync_update("policy", data={"loss": 0})
    status = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def memory() -> None:
    print(f"\n{'Peak memory of a fresh process':<44}{'MB':>10}")
    for rows in (100_000, 1_000_000):
        peak = subprocess.check_output([sys.executable, __file__, "--peak-of", str(rows)])
        print(f"{f'{rows} rows':<44}{float(peak):>10.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peak-of", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_of:
        print(peak_megabytes(options.peak_of))
        return
    os.environ.setdefault("NO_GCE_CHECK", "true")
    memory()
    speed(options.rounds)


if __name__ == "__main__":
    main()
