"""Loads the plugin, and sorts the project's own tests by the framework that they need."""

# A bare checkout has no entry point. Where there is one, it has this name and loads only once.
pytest_plugins = ["mlconform.plugin"]

# These import their framework. Any other test needs none, unless it is marked `framework`.
FILES = {
    "torch": [
        "tests/test_config_layers.py",  # pydantic, which the core lacks
        "tests/test_ema_*.py",
        "reference_impl/tests/test_exporter_*.py",
        *(f"findings/test_{name}*.py" for name in ("diffusers", "easycv", "lightning", "mmengine")),
        *(f"findings/test_{name}*.py" for name in ("timm", "torch")),
    ],
    "tensorflow": [
        "reference_impl/tests/test_trainer_*.py",
        "tests/test_video_fixtures.py",
        *(f"findings/test_{name}*.py" for name in ("keras", "mlgo", "model_garden")),
    ],
    "mindspore": ["findings/test_mindspore*.py"],
    "none": ["tests/test_collector_workers.py"],  # Dask, which only the core has
}


def pytest_addoption(parser):
    parser.addoption(
        "--framework",
        choices=list(FILES),
        help="run only those of the project's own tests that need this framework",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "framework(name): the framework that this test needs")


def _imported_by(path):
    return next((name for name, patterns in FILES.items() if any(map(path.match, patterns))), None)


def pytest_ignore_collect(collection_path, config):
    chosen = config.getoption("framework")
    return True if chosen and _imported_by(collection_path) not in (chosen, None) else None


def _needed_by(item):
    marker = item.get_closest_marker("framework")
    return _imported_by(item.path) or (marker.args[0] if marker else "none")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("framework"):
        config.hook.pytest_deselected(items=[item for item in items if _needed_by(item) != chosen])
        items[:] = [item for item in items if _needed_by(item) == chosen]
