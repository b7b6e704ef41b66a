"""Write public_api.txt, the names that users rely on: python suite/tests/public_api.py

The source is read and not imported, so this needs no framework.
"""

import ast
import re
from pathlib import Path

import griffe

from mlconform.core.checks import cases_of
from mlconform.core.settings import OPTIONS
from mlconform.core.spec import specs
from mlconform.core.targets import shipped_targets

LISTING = Path(__file__).with_suffix(".txt")
ROOT = Path(__file__).parents[2]
PACKAGES = {
    "mlconform": "suite",
    "mlconform_fixtures": "fixtures",
    "mlconform_reference": "reference_impl",
}
# Their `__all__` is for the linters.
INTERNAL_MODULES = {"mlconform.targets"}
# Only our own code calls these.
INTERNAL_MEMBERS = {
    *("Dataset.__init__", "DatasetIterator.__init__", "Evaluator.__init__"),
    *("LocalBackend.interrupt", "Predictor.__init__"),
}
COMMAND_LINES = (
    "mlconform.cli",
    "mlconform.plugin",
    *(f"mlconform.cli.{name}" for name in ("audit", "baseline", "compare", "init", "run")),
    *(f"mlconform_reference.{name}.cli" for name in ("collector.inlining", "exporter", "trainer")),
)
CONFIGS = (
    "mlconform_reference.exporter.config.ExportConfig",
    "mlconform_reference.trainer.ProbeExperiment",
    "mlconform_reference.trainer.VideoExperiment",
)
_IS_FLAG = re.compile(r"--?[a-z][\w-]*").fullmatch
_IS_PUBLIC = re.compile(r"[^_]|__(init|call|enter|iter|next|len|getitem)__").match
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def _signature(function):
    words = []
    for each in function.parameters:
        stars = _STARS.get(each.kind, "")
        is_keyword = each.kind is griffe.ParameterKind.keyword_only
        if is_keyword and not any(word.startswith("*") for word in words):
            words.append("*")
        default = "" if stars or each.default is None else f"={each.default}"
        words.append(f"{stars}{each.name}{default}")
    return f"({', '.join(word for word in words if word not in ('self', 'cls'))})"


def _describe(path, thing):
    if thing.is_function:
        is_abstract = "abstractmethod" in thing.labels
        yield f"{path}{_signature(thing)}{' abstract' * is_abstract}"
    elif thing.is_class:
        bases = ", ".join(str(base) for base in thing.bases)
        yield f"{path}: {bases}" if bases else path
        members = {
            name: member
            for name, member in thing.members.items()
            if _IS_PUBLIC(name) and f"{thing.name}.{name}" not in INTERNAL_MEMBERS
        }
        # Not sorted, since a NamedTuple's order counts.
        if fields := [name for name, member in members.items() if not member.is_function]:
            yield f"    {', '.join(fields)}"
        for name in sorted(members.keys() - fields):
            yield from _describe(f"    {name}", members[name])
    else:
        yield path


def _exported(module):
    for name in sorted(map(str, module.exports or ())):
        yield from _describe(f"{module.path}.{name}", module[name])
    for _, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and member.path not in INTERNAL_MODULES:
            yield from _exported(member)


def _flags(module):
    calls = (node for node in ast.walk(ast.parse(module.source)) if isinstance(node, ast.Call))
    words = (each.value for call in calls for each in call.args if isinstance(each, ast.Constant))
    return sorted({word for word in words if _IS_FLAG(str(word))})


def _section_in(field):
    for part in field.annotation.iterate(flat=True):
        if getattr(part, "canonical_path", "").startswith("mlconform_reference."):
            named = field.modules_collection[part.canonical_path]
            if named.is_class and any(base.name == "Section" for base in named.mro()):
                return named
    return None


def _keys(section, path):
    """A line for each section, with the keys that are not sections."""
    members = section.all_members.items()
    fields = {name: each for name, each in members if each.is_attribute and each.annotation}
    inner = {name: _section_in(each) for name, each in sorted(fields.items())}
    if keys := [
        name for name in inner if not inner[name] and "property" not in fields[name].labels
    ]:
        yield f"{path}: {', '.join(keys)}"
    for name in filter(inner.get, inner):
        yield from _keys(inner[name], f"{path}.{name}")


def _lines():
    loader = griffe.GriffeLoader(search_paths=[ROOT / folder for folder in PACKAGES.values()])
    for package in [loader.load(name, try_relative_path=False) for name in PACKAGES]:
        yield from _exported(package)
    for name in COMMAND_LINES:
        yield f"flags of {name}: {', '.join(_flags(loader.modules_collection[name]))}"
    for config in map(loader.modules_collection.__getitem__, CONFIGS):
        yield from _keys(config, f"keys of {config.name}")
    yield f"options: {', '.join(sorted(OPTIONS))}"
    for name, components in sorted(shipped_targets().items()):
        yield f"target {name}: {', '.join(sorted(components))}"
    for component, spec in sorted(specs().items()):
        yield f"capabilities of {component}: {', '.join(sorted(spec.capabilities))}"
        for requirement in spec.requirements.values():
            cases = sorted(case.name for case in cases_of(requirement))
            yield f"{requirement.id}: {', '.join(cases)}"


def listing():
    return "".join(f"{line}\n" for line in _lines())


if __name__ == "__main__":
    LISTING.write_text(listing())
