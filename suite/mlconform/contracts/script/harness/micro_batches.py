"""The backward passes whose gradients reach no update."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mlconform.contracts.script.harness.traces import Trace
from mlconform.contracts.script.observer.events import (
    Backward,
    Batch,
    Before,
    Event,
    Pass,
    Update,
    Zeroed,
)


@dataclass(eq=False)
class MicroBatch:
    backward: Backward
    passes: list[Pass]
    waiting: set[int] = field(default_factory=set)
    """The optimisers that still hold its gradient."""
    is_from_an_earlier_epoch: bool = False


def thrown_away(trace: Trace) -> Iterator[tuple[MicroBatch, Event]]:
    """With two optimisers, as in a GAN, it is enough that one of them uses a backward pass."""
    pending: list[MicroBatch] = []
    passes: list[Pass] = []
    is_in_a_step = False
    # FSDP keeps gradients out of sight between two backward passes.
    is_sharded = any(each.parallelism == "sharded" for each in trace.training_passes)
    for event in trace.events:
        if isinstance(event, Zeroed) or (isinstance(event, Backward) and not is_sharded):
            for each in pending:
                if isinstance(event, Zeroed):
                    each.waiting.difference_update(event.optimizers)
                else:
                    each.waiting.intersection_update(event.held)
            # An optimiser such as L-BFGS reads the gradient of each call of its closure.
            yield from ((each, event) for each in pending if not each.waiting and not is_in_a_step)
            pending = [each for each in pending if each.waiting]
        if isinstance(event, Pass) and event.number in trace.training:
            passes.append(event)
        elif isinstance(event, Backward):
            if _is_for_an_update(event, passes) and trace.optimizers.intersection(event.changed):
                pending.append(MicroBatch(event, passes, trace.optimizers & set(event.changed)))
            passes = []
        elif isinstance(event, Before):
            is_in_a_step = True
        elif isinstance(event, Update):
            is_in_a_step = False
            pending = [each for each in pending if event.optimizer not in each.waiting]
        elif isinstance(event, Batch) and not event.position and event.loader in trace.epochs:
            for each in pending:
                each.is_from_an_earlier_epoch = True


def _is_for_an_update(backward: Backward, passes: list[Pass]) -> bool:
    """An adversarial step wants the gradient of the input, and not that of the weights."""
    is_for_the_input = any(p.inputs_need_gradients and not p.is_checkpointed for p in passes[:1])
    return backward.is_finite and not is_for_the_input
