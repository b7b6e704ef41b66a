"""Compile one module, under a policy or under clang's heuristic."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from mlconform_reference.collector.children import run_child
from mlconform_reference.collector.corpus import LoadedModule
from mlconform_reference.collector.errors import CollectorError
from mlconform_reference.collector.inlining.dialogue import compile_with
from mlconform_reference.collector.inlining.policies import Features
from mlconform_reference.collector.inlining.toolchain import Toolchain
from mlconform_reference.collector.job import Task, Trajectory

# They name files of the machine that built the corpus.
_FILE_FLAGS = (
    *("-o", "-split-dwarf-file", "-split-dwarf-output", "-fthinlto-index"),
    *("-fprofile-sample-use", "-fprofile-remapping-file", "-fprofile-instrument-use-path"),
)


@dataclass(frozen=True)
class InliningJob:
    """Its one key is a digest of the module and the compiler, so that stats cannot go stale."""

    toolchain: Toolchain

    def __call__(self, task: Task) -> dict[str, Trajectory]:
        random = Random(task.seed)
        actions: list[int] = []
        observed: dict[str, list[Any]] = {}

        def decide(features: Features) -> int:
            for name, value in features.items():
                observed.setdefault(name, []).append(value)
            answer = task.policy(features, random)
            if answer not in (0, 1):
                raise CollectorError(f"The policy returned {answer!r:.80}. Return True or False.")
            actions.append(int(answer))
            return actions[-1]

        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            command = [*self._command(task.module, folder), "-o", str(folder / "output.o")]
            if task.policy is None:
                run_child(command)
            else:
                compile_with(command, decide, folder)
            size = self.toolchain.text_size(folder / "output.o")
        return {self._key(task.module): Trajectory(size, actions, observed)}

    def _command(self, module: LoadedModule, folder: Path) -> list[str]:
        (folder / "input.bc").write_bytes(module.bitcode)
        command = [self.toolchain.clang, *_without_files(module.arguments)]
        if module.thinlto_index is not None:
            (folder / "index.bc").write_bytes(module.thinlto_index)
            command += [f"-fthinlto-index={folder}/index.bc", "-mllvm", "-thinlto-assume-merged"]
        return [*command, "-x", "ir", str(folder / "input.bc")]

    def _key(self, module: LoadedModule) -> str:
        digest = hashlib.sha256(ascii((self.toolchain.version, module.arguments)).encode())
        digest.update(module.bitcode)
        digest.update(module.thinlto_index or b"")
        return digest.hexdigest()[:16]


def _without_files(arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word in _FILE_FLAGS:
            next(words, None)
        elif word.partition("=")[0] not in _FILE_FLAGS:
            yield word
