"""Faults that real frameworks have shipped."""

import numpy as np

from faults.distributed import fault
from mlconform.contracts.distributed import AdamW
from toys.distributed import Replicated, Toy


@fault("DIST-08", "accumulate")
class LastPassDecidesWhatIsReduced(Replicated):
    """pytorch/pytorch#69031

    With deferred sync, the branch stays local unless some rank's closing micro-batch uses it.
    """

    def update(self, window):
        self.closing = window[-1]
        super().update(window)

    def of_all_ranks(self, parts):
        self.local = parts
        return super().of_all_ranks(parts)

    def mean(self, parts):
        mean = super().mean(parts)
        if self.job.defer_sync and self.job.has_unused_parameters:
            used = self.job.train.uses_branch[self.closing].any()
            if not any(self.group.all_gather("used", used)):
                own = sum(part[2]["branch.weight"] for part in self.local)
                mean["branch.weight"] = own * self.job.ranks / sum(part[1] for part in parts)
        return mean


@fault("DIST-17", "stream")
class StreamPositionFrozenAfterResume(Toy):
    """huggingface/datasets#8295

    A resumed stream reads on correctly, but saves position 0 for the rest of that pass.
    """

    resumed_in = None

    def restored(self, parts, states):
        state = super().restored(parts, states)
        self.resumed_in = state.epoch
        return state

    def snapshot(self):
        state = super().snapshot()
        if self.job.stream and state.epoch == self.resumed_in:
            state.position = 0
        return state


@fault("DIST-17", "epoch-end")
class BoundaryResumeSkipsAnEpoch(Toy):
    """verl-project/verl#7401

    The epoch comes from the update count, while the loader comes back exhausted.
    """

    def restored(self, parts, states):
        state = super().restored(parts, states)
        if len(states) == self.job.ranks:
            state.epoch = state.updates // (self.job.steps // self.job.epochs)
        return state


@fault("DIST-23", "before-the-first-step")
class SaveStepsAColdOptimizer(Toy):
    """Tencent-Hunyuan/UniRL#440

    Saving an AdamW without state makes a dummy step, which leaves its counter at 1.
    """

    def snapshot(self):
        if isinstance(self.job.optimizer, AdamW) and not self.state.mean:
            self.state.mean = {n: np.zeros_like(w) for n, w in self.state.weights.items()}
            self.state.square = {n: np.zeros_like(w) for n, w in self.state.weights.items()}
            self.state.steps = 1
        return super().snapshot()


@fault("DIST-10", "even-evaluation")
class EvenValidationLosesLastBatch(Toy):
    """huggingface/accelerate#952

    The last global batch is cut to the remainder, also when that is zero.
    """

    def validation_rows(self):
        count, size = len(self.job.validation), self.job.batch_size * self.job.ranks
        kept = (count - 1) // size * size + count % size
        return np.arange(kept)[self.job.rank :: self.job.ranks]


@fault("DIST-16", "many-saves")
class RotationSortsAsText(Toy):
    """huggingface/transformers#27138

    Two checkpoints are kept, chosen by the text of their number, so 10 goes before 8 and 9.
    """

    def write_state(self, state, updates):
        super().write_state(state, updates)
        own = self.folder.glob(f"*-{self.job.rank}-of-{self.job.ranks}.state")
        for path in sorted(own, key=lambda path: str(int(path.name[:3])))[:-2]:
            path.unlink()


@fault("DIST-16", "scenarios")
class ResumeEpochFromMicroBatches(Toy):
    """kohya-ss/sd-scripts#2425

    The epoch to resume in is micro-batches divided by updates per epoch.
    """

    def restored(self, parts, states):
        state = super().restored(parts, states)
        if len(states) == self.job.ranks and not self.job.stream:
            per_epoch, size = self.job.steps // self.job.epochs, self.job.accumulate
            state.epoch = state.updates * size // per_epoch
            state.position = state.updates % per_epoch * size
        return state


@fault("DIST-17", "later-epoch")
class ResumeShufflesAsFirstEpoch(Toy):
    """huggingface/accelerate#2016

    The loader counts its own passes from 0 in a new process, and shuffles by that count.
    """

    first_epoch = 0

    def restored(self, parts, states):
        state = super().restored(parts, states)
        self.first_epoch = state.epoch
        return state

    def shuffle_seed(self):
        return [self.job.shuffle_seed, self.state.epoch - self.first_epoch]


@fault("DIST-13", "evaluation", hangs=True)
class UnevenValidationHangs(Toy):
    """lhotse-speech/lhotse#1277

    Whole validation batches are dealt out in turn. Each forward is a collective.
    """

    def evaluate(self):
        rows, size = np.arange(len(self.job.validation)), self.job.batch_size
        batches = [rows[at : at + size] for at in range(0, len(rows), size)]
        own = [
            self.sums(self.whole(self.state.weights), batch, self.job.validation)
            for batch in batches[self.job.rank :: self.job.ranks]
        ]
        return self.logged([], self.of_all_ranks(own))
