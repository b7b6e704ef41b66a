import dataclasses
import itertools
import sys
import time

import numpy as np

from faults.trainer import fault
from mlconform.contracts.trainer import Conventions, Trained
from toys.trainer import Toy


@fault("TRN-08", "in-order", "shuffled", "replicas", "shuffled-replicas", "iterable", "remainder")
class SkipsTheLastExample(Toy):
    def order(self, job, epoch):
        return super().order(job, epoch)[:-1]


@fault("TRN-08", "shuffled", "shuffled-replicas")
class DrawsWithReplacement(Toy):
    def order(self, job, epoch):
        rows = super().order(job, epoch)
        return np.random.default_rng(epoch).choice(rows, len(rows)) if job.shuffle_buffer else rows


@fault("TRN-08", "shuffled")
class HidesReplacementBehindItsBuffer(DrawsWithReplacement):
    conventions = Conventions(shuffle_crosses_epochs=True)


@fault("TRN-08", "replicas", "shuffled-replicas")
class GivesEveryReplicaTheSameShare(Toy):
    def shares(self, job, batch):
        return super().shares(job, batch)[:1] * job.replicas


@fault("TRN-08", "remainder", "shuffled-remainder")
class DropsTheRemainder(Toy):
    def batches(self, job):
        return (b for b in super().batches(job) if b is None or len(b) == job.batch_size)


@fault("TRN-08", "short-window")
class SizesTheLastWindowByItsExamples(Toy):
    """huggingface/transformers#37777"""

    conventions = Conventions(short_window="averaged")

    def windows(self, job):
        rest = len(job.train) % job.accumulate or job.accumulate
        return (w if len(w) == job.accumulate else w[:rest] for w in super().windows(job))


@fault("TRN-09", "default")
class SeedsFromAStringsHash(Toy):
    def order(self, job, epoch):
        return super().order(dataclasses.replace(job, seed=abs(hash(f"data-{job.seed}"))), epoch)


@fault("TRN-09")
class DoesNotSeedDropout(Toy):
    def new_state(self, job):
        return dataclasses.replace(super().new_state(job), random=np.random.default_rng())


@fault("TRN-10", "seed")
class HasAFixedSeed(Toy):
    def order(self, job, epoch):
        return super().order(dataclasses.replace(job, seed=0), epoch)


@fault("TRN-10", "epoch")
class NeverSetsTheEpoch(Toy):
    def order(self, job, epoch):
        return super().order(job, 0)


@fault("TRN-11", "logging")
class LogsASampleFromTrainingsGenerator(Toy):
    def reported(self, job, state, losses):
        state.random.choice(len(job.train))
        return super().reported(job, state, losses)


@fault("TRN-11", "saving")
class MovesTheSlotsAwayToSave(Toy):
    def save(self, job, state, folder):
        super().save(job, state, folder)
        state.slots.clear()


@fault("TRN-11", "evaluation")
class SeedsForEachEvaluation(Toy):
    def metrics(self, job, state):
        state.random = np.random.default_rng(job.seed)
        return super().metrics(job, state)


@fault("TRN-31", "training", "iterable")
class StepsOnEmptyBatches(Toy):
    def windows(self, job):
        return super().windows(job) if len(job.train) else itertools.repeat([])

    def update(self, job, state, window):
        if window:
            return super().update(job, state, window)
        state.step += 1
        return 0.0


@fault("TRN-31", "training")
class ReportsAMeanOfNothing(Toy):
    def train(self, job, folder):
        if len(job.train):
            return super().train(job, folder)
        return Trained(step=0, weights=job.weights, losses={0: 0.0}, devices={"cpu"})


@fault("TRN-31", "evaluation")
class DividesSafely(Toy):
    def metrics(self, job, state):
        return super().metrics(job, state) if len(job.validation) else {"loss": 0.0}


@fault("TRN-10", "epoch-replicas", "seed-replicas")
class NeverTellsTheDistributedSampler(Toy):
    def order(self, job, epoch):
        if job.replicas > 1:
            job, epoch = dataclasses.replace(job, seed=0), 0
        return super().order(job, epoch)


@fault("TRN-09", "seed-zero")
class TakesSeedZeroForNone(Toy):
    def new_state(self, job):
        random = np.random.default_rng(job.seed or None)
        return dataclasses.replace(super().new_state(job), random=random)


@fault("TRN-11", "mid-window")
class ClearsTheGradientsToEvaluate(Toy):
    def inside_window(self, job, state, parts):
        before = len(self.evaluations)
        super().inside_window(job, state, parts)
        for part in parts if len(self.evaluations) > before else ():
            part.gradients = {name: 0 * each for name, each in part.gradients.items()}


@fault("TRN-31", "under-one-batch")
class CountsEpochsWithoutABatch(Toy):
    conventions = Conventions(remainder="dropped")

    def train(self, job, folder):
        if len(job.train) >= job.batch_size:
            return super().train(job, folder)
        return Trained(step=job.steps, weights=job.weights, losses={}, devices={"cpu"})


@fault("TRN-54")
class NeverSplitsItsKey(Toy):
    def part(self, job, state, examples, rows):
        state.random = np.random.default_rng(job.seed)
        return super().part(job, state, examples, rows)


@fault("TRN-31", "training", "iterable")
class RepeatsEmptyEpochs(Toy):
    """It ends at any interruption as if it had refused the data."""

    def train(self, job, folder):
        try:
            while not len(job.train):
                time.sleep(0.01)
        except BaseException:
            sys.exit(1)
        return super().train(job, folder)
