"""From the name of a target to its adapters."""

import difflib
import importlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from mlconform.checking.forked_children import ending_forked_children
from mlconform.checking.tracebacks import describe_exception, missing_package
from mlconform.core.adapter import DEVICES, Adapter, require_methods
from mlconform.core.contracts import contracts
from mlconform.core.errors import ProtocolError, UsageError, unknown
from mlconform.core.settings import SCRIPT, Settings
from mlconform.core.spec import specs
from mlconform.core.targets import installed_targets, shipped_adapters, shipped_targets


@dataclass(frozen=True)
class AdapterSource:
    """All that a process needs to import some of a target's adapters."""

    target: str
    components: tuple[str, ...]
    pickled: bytes | None = None
    """The adapters themselves, if the target was given as objects and has no name."""
    search_path: tuple[str, ...] = ()
    """Where the modules of the pickled adapters are."""
    script: Mapping[str, Any] | None = field(default=None, hash=False)
    """If the target is a command, the arguments of the script contract's `Script`."""

    @classmethod
    def of(cls, settings: Settings, components: tuple[str, ...]) -> Self:
        return cls(settings.target, components, script=settings.script)

    def load(self) -> dict[str, Adapter]:
        """Import the adapters, and check their form."""
        # TensorFlow would otherwise ask a cloud metadata server who it is.
        os.environ.setdefault("NO_GCE_CHECK", "true")
        adapters: dict[str, Adapter] = {}
        with _explaining(self.target):
            for adapter in self._adapters():
                _check_declarations(adapter)
                if adapters.setdefault(adapter.component, adapter) is not adapter:
                    raise ProtocolError(
                        f"It has two adapters for {adapter.component}. "
                        "Give each a target of its own."
                    )
        return {name: adapter for name, adapter in adapters.items() if name in self.components}

    def _adapters(self) -> Iterator[Adapter]:
        if self.script:
            yield importlib.import_module(contracts()[SCRIPT].package).Script(**self.script)
        elif self.pickled:
            sys.path.extend(self.search_path)
            yield from _instances(pickle.loads(self.pickled), self.target)
        elif self.target in shipped_targets():
            for reference in shipped_adapters(self.target, self.components).values():
                yield from _adapters_at(reference)
        elif point := installed_targets().get(self.target):
            yield from _adapters_at(f"{point.module}:{point.attr}")
        else:
            sys.path.append(str(Path.cwd()))
            yield from _adapters_at(self.target)

    def split(self) -> list[Self]:
        """The parts that can be imported apart. A user's module holds all of its adapters."""
        if self.pickled or self.script or self.target not in shipped_targets():
            return [self]
        parts = shipped_adapters(self.target, self.components)
        return [replace(self, components=(component,)) for component in parts]


@contextmanager
def _explaining(target: str) -> Iterator[None]:
    try:
        with ending_forked_children():
            yield
    except UsageError:
        raise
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
    return _instances(getattr(module, attribute), attribute)


def _instances(value: object, name: str) -> Iterator[Adapter]:
    for entry in listed_adapters(value, name):
        yield entry() if isinstance(entry, type) else entry


def listed_adapters(value: Any, name: str) -> list[Adapter | type[Adapter]]:
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(_is_adapter, entries)):
        packages = ", ".join(contract.package for contract in contracts().values())
        raise ProtocolError(
            f"{name} is not an adapter. Subclass a contract's adapter class (from {packages}), "
            "and name that class, an instance of it, or a list of them."
        )
    return entries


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
    packages = (Adapter.__module__, *(contract.package for contract in contracts().values()))
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in packages))
