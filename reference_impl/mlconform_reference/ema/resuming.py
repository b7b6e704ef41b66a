"""Whether a run could be resumed, and which part of a checkpoint each rank resumes with."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlconform_reference.ema import checkpoint_file, run_state, sharded_files
from mlconform_reference.ema.data_state import DataState
from mlconform_reference.ema.ranks import Ranks
from mlconform_reference.ema.replicas import fingerprint, take_over

if TYPE_CHECKING:
    from mlconform_reference.ema.runner import Runner


def refuse_unresumable(inputs: DataState) -> None:
    """Before the first step, so that no epoch is trained that cannot be saved."""
    inputs.refuse_unreachable_state()
    positions = None
    # A source may have no state to give until it has been read.
    with contextlib.suppress(Exception):
        positions = inputs.state_dict()["positions"]
    if positions:
        checkpoint_file.refuse_unloadable(checkpoint_file.without_numpy(positions))


def first_ranks_generators(inputs: DataState, ranks: Ranks) -> Mapping[str, Any]:
    """Their fingerprints, before anything is loaded."""
    own = fingerprint(inputs.generator_states()) if ranks.count > 1 else {}
    first: Mapping[str, Any] = ranks.gather(own)[0]
    return first


def load(
    runner: "Runner",
    inputs: DataState,
    path: str | os.PathLike[str],
    first_ranks_start: Mapping[str, Any],
    resume_data: bool,
) -> dict[str, Any]:
    """Restore this rank, without a collective. Returns what it has loaded."""
    ranks = runner.ranks
    with checkpoint_file.opened(path) as stored:
        _choose_for_rank(stored, ranks, inputs, first_ranks_start, resume_data)
        share = slice(ranks.rank, None, ranks.count)
        checkpoint: dict[str, Any] = sharded_files.filled(
            Path(path), stored.pop("shards"), stored, run_state.layouts(runner), share
        )
        run_state.restore(runner, inputs, checkpoint)
    return checkpoint


def _choose_for_rank(
    checkpoint: dict[str, Any],
    ranks: Ranks,
    inputs: DataState,
    first_ranks_start: Mapping[str, Any],
    resume_data: bool,
) -> None:
    others, optimizer = checkpoint.pop("ranks"), checkpoint["optimizer"]
    saved_count = 1 + len(others)
    if 0 < ranks.rank < saved_count:
        take_over(checkpoint, others[ranks.rank - 1])
    checkpoint["optimizer"] = checkpoint["optimizer"] or optimizer  # Rank 0 had all of ZeRO's.
    if not resume_data:
        checkpoint["data"] = checkpoint["progress"] = None
    data = checkpoint["data"] or {"positions": {}, "generators": {}}
    if (data["positions"] or checkpoint["progress"]) and ranks.count != saved_count:
        raise ValueError(
            f"It has the data positions of {saved_count} rank(s), and this run has {ranks.count}. "
            f"Resume with {saved_count} rank(s), or pass resume_data=False to leave the positions "
            "out. An epoch that was under way then starts again."
        )
    if ranks.rank >= saved_count:
        # A new rank shares with rank 0 only the generators that the script has seeded alike.
        for name, state in inputs.generator_states().items():
            for saved in (checkpoint["random"], data["generators"]):
                if name in saved and fingerprint(state) != first_ranks_start.get(name):
                    saved[name] = state
