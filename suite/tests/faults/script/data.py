import random

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from faults.script import fault
from toys.script import Toy, TwoRanks


@fault("RUN-10", "epochs")
class NeverSetsTheEpoch(Toy):
    def sampler(self):
        return DistributedSampler(self.data, self.ranks, self.rank)


@fault("RUN-10", "epochs")
class AlsoEvaluatesOnItsTrainingRows(NeverSetsTheEpoch):
    @torch.no_grad()
    def evaluate(self):
        self.evaluation_mode()
        for inputs, _ in DataLoader(self.data, 8):
            self.predict(inputs)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@fault("RUN-10", "workers")
class EachWorkerReadsTheWholeStream(Toy):
    epochs = 1

    def batches(self):
        return DataLoader(Stream(self.data), 8, num_workers=2)


@fault("RUN-11")
class GivesEachRankAllRows(TwoRanks):
    def sampler(self):
        return None


@fault("RUN-11")
class AugmentsTheSameRowsOnEachRank(GivesEachRankAllRows):
    def loss(self, inputs, labels):
        return super().loss(inputs + torch.randn_like(inputs), labels)


@fault("RUN-12")
class RunsTheModuleInsideTheWrapper(TwoRanks):
    def wrapped(self):
        return super().wrapped().module


@fault("RUN-13")
class LeavesNumpyUnseeded(Toy):
    def dataset(self):
        inputs, labels = super().dataset().tensors
        return TensorDataset(inputs[order := np.random.permutation(len(inputs))], labels[order])


@fault("RUN-13")
class SeedsAfterMakingTheModel(Toy):
    def seed(self):
        pass

    def build(self):
        super().build()
        torch.manual_seed(0)


@fault("RUN-13")
class WeighsItsLossWithPythonsGenerator(Toy):
    def loss(self, inputs, labels):
        return super().loss(inputs, labels) * random.random()
