"""What the adapters of all contracts have in common."""

from abc import ABC
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, Literal, Self, TypeVar, get_args

from mlconform.errors import ProtocolError

Device = Literal["cpu", "gpu", "tpu"]
DEVICES: tuple[Device, ...] = get_args(Device)

_Method = TypeVar("_Method", bound=Callable[..., object])


class Part(ABC):  # noqa: B024
    """An object that an adapter's author implements."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        if missing := sorted(cls.__abstractmethods__):
            methods = ", ".join(f"{name}()" for name in missing)
            raise ProtocolError(f"{cls.__name__} lacks {methods}. Define it in that class.")
        return super().__new__(cls)


class Adapter(Part):
    """Translates one contract's calls for one configuration of one framework."""

    component: ClassVar[str]
    """The contract. Its base class sets this."""

    capabilities: Collection[str] = ()
    """The optional parts of the contract that the framework offers."""

    devices: Sequence[Device] = ("cpu",)
    """Where the framework can compute, whether or not this machine has the hardware."""

    packages: Sequence[str] = ()
    """Distributions whose versions go into the report. The first is the framework."""

    def why_absent(self, device: Device) -> str | None:
        """Why this machine cannot use one of `devices`, or None if it can."""
        return None if device == "cpu" else "the adapter does not define why_absent()"


def needed_for(capability: str) -> Callable[[_Method], _Method]:
    """Mark a base class's method as one that an adapter with `capability` overrides."""

    def mark(method: _Method) -> _Method:
        method.__dict__["needed_for"] = capability
        return method

    return mark


def require_methods(part: Part, capabilities: Collection[str]) -> None:
    """Raise if `part` still has the placeholder of a method that a capability needs."""
    kind = type(part)
    for name in dir(kind):
        capability = getattr(getattr(kind, name, None), "needed_for", None)
        if capability in capabilities:
            raise ProtocolError(
                f"{kind.__name__} lacks {name}(), which the capability {capability!r} needs. "
                "Define it, or take the capability out of the adapter's `capabilities`."
            )
