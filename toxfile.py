"""Give tox an environment for each real target, and the pins in each target.toml."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from tox.config.loader.memory import MemoryLoader
from tox.plugin import impl
from tox.report import HandledError

SUITE = Path(__file__).with_name("suite")
sys.path.insert(0, str(SUITE))

from mlconform.core.errors import UsageError, unknown  # noqa: E402
from mlconform.core.targets import target_folders  # noqa: E402

UV_FOR_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
}


def _targets():
    try:
        return target_folders()
    except UsageError as error:
        raise HandledError(str(error)) from None


def _target_environments():
    """Each real target has one at its pins, and one on its framework's newest release."""
    real = [target for target in _targets().values() if target.is_real]
    pinned = {f"target-{target.name}": target for target in real}
    return pinned | {f"latest-{target.name}": target for target in real if target.tests.pins}


@impl
def tox_extend_envs():
    return _target_environments()


@impl
def tox_add_core_config(core_conf, state):
    for name, target in _target_environments().items():
        sections = dict.fromkeys([name.partition("-")[0], "target", "testenv"])
        loader = MemoryLoader(base=list(sections), with_targets=[target.name])
        state.conf.memory_seed_loaders[name].append(loader)
    _point_uv_at_pips_indexes()


def _point_uv_at_pips_indexes():
    """uv reads none of pip's settings, and a machine may reach only the mirror named there."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    settings = dict(line.split("=", 1) for line in lines)
    for key, variable in UV_FOR_PIP.items():
        for section in (":env:", "install", "global"):
            if urls := ast.literal_eval(settings.get(f"{section}.{key}", "''")).split():
                os.environ.setdefault(variable, ("," if key == "find-links" else " ").join(urls))
                # As pip does, take the best version that any index has.
                os.environ.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")


@impl
def tox_add_env_config(env_conf, state):
    env_conf.add_config("with_targets", list[str], [], "targets to install, at their pins")
    env_conf.add_config(
        "framework", str, "", "which of the tests it runs, and of the quick targets"
    )
    targets = list(_installed_in(env_conf))

    def offer(key, value):
        env_conf.add_config(key, str, lambda conf, name: value(), "a substitution for tox.ini")

    offer("uv", lambda: state.envs[env_conf.name].uv)
    offer("target", lambda: targets[0].name)
    offer("target_reproductions", lambda: " ".join(map(str, _reproductions(targets[0]))))
    offer("target_upgrade", lambda: _upgrade(env_conf["uv"], targets[0]))
    offer("target_run", lambda: " ".join(_run_arguments(targets[0])))
    offer("target_deps", lambda: "\n".join(dict.fromkeys(_resolved_requirements(targets))))
    offer("target_installs", lambda: "\n".join(_installs_without_deps(env_conf["uv"], targets)))
    for target in targets:
        env_conf["set_env"].update(target.tests.environment)


def _installed_in(env_conf):
    targets = _targets()
    for name in env_conf["with_targets"]:
        if name not in targets:
            raise HandledError(f"In `with_targets` of tox.ini: {unknown('target', name, targets)}")
        yield targets[name]
    for target in targets.values():
        parts = target.components.values()
        if any(part.quick and part.framework == env_conf["framework"] for part in parts):
            yield target


def _reproductions(target):
    """Relative, since the checkout's own path may have spaces."""
    paths = [target.reproductions] if any(target.reproductions.glob("test_*.py")) else []
    if sibling := target.tests.reproductions_from:
        paths += (_targets()[sibling].reproductions / f"test_{c}.py" for c in target.components)
    return [each.relative_to(SUITE.parent) for each in paths if each.exists()]


def _run_arguments(target):
    known = target.known_failures
    yield from (target.name, "--strict", "--device=cpu", f"--timeout={target.tests.timeout}")
    if known.exists():
        yield f"--known-failures={known.relative_to(SUITE.parent)}"


def _upgrade(uv, target):
    """Of the framework, and of other packages only as far as it needs them."""
    name, setup = next(iter(target.tests.versions)), target.tests
    options = ["--no-deps"] * (name in setup.no_deps)
    options += [f"--no-build-isolation-package={name}"] * (name in setup.no_build_isolation)
    return " ".join([f'"{uv}" pip install', *options, f"--upgrade-package={name}", name])


def _resolved_requirements(targets):
    for setup in (target.tests for target in targets):
        yield from (pin for pin in setup.pins if pin.partition("==")[0] not in setup.no_deps)
        yield from setup.also_install


def _installs_without_deps(uv, targets):
    for setup in (target.tests for target in targets if target.tests.no_deps):
        options = (f"--no-build-isolation-package={name}" for name in setup.no_build_isolation)
        pins = (f"{name}=={setup.versions[name]}" for name in setup.no_deps)
        yield " ".join([f'"{uv}" pip install --quiet --no-deps', *options, *pins])
