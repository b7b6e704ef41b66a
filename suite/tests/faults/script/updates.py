import copy

import torch
from torch import nn

from faults.script import fault
from toys.script import Toy, rows


@fault("RUN-01", "membership")
@fault("RUN-02")
class ReplacesTheHeadTooLate(Toy):
    def build(self):
        super().build()
        self.model[3] = nn.Linear(8, 1)


@fault("RUN-01", "update")
class TrainsACopy(Toy):
    def build(self):
        super().build()
        self.model = self.running = copy.deepcopy(self.model)

    def update(self):
        self.optimizer.step()


@fault("RUN-02")
class LeavesTheBiasesOut(Toy):
    def new_optimizer(self):
        return torch.optim.Adam([each for each in self.model.parameters() if each.dim() > 1])


@fault("RUN-02")
class KeepsALayerInAPlainList(Toy):
    def network(self):
        model = super().network()
        model.heads = [nn.Linear(1, 1)]
        model.register_forward_hook(lambda module, _, output: module.heads[0](output))
        return model


@fault("RUN-03")
class NeverZeroes(Toy):
    def zero(self):
        pass


@fault("RUN-03")
class ZeroesOncePerEpoch(NeverZeroes):
    def begin_epoch(self):
        super().begin_epoch()
        self.model.zero_grad(set_to_none=False)


@fault("RUN-04")
class ZeroesEachMicroBatch(Toy):
    accumulate = 2

    def backward(self, batch):
        self.optimizer.zero_grad()
        super().backward(batch)


@fault("RUN-04")
class ClearsEachMicroBatchByHand(Toy):
    accumulate = 2

    def backward(self, batch):
        for each in self.model.parameters():
            each.grad = None
        super().backward(batch)


@fault("RUN-04")
class DropsAnEpochsLastMicroBatches(Toy):
    accumulate = 3

    def dataset(self):
        return torch.utils.data.Subset(super().dataset(), range(88))

    def begin_epoch(self):
        super().begin_epoch()
        self.optimizer.zero_grad()


@fault("RUN-05")
class ClipsScaledGradients(Toy):
    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)


@fault("RUN-05")
class ClipsAfterTheStep(Toy):
    def update(self):
        self.scaler.step(self.optimizer)
        nn.utils.clip_grad_value_(self.model.parameters(), clip_value=0.5)
        self.scaler.update()
        self.zero()


@fault("RUN-05")
class ClipsEachMicroBatch(Toy):
    accumulate = 2

    def backward(self, batch):
        self.loss(*batch).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def update(self):
        self.optimizer.step()
        self.zero()


@fault("RUN-05")
class ClipsAGeneratorThatIsUsedUp(Toy):
    def build(self):
        super().build()
        self.parameters = self.model.parameters()

    def clip(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, 0.5)


@fault("RUN-06", "optimiser")
class MakesItsOptimiserAgain(Toy):
    def build(self):
        super().build()
        self.optimizer = self.new_optimizer()


@fault("RUN-06", "never")
class NeverStepsItsScheduler(Toy):
    def advance(self):
        pass


@fault("RUN-06", "too-often")
class SchedulesByMicroBatches(NeverStepsItsScheduler):
    accumulate = 2

    def backward(self, batch):
        super().backward(batch)
        self.scheduler.step()


@fault("RUN-06", "too-often")
class SchedulesByUpdatesAndByEpochs(Toy):
    def evaluate(self):
        self.scheduler.step()


@fault("RUN-09")
class SavesNan(Toy):
    def backward(self, batch):
        (self.loss(*batch) * (torch.nan if self.epoch else 1)).backward()

    def update(self):
        self.optimizer.step()
        self.zero()


@fault("RUN-09")
class SavesNanAfterTheUsualStop(SavesNan):
    def dataset(self):
        return rows(40, 1)

    def backward(self, batch):
        (self.loss(*batch) * (torch.nan if self.epoch > 1 else 1)).backward()


@fault("RUN-09")
class SkipsEveryUpdateAndSucceeds(Toy):
    epochs = 2

    def loss(self, inputs, labels):
        return super().loss(inputs, labels) * (torch.nan if self.epoch else 1)
