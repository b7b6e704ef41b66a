"""Start pytest on the contracts, free of the settings and plugins of the user's project."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from mlconform.spec import CONTRACTS_FOLDER

_INI_FILE = Path(__file__).with_name("own_pytest.ini")


def run_own_pytest(arguments: Sequence[str], plugins: Sequence[object]) -> int:
    """Changes this process's environment, which xdist's workers inherit."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    own = [f"--{option}={CONTRACTS_FOLDER}" for option in ("rootdir", "confcutdir")]
    return int(pytest.main(["-c", str(_INI_FILE), *own, *arguments], plugins=list(plugins)))
