"""A sound trainer in NumPy, in steps small enough for a planted fault to replace one."""

import copy
import dataclasses
import itertools
import json
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mlconform.contracts.trainer import Adam, Evaluated, Sgd, Trained, TrainerAdapter
from mlconform.core.spec import specs

KEYS = {"steps": "run.steps", "rate": "sgd.rate", "momentum": "sgd.momentum"}


def bfloat16(array):
    bits = np.asarray(array, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


@dataclasses.dataclass
class State:
    weights: dict
    random: np.random.Generator
    slots: dict = dataclasses.field(default_factory=dict)
    step: int = 0
    scheduled: int = 0
    position: int = 0
    best: float = np.inf
    training: bool = True
    scale: float = 1.0
    skipped: int = 0
    batches: int = 0


@dataclasses.dataclass
class Part:
    """Sums over one replica's share of one batch."""

    loss: float
    targets: float
    gradients: dict
    logits: np.ndarray


class Data:
    def order(self, job, epoch):
        if not job.shuffle_buffer:
            return np.arange(len(job.train))
        return np.random.default_rng([job.seed, epoch]).permutation(len(job.train))

    def batches(self, job):
        """None marks the end of an epoch."""
        rows, size = np.zeros(0, int), job.batch_size
        for epoch in itertools.count():
            rows = np.concatenate([rows, self.order(job, epoch)])
            *whole, rows = np.split(rows, range(size, len(rows) + 1, size))
            yield from whole
            if len(rows) and self.conventions.remainder == "kept":
                yield rows
            if self.conventions.remainder != "carried":
                rows = rows[:0]
            yield None

    def windows(self, job):
        if len(job.train) < (job.batch_size if self.conventions.remainder == "dropped" else 1):
            raise ValueError("no examples")
        window = []
        for batch in self.batches(job):
            window += [] if batch is None else [batch]
            is_cut = batch is None and window and self.conventions.short_window != "carried"
            if is_cut or len(window) == job.accumulate:
                if not (is_cut and self.conventions.short_window == "dropped"):
                    yield window
                window = []

    def last_step(self, job):
        if not job.epochs:
            return job.steps
        whole = {"kept": np.ceil, "dropped": np.floor, "carried": float}[self.conventions.remainder]
        ends = np.floor(whole(len(job.train) / job.batch_size) * np.arange(job.epochs + 1))
        whole = {"carried": float, "dropped": np.floor}.get(self.conventions.short_window, np.ceil)
        return round(sum(whole(batches / job.accumulate) for batches in np.diff(ends)))

    def shares(self, job, batch):
        return [share for share in np.array_split(batch, job.replicas) if len(share)]


class Arithmetic:
    def output_layer(self, state):
        return state.weights["embedding"]

    def tied(self, as_input, as_output):
        return {"embedding": as_input + as_output}

    def token_part(self, state, ids, labels, mask):
        hidden = state.weights["embedding"][ids] + state.weights["positions"]
        logits = hidden @ self.output_layer(state).T + state.weights["bias"]
        chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        truth = labels[..., None] == np.arange(logits.shape[-1])
        slopes = (chances - truth) * mask[..., None]
        as_input = np.zeros_like(state.weights["embedding"])
        np.add.at(as_input, ids, slopes @ self.output_layer(state))
        gradients = self.tied(as_input, np.tensordot(slopes, hidden, [(0, 1), (0, 1)]))
        loss = -(np.log(chances[truth]) * mask.ravel()).sum()
        return Part(loss, mask.sum(), gradients | {"bias": slopes.sum((0, 1))}, logits)

    def part(self, job, state, examples, rows):
        inputs, labels, mask = examples.inputs[rows], examples.labels[rows], examples.mask[rows]
        if job.model == "tokens":
            return self.token_part(state, inputs, labels, mask)
        if state.training and job.dropout:
            inputs = inputs * (state.random.random(inputs.shape) >= job.dropout) / (1 - job.dropout)
        rounded = bfloat16 if job.precision == "bfloat16" else np.float32
        logits = rounded(rounded(inputs) @ rounded(state.weights["kernel"])) + state.weights["bias"]
        slopes = ((1 + np.tanh(logits / 2)) / 2 - labels) * mask
        loss = ((np.logaddexp(0, logits) - logits * labels) * mask).sum()
        return Part(loss, mask.sum(), {"kernel": inputs.T @ slopes, "bias": slopes.sum(0)}, logits)

    def mean(self, job, parts):
        targets = sum(part.targets for part in parts)
        return {
            name: sum(p.gradients[name] for p in parts) / targets for name in parts[0].gradients
        }

    def loss(self, job, parts):
        return sum(part.loss for part in parts) / sum(part.targets for part in parts)

    def penalised(self, job, state, gradients):
        names = ["kernel", "bias"] if self.conventions.bias_penalised else ["kernel"]
        names = names if job.l2 else []
        return gradients | {name: gradients[name] + job.l2 * state.weights[name] for name in names}

    def unscaled(self, job, state, gradients):
        return {
            name: np.float32(each * state.scale) / state.scale for name, each in gradients.items()
        }

    def skip(self, job, state):
        state.scale /= 2
        state.skipped += not self.conventions.adam_counts_skips

    def clipped(self, job, gradients):
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))
        share = min(1, job.clip / norm) if job.clip else 1
        return {name: share * each for name, each in gradients.items()}

    def rate(self, job, state):
        ahead = job.warmup and not self.conventions.warmup_starts_at_zero
        return job.rate_at(state.scheduled + ahead)

    def group_factor(self, job, name):
        return job.bias_factor if name == "bias" else 1

    def decay(self, job, state, name):
        return 0 if name == "bias" else self.rate(job, state) * job.weight_decay

    def direction(self, rule, slots, gradient, step):
        if not isinstance(rule, Adam):
            slots[0] = rule.momentum * slots[0] + gradient
            return slots[0]
        slots[0] += (1 - rule.beta_1) * (gradient - slots[0])
        slots[1] += (1 - rule.beta_2) * (gradient**2 - slots[1])
        mean, square = slots[0] / (1 - rule.beta_1**step), slots[1] / (1 - rule.beta_2**step)
        return mean / (np.sqrt(square) + rule.epsilon)

    def descend(self, job, state, gradients):
        for name, gradient in gradients.items():
            slots = state.slots.setdefault(name, [0, 0])
            count = state.step + 1 - state.skipped
            rate = self.rate(job, state) * self.group_factor(job, name)
            move = rate * self.direction(job.optimizer, slots, gradient, count)
            kept = 1 - self.decay(job, state, name)
            state.weights[name] = np.float32(kept * state.weights[name] - move)

    def inside_window(self, job, state, parts):
        self.evaluate_if_due(job, state)

    def update(self, job, state, window):
        parts = []
        for batch in window:
            if parts:
                self.inside_window(job, state, parts)
            parts += [self.part(job, state, job.train, rows) for rows in self.shares(job, batch)]
            state.batches += 1
        gradients = self.mean(job, parts)
        if self.conventions.short_window == "scaled":
            gradients = {n: each * len(window) / job.accumulate for n, each in gradients.items()}
        gradients = self.unscaled(job, state, gradients) if job.loss_scale else gradients
        if job.loss_scale and not all(np.isfinite(each).all() for each in gradients.values()):
            self.skip(job, state)
        else:
            self.descend(job, state, self.clipped(job, self.penalised(job, state, gradients)))
        state.step += 1
        state.scheduled += 1
        state.position += 1
        return self.loss(job, parts)


class Storage:
    def files(self, folder):
        return sorted(folder.glob("*.ckpt"), key=lambda path: int(path.stem))

    def encoded(self, state):
        content = pickle.dumps(state)
        return content + zlib.crc32(content).to_bytes(4)

    def write(self, path, content):
        partial = path.with_suffix(".partial")
        with partial.open("wb", buffering=4096) as file:
            for start in range(0, len(content), 1 << 16):
                file.write(content[start : start + (1 << 16)])
        partial.replace(path)

    def read(self, path):
        content = path.read_bytes()
        if zlib.crc32(content[:-4]).to_bytes(4) != content[-4:]:
            raise ValueError(f"{path} is damaged")
        return pickle.loads(content)

    def save(self, job, state, folder):
        self.require_finite(*state.weights.values())
        self.write(folder / f"{state.step}.ckpt", self.encoded(state))
        self.rotate(job, folder)

    def snapshot(self, state):
        return copy.deepcopy(state)

    def rotate(self, job, folder):
        for path in self.files(folder)[: -(job.keep or 0)]:
            path.unlink()

    def newest(self, folder):
        return next(map(self.read, self.files(folder)[-1:]), None)

    def restored(self, job, saved):
        if any(saved.weights[name].shape != each.shape for name, each in job.weights.items()):
            raise ValueError("another model")
        return saved

    def save_if_best(self, state, folder, loss):
        if loss < state.best:
            state.best = loss
            self.write(folder / "best", self.encoded(state))

    def checkpoints(self, job, folder):
        return {state.step: state.weights for state in map(self.read, self.files(folder))}

    def best(self, job, folder):
        return self.read(folder / "best").weights


class Evaluation:
    def validation_batches(self, job):
        rows = np.arange(len(job.validation))
        return np.split(rows, rows[job.validation_batch_size :: job.validation_batch_size])

    def validation_shares(self, job):
        return [rows for batch in self.validation_batches(job) for rows in self.shares(job, batch)]

    def validation_loss(self, job, parts):
        return self.loss(job, parts)

    def precision(self, scores, hits, positives):
        ranks = np.flatnonzero(hits[np.argsort(-scores)]) + 1
        return (np.arange(1, len(ranks) + 1) / ranks).sum() / max(positives, 1)

    def ranking(self, scores, truth):
        places = np.argsort(np.argsort(-scores))
        best, counts = places < 20, truth.sum(1)
        classes = zip(scores.T, truth.T, best.T, strict=True)
        return {
            "hit_at_one": truth[places == 0].mean(),
            "perr": ((truth & (places < counts[:, None])).sum(1) / np.maximum(counts, 1)).mean(),
            "map": np.mean([self.precision(s[b], t[b], t.sum()) for s, t, b in classes]),
            "gap": self.precision(scores[best], truth[best], truth.sum()),
        }

    def switch(self, state, training):
        state.training = training

    def metrics(self, job, state):
        if not len(job.validation):
            raise ValueError("no examples")
        self.switch(state, False)
        shares = self.validation_shares(job)
        parts = [self.part(job, state, job.validation, rows) for rows in shares]
        self.switch(state, True)
        if job.model == "tokens":
            return {"loss": self.validation_loss(job, parts)}
        truth = job.validation.labels[np.concatenate(shares)] > 0
        scores = np.concatenate([part.logits for part in parts])
        return {"loss": self.validation_loss(job, parts), **self.ranking(scores, truth)}

    def evaluate_if_due(self, job, state):
        if job.evaluate_every_batches and state.batches % job.evaluate_every_batches == 0:
            self.evaluations[state.step] = self.metrics(job, state)

    def evaluate(self, job, times):
        state = self.new_state(job)
        results = [self.metrics(job, state) for _ in range(times)]
        return Evaluated(results=results, weights=state.weights, replicas=job.replicas)

    def evaluate_checkpoint(self, job, folder):
        return self.metrics(job, self.restored(job, self.read(self.files(folder)[-1])))


class Config:
    def config_keys(self):
        return KEYS

    def merged(self, defaults, files, overrides):
        return {key: value for each in [defaults, *files, overrides] for key, value in each.items()}

    def validate(self, settings):
        if unknown := settings.keys() - KEYS.values():
            raise KeyError(unknown)
        if not isinstance(settings["run.steps"], int) or not settings["sgd.rate"] >= 0:
            raise ValueError(settings)

    def record(self, folder, defaults, settings):
        (folder / "config.json").write_text(json.dumps(settings))

    def train_configured(self, job, folder, files, overrides):
        defaults = dict(
            zip(KEYS.values(), (job.steps, job.rate, job.optimizer.momentum), strict=True)
        )
        settings = self.merged(defaults, files, overrides)
        self.validate(settings)
        self.record(folder, defaults, settings)
        steps, rate, momentum = (settings[key] for key in KEYS.values())
        job = dataclasses.replace(job, steps=steps, rate=rate, optimizer=Sgd(momentum))
        return self.train(job, folder)

    def train_recorded(self, job, folder, earlier):
        recorded = json.loads((earlier / "config.json").read_text())
        return self.train_configured(job, folder, [recorded], {})


class Toy(Data, Arithmetic, Storage, Evaluation, Config, TrainerAdapter):
    capabilities = tuple(specs()["trainer"].capabilities.keys() - {"records", "video_model"})

    def new_state(self, job):
        return State(dict(job.weights), np.random.default_rng(job.seed), scale=job.loss_scale or 1)

    def start(self, job, folder):
        saved = self.newest(folder) if job.save_every else None
        return self.restored(job, saved) if saved else self.new_state(job)

    def is_done(self, job, state):
        return state.step >= job.steps

    def is_saved(self, job, state):
        return state.step % job.save_every == 0 or state.step == job.steps

    def require_finite(self, *arrays):
        if not all(np.isfinite(array).all() for array in arrays):
            raise FloatingPointError("not finite")

    def reported(self, job, state, losses):
        length = {"last": 1, "window": job.log_every, "running": len(losses)}
        return np.mean(losses[-length[self.conventions.reported_loss] :])

    def wait_for(self, saves):
        for save in saves:
            save.result()

    def train(self, job, folder):
        saves = []
        with ThreadPoolExecutor(1) as writer:

            def save(state):
                if job.async_save:
                    saves.append(writer.submit(self.save, job, self.snapshot(state), folder))
                else:
                    self.save(job, state, folder)

            trained = self.loop(dataclasses.replace(job, steps=self.last_step(job)), folder, save)
        self.wait_for(saves)
        return trained

    @np.errstate(all="ignore")
    def loop(self, job, folder, save):
        state = self.start(job, folder)
        windows = itertools.islice(self.windows(job), state.position, None)
        losses, reports, evaluations = [], {}, {}
        self.evaluations = evaluations
        while not self.is_done(job, state):
            losses.append(self.update(job, state, next(windows)))
            self.require_finite(losses[-1])
            if job.log_every and state.step % job.log_every == 0:
                reports[state.step] = self.reported(job, state, losses)
            self.evaluate_if_due(job, state)
            if job.evaluate_every and state.step % job.evaluate_every == 0:
                evaluations[state.step] = self.metrics(job, state)
                if job.keep_best:
                    self.save_if_best(state, folder, evaluations[state.step]["loss"])
            if job.save_every and self.is_saved(job, state):
                save(state)
        return Trained(
            step=state.step,
            weights=state.weights,
            losses=reports,
            evaluations=evaluations,
            devices={"cpu"},
            replicas=job.replicas,
        )
