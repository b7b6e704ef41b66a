"""The checkpoint of a sharded model: a folder with `runner.pt`, and the shards beside it.

`torch.distributed.checkpoint` writes and reads the shards. `runner.pt` has all else and their
checksums. It is written last, so a folder without it is no checkpoint.
"""

import copy
import pickle
import shutil
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from mlconform_reference._atomic_files import sync
from mlconform_reference.ema import checkpoint_file, replicas
from mlconform_reference.ema.checkpoint_file import MAIN_FILE, CheckpointError
from mlconform_reference.ema.ranks import Ranks
from mlconform_reference.ema.sharding import Layout, is_sharded

_METADATA = ".metadata"
_IN_SHARDS = "torch.distributed.checkpoint"
_METADATA_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
        *("TensorProperties", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
}

Place = tuple[Any, ...]


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """What nested dicts, lists and tuples hold. The stand-in for a sharded tensor is one value."""
    if isinstance(value, dict) and _IN_SHARDS not in value:
        for key, each in value.items():
            yield from leaves(each, (*place, key))
    elif type(value) in (list, tuple):
        for index, each in enumerate(value):
            yield from leaves(each, (*place, index))
    else:
        yield place, value


def replaced(state: Any, change: Callable[[Place, Any], Any]) -> Any:
    """A copy of the containers, with `change` applied to each tensor and stand-in."""
    found = ((p, each) for p, each in leaves(state) if isinstance(each, torch.Tensor | dict))
    memo: dict[int, Any] = {}
    for place, each in found:
        if id(each) not in memo:
            memo[id(each)] = change(place, each)
    return copy.deepcopy(state, memo)


def write(folder: Path, state: Mapping[str, Any], ranks: Ranks) -> None:
    import torch.distributed.checkpoint as dcp

    shards: dict[str, torch.Tensor] = {}

    def set_aside(place: Place, tensor: torch.Tensor) -> Any:
        if not is_sharded(tensor):
            return tensor
        shards[key := ".".join(map(str, place))] = tensor
        return {_IN_SHARDS: key}

    rest = replaced(state, set_aside)
    others = replicas.differences(rest, ranks)
    # A new name, so that an earlier checkpoint in this folder stays whole until the last moment.
    inner = folder / ranks.gather(f"shards-{uuid.uuid4().hex[:8]}")[0]
    try:
        # Copying ahead would use the first GPU, which is the current one of a new thread.
        writer = dcp.FileSystemWriter(inner, per_thread_copy_ahead=0)
        dcp.save(shards, storage_writer=writer, process_group=ranks.group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"Cannot write {folder}. On rank {rank}: {cause}") from None
    with ranks.failing_together():
        files = sorted(inner.glob(f"__{ranks.rank}_*")) + [inner / _METADATA] * (not ranks.rank)
        own = {path.name: _checksum(path) for path in files}
    checksums = {name: value for each in ranks.gather(own) for name, value in each.items()}
    with ranks.failing_together():
        if ranks.rank == 0:
            if unseen := [name for name in checksums if not (inner / name).exists()]:
                raise CheckpointError(
                    f"Rank 0 does not see {inner / unseen[0]}. Save to a file system that all "
                    "ranks share."
                )
            sync(inner)
            record = {"folder": inner.name, "checksums": checksums}
            checkpoint_file.write(folder / MAIN_FILE, rest | {"ranks": others, "shards": record})
            sync(folder.parent)
            for earlier in set(folder.glob("shards-*")) - {inner}:
                shutil.rmtree(earlier)


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


class _MetadataUnpickler(pickle.Unpickler):
    """dcp would run whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        if not is_dtype and name not in _METADATA_CLASSES.get(module, ()):
            raise ValueError(f"Its metadata names {module}.{name}, which is not loaded.")
        return super().find_class(module, name)


def filled(
    path: Path,
    record: Mapping[str, Any] | None,
    state: Any,
    layout_at: Callable[[Place], Layout | None] = lambda place: None,
    share: slice = slice(None),
) -> Any:
    """`state` with each tensor whole or in its layout, whichever way it was stored. No collective.

    Args:
        path, record: The checkpoint, and its entry `shards`.
        share: Which of the files this process verifies.
    """
    reader = _verified_reader(path, record, share) if record else None
    stored = reader.read_metadata().state_dict_metadata if reader else {}
    wanted: dict[str, torch.Tensor] = {}

    def fitted(place: Place, value: Any) -> Any:
        source = stored[value[_IN_SHARDS]] if isinstance(value, dict) else None
        shape, layout = source.size if source else value.shape, layout_at(place)
        tensor = torch.empty(shape, dtype=source.properties.dtype) if source else value
        tensor = layout.spread(tensor) if layout and layout.shape == shape else tensor
        if source:
            wanted[value[_IN_SHARDS]] = tensor
        return tensor

    state = replaced(state, fitted)
    if wanted:
        import torch.distributed.checkpoint as dcp

        try:
            with warnings.catch_warnings(action="ignore"):  # That it loads in one process.
                dcp.load(wanted, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise ValueError(f"It is damaged: {error.failures[0][0]}") from None
    return state


def _verified_reader(path: Path, record: Mapping[str, Any], share: slice) -> Any:
    from torch.distributed.checkpoint import FileSystemReader

    folder = (path if path.is_dir() else path.parent) / record["folder"]
    for name in {_METADATA, *sorted(record["checksums"])[share]}:
        try:
            if _checksum(folder / name) != record["checksums"][name]:
                raise ValueError(f"It is damaged: {folder / name} fails its checksum")
        except OSError as error:
            raise ValueError(f"It needs {folder / name}: {error.strerror}") from None
    with (folder / _METADATA).open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    reader = FileSystemReader(folder)
    reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]
    return reader
