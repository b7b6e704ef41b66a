"""How long a run of the suite takes, as a multiple of importing its frameworks.

python suite/benchmarks/suite_speed.py [TARGET]...

Without a target: torch-swa and reference.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time

import psutil

# The target, its imports, and how many runs.
WORKLOADS = {
    "torch-swa": ("torch", 5),
    "reference": ("tensorflow, torch, torchvision", 1),
    "reference --component=distributed": ("torch", 1),
    "lightning": ("lightning", 1),
    "keras": ("keras", 1),
    "mlgo": ("tensorflow", 1),
    "mindspore": ("mindspore", 1),
}
IMPORTS_PER_RUN = 3


def measure(*arguments: str, statuses: tuple[int, ...] = (0,)) -> tuple[float, int]:
    """The seconds, and the most memory that one process had when it was looked at."""
    started, most = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([sys.executable, *arguments], **quiet)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            most = max(most, *(each.memory_info().rss for each in family))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    if process.returncode not in statuses:
        sys.exit(f"{' '.join(arguments)} ended with status {process.returncode}.")
    return time.perf_counter() - started, most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", default=["torch-swa", "reference"])
    os.environ["NO_GCE_CHECK"] = "true"
    # An installed package is compiled once, and not in every process.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for target in parser.parse_args().targets:
        if target not in WORKLOADS:
            parser.error(f"choose from {', '.join(WORKLOADS)}")
        modules, rounds = WORKLOADS[target]
        measure("-c", f"import {modules}")  # Warms the disk's cache.
        imports, runs, statuses = [], [], (0,) if target.startswith("reference") else (0, 1)
        for _ in range(rounds):
            imports += [measure("-c", f"import {modules}")[0] for _ in range(IMPORTS_PER_RUN)]
            runs.append(measure("-m", "mlconform", "run", *target.split(), statuses=statuses))
        unit, seconds = statistics.median(imports), statistics.median(run[0] for run in runs)
        print(
            f"{target}: {seconds:.1f} s, {seconds / unit:.1f} times `import {modules}` "
            f"({unit:.2f} s); at most {max(run[1] for run in runs) / 1e9:.2f} GB in one process"
        )


if __name__ == "__main__":
    main()
