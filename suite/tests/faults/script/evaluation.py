import torch
from torch import nn

from faults.script import fault
from toys.script import Toy


@fault("RUN-07")
class StaysInEvaluationMode(Toy):
    def begin_epoch(self):
        pass


@fault("RUN-07")
class WakesItsFrozenBatchNorm(Toy):
    def begin_epoch(self):
        self.model.train()
        self.model[1].train(self.epoch > 0)


@fault("RUN-08")
class EvaluatesInTrainingMode(Toy):
    def evaluation_mode(self):
        pass


@fault("RUN-08", "statistics")
class EvaluatesWithGradientsAndWithoutAName(Toy):
    def fit(self):
        for _ in range(2):
            for batch in self.batches():
                self.backward(batch)
                self.update()
            self.model(torch.ones(4, 4))


class AlwaysDrops(nn.Module):
    def forward(self, inputs):
        return nn.functional.dropout(inputs, 0.2)


@fault("RUN-08", "dropout")
class DropsWhateverTheMode(Toy):
    def network(self):
        return nn.Sequential(nn.Linear(4, 8), AlwaysDrops(), nn.Linear(8, 1))


@fault("RUN-18", "state")
class SavesInHalfPrecision(Toy):
    def save(self):
        self.model.half()
        super().save()
        self.model.float()


@fault("RUN-18", "random")
class SamplesWithTheGlobalGenerator(Toy):
    def predict(self, inputs):
        return self.model(inputs + torch.randn_like(inputs))


@fault("RUN-18", "random")
class SeedsEachEvaluation(Toy):
    def evaluate(self):
        torch.manual_seed(5)
        super().evaluate()
