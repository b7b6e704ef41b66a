"""What the harnesses of all contracts have in common."""

import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Generic, TypeVar

from mlconform.checking.context import CheckContext
from mlconform.core.adapter import Adapter

_Adapter = TypeVar("_Adapter", bound=Adapter)


class Harness(ExitStack, Generic[_Adapter]):
    """An adapter as the checks see it. Leaving it ends what they opened, and its folders."""

    def __init__(self, adapter: _Adapter, parent: Path | None = None) -> None:
        super().__init__()
        self.adapter = adapter
        scratch = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
        self._scratch = self.enter_context(scratch)

    @classmethod
    def for_check(cls, context: CheckContext) -> AbstractContextManager[Any]:
        """What a check gets for a parameter of this type. It is left when the check ends."""
        return cls(context.adapter)

    def has(self, capability: str) -> bool:
        return capability in self.adapter.capabilities

    def given(self, capability: str, *features: str) -> list[str]:
        """These features of a scenario, or none if the adapter lacks the capability."""
        return list(features) if self.has(capability) else []

    def folder(self) -> Path:
        """A new, empty one."""
        return Path(tempfile.mkdtemp(dir=self._scratch))
