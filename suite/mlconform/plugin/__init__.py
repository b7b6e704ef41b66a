"""The pytest plugin. It loads in every pytest run, and acts only on mlconform's own checks."""

import argparse
import sys

import pytest

from mlconform.earlier_reports import remove_earlier_reports
from mlconform.errors import UsageError
from mlconform.plugin import cases, findings
from mlconform.plugin.results import Results
from mlconform.plugin.selection import Selection
from mlconform.plugin.state import SETTINGS, WRONG_DEFAULTS, has_our_options, option_value
from mlconform.report.model import ExitStatus
from mlconform.report.terminal import printable
from mlconform.settings import OPTIONS, TARGET_HELP, Settings, parse_settings


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mlconform", "conformance checks")
    group.addoption("--mlconform-target", metavar="TARGET", help=TARGET_HELP)
    for name, arguments in OPTIONS.items():
        group.addoption(f"--mlconform-{name}", **arguments)
    group.addoption(
        "--mlconform-in-process",
        action="store_true",
        help="run checks in pytest's own process, unprotected from hangs and crashes "
        "(--pdb and --trace imply it)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before pytest can refuse an unknown option, or a conftest.py that does not import."""
    _remove_earlier_reports(early_config.known_args_namespace)


def _remove_earlier_reports(options: argparse.Namespace) -> None:
    given = {name: getattr(options, f"mlconform_{name}".replace("-", "_")) for name in OPTIONS}
    only_tells = options.help or options.version or options.collectonly
    if (options.mlconform_target or any(given.values())) and not only_tells:
        remove_earlier_reports(given.get)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Refuse a wrong call here, because pytest's own usage errors exit with 4."""
    _remove_earlier_reports(
        config.option
    )  # A conftest.py loads this plugin too late for the above.
    try:
        config.stash[SETTINGS] = parse_settings(lambda name: option_value(config, name))
    except UsageError as error:
        if not has_our_options(config):
            # It is in pyproject.toml, and must not stop a run of the project's own tests.
            config.stash[SETTINGS], config.stash[WRONG_DEFAULTS] = Settings(), error
            return None
        print(printable(f"mlconform: {error}"), file=sys.stderr)
        return ExitStatus.NO_ANSWER.value
    return None


def pytest_configure(config: pytest.Config) -> None:
    for plugin in (cases, findings, Selection(), Results(config)):
        config.pluginmanager.register(plugin)
