"""A resumed run equals the unbroken one, wherever its random numbers and its batches come from."""

import collections
import contextlib
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import mlconform_reference.pipeline as ds
from mlconform_reference import ema

STORED = Path(__file__).parent / "stored/format-1/ema"
NOISE = np.random.default_rng()


def fit(make, folder, epochs, seed=0, hooks=(), **options):
    """Every value that the loss saw. `make` gives the batches, or those and an augmentation."""
    torch.manual_seed(seed)
    ds.config.set_seed(seed)  # Python's and NumPy's too.
    NOISE.bit_generator.state = np.random.PCG64(seed).state
    batches, noise = made if isinstance(made := make(), tuple) else (made, float)
    model, seen = nn.Linear(1, 1), []

    def loss(model, batch):
        values = np.ravel(np.asarray(batch)).tolist()
        seen.append([*values, float(noise()), torch.rand(()).item()])
        return model(torch.ones(1)).sum()

    hooks = [ema.OptimizerHook(), ema.CheckpointHook(folder), *hooks]
    runner = ema.Runner(model, torch.optim.SGD(model.parameters(), 0.1), loss, hooks)
    with contextlib.suppress(SystemExit):
        runner.fit(batches, epochs, resume=ema.latest_checkpoint(folder), **options)
    return seen


class Rows:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + float(self.noise())


class Jitter:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng(5)
        return self.generator.random()


class Endless(IterableDataset):
    """Each epoch is the next three rows of one stream."""

    def __init__(self):
        self.position, self.generator = np.int64(0), np.random.RandomState(0)

    def __iter__(self):
        for _ in range(3):
            self.position += 1
            yield self.position + self.generator.rand()

    def state_dict(self):
        return {"position": self.position, "random": self.generator.get_state()}

    def load_state_dict(self, state):
        assert type(state["position"]) is np.int64
        self.position = state["position"]
        self.generator.set_state(state["random"])


class FinishesItsPass:
    """A loaded position holds for the next pass only, even if it is the end."""

    start = position = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.position in range(start + 1, 4):
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


def seeded():
    return torch.Generator().manual_seed(1)


def held_by_a_closure():
    generator = random.Random(3)
    return [0], lambda: generator.gauss()


def pipeline():
    rows = ds.GeneratorDataset([(float(n),) for n in range(6)], ["x"])
    return rows.map(lambda x: x + ds.rng().random(), "x").batch(2)


def in_workers(kind, **options):
    return kind(Rows(np.random.rand), 3, shuffle=True, num_workers=1, **options)


def validated_by_persistent_workers():
    validation = DataLoader([0], num_workers=1, persistent_workers=True)
    return [0], lambda: sum(validation)


SOURCES = {
    "numpy": lambda: ([0], np.random.randn),
    "python": lambda: ([0], lambda: random.gauss()),
    "a global generator": lambda: ([0], lambda: NOISE.random()),
    "a closure's generator": held_by_a_closure,
    "the loader's generator": lambda: DataLoader(range(6), 2, shuffle=True, generator=seeded()),
    "a sampler's generator": lambda: DataLoader(
        range(6), 2, sampler=WeightedRandomSampler([1] * 6, 6, generator=seeded())
    ),
    "a dataset's generator": lambda: DataLoader(
        Subset(Rows(np.random.default_rng(2).random), [0, 1, 2])
    ),
    "a generator made on first use": lambda: DataLoader(Rows(Jitter())),
    "workers": lambda: in_workers(DataLoader),
    "persistent workers": lambda: in_workers(DataLoader, persistent_workers=True),
    "another loader's persistent workers": validated_by_persistent_workers,
    "a position": Endless,
    "a position inside a loader": lambda: DataLoader(Endless()),
    "a pass to finish": FinishesItsPass,
    "torchdata": lambda: StatefulDataLoader(range(6), 2, shuffle=True),
    "torchdata with a position": lambda: StatefulDataLoader(Endless()),
    "torchdata with workers": lambda: in_workers(StatefulDataLoader, persistent_workers=True),
    "our dataset": pipeline,
    "our iterator": lambda: pipeline().create_tuple_iterator(num_epochs=4),
}


@pytest.mark.parametrize("source", SOURCES)
def test_two_resumes_give_the_batches_and_numbers_of_the_unbroken_run(tmp_path, source):
    unbroken = fit(SOURCES[source], tmp_path / "a", 4)

    parts = [fit(SOURCES[source], tmp_path / "b", e, seed) for e, seed in ((1, 0), (2, 7), (4, 8))]

    assert [batch for part in parts for batch in part] == unbroken
    assert parts[0] != parts[1]


class IsTerminated(ema.Hook):
    def __init__(self, *steps):
        self.steps = steps

    def after_step(self, runner):
        if runner.step in self.steps:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("source", SOURCES)
def test_resumes_within_epochs_give_those_of_the_unbroken_run(tmp_path, source):
    unbroken = fit(SOURCES[source], tmp_path / "a", 4)

    hooks = [IsTerminated(1, 3, 4)]
    parts = [fit(SOURCES[source], tmp_path / "b", 4, seed, hooks) for seed in (0, 7, 8, 9)]

    assert [batch for part in parts for batch in part] == unbroken
    assert list(map(len, parts[:3])) == [1, 2, 1]


def test_an_epoch_is_set_up_again_with_the_same_random_numbers(tmp_path):
    rows = []

    class Shuffles(ema.Hook):
        def before_epoch(self, runner):
            rows[:] = torch.randperm(5).add(NOISE.random()).tolist()

    unbroken = fit(lambda: rows, tmp_path / "a", 2, hooks=[Shuffles()])

    hooks = [Shuffles(), IsTerminated(2, 7)]
    parts = [fit(lambda: rows, tmp_path / "b", 2, seed, hooks) for seed in (0, 7, 8)]

    assert [batch for part in parts for batch in part] == unbroken


def test_an_epoch_is_set_up_again_but_keeps_its_hooks_state(tmp_path):
    class Counts(ema.Hook):
        begun, batches = 0, None

        def before_epoch(self, runner):
            self.begun, self.batches = self.begun + 1, 0

        def after_batch(self, runner):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    for hook in (Counts(), Counts()):
        fit(lambda: [1, 2, 3], tmp_path, 1, hooks=[hook, IsTerminated(2)])

    assert (hook.begun, hook.batches) == (1, 3)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (Endless, lambda: [9], "data source batches, but this run has no such source"),
        (
            pipeline,
            lambda: ds.GeneratorDataset([(9,)], ["x"]),
            "Loading the saved state into .* failed",
        ),
        (
            lambda: DataLoader([0], generator=seeded()),
            lambda: DataLoader(Rows(random.Random(0).random)),
            r"random generator batches\.generator",
        ),
    ],
)
def test_other_data_is_refused_unless_it_is_meant(tmp_path, before, after, message):
    fit(before, tmp_path, 1)

    with pytest.raises(ema.CheckpointError, match=f"{message}.*resume_data=False"):
        fit(after, tmp_path, 2)
    assert fit(after, tmp_path, 2, resume_data=False)[0][0] in (9, random.Random(0).random())


class HoldsAQueue(Endless):
    def state_dict(self):
        return {"rest": collections.deque()}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (HoldsAQueue, "collections.deque"),
        (lambda: DataLoader(Endless(), num_workers=1, persistent_workers=True), "persistent"),
        (
            lambda: DataLoader(Rows(NOISE.random), num_workers=1, persistent_workers=True),
            "persistent",
        ),
    ],
)
def test_a_run_that_could_not_resume_is_refused_before_its_first_step(tmp_path, make, message):
    with pytest.raises((ValueError, ema.CheckpointError), match=message):
        fit(lambda: (make(), pytest.fail), tmp_path, 1)


def stored_run():
    torch.manual_seed(9)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    return model, optimizer, [ema.OptimizerHook(scheduler=scheduler), ema.EmaHook(0.5)]


def test_a_checkpoint_of_format_1_ends_as_its_unbroken_run_did(tmp_path):
    shutil.copy(STORED / "epoch_1.pt", tmp_path)
    model, optimizer, hooks = stored_run()
    hooks.append(ema.CheckpointHook(tmp_path))
    runner = ema.Runner(model, optimizer, lambda m, batch: (m(batch) - 1).square().mean(), hooks)
    batches = DataLoader(torch.arange(16.0).reshape(8, 2) / 8, 4, shuffle=True)

    runner.fit(batches, 3, resume=ema.latest_checkpoint(tmp_path))

    live, average = (ema.load_weights(tmp_path / "epoch_3.pt", name) for name in (None, "ema"))
    assert live["3.weight"][0].tolist() == pytest.approx(
        [-0.15931, 0.325213, -0.154699, 0.241155], abs=1e-5
    )
    assert average["3.weight"][0].tolist() == pytest.approx(
        [-0.222027, 0.316146, -0.129385, 0.198912], abs=1e-5
    )


def test_an_average_of_format_1_opens_whole():
    average = ema.ModelEma(stored_run()[0])

    average.load_state_dict(torch.load(STORED / "ema.pt", weights_only=True))

    assert average.updates == 2
    assert average.average()["3.weight"][0].tolist() == pytest.approx(
        [-0.421293, 0.060073, -0.150886, -0.000205], abs=1e-6
    )
    torch.testing.assert_close(average.average(), ema.load_weights(STORED / "epoch_1.pt"))
