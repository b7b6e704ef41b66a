"""What the harnesses of all contracts have in common."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Generic, TypeVar

from mlconform.adapter import Adapter

_Adapter = TypeVar("_Adapter", bound=Adapter)


class Harness(ExitStack, Generic[_Adapter]):
    """An adapter as the checks see it. Leaving it ends what they opened, and its folders."""

    def __init__(self, adapter: _Adapter, parent: Path | None = None) -> None:
        super().__init__()
        self.adapter = adapter
        scratch = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
        self._scratch = self.enter_context(scratch)

    def has(self, capability: str) -> bool:
        return capability in self.adapter.capabilities

    def folder(self) -> Path:
        """A new, empty one."""
        return Path(tempfile.mkdtemp(dir=self._scratch))
