"""Calls of the exporter, and what came of each format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlconform.checking.boundary import call
from mlconform.checking.signals import Raised, Violation
from mlconform.contracts.exporter.protocol import Format, Request
from mlconform.contracts.exporter.samples import copied
from mlconform.errors import ProtocolError

Action = Callable[[Request], Mapping[str, Path]]


@dataclass(frozen=True)
class Export:
    folder: Path
    paths: dict[str, Path] = field(default_factory=dict)
    """What it reported as a success."""
    errors: dict[str, Raised] = field(default_factory=dict)

    def path(self, form: Format) -> Path:
        if error := self.errors.get(form.name):
            raise error
        if form.name not in self.paths:
            reported = ", ".join(self.paths) or "nothing"
            raise Violation(f"the export raised no error, and reported {reported}")
        return self.paths[form.name]


def run_export(action: Action, request: Request, *, together: bool) -> Export:
    """In one call, or in one for each format, which then has a folder of its own."""
    export = Export(request.folder)
    for folder, names in _calls(request, together):
        folder.mkdir(parents=True, exist_ok=True)
        part = replace(request, formats=names, folder=folder, example=copied(request.example))
        try:
            export.paths.update(_as_paths(call(action, part)))
        except Raised as error:
            export.errors.update(dict.fromkeys(names, error))
    return export


def _calls(request: Request, together: bool) -> list[tuple[Path, Sequence[str]]]:
    if together:
        return [(request.folder, tuple(request.formats))]
    return [(request.folder / name.encode().hex()[:200], (name,)) for name in request.formats]


def _as_paths(report: object) -> dict[str, Path]:
    if not isinstance(report, Mapping) or not all(
        isinstance(path, str | Path) for path in report.values()
    ):
        raise ProtocolError(
            f"An export returned {report!r:.200}. Return a dict of paths by format."
        )
    return {name: Path(path).absolute() for name, path in report.items()}
