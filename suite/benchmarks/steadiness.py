"""Whether each case has the same outcome in every run, whatever the order and the load.

python suite/benchmarks/steadiness.py [--runs 10] [--loops 2] [TARGET] [--mlconform-timeout=60]...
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
from pathlib import Path

ORDERS = {
    "-n 0": [],
    "-n 2": ["-n", "2"],
    "shuffled": ["--random-order-bucket=global", "--random-order-seed={run}"],
}


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def outcomes_of(arguments: list[str]) -> dict[str, tuple[str, str]]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="reference")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--loops", type=int, default=2, help="busy ones, beside every other run")
    options, for_pytest = parser.parse_known_args()
    os.environ["NO_GCE_CHECK"] = "true"
    runs = []
    for run, (order, words) in zip(range(options.runs), itertools.cycle(ORDERS.items())):
        arguments = [f"--mlconform-target={options.target}", *for_pytest]
        started = time.monotonic()
        with busy_loops(loops := options.loops * (run % 2)):
            runs.append(outcomes_of([*arguments, *(word.format(run=run) for word in words)]))
        seconds = time.monotonic() - started
        counts = dict(Counter(outcome for outcome, _ in runs[-1].values()))
        print(f"{order}, {loops} busy loops, {seconds:.0f} s: {counts}", flush=True)
    names, unsteady = sorted(set().union(*runs)), 0
    for name in names:
        seen = [run.get(name, ("absent", "")) for run in runs]
        if len(messages := dict(seen)) > 1:
            unsteady += 1
            print(
                f"{name}: {', '.join(outcome for outcome, _ in seen)}", *messages.values(), sep="\n"
            )
    print(f"{options.target}: {unsteady} of {len(names)} cases differ over {len(runs)} runs")
    sys.exit(unsteady > 0)


if __name__ == "__main__":
    main()
