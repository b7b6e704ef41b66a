"""What a checkpoint holds of a runner, and how that gets back into one."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from mlconform_reference.ema import checkpoint_file, rng_state
from mlconform_reference.ema.data_state import DataState
from mlconform_reference.ema.model_tensors import describe_misfit, describe_mismatch, unwrapped
from mlconform_reference.ema.sharded_files import Place, leaves
from mlconform_reference.ema.sharding import Layout, is_sharded

if TYPE_CHECKING:
    from mlconform_reference.ema.runner import Runner


def capture(runner: "Runner", inputs: DataState, *, consolidates: bool = True) -> dict[str, Any]:
    """This rank's. The tensors are the live ones."""
    has_optimizer = True
    if consolidate := getattr(runner.optimizer, "consolidate_state_dict", None):
        if consolidates:
            consolidate()  # A ZeroRedundancyOptimizer then gives the first rank all of it.
        has_optimizer = runner.rank == 0
    data, progress = inputs.progress() or (inputs.state_dict(), None)
    return {
        "epoch": runner.epoch,
        "step": runner.step,
        "model": unwrapped(runner.model).state_dict(),
        "optimizer": runner.optimizer.state_dict() if has_optimizer else None,
        "optimized": _optimized_names(runner),
        "hooks": hook_states(runner),
        "random": checkpoint_file.without_numpy(rng_state.global_states()),
        "data": checkpoint_file.without_numpy(data),
        "progress": checkpoint_file.without_numpy(progress),
    }


def hook_states(runner: "Runner") -> dict[str, Any]:
    states = [(hook.name, hook.state_dict()) for hook in runner.hooks]
    states = [(name, state) for name, state in states if state is not None]
    for name, count in Counter(name for name, _ in states).items():
        if count > 1:
            raise ValueError(
                f"{count} hooks with state are named {name!r}. Give each a different `name`, "
                "under which a checkpoint stores its state."
            )
    return dict(states)


def _optimized(runner: "Runner") -> list[Any]:
    return [each for group in runner.optimizer.param_groups for each in group["params"]]


def _optimized_names(runner: "Runner") -> list[str | None]:
    """The optimiser knows its tensors only by their order."""
    names = {id(each): name for name, each in unwrapped(runner.model).named_parameters()}
    return [names.get(id(each)) for each in _optimized(runner)]


def layouts(runner: "Runner") -> Callable[[Place], Layout | None]:
    """How this run spreads the tensor at each place of a checkpoint."""
    state = {"model": unwrapped(runner.model).state_dict(), "hooks": hook_states(runner)}
    state["optimizer"] = {"state": _optimized(runner)}
    found = {place: Layout.of(each) for place, each in leaves(state) if is_sharded(each)}
    return lambda place: found.get(place[:3] if place[0] == "optimizer" else place)


def restore(runner: "Runner", inputs: DataState, checkpoint: Mapping[str, Any]) -> None:
    model = unwrapped(runner.model)
    if problem := describe_misfit(checkpoint["model"], model):
        raise ValueError(f"It was saved from a different model: {problem}")
    # Going on without a hook's state would lose it from all later checkpoints.
    stateful = dict.fromkeys(hook_states(runner))
    if problem := describe_mismatch(dict.fromkeys(checkpoint["hooks"]), stateful):
        raise ValueError(
            f"It was written with other hooks: {problem}. Resume with the hooks of the run "
            "that saved it."
        )
    for saved, own in zip(checkpoint["optimized"], _optimized_names(runner), strict=False):
        if saved != own and saved and own:
            raise ValueError(
                f"Its optimiser had {saved} where this one has {own}. Give the optimiser its "
                "parameters in the order of the run that saved it."
            )
    if checkpoint["data"]:
        inputs.load_state_dict(
            *checkpoint_file.with_numpy([checkpoint[k] for k in ("data", "progress")])
        )
    runner.optimizer.load_state_dict(checkpoint["optimizer"])
    for hook in runner.hooks:
        if hook.name in stateful:
            hook.load_state_dict(checkpoint["hooks"][hook.name])
    model.load_state_dict(checkpoint["model"])
    runner.epoch, runner.step = checkpoint["epoch"], checkpoint["step"]
    rng_state.set_global_states(checkpoint_file.with_numpy(checkpoint["random"]))
