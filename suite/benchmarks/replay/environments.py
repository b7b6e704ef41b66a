"""An environment for each release, over a shared one that holds the suite and torch or TensorFlow.

Compiling those anew for each release would take longer than its checks.
"""

import re
import subprocess
import sys
import threading
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from replay.rows import Row

CHECKOUT = Path(__file__).parents[3]
_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


class NotInstalled(Exception):
    pass


def _uv(*words: object) -> str:
    run = subprocess.run(["uv", "--quiet", *map(str, words)], capture_output=True, text=True)
    if run.returncode:
        raise NotInstalled(" ".join(run.stderr.split()))
    return run.stdout


def _name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


class Environments:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._ready: set[Path] = set()

    def python(self, row: Row, release: str) -> Path:
        """The row's other packages are at the newest versions of its day."""
        own = [f"{row.package}=={release}", *row.also]
        with self._lock:
            base = self._install(["base", *row.base], *row.base, "--editable", CHECKOUT)
            frozen = _uv("pip", "freeze", "--exclude-editable", "--python", base).split()
            shared = self._folder / "shared.txt"
            shared.write_text("\n".join({*map(_name, frozen)} - {*map(_name, own)}))
            options = "--excludes", shared, "--exclude-newer", row.as_of
            folder = self._install([*own, str(row.as_of), *row.base], *own, *options)
            link = f"import site; site.addsitedir({str(base / _PACKAGES)!r})\n"
            (folder / _PACKAGES / "base.pth").write_text(link)
        return folder / "bin/python"

    def _install(self, names: list[str], *arguments: object) -> Path:
        folder = self._folder / re.sub(r"[^\w.]+", "-", " ".join(names))
        if folder not in self._ready:
            _uv("venv", "--allow-existing", "--python", sys.executable, folder)
            _uv("pip", "install", "--python", folder, *arguments)
            self._ready.add(folder)
        return folder
