"""Faults that real frameworks have shipped."""

import dataclasses
import itertools

import numpy as np

from faults.trainer import fault
from toys.trainer import Toy


@fault("TRN-47", "first", "overflow")
class TakesTheFirstScoreUnchecked(Toy):
    """Lightning-AI/pytorch-lightning#2636"""

    def save_if_best(self, state, folder, loss):
        if state.best == np.inf or loss < state.best:
            state.best = loss
            self.write(folder / "best", self.encoded(state))


@fault("TRN-41", "up-and-down")
class ResumesWithTheLatestScoreAsTheBest(Toy):
    """Deci-AI/super-gradients#1932"""

    def save_if_best(self, state, folder, loss):
        state.latest = loss
        super().save_if_best(state, folder, loss)

    def restored(self, job, saved):
        return dataclasses.replace(saved, best=saved.latest)


@fault("TRN-06", "tight")
class ClipsTheRunningSum(Toy):
    """facebookresearch/lingua#59"""

    def mean(self, job, parts):
        total, targets = dict.fromkeys(job.weights, 0), sum(part.targets for part in parts)
        for part in parts:
            total = self.clipped(job, {n: total[n] + part.gradients[n] / targets for n in total})
        return total


@fault("TRN-23", "dropout-back-on")
@fault("TRN-11", "evaluation")
class SetsTrainModeOncePerEpoch(Toy):
    """fartashf/vsepp#4"""

    def switch(self, state, training):
        state.training &= training

    def update(self, job, state, window):
        state.training |= state.batches % (len(job.train) // job.batch_size) == 0
        return super().update(job, state, window)


@fault("TRN-15", "dropout", "scenarios")
@fault("TRN-44", "scenarios")
class RestoresTheRandomStateOnlyMidEpoch(Toy):
    """huggingface/transformers#17032"""

    def restored(self, job, saved):
        done = itertools.islice(self.windows(job), saved.position)
        is_mid_epoch = sum(len(batch) for window in done for batch in window) % len(job.train)
        random = saved.random if is_mid_epoch else self.new_state(job).random
        return dataclasses.replace(super().restored(job, saved), random=random)


@fault("TRN-41", "one-run", "keep-one")
class ProtectsTheBestInPlaceOfTheNewest(Toy):
    """huggingface/transformers#11748"""

    def rotate(self, job, folder):
        files = self.files(folder)
        if (folder / "best").exists():
            best = folder / f"{self.read(folder / 'best').step}.ckpt"
            if best in files:
                files[files.index(best)], files[-1] = files[-1], best
        for path in files[: -(job.keep or 0)]:
            path.unlink()
