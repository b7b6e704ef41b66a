"""A sound training script, in steps small enough for a planted fault to replace one."""

import os

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def rows(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.sum(1, keepdim=True) > 0).float())


class Toy:
    """Each epoch has four updates, and ends with an evaluation and a save."""

    ranks, epochs, accumulate, workers = 1, 4, 1, 0

    def __init__(self, out):
        self.out, self.rank, self.epoch = out, int(os.environ["RANK"]), 0

    def main(self, meeting):
        if self.ranks > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            distributed.init_process_group("gloo", meeting, rank=self.rank, world_size=self.ranks)
        self.seed()
        self.data = self.dataset()
        self.build()
        self.scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)
        if list(self.out.glob("*.pt")):
            self.resume()
        self.fit()

    def seed(self):
        torch.manual_seed(self.rank)

    def dataset(self):
        return rows(32 * self.accumulate * self.ranks, 1)

    def network(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def wrapped(self):
        return nn.parallel.DistributedDataParallel(self.model) if self.ranks > 1 else self.model

    def new_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), 0.01)

    def new_scheduler(self):
        return torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)

    def build(self):
        self.model = self.network()
        self.running = self.wrapped()
        self.optimizer = self.new_optimizer()
        self.scheduler = self.new_scheduler()

    def sampler(self):
        sampler = DistributedSampler(self.data, self.ranks, self.rank)
        sampler.set_epoch(self.epoch)
        return sampler

    def batches(self):
        return DataLoader(self.data, 8, sampler=self.sampler(), num_workers=self.workers)

    def fit(self):
        while self.epoch < self.epochs:
            self.begin_epoch()
            for number, batch in enumerate(self.batches(), 1):
                self.backward(batch)
                if number % self.accumulate == 0:
                    self.update()
            self.epoch += 1
            self.evaluate()
            self.save()

    def begin_epoch(self):
        self.model.train()

    def loss(self, inputs, labels):
        return nn.functional.binary_cross_entropy_with_logits(self.running(inputs), labels)

    def backward(self, batch):
        self.scaler.scale(self.loss(*batch) / self.accumulate).backward()

    def update(self):
        self.clip()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.zero()
        self.advance()

    def clip(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def zero(self):
        self.optimizer.zero_grad()

    def advance(self):
        self.scheduler.step()

    def evaluation_mode(self):
        self.model.eval()

    @torch.no_grad()
    def evaluate(self):
        self.evaluation_mode()
        for inputs, _ in DataLoader(rows(16, 2), 8):
            self.predict(inputs)

    def predict(self, inputs):
        return self.model(inputs)

    def parts(self):
        return {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler")}

    def state(self):
        state = {name: part.state_dict() for name, part in self.parts().items()}
        return state | {"epoch": self.epoch, "random": torch.get_rng_state()}

    def save(self):
        self.write(self.state(), self.out / f"{self.epoch:02}-{self.rank}.pt")
        if self.ranks > 1:
            distributed.barrier()

    def write(self, state, path):
        torch.save(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)

    def read(self):
        epochs = [path.name[:2] for path in self.out.glob("*-*.pt")]
        newest = max(each for each in epochs if epochs.count(each) == self.ranks)
        return torch.load(self.out / f"{newest}-{self.rank}.pt")

    def resume(self):
        saved = self.read()
        for name, part in self.parts().items():
            part.load_state_dict(saved[name])
        self.epoch = saved["epoch"]
        torch.set_rng_state(saved["random"])


class TwoRanks(Toy):
    ranks = 2
