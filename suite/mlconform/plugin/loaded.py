"""A target that is imported into this process."""

import importlib
import importlib.metadata
import os
from collections.abc import Collection, Mapping

from mlconform.adapter import DEVICES, Adapter, Device
from mlconform.checking.boundary import arrange
from mlconform.checking.declare import checks_of
from mlconform.checking.signals import Signal, classify
from mlconform.errors import ProtocolError, UsageError
from mlconform.loading import load_adapters
from mlconform.outcome import Finding, Outcome
from mlconform.report.plan import Profile
from mlconform.settings import Settings


class LoadedTarget:
    def __init__(self, settings: Settings, components: Collection[str]) -> None:
        # TensorFlow would otherwise ask a cloud metadata server who it is.
        os.environ.setdefault("NO_GCE_CHECK", "true")
        self.adapters = load_adapters(settings.target, components)
        self.profiles: Mapping[str, Profile] = {
            component: _profile(adapter, settings.devices)
            for component, adapter in self.adapters.items()
        }

    def smoke(self, component: str, device: Device) -> Finding:
        """Make the contract's one simplest call."""
        try:
            contract = importlib.import_module(f"mlconform.contracts.{component}.smoke")
            contract.smoke(self.adapters[component], device)
        except Exception as error:
            return classify(error)
        return Finding(Outcome.PASSED)


def _profile(adapter: Adapter, asked_for: Collection[Device]) -> Profile:
    reasons: dict[Device, str | None] = {"cpu": None}
    # A contract that computes on no device runs the same whichever is asked for.
    if any(check.per_device for check in checks_of(adapter.component)):
        reasons = {device: _why_unused(adapter, device, asked_for) for device in DEVICES}
    return Profile(
        capabilities=tuple(sorted(adapter.capabilities)),
        packages={name: _version(name) for name in adapter.packages},
        devices=tuple(device for device, reason in reasons.items() if not reason),
        unused_devices={device: reason for device, reason in reasons.items() if reason},
    )


def _why_unused(adapter: Adapter, device: Device, asked_for: Collection[Device]) -> str | None:
    if device not in adapter.devices:
        return "the target does not declare it"
    if asked_for and device not in asked_for:
        return "it was not asked for"
    if device == "tpu" and not asked_for:
        return "a TPU is used only when it is asked for"
    try:
        reason = arrange(adapter.why_absent, device)
    except (Signal, ProtocolError) as error:
        raise UsageError(f"The adapter cannot look for a {device}. Fix this: {error}") from None
    return str(reason) if reason else None


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
