"""Where a run may write, and the environment that keeps it there."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlconform.checking import Unanswered

# Scripts add to these beside themselves. A run gets its own folders, with links to the files.
_LOG_FOLDERS = {
    *("runs", "lightning_logs", "logs", "log", "tb_logs", "tensorboard", "outputs", "multirun"),
    *("wandb", "mlruns", "swanlog", "dvclive", ".neptune", ".cometml-runs"),
}
_MOST_LOG_DEPTH = 3
_LEVELS_ABOVE = 2
"""So that a path such as ../data leads where it should."""
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
)
_DEVICES = (
    *("null", "zero", "full", "tty", "ptmx", "pts", "shm"),
    *("nvidia*", "dri", "kfd", "dxg", "accel*", "infiniband"),
)
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "CLEARML_OFFLINE_MODE": "1",
}


def scripts_in(words: Sequence[str], folder: Path) -> dict[str, Path]:
    """The words that name a Python file in the folder, each with its path from there."""
    paths = {word: Path(os.path.normpath(folder / word)) for word in words if word.endswith(".py")}
    inside = {word: path for word, path in paths.items() if path.is_relative_to(folder)}
    return {word: path.relative_to(folder) for word, path in inside.items() if path.is_file()}


def stand_in(folder: Path, scripts: Iterable[Path], parent: Path) -> Path:
    """A working directory in `parent` that looks like `folder`, and takes new files itself.

    So do the folders of the scripts. Those are copies, since a script may resolve its own path.
    """
    top = [folder, *folder.parents[:_LEVELS_ABOVE]][-1]
    copied = {folder / script for script in scripts}
    beside = {folder, *(script.parent for script in copied)}
    opened = {above for each in beside for above in (each, *each.parents)}

    def mirror(entry: Path, place: Path, log_depth: int) -> None:
        if entry in copied:
            shutil.copy(entry, place)
        elif entry in opened or (log_depth > 0 and entry.is_dir()):
            place.mkdir()
            for inner in entry.iterdir() if os.access(entry, os.R_OK) else ():
                has_logs = entry in beside and inner.name in _LOG_FOLDERS
                mirror(inner, place / inner.name, _MOST_LOG_DEPTH if has_logs else log_depth - 1)
            for inner in (each for each in opened if each.parent == entry != each):
                if not (place / inner.name).exists():  # Its parent cannot be listed.
                    mirror(inner, place / inner.name, 0)
        else:
            place.symlink_to(entry)

    mirror(top, parent, 0)
    return parent / folder.relative_to(top)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def usual_places(folder: Path) -> Iterator[Path]:
    """Caches and devices. A cache that holds the user's project or home is not one of them."""
    if folder.is_relative_to("/dev/shm"):
        raise Unanswered(
            "Move the project out of /dev/shm, in which any script must be free to write."
        )
    named = [Path(value) for name in _CACHE_VARIABLES if (value := os.environ.get(name))]
    named += [Path(value, "hub") for value in filter(None, [os.environ.get("TORCH_HOME")])]
    for cache in (
        each.expanduser().resolve() for each in (_cache(), _cache() / "mlconform", *named)
    ):
        if not any(own.is_relative_to(cache) for own in (folder, Path.home())):
            with contextlib.suppress(OSError):  # The kernel can allow only what exists.
                cache.mkdir(parents=True, exist_ok=True)
            yield cache
    yield from (path for pattern in _DEVICES for path in Path("/dev").glob(pattern))
    yield Path("/proc")  # CUDA names its threads there.


def variables(temporary: Path) -> dict[str, str]:
    defaults = _TRACKERS_OFF | {
        # It may not write to __pycache__, and would otherwise compile its libraries in each run.
        "PYTHONPYCACHEPREFIX": str(_cache() / "mlconform/bytecode"),
        "MPLCONFIGDIR": str(_cache() / "mlconform/matplotlib"),
        "TRITON_CACHE_DIR": str(_cache() / "mlconform/triton"),
        "CUDA_CACHE_PATH": str(_cache() / "mlconform/cuda"),
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "TMPDIR": str(temporary),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
    }
