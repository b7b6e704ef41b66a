"""Sound scripts that look like faulty ones."""

import contextlib
import copy
import os
import tempfile
import threading

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from toys.script import Toy, TwoRanks, rows


class Unscaled(Toy):
    def backward(self, batch):
        self.loss(*batch).backward()

    def update(self):
        self.optimizer.step()
        self.zero()
        self.advance()


class MeasuresGradientsBeforeItSaves(Toy):
    def evaluate(self):
        super().evaluate()
        self.loss(*rows(16, 2).tensors).backward()
        self.zero()


class Gan(Unscaled):
    def build(self):
        super().build()
        self.generator = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
        self.generators = torch.optim.Adam(self.generator.parameters(), 0.01)

    def parts(self):
        return super().parts() | {"generator": self.generator, "generators": self.generators}

    def backward(self, batch):
        self.optimizer.zero_grad()
        self.model(batch[0]).mean().backward()
        with torch.no_grad():
            fakes = self.generator(torch.randn(8, 2))
        (-self.model(fakes)).mean().backward()
        self.optimizer.step()

    def update(self):
        self.generators.zero_grad()
        self.model(self.generator(torch.randn(8, 2))).mean().backward()
        nn.utils.clip_grad_norm_(self.generator.parameters(), 1.0)
        self.generators.step()
        self.advance()


class TwoOptimisersAndOneBackwardPass(Unscaled):
    def new_optimizer(self):
        self.heads = torch.optim.SGD(self.model[3].parameters(), 0.1, 0.9)
        return torch.optim.Adam(self.model[:3].parameters())

    def parts(self):
        return super().parts() | {"heads": self.heads}

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        super().update()
        self.heads.step()
        self.heads.zero_grad(set_to_none=False)


class HasATeacher(Toy):
    def build(self):
        super().build()
        self.teacher = copy.deepcopy(self.model)

    def loss(self, inputs, labels):
        with torch.no_grad():
            labels = self.teacher(inputs).sigmoid()
        return super().loss(inputs, labels)


class FreezesLayersAndBatchNorm(Toy):
    def network(self):
        (model := super().network())[:2].requires_grad_(False)
        return model

    def begin_epoch(self):
        super().begin_epoch()
        self.model[1].eval()


class CheckpointsActivations(Toy):
    is_reentrant = False

    def loss(self, inputs, labels):
        hidden = checkpoint(self.model[1:], self.model[0](inputs), use_reentrant=self.is_reentrant)
        return nn.functional.binary_cross_entropy_with_logits(hidden, labels)


class CheckpointsActivationsReentrantly(CheckpointsActivations):
    is_reentrant = True


class IsFusedAndSkipsUpdates(Toy):
    def new_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01, fused=True)

    def backward(self, batch):
        super().backward(batch)
        if self.scheduler.last_epoch % 3 == 0:
            self.model[0].weight.grad[0, 0] = torch.inf


class SkipsUpdates(IsFusedAndSkipsUpdates):
    new_optimizer = Toy.new_optimizer


class RepeatsOneFullBatch(Toy):
    epochs = 14

    def batches(self):
        return [self.data.tensors]


class WarmsUpFromZero(Toy):
    def new_scheduler(self):
        stages = torch.optim.lr_scheduler
        warm_up = stages.LambdaLR(self.optimizer, lambda step: max(0, step - 2) / 4)
        return stages.SequentialLR(self.optimizer, [warm_up, super().new_scheduler()], [6])


class SchedulesByEpochs(Toy):
    def advance(self):
        pass

    def evaluate(self):
        super().evaluate()
        self.scheduler.step()


class ClearsGradientsByHand(Toy):
    accumulate = 2

    def zero(self):
        for each in self.model.parameters():
            each.grad.data.zero_()


class HasAClosure(Unscaled):
    def new_optimizer(self):
        return torch.optim.LBFGS(self.model.parameters(), 0.1, max_iter=3)

    def backward(self, batch):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss(*batch)).backward()
            return loss

        self.optimizer.step(closure)

    def update(self):
        self.advance()


class IsSharpnessAware(Unscaled):
    def backward(self, batch):
        self.loss(*batch).backward()
        self.zero()
        super().backward(batch)


class TrainsAdversarially(Unscaled):
    def backward(self, batch):
        inputs = batch[0].requires_grad_()
        self.loss(inputs, batch[1]).backward()
        self.zero()
        super().backward([(inputs + 0.1 * inputs.grad.sign()).detach(), batch[1]])


class ClampsItsWeights(Unscaled):
    def update(self):
        super().update()
        self.model[0].weight.data.clamp_(-0.1, 0.1)


class HasAFreeParameterAndAnUnusedHead(Toy):
    def network(self):
        self.extras = nn.ModuleDict({"unused": nn.Linear(1, 1)})
        self.extras.temperature = nn.Parameter(torch.ones(()))
        return super().network()

    def new_optimizer(self):
        return torch.optim.Adam([*self.model.parameters(), *self.extras.parameters()])

    def parts(self):
        return super().parts() | {"extras": self.extras}

    def loss(self, inputs, labels):
        return super().loss(inputs * self.extras.temperature, labels)


class SamplesInAForkOfTheGenerator(Toy):
    def predict(self, inputs):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return self.model(inputs + torch.randn_like(inputs))


class SavesInTheBackground(Toy):
    def write(self, state, path):
        threading.Timer(0.05, super().write, [copy.deepcopy(state), path]).start()

    def begin_epoch(self):
        super().begin_epoch()
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()


class HasArithmeticThatNeverRepeats(Toy):
    def loss(self, inputs, labels):
        return super().loss(inputs, labels) * (1 + os.urandom(1)[0] / 1e4)


class IsLazy(Toy):
    def network(self):
        model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        model(torch.ones(2, 4))
        return model


class RetriesAStepThatRaised(HasAClosure):
    def backward(self, batch):
        with contextlib.suppress(ZeroDivisionError):
            self.optimizer.step(lambda: 1 / 0)
        super().backward(batch)


class SavesThroughTemporaryFiles(TwoRanks):
    def write(self, state, path):
        with tempfile.NamedTemporaryFile(dir=self.out, delete=False) as file:
            torch.save(state, file)
        os.replace(file.name, path)  # noqa: PTH105


class ShardsItsOptimiser(TwoRanks):
    def new_optimizer(self):
        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, lr=0.01)

    def parts(self):
        return super().parts() | {"optimizer": self.optimizer.optim}

    def resume(self):
        super().resume()
        self.optimizer.param_groups[0]["lr"] = self.scheduler.get_last_lr()[0]


class IsFullySharded(Unscaled, TwoRanks):
    def seed(self):
        torch.manual_seed(0)

    def wrapped(self):
        return fully_shard(self.model, reshard_after_forward=True)


class IsTensorParallel(IsFullySharded):
    def network(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def wrapped(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(self.model, init_device_mesh("cpu", (2,)), plan)

    def sampler(self):
        return None
