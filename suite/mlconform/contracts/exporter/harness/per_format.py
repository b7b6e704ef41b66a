"""One case, with a result for each of the target's formats."""

import functools
import inspect
from collections.abc import Callable, Sequence

from mlconform.checking import (
    CheckEnded,
    Device,
    ForAll,
    NotApplicable,
    PartsFailed,
    ProtocolError,
    classify,
)
from mlconform.contracts.exporter.harness.exporter import Exporter
from mlconform.contracts.exporter.protocol import Format


def per_format(
    *conditions: Callable[[Format], object],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Run a check on each device, with each format that meets the conditions as its `form`."""

    def decorate(check: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(check)
        def each(exporter: Exporter, device: Device, **arguments: object) -> None:
            findings = {}
            excuse: NotApplicable | None = NotApplicable("The target has no such format.")
            for form in (f for f in exporter.formats if all(test(f) for test in conditions)):
                try:
                    exporter.run_fairly(form, functools.partial(check, exporter, form, **arguments))
                    excuse = None
                except NotApplicable as reason:
                    excuse = excuse and reason
                except (CheckEnded, ProtocolError) as error:
                    findings[form.name] = classify(error)
            if findings:
                raise PartsFailed(findings)
            if excuse:
                raise excuse

        signature = inspect.signature(check)
        parameters = [
            value.replace(name="device") if name == "form" else value
            for name, value in signature.parameters.items()
        ]
        each.__dict__["__signature__"] = signature.replace(parameters=parameters)
        return each

    return decorate


def require_first(form: Format, formats: Sequence[Format], for_all: ForAll) -> None:
    """For a check that needs an export of its own for each format."""
    if form != formats[0] and not for_all.thorough:
        raise NotApplicable("Only a thorough run tries this on more than one format.")
