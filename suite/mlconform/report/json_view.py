"""The report as a JSON file."""

import dataclasses
import json
import os
from pathlib import Path

from mlconform.report.model import Report

FORMAT = 1
SCHEMA_FILE = Path(__file__).with_name("schema.json")


def write_json(report: Report, path: Path) -> None:
    """Replace `path` in one step, so that an earlier report survives a failed write."""
    document = {"format": FORMAT, **dataclasses.asdict(report), "exit_status": report.exit_status}
    partial = path.with_name(f".mlconform-{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(document, indent=2) + "\n", encoding="ascii")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
