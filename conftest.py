"""Loads the plugin, and sorts the project's own tests by the framework that they need."""

import functools
import re

# A bare checkout has no entry point. Where there is one, it has this name and loads only once.
pytest_plugins = ["mlconform.plugin"]

FRAMEWORKS = ["torch", "tensorflow", "mindspore", "none"]
# Imports that tie a test file to one framework's environment.
IMPORTS = {name: name for name in FRAMEWORKS[:-1]} | {
    "mlconform.targets.reference.ema": "torch",
    "pydantic": "torch",
    "distributed": "none",
}


def pytest_addoption(parser):
    parser.addoption(
        "--framework",
        choices=FRAMEWORKS,
        help="run only those of the project's own tests that need this framework",
    )
    parser.addoption(
        "--real-target",
        metavar="NAME",
        help="in test_real_targets.py, run this target in place of the quick ones",
    )
    parser.addoption(
        "--other-backends",
        action="store_true",
        help="in test_reference_target.py, run the targets reference-* in place of reference",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "framework(name): the framework that this test needs")


@functools.cache
def _needed_to_import(path):
    """A file that needs no framework to be imported marks its tests with `framework`."""
    from mlconform.core.targets import shipped_targets  # after pytest has loaded the plugin

    if not path.match("tests/test_*.py"):
        return None
    for component, reference in shipped_targets()["reference"].items():
        is_its_test = path.match(f"reference_impl/tests/test_{component}_*.py")
        if is_its_test and reference.framework != "none":
            return reference.framework
    modules = re.findall(r"^(?:import|from) ([\w.]+)", path.read_text(encoding="utf-8"), re.M)
    return next((IMPORTS[module] for module in modules if module in IMPORTS), None)


def pytest_ignore_collect(collection_path, config):
    # Each needs its own framework. pytest still collects a folder that the command names.
    if collection_path.name == "reproductions":
        return True
    chosen = config.getoption("framework")
    return True if chosen and _needed_to_import(collection_path) not in (chosen, None) else None


def _needed_by(item):
    marker = item.get_closest_marker("framework")
    return _needed_to_import(item.path) or (marker.args[0] if marker else "none")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("framework"):
        config.hook.pytest_deselected(items=[item for item in items if _needed_by(item) != chosen])
        items[:] = [item for item in items if _needed_by(item) == chosen]
