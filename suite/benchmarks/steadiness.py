"""Whether each case has the same outcome in every run, whatever the order and the load.

python suite/benchmarks/steadiness.py [--runs 10] [--at-once 1] [TARGET] [--mlconform-timeout=60]...
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ORDERS = {
    "-n 0": [],
    "-n 2": ["-n", "2"],
    "shuffled": ["--random-order-bucket=global", "--random-order-seed={run}"],
}
Outcomes = dict[str, tuple[str, str]]


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def outcomes_of(arguments: list[str]) -> Outcomes:
    """With their messages, by case."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "pytest", "--pyargs", "mlconform.contracts", *arguments]
        command += ["-p", "no:cacheprovider", f"--mlconform-json={report}"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if not report.exists():
            sys.exit(run.stdout + run.stderr)
        results = json.loads(report.read_text())["results"]
    return {
        f"{result['requirement']} {case['name']} on {result['device']}": (
            case["outcome"],
            case["message"],
        )
        for result in results
        for case in result["cases"]
    }


def one_run(number: int, arguments: list[str]) -> tuple[str, Outcomes]:
    order, started = list(ORDERS)[number % len(ORDERS)], time.monotonic()
    outcomes = outcomes_of([*arguments, *(word.format(run=number) for word in ORDERS[order])])
    counts = dict(Counter(outcome for outcome, _ in outcomes.values()))
    return f"{order}, {time.monotonic() - started:.0f} s: {counts}", outcomes


def all_runs(options: argparse.Namespace, arguments: list[str]) -> Iterator[Outcomes]:
    for loops, first in ((options.loops, 1), (0, 0)):
        with busy_loops(loops), ThreadPoolExecutor(options.at_once) as pool:
            numbers = range(first, options.runs, 2)
            for summary, outcomes in pool.map(one_run, numbers, itertools.repeat(arguments)):
                print(f"{loops} busy loops, {summary}", flush=True)
                yield outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="reference")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--loops", type=int, default=2, help="busy ones, beside half of the runs")
    parser.add_argument("--at-once", type=int, default=1, help="runs at a time, in one folder")
    options, for_pytest = parser.parse_known_args()
    if options.runs < 2:
        parser.error("it takes two runs to compare")
    os.environ["NO_GCE_CHECK"] = "true"
    runs = all_runs(options, [f"--mlconform-target={options.target}", *for_pytest])
    first, unsteady = next(runs), set()
    for run in runs:
        for name in sorted(first.keys() | run.keys()):
            before, now = (each.get(name, ("absent", "")) for each in (first, run))
            if before[0] != now[0]:
                unsteady.add(name)
                print(f"{name}: {before[0]}, now {now[0]}", before[1], now[1], sep="\n", flush=True)
    print(f"{options.target}: {len(unsteady)} of {len(first)} cases differ in {options.runs} runs")
    sys.exit(bool(unsteady))


if __name__ == "__main__":
    main()
