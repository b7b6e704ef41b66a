"""Expand each check into one pytest item per case and device."""

import pytest

from mlconform.adapter import DEVICES
from mlconform.checking.declare import check_of
from mlconform.outcome import CaseKey

_KEY_ARGUMENT = "mlconform_case"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    check = check_of(metafunc.function)
    if check is None:
        return
    # Registered this late so that a project's own `gpu` marker is its own in its own runs.
    registered = {line.partition(":")[0] for line in metafunc.config.getini("markers")}
    for device in DEVICES:
        if device not in registered:
            metafunc.config.addinivalue_line("markers", f"{device}: runs on a {device.upper()}")

    names = list(check.cases[0].arguments)
    parameters = []
    for case in check.cases:
        for device in DEVICES if check.per_device else DEVICES[:1]:
            key = CaseKey(check.requirement.id, case.name, device)
            values = [case.arguments[name] for name in names]
            marker = getattr(pytest.mark, device)
            parameters.append(pytest.param(key, *values, id="-".join(key), marks=marker))
    metafunc.fixturenames.append(_KEY_ARGUMENT)
    metafunc.parametrize([_KEY_ARGUMENT, *names], parameters)


def key_of(item: pytest.Item) -> CaseKey | None:
    """None for anybody else's test."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    key = parameters.get(_KEY_ARGUMENT)
    return key if isinstance(key, CaseKey) else None
