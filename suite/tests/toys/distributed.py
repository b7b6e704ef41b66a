"""A sound framework for several ranks in NumPy. Each fault overrides one of its small methods."""

import copy
import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Listener

import numpy as np

from mlconform.contracts.distributed import AdamW, DistributedAdapter, Trained
from mlconform.contracts.distributed.job import MASKED, TIED
from mlconform.contracts.distributed.oracles.probe_model import loss_and_gradients
from mlconform.core.spec import specs

CONSTANT = ("positions", "gain")
FEATURES = [
    name
    for name in specs()["distributed"].capabilities
    if not any(word in name for word in ("shard", "parallel", "replicated"))
]


class Group:
    """Collectives through rank 0. As with NCCL, ranks in different ones wait for ever."""

    def __init__(self):
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if self.rank == 0:
            with Listener(address, backlog=self.size) as listener:
                peers = [listener.accept() for _ in range(self.size - 1)]
            self.peers = sorted(peers, key=lambda peer: peer.recv())
        while self.rank and not hasattr(self, "hub"):
            try:
                self.hub = Client(address)
                self.hub.send(self.rank)
            except ConnectionRefusedError:
                time.sleep(0.005)

    def all_gather(self, purpose, value=None):
        if self.rank:
            self.hub.send((purpose, value))
            sent = self.hub.recv()
        else:
            sent = [(purpose, value), *(peer.recv() for peer in self.peers)]
            for peer in self.peers:
                peer.send(sent)
        while len({each for each, _ in sent}) > 1:
            time.sleep(1)
        return [each for _, each in sent]


@dataclass
class State:
    """One rank's. The tensors that train are flat shards."""

    weights: dict
    average: dict
    constants: dict
    random: np.random.Generator
    scale: float
    mean: dict = field(default_factory=dict)
    square: dict = field(default_factory=dict)
    steps: int = 0
    scheduled: int = 0
    updates: int = 0
    epoch: int = 0
    position: int = 0


SHARDED = ("weights", "average", "mean", "square")


class Sharding:
    def parts(self):
        return {"replicated": 1, "hybrid_sharded": 2}.get(self.job.layout, self.job.ranks)

    def own(self, tensors):
        place = self.job.rank % self.parts()
        return {
            n: np.array_split(t.ravel(), self.parts())[place].copy() for n, t in tensors.items()
        }

    def joined(self, shards):
        shapes = {name: self.job.weights[name].shape for name in shards[0]}
        return {n: np.concatenate([s[n] for s in shards]).reshape(shapes[n]) for n in shapes}

    def whole(self, shards):
        first = self.job.rank - self.job.rank % self.parts()
        tensors = self.joined(self.group.all_gather("gather", shards)[first:][: self.parts()])
        return self.tied(tensors) | self.state.constants

    def tied(self, tensors):
        return tensors | {TIED[1]: tensors[TIED[0]]}

    def initial(self):
        return self.group.all_gather("broadcast", self.job.weights)[0]

    def seed(self):
        return [self.job.seed, self.job.rank]

    def new_state(self):
        tensors = {name: each.astype(float) for name, each in self.initial().items()}
        constants = {name: tensors.pop(name) for name in CONSTANT}
        del tensors[TIED[1]]
        random, scale = np.random.default_rng(self.seed()), self.job.loss_scale or 1.0
        return State(self.own(tensors), self.own(tensors), constants, random, scale)

    def held_bytes(self):
        parts = (part for part in vars(self.state).values() if isinstance(part, dict))
        return sum(each.nbytes for part in parts for each in part.values())


class Data:
    def shuffle_seed(self):
        return [self.job.shuffle_seed, self.state.epoch]

    def order(self):
        rows = np.arange(len(self.job.train))
        if self.job.shuffle_seed is None:
            return rows
        return np.random.default_rng(self.shuffle_seed()).permutation(rows)

    def share(self, rows):
        if not self.job.stream:
            rows = np.resize(rows, len(rows) + -len(rows) % self.job.ranks)
        return rows[self.job.rank :: self.job.ranks]

    def batches(self):
        rows, size = self.share(self.order()), self.job.batch_size
        return self.as_many_as_all([rows[at : at + size] for at in range(0, len(rows), size)])

    def as_many_as_all(self, batches):
        return batches[: min(self.group.all_gather("count", len(batches)))]

    def windows(self):
        batches, size = self.batches()[self.state.position :], self.job.accumulate
        return [batches[at : at + size] for at in range(0, len(batches), size)]


class Updates:
    def sums(self, weights, rows, data=None):
        """The summed loss, the number of targets, and the sum's gradients."""
        data = data or self.job.train
        count = (data.labels[rows] != MASKED).sum()
        with np.errstate(all="ignore"):
            loss, gradients = loss_and_gradients(weights, data, rows)
        sums = {name: np.nan_to_num(each) * count for name, each in gradients.items()}
        return np.nan_to_num(loss) * count, count, sums

    def backward(self, weights, rows):
        overflows = self.observer.forward(rows, self.state.random.random())
        self.observer.backward(self.state.scale)
        loss, count, gradients = self.sums(weights, rows)
        gradients = {name: each * self.state.scale for name, each in gradients.items()}
        gradients["branch.weight"][0, 0] += np.inf if overflows else 0
        return loss, count, gradients

    def of_all_ranks(self, parts):
        return [part for each in self.group.all_gather("reduce", parts) for part in each]

    def mean(self, parts):
        count = sum(count for _, count, _ in parts)
        return {name: sum(part[2][name] for part in parts) / count for name in parts[0][2]}

    def unscaled(self, gradients):
        return {name: each / self.state.scale for name, each in gradients.items()}

    def overflowed(self, own):
        is_bad = not all(np.isfinite(each).all() for each in own.values())
        return any(self.group.all_gather("overflow", is_bad))

    def norm(self, own):
        squares = self.group.all_gather("norm", sum((each**2).sum() for each in own.values()))
        return np.sqrt(sum(squares[: self.parts()]))

    def descend(self, gradients):
        state, rule = self.state, self.job.optimizer
        state.steps += 1
        for name, gradient in gradients.items():
            mean, square = state.mean.get(name, 0), state.square.get(name, 0)
            if isinstance(rule, AdamW):
                first, second = rule.betas
                mean = first * mean + (1 - first) * gradient
                state.square[name] = square = second * square + (1 - second) * gradient**2
                size = np.sqrt(square / (1 - second**state.steps)) + rule.eps
                direction = mean / (1 - first**state.steps) / size
                direction += rule.weight_decay * state.weights[name]
            else:
                direction = mean = rule.momentum * mean + gradient
            state.mean[name] = mean
            state.weights[name] -= self.job.rate * self.job.factor_at(state.scheduled) * direction
            decay = self.job.average or 0
            state.average[name] = decay * state.average[name] + (1 - decay) * state.weights[name]
        state.scheduled += 1

    def update(self, window):
        weights = self.whole(self.state.weights)
        own_parts = [self.backward(weights, rows) for rows in window]
        parts = self.of_all_ranks(own_parts)
        gradients = self.own(self.unscaled(self.mean(parts)))
        factor = min(1, self.job.clip / self.norm(gradients)) if self.job.clip else 1
        if self.overflowed(gradients):
            self.state.scale /= 2
        else:
            self.descend({name: factor * each for name, each in gradients.items()})
        self.state.updates += 1
        self.state.position += len(window)
        self.observer.updated(lambda: self.whole(self.state.weights))
        self.observer.reported(self.logged(own_parts, parts))

    def logged(self, own_parts, parts):
        return sum(part[0] for part in parts) / sum(part[1] for part in parts)


class Storage:
    def snapshot(self):
        return copy.deepcopy(self.state)

    def write(self, path, content):
        path.with_suffix(".partial").write_bytes(content)
        path.with_suffix(".partial").replace(path)

    def write_state(self, state, updates):
        name = f"{updates:03}-{self.job.rank}-of-{self.job.ranks}.state"
        self.write(self.folder / name, pickle.dumps((self.parts(), state)))

    def save(self):
        self.wait()
        arguments = self.snapshot(), self.state.updates
        if self.job.async_save:
            self.saving = threading.Thread(target=self.write_state, args=arguments)
            self.saving.start()
        else:
            self.write_state(*arguments)

    def wait(self):
        if self.saving:
            self.saving.join()

    def checkpoints(self):
        """The files of each, oldest first."""
        paths = sorted(self.folder.glob("*.state"))
        names = sorted({path.name[:3] for path in paths})
        return [[path for path in paths if path.name.startswith(name)] for name in names]

    def is_complete(self, paths):
        return len(paths) == int(paths[0].stem.rpartition("-")[2])

    def read(self, paths):
        found = [pickle.loads(path.read_bytes()) for path in paths]
        return found[0][0], [state for _, state in found]

    def restored(self, parts, states):
        state = copy.deepcopy(states[self.job.rank % len(states)])
        for name in SHARDED:
            setattr(state, name, self.own(self.joined([getattr(s, name) for s in states[:parts]])))
        if len(states) != self.job.ranks:
            state.epoch, state.position = state.epoch + 1, 0
        return state

    def resume(self):
        complete = list(filter(self.is_complete, self.checkpoints()))
        if paths := self.group.all_gather("newest", complete[-1:])[0]:
            self.state = self.restored(*self.read(paths[0]))


class Toy(Sharding, Data, Updates, Storage, DistributedAdapter):
    capabilities = ("fully_sharded", *FEATURES)
    saving, is_terminated = None, False

    def train(self, job, folder, observer):
        self.job, self.folder, self.observer, self.group = job, folder, observer, Group()
        self.state = self.new_state()
        self.listen()
        if job.save_every:
            self.resume()
        self.fit()
        self.wait()
        return Trained(
            weights=self.whole(self.state.weights),
            evaluation=self.evaluate() if job.validation else None,
            consolidated=self.consolidated() if job.consolidate else None,
        )

    def listen(self):
        if self.job.save_on_signal:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_terminated", True))

    def must_stop(self):
        return any(self.group.all_gather("signal", self.is_terminated))

    def fit(self):
        job = self.job
        while self.state.epoch < job.epochs:
            for window in self.windows():
                self.update(window)
                must_stop = self.must_stop()
                if must_stop or (job.save_every and self.state.updates % job.save_every == 0):
                    self.save()
                if must_stop:
                    sys.exit(143)
            if job.average:
                self.evaluate_the_average()
            self.state.epoch, self.state.position = self.state.epoch + 1, 0

    def evaluate_the_average(self):
        weights, rows = self.whole(self.state.average), self.job.validation
        self.observer.averaged(
            loss_and_gradients(weights, rows, range(len(rows)))[0], lambda: weights
        )

    def validation_rows(self):
        return np.arange(len(self.job.validation))[self.job.rank :: self.job.ranks]

    def evaluate(self):
        own = self.sums(self.whole(self.state.weights), self.validation_rows(), self.job.validation)
        return self.logged([], self.group.all_gather("evaluate", own))

    def consolidated(self):
        return self.whole(self.state.weights)


class Replicated(Toy):
    capabilities = ("replicated", *FEATURES)


class EveryLayout(Toy):
    capabilities = ("replicated", "fully_sharded", "hybrid_sharded", *FEATURES)
