"""What the next epoch depends on besides the weights: random generators and the data's position."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from mlconform_reference.ema import rng_state
from mlconform_reference.ema.hook import Hook
from mlconform_reference.ema.model_ema import ModelEma
from mlconform_reference.ema.object_graph import reachable

_DATA = "batches"
_OPT_OUT = "If the data is meant to change, pass resume_data=False."


class DataState:
    """Of `batches`, and of the generators in `others`, such as the loss, the model and the hooks.

    Args:
        skip: Objects that are not searched, since they lead to everything.
    """

    def __init__(
        self, batches: Iterable[Any], others: Mapping[str, object], skip: Collection[object]
    ) -> None:
        self._batches = batches
        self._roots = {_DATA: batches, **others}
        # By id: a cycle with the runner would keep a DDP model's threads alive until the exit.
        self._skip = list(map(id, skip))
        self._has_loaded_a_position = False
        self.taken = 0
        """The batches of this epoch so far."""
        self._taken_at_last_step = self._passes = 0
        self._before_the_hooks: Mapping[str, Any] = {}
        self._epochs_start: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._loaded: tuple[dict[str, Any], Mapping[str, Any]] | None = None

    def _find(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """By path: all objects, the generators, and the data sources with a position."""
        everything = dict(reachable(self._roots, self._skip))
        sources = {p: v for p, v in everything.items() if p.startswith(_DATA) and _has_position(v)}
        found = {path: each for path, each in everything.items() if rng_state.has_own_state(each)}
        return everything, found, sources

    def state_dict(self) -> dict[str, Any]:
        _, found, sources = self._find()
        # A source answers for the sources inside it.
        outermost = [path for path in sources if not _is_inside(path, sources)]
        return {
            "positions": {path: sources[path].state_dict() for path in outermost},
            "generators": {path: rng_state.state_of(each) for path, each in found.items()},
        }

    def generator_states(self) -> dict[str, Any]:
        """The global generators' by name, and the others' by path."""
        found = {path: rng_state.state_of(each) for path, each in self._find()[1].items()}
        return rng_state.global_states() | found

    def progress(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Within an epoch: the state at its start, and how to get from there to the last step.

        A resumed run reads the batches up to there again, which restores any source that repeats.
        """
        if not self._epochs_start:
            return None
        state, global_states = self._epochs_start
        generators = {path: rng_state.state_of(each) for path, each in self._others().items()}
        return state, {
            "batches": self._taken_at_last_step,
            "before_epoch": self._before_the_hooks,
            "random": global_states,
            "generators": generators,
        }

    def note_step(self) -> None:
        self._taken_at_last_step = self.taken

    def _others(self) -> dict[str, Any]:
        """The generators that reading the batches again does not bring up to date."""
        roots = {name: root for name, root in self._roots.items() if name != _DATA}
        return {
            p: each for p, each in reachable(roots, self._skip) if rng_state.has_own_state(each)
        }

    def begin_epoch(self, epoch: int) -> None:
        """Before the hooks set it up. After a load, they draw what they drew the first time."""
        if self._loaded:
            rng_state.set_global_states(states := self._loaded[1]["before_epoch"])
            for path, generator in self._find()[1].items():
                if path in states:
                    rng_state.set_state(generator, states[path])
        self._before_the_hooks = self.generator_states()
        for _, each in reachable({_DATA: self._batches}, self._skip):
            if issubclass(type(each), DistributedSampler):
                each.set_epoch(epoch)

    def load_state_dict(self, state: dict[str, Any], progress: Mapping[str, Any] | None) -> None:
        self._loaded = (state, progress) if progress else None
        everything, found, sources = self._find()
        for path in state["positions"].keys() - sources.keys():
            raise ValueError(
                f"It has the position of the data source {path}, but this run has no such source. "
                f"{_OPT_OUT}"
            )
        saved = state["generators"]
        # A source may make and drop generators of its own as it goes.
        missing = [path for path in saved if path not in found and not _is_inside(path, sources)]
        unsaved = [path for path in found if path not in saved and not _is_inside(path, sources)]
        if missing and unsaved:
            raise ValueError(
                f"It has the state of the random generator {missing[0]}, but this run has "
                f"{unsaved[0]} instead. {_OPT_OUT}"
            )
        try:
            for path in missing:
                found |= _made_again(path, saved[path], everything)
            for path in saved.keys() & found.keys():
                rng_state.set_state(found[path], saved[path])
            for path, position in state["positions"].items():
                sources[path].load_state_dict(position)
        except Exception as error:
            raise ValueError(
                f"Loading the saved state into {path} failed ({error}). {_OPT_OUT}"
            ) from error
        self._has_loaded_a_position = bool(state["positions"])

    @contextlib.contextmanager
    def epoch(self) -> Iterator[Iterator[Any]]:
        """One pass over the batches, or the rest of the one that a checkpoint was written in."""
        self.taken, batches = 0, self._counted(self._pass())
        if self._loaded:
            self._catch_up(batches, *self._loaded)
        elif state := self._state_before_a_pass():
            self._epochs_start = state, rng_state.global_states()
        self.note_step()
        try:
            yield batches
        finally:
            self._epochs_start = self._loaded = None

    def _state_before_a_pass(self) -> dict[str, Any] | None:
        with contextlib.suppress(Exception):  # A save raises it, and there may be none.
            return copy.deepcopy(self.state_dict())
        if self._passes:
            return None
        # A source may have no state to give until it has been read. Then it starts anew.
        found = self._find()[1].items()
        return {"positions": {}, "generators": {p: rng_state.state_of(each) for p, each in found}}

    def _catch_up(
        self, batches: Iterator[Any], state: dict[str, Any], progress: Mapping[str, Any]
    ) -> None:
        now, self._epochs_start = rng_state.global_states(), (state, progress["random"])
        rng_state.set_global_states(progress["random"])
        for _ in itertools.islice(batches, progress["batches"]):
            pass
        if self.taken < progress["batches"]:
            raise ValueError(
                f"The checkpoint was written after batch {progress['batches']} of an epoch, and "
                f"this data has only {self.taken}. {_OPT_OUT}"
            )
        rng_state.set_global_states(now)
        others = self._others()
        for path in others.keys() & progress["generators"].keys():
            rng_state.set_state(others[path], progress["generators"][path])

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for self.taken, batch in enumerate(batches, 1):
            yield batch
        self._passes += 1

    def _pass(self) -> Iterator[Any]:
        for _, loader in self._persistent_loaders():
            if not _keeps_state_in_workers(loader):
                # New workers get their seeds from the saved generators. Old ones would not.
                loader._iterator = None
        if self._has_loaded_a_position:
            self._has_loaded_a_position = False
            global_states = rng_state.global_states()
            states = [(each, rng_state.state_of(each)) for each in self._find()[1].values()]
            is_empty = True
            for batch in self._batches:
                is_empty = False
                yield batch
            if not is_empty:
                return
            # The position was the end of the last pass, and this source had that left to finish.
            rng_state.set_global_states(global_states)
            for generator, state in states:
                rng_state.set_state(generator, state)
        yield from self._batches

    def refuse_unreachable_state(self) -> None:
        for path, loader in self._persistent_loaders():
            if _keeps_state_in_workers(loader):
                raise ValueError(
                    f"{path} has persistent workers, and its dataset keeps a position or a random "
                    "generator. Each worker has its own copy of that state, which a checkpoint "
                    "cannot save. Set num_workers=0, or set persistent_workers=False and draw "
                    "from the global generators, which are seeded again in each worker."
                )

    def _persistent_loaders(self) -> list[tuple[str, Any]]:
        """Those for validation too, since starting workers draws from a generator."""
        return [
            (path, value)
            for path, value in reachable(self._roots, self._skip)
            if issubclass(type(value), DataLoader) and getattr(value, "persistent_workers", False)
        ]


def _has_position(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, nn.Module | Optimizer | LRScheduler | Hook | ModelEma):
        return False
    save, load = (getattr(kind, name, None) for name in ("state_dict", "load_state_dict"))
    if not (inspect.isfunction(save) and callable(load)):
        return False
    # Loaded at an epoch's end, torchdata's state gives the later epochs another shuffle. The
    # sampler, dataset and generator in such a loader are found by themselves.
    if issubclass(kind, DataLoader) and save.__module__.startswith("torchdata."):
        return False
    try:
        inspect.signature(save).bind(value)
    except TypeError:
        return False
    return True


def _is_inside(path: str, owners: Iterable[str]) -> bool:
    return any(path.startswith((f"{owner}.", f"{owner}[")) for owner in owners)


def _made_again(path: str, state: Any, everything: Mapping[str, Any]) -> dict[str, Any]:
    """A generator that its owner makes on first use, and so does not have yet."""
    owner, _, name = path.rpartition(".")
    if owner not in everything or getattr(everything[owner], name, None) is not None:
        return {}
    setattr(everything[owner], name, generator := rng_state.generator_for(state))
    return {path: generator}


def _keeps_state_in_workers(loader: DataLoader[Any]) -> bool:
    copied = reachable({"dataset": loader.dataset, "collate_fn": loader.collate_fn}, [id(loader)])
    return isinstance(loader.dataset, IterableDataset) or any(
        rng_state.has_own_state(value) or _has_position(value) for _, value in copied
    )
