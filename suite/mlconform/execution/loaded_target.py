"""Adapters that this process has imported, and the calls of checks on them."""

import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from mlconform.checking import CheckContext, CheckEnded, ForAll, Harness, arrange, classify
from mlconform.checking.context import ProcessCache
from mlconform.core.adapter import DEVICES, Adapter, Device
from mlconform.core.checks import checks_of, checks_package, find_case
from mlconform.core.errors import ProtocolError, UsageError
from mlconform.core.outcome import Finding, Outcome, worst
from mlconform.core.plan import PlannedCase, Profile
from mlconform.core.settings import Settings
from mlconform.execution.loading import AdapterSource
from mlconform.execution.startup import Adapters
from mlconform.execution.subprocesses import Launcher


class LoadedTarget:
    def __init__(
        self,
        settings: Settings,
        source: AdapterSource,
        adapters: Adapters,
        fork_address: Path | None = None,
    ) -> None:
        self._settings = settings
        self._adapters = adapters
        self._launchers = {
            component: Launcher(
                replace(source, components=(component,)), fork_address, settings.timeout
            )
            for component in adapters
        }
        self._cache = ProcessCache()

    def close(self) -> None:
        self._cache.close()

    def profile(self, component: str) -> Profile:
        adapter, asked_for = self._adapters[component], self._settings.devices
        reasons: dict[Device, str | None] = {"cpu": None}
        # A contract that computes on no device runs the same whichever is asked for.
        if any(check.per_device for check in checks_of(component)):
            reasons = {device: _why_unused(adapter, device, asked_for) for device in DEVICES}
        return Profile(
            capabilities=tuple(sorted(adapter.capabilities)),
            packages={name: _version(name) for name in adapter.packages},
            devices=tuple(device for device, reason in reasons.items() if not reason),
            unused_devices={device: reason for device, reason in reasons.items() if reason},
        )

    def smoke(self, component: str, device: Device) -> Finding:
        """Make the contract's one simplest call."""
        for_all = ForAll(self._settings.thorough, shrink=True)
        smoke = checks_package(component).smoke
        return _outcome_of(self._prepared(smoke, {}, component, device, for_all))

    def run(self, planned: PlannedCase) -> Finding:
        return _outcome_of(self.prepared(planned))

    def prepared(self, planned: PlannedCase) -> AbstractContextManager[Callable[[], None]]:
        """The case's check, with all of its arguments."""
        check, case = find_case(planned.key)
        # A known failure is not worth shrinking.
        for_all = ForAll(
            self._settings.thorough,
            shrink=not (planned.known or planned.known_parts),
            known_parts=tuple(planned.known_parts),
        )
        return self._prepared(
            check.function, case.arguments, planned.component, planned.key.device, for_all
        )

    @contextmanager
    def _prepared(
        self,
        function: Callable[..., None],
        of_the_case: Mapping[str, object],
        component: str,
        device: Device,
        for_all: ForAll,
    ) -> Iterator[Callable[[], None]]:
        Launcher.current = self._launchers[component]
        context = CheckContext(
            adapter=self._adapters[component],
            device=device,
            time_limit=self._settings.timeout,
            for_all=for_all,
            processes=Launcher.current,
            cache=self._cache,
        )
        given = {**vars(context), "context": context, **of_the_case}
        with ExitStack() as stack:
            arguments = {}
            for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
                kind = parameter.annotation
                if name in given:
                    arguments[name] = given[name]
                elif isinstance(kind, type) and issubclass(kind, Harness):
                    arguments[name] = stack.enter_context(kind.for_check(context))
                elif parameter.default is parameter.empty:
                    raise UsageError(
                        f"The check {function.__name__} has the parameter {name!r}, which is "
                        "not a Harness, an argument of its case, or one of "
                        f"{', '.join(vars(context))}."
                    )
            yield functools.partial(function, **arguments)


def _outcome_of(prepared: AbstractContextManager[Callable[[], None]]) -> Finding:
    stack = ExitStack()
    finding = _finding(lambda: stack.enter_context(prepared)())
    cleanup = _finding(stack.close)
    return finding if cleanup.outcome is Outcome.PASSED else worst([finding, cleanup])


def _finding(action: Callable[[], object]) -> Finding:
    try:
        action()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return classify(error)
    return Finding(Outcome.PASSED)


def _why_unused(adapter: Adapter, device: Device, asked_for: Collection[Device]) -> str | None:
    if device not in adapter.devices:
        return "the target does not declare it"
    if asked_for and device not in asked_for:
        return "it was not asked for"
    if device == "tpu" and not asked_for:
        return "a TPU is used only when it is asked for"
    try:
        reason = arrange(adapter.why_absent, device)
    except (CheckEnded, ProtocolError) as error:
        raise UsageError(f"The adapter cannot look for a {device}. Fix this: {error}") from None
    return str(reason) if reason else None


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
