"""What an audit costs, beside plain runs of the same script."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# It notes its times and its memory beside itself, in the folder that the audit may write to.
SCRIPT = """
import json, os, resource, sys, time
import torch, torchvision

out, kind, steps, log = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
torch.manual_seed(0)
model = torchvision.models.resnet18() if kind == "resnet" else torch.nn.Linear(8, 1000)
inputs = torch.randn(32, 3, 64, 64) if kind == "resnet" else torch.randn(32, 8)
optimizer, first = torch.optim.SGD(model.parameters(), 0.01, 0.9), 0
if os.path.exists(path := f"{out}/last.pt"):
    weights, state, first = torch.load(path)
    model.load_state_dict(weights), optimizer.load_state_dict(state)
for step in range(first + 1, steps + 1):
    began = time.perf_counter()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), torch.arange(32)).backward()
    optimizer.step()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open(log, "a") as file:
        print(json.dumps([time.perf_counter() - began, memory]), file=file)
    if step % (steps // 3) == 0:
        torch.save([model.state_dict(), optimizer.state_dict(), step], f"{out}/draft")
        os.replace(f"{out}/draft", path)
"""


def run(kind: str, steps: int, audit: list[str] | None) -> tuple[float, list[list[float]]]:
    """Its seconds, and the seconds and the most memory so far of each update."""
    with tempfile.TemporaryDirectory() as name:
        script, log = Path(name, "train.py"), Path(name, "log")
        script.write_text(SCRIPT)
        log.touch()
        command = [
            sys.executable,
            script,
            name if audit is None else "{out}",
            kind,
            str(steps),
            log,
        ]
        if audit is not None:
            options = [f"--steps={steps}", f"--writable={log}", *audit]
            command = [sys.executable, "-m", "mlconform", "audit", *options, "--", *command]
        began = time.perf_counter()
        subprocess.run(command, cwd=name, check=True, capture_output=True)
        return time.perf_counter() - began, list(map(json.loads, log.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    options, one_run = parser.parse_args(), ["--requirement=RUN-03"]
    _, updates = run("linear", 6000, one_run)  # It warms the caches too.
    print(f"Memory after 600 and 6000 updates: {updates[599][1]} and {updates[-1][1]} kB")
    rounds = [
        [run("resnet", options.steps, audit) for audit in (None, one_run)]
        for _ in range(options.rounds)
    ]
    plain, observed = (
        statistics.median(seconds for _, updates in runs for seconds, _ in updates[1:])
        for runs in zip(*rounds, strict=True)
    )
    print(f"An update: {plain:.3f} s, and {observed / plain:.2f} times that under the observer")
    alone, once = (
        statistics.median(each for each, _ in runs) for runs in zip(*rounds, strict=True)
    )
    print(f"A run: {alone:.1f} s, and {once / alone:.2f} times that as an audit of one run")
    print(f"A whole audit: {run('resnet', options.steps, [])[0] / alone:.2f} times a run")


if __name__ == "__main__":
    main()
