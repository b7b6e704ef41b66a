import torch

from faults.script import fault
from toys.script import Toy, TwoRanks


def without(name):
    return lambda self: {key: part for key, part in Toy.parts(self).items() if key != name}


@fault("RUN-14", "weights")
class LoadsNothingUnderAPrefix(Toy):
    parts = without("model")

    def state(self):
        return super().state() | {"model": self.model.state_dict(prefix="module.")}

    def resume(self):
        super().resume()
        self.model.load_state_dict(self.read()["model"], strict=False)


@fault("RUN-14", "weights")
class SavesNoBuffers(LoadsNothingUnderAPrefix):
    def state(self):
        return super().state() | {"model": dict(self.model.named_parameters())}


@fault("RUN-14", "optimiser", "rate")
class ForgetsTheOptimiser(Toy):
    parts = without("optimizer")


@fault("RUN-14", "rate")
class StartsTheScheduleAgain(Toy):
    parts = without("scheduler")

    def new_scheduler(self):
        return torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))


@fault("RUN-14", "loss-scale")
class ForgetsTheLossScale(Toy):
    parts = without("scaler")


@fault("RUN-15", "data")
class RepeatsTheSavedEpoch(Toy):
    def state(self):
        return super().state() | {"epoch": self.epoch - 1}


class Image(torch.Tensor):
    pass


@fault("RUN-15", "data")
class RepeatsItInASubclassOfTensor(RepeatsTheSavedEpoch):
    def loss(self, inputs, labels):
        return super().loss(inputs.as_subclass(Image), labels)


@fault("RUN-15", "random")
class ForgetsTheGenerator(Toy):
    def read(self):
        return super().read() | {"random": torch.get_rng_state()}


@fault("RUN-16")
class WritesInPlace(Toy):
    def write(self, state, path):
        torch.save(state, path)


@fault("RUN-16")
class DeletesTheOldCheckpointFirst(Toy):
    def write(self, state, path):
        for old in self.out.glob("*.pt"):
            old.unlink()
        super().write(state, path)


@fault("RUN-16")
class ReplacesTwoFilesInTurn(Toy):
    def write(self, state, path):
        optimizer = state.pop("optimizer")
        super().write(state, path)
        super().write(optimizer, self.out / "optimizer.pt")

    def read(self):
        return super().read() | {"optimizer": torch.load(self.out / "optimizer.pt")}


@fault("RUN-16")
class EachRankReplacesItsOwnFile(TwoRanks):
    def write(self, state, path):
        super().write(state, self.out / f"00-{self.rank}.pt")


@fault("RUN-17")
class SavesOnEveryRank(TwoRanks):
    def save(self):
        torch.save(self.state(), self.out / "last.ckpt")
