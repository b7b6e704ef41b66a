"""Run each row's target on its bad release and on its fixed one, and record what is caught."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mlconform.core.output_files import replace_file
from mlconform.core.targets import target_folders
from mlconform.report.json_view import read_json
from mlconform.report.model import Report
from replay.environments import Environments, NotInstalled
from replay.rows import RESULTS, Row, catches, read_rows


def report_of(row: Row, release: str, environments: Environments, folder: Path) -> Report:
    setup, name = target_folders()[row.target].tests, re.sub(r"\W+", "-", row.report)
    path = folder / f"{name}-{release}.json"
    path.unlink(missing_ok=True)
    command = [environments.python(row, release), "-m", "mlconform", "run", row.target]
    command += [f"--requirement={each}" for each in row.requirements]
    command += ["--device=cpu", f"--timeout={setup.timeout}", f"--json={path}"]
    variables = os.environ | setup.environment | {"NO_GCE_CHECK": "true"}
    run = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=folder)
    if not path.exists():
        raise NotInstalled(f"{release} does not start: {run.stderr.strip().splitlines()[-1]}")
    report = read_json(str(path))
    if (found := report.environment.packages[row.package] or "").partition("+")[0] != release:
        raise NotInstalled(f"{row.package} {found} ran in the place of {release}.")
    return report


def replay(row: Row, environments: Environments, folder: Path) -> dict[str, Any]:
    try:
        with ThreadPoolExecutor(2) as pool:
            releases = row.bad, row.fixed
            bad, fixed = pool.map(lambda each: report_of(row, each, environments, folder), releases)
    except NotInstalled as error:
        return {"outcome": "not installed", "reason": str(error)}
    cases = catches(row, bad, fixed)
    for name, message in cases.items():
        print(f"  {name}: {message}")
    return {"outcome": "caught" if cases else "missed", "cases": list(cases)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="replay", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose report has one of these")
    parser.add_argument("--folder", type=Path, required=True, help="for environments and reports")
    options, rows = parser.parse_args(), read_rows()
    chosen = [row for row in rows if any(word in row.report for word in options.words or [""])]
    if not chosen:
        parser.error(f"no row's report has {' or '.join(options.words)}")
    (folder := options.folder.resolve() / "reports").mkdir(parents=True, exist_ok=True)
    environments, lost = Environments(folder.parent), []
    results = json.loads(RESULTS.read_text())
    for row in chosen:
        print(f"{row.report}, {row.bad} and {row.fixed}", flush=True)
        result = replay(row, environments, folder)
        print(f"  {result['outcome']}. {result.get('reason', '')}", flush=True)
        if results.get(row.report, {}).get("cases") and not result.get("cases"):
            lost.append(row.report)
        results[row.report] = result
        results = {each.report: results[each.report] for each in rows if each.report in results}
        replace_file(RESULTS, json.dumps(results, indent=2) + "\n")
    caught = sum(results[row.report]["outcome"] == "caught" for row in chosen)
    print(f"Caught {caught} of {len(chosen)}. The reports are in {folder}.")
    if lost:
        sys.exit(f"No longer caught: {', '.join(lost)}")


main()
