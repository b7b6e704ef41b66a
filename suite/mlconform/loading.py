"""From the name of a target to its adapters."""

import difflib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from mlconform.adapter import DEVICES, Adapter, require_methods
from mlconform.checking.forks import ending_forked_children
from mlconform.checking.traces import describe_exception, missing_package
from mlconform.errors import ProtocolError, UsageError, unknown
from mlconform.spec import specs

IMPORT_SECONDS = 300.0
"""Added to the time limit while a framework is imported, which a cold disk makes slow."""

_SHIPPED_FILE = Path(__file__).parent / "targets" / "shipped.toml"


@dataclass(frozen=True)
class Shipped:
    """One of our adapters, described so that it can be listed without importing it."""

    adapter: str
    modules: list[str]
    install: str

    def missing(self) -> list[str]:
        return [name for name in self.modules if importlib.util.find_spec(name) is None]


@functools.cache
def shipped_targets() -> Mapping[str, Mapping[str, Shipped]]:
    """Target name to component to adapter."""
    document = tomllib.loads(_SHIPPED_FILE.read_text(encoding="utf-8"))
    return {
        target: {component: Shipped(**entry) for component, entry in components.items()}
        for target, components in document.items()
    }


def installed_targets() -> Mapping[str, importlib.metadata.EntryPoint]:
    """Targets that other packages register. A shipped name cannot be taken over."""
    points = importlib.metadata.entry_points(group="mlconform.targets")
    return {point.name: point for point in points if point.name not in shipped_targets()}


def check_target_name(target: str) -> None:
    """Raise for what is wrong with `target` that shows without importing it."""
    if target in shipped_targets() or target in installed_targets():
        return
    source, _, attribute = target.rpartition(":")
    if not source or not attribute:
        forms = "For your own adapter, write module:attribute or path/to/file.py:attribute."
        if target.removesuffix(":").endswith(".py"):
            raise UsageError(f"The target {target!r} names no attribute. {forms}")
        names = [*shipped_targets(), *installed_targets()]
        raise UsageError(f"{unknown('target', target, names)} {forms}")
    if source.endswith(".py") and not os.path.isfile(source):  # noqa: PTH113 (a long name)
        raise UsageError(f"There is no file {source!r}. Give the path of the adapter's file.")


def load_adapters(target: str, components: Collection[str]) -> dict[str, Adapter]:
    """Import those of the target's adapters that are for `components`, and check their form."""
    if target in shipped_targets():
        references = list(_runnable_shipped(target, components))
    elif point := installed_targets().get(target):
        references = [f"{point.module}:{point.attr}"]
    else:
        references = [target]
        sys.path.append(str(Path.cwd()))
    adapters: dict[str, Adapter] = {}
    with _explaining(target):
        for adapter in (adapter for name in references for adapter in _adapters_at(name)):
            _check_declarations(adapter)
            if adapters.setdefault(adapter.component, adapter) is not adapter:
                raise ProtocolError(
                    f"It has two adapters for {adapter.component}. Give each a target of its own."
                )
    return {name: adapter for name, adapter in adapters.items() if name in components}


def _runnable_shipped(target: str, components: Collection[str]) -> Iterator[str]:
    for component, shipped in shipped_targets()[target].items():
        if component not in components:
            continue
        if missing := shipped.missing():
            ready = [name for name, each in shipped_targets()[target].items() if not each.missing()]
            options = "".join(f" --component {name}" for name in ready)
            raise UsageError(
                f"The {component} adapter of {target!r} needs {', '.join(missing)}, which this "
                f"Python does not have. Install it with: {shipped.install}"
                + (options and f"\nOr leave it out with:{options}")
            )
        yield shipped.adapter


@contextmanager
def _explaining(target: str) -> Iterator[None]:
    try:
        with ending_forked_children():
            yield
    except ProtocolError as error:
        raise UsageError(f"The target {target!r} cannot be used. {error}") from None
    except (Exception, SystemExit) as error:
        if package := missing_package(error):
            raise UsageError(
                f"The target {target!r} needs the module {package!r}, which this Python does not "
                "have. Check the name, or install the package that provides it."
            ) from None
        raise UsageError(
            f"The target {target!r} does not import. Fix this and run again:\n"
            f"{describe_exception(error)}"
        ) from None


def _adapters_at(reference: str) -> Iterator[Adapter]:
    source, _, attribute = reference.rpartition(":")
    is_file = source.endswith(".py")
    module = _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    if not hasattr(module, attribute):
        adapters = [name for name, value in vars(module).items() if _is_adapter(value)]
        raise ProtocolError(unknown("attribute", attribute, adapters))
    value = getattr(module, attribute)
    for entry in value if isinstance(value, list | tuple) else [value]:
        if not _is_adapter(entry):
            raise ProtocolError(
                f"{attribute} is not an adapter. Subclass a contract's adapter class "
                f"(from mlconform.contracts.{' or .'.join(specs())}), and name that class, "
                "an instance of it, or a list of them."
            )
        yield entry() if isinstance(entry, type) else entry


def _is_adapter(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, Adapter) and getattr(kind, "component", None) in specs()


def _import_file(path: Path) -> ModuleType:
    # Last on the path, so that an adapter in timm.py can import the real timm.
    sys.path.append(str(path.parent))
    # Under its own name where that is free, because spawned workers import it by name.
    found = importlib.util.find_spec(path.stem) if "." not in path.stem else None
    if found and found.origin == str(path):
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location("mlconform_target_file", path)
    if spec is None or spec.loader is None:
        raise ProtocolError(f"{path} is not a Python source file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_declarations(adapter: Adapter) -> None:
    for name in ("capabilities", "devices", "packages"):
        value = getattr(adapter, name)
        is_collection = isinstance(value, Collection) and not isinstance(value, str)
        if not is_collection or not all(isinstance(entry, str) and entry for entry in value):
            raise ProtocolError(f"Its `{name}` is {value!r}. Make it a tuple of names.")
    for kind, declared, choices in (
        ("capability", adapter.capabilities, specs()[adapter.component].capabilities),
        ("device", adapter.devices, DEVICES),
    ):
        for name in declared:
            if name not in choices:
                raise ProtocolError(unknown(kind, name, choices))
    _refuse_misspellings(adapter)
    require_methods(adapter, adapter.capabilities)


def _refuse_misspellings(adapter: Adapter) -> None:
    """The default would stay in force, and the framework be blamed for differing from it."""
    classes = type(adapter).__mro__
    ours = {name for kind in classes if _is_base(kind) for name in vars(kind)}
    theirs = {name for kind in classes if not _is_base(kind) for name in vars(kind)}
    left = sorted(ours - theirs - vars(adapter).keys())
    for name in sorted(theirs - ours):
        # A slip of one letter in `conventions` is that near, and `device` to `devices` is not.
        near = difflib.get_close_matches(name, left, n=1, cutoff=0.93)
        if near and not name.startswith("_"):
            raise ProtocolError(f"It defines `{name}`. Did you mean `{near[0]}`? Rename it.")


def _is_base(kind: type) -> bool:
    return kind.__module__.startswith(("mlconform.adapter", "mlconform.contracts."))
