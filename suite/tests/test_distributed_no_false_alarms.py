"""Sound frameworks that differ from the reference pass, and a wrong adapter blames none."""

import dataclasses
import signal
import threading

import numpy as np
import pytest

from mlconform.contracts.distributed import Conventions
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.oracles.probe_model import loss_and_gradients
from toys.distributed import FEATURES, EveryLayout, Toy


def on(check, adapter, *numbers):
    requirements = (f"--mlconform-requirement=DIST-{number:02}" for number in numbers)
    return check(adapter, "--mlconform-strict", *requirements)


def test_the_base_of_the_faults_is_sound(check):
    run = on(check, EveryLayout)

    assert (run.status, len(run.having("passed"))) == (0, 24)


class DealsBlocksAndDropsTheRest(Toy):
    conventions = Conventions(remainder="dropped")

    def share(self, rows):
        size, ranks = self.job.batch_size, self.job.ranks
        whole = rows[: len(rows) - len(rows) % (size * ranks)]
        return whole.reshape(-1, ranks, size)[:, self.job.rank].ravel()


class SavesAfterEveryUpdate(Toy):
    def train(self, job, folder, observer):
        often = dataclasses.replace(job, save_every=job.save_every and 1)
        return super().train(often, folder, observer)


class RefusesWhatItCannotDo(Toy):
    def initial(self):
        found = self.group.all_gather("compare", self.job.weights)
        if any((found[0][name] != each[name]).any() for each in found for name in each):
            raise ValueError("The ranks' models differ.")
        return found[0]

    def as_many_as_all(self, batches):
        if len(set(self.group.all_gather("count", len(batches)))) > 1:
            raise ValueError("The ranks' batches differ.")
        return batches

    def backward(self, weights, rows):
        if not self.job.train.uses_branch[rows].any():
            raise ValueError("The branch is unused.")
        return super().backward(weights, rows)

    def restored(self, parts, states):
        if len(states) != self.job.ranks:
            raise ValueError("It is of other ranks.")
        return super().restored(parts, states)


class ActsOnSigtermAfterADelay(Toy):
    def listen(self):
        timer = threading.Timer(1, setattr, [self, "is_terminated", True])
        signal.signal(signal.SIGTERM, lambda *_: timer.start())


class CompletesASaveAtTheNext(Toy):
    written = None

    def write(self, path, content):
        self.written = path
        path.with_suffix(".partial").write_bytes(content)

    def wait(self):
        super().wait()
        if path := vars(self).pop("written", None):
            path.with_suffix(".partial").replace(path)


class StoresTheTiedTensorOnce(Toy):
    def consolidated(self):
        return {n: each for n, each in super().consolidated().items() if n != "embedding.weight"}


@pytest.mark.parametrize(
    ("adapter", "numbers"),
    [
        (DealsBlocksAndDropsTheRest, [4, 5, 8, 11, 13]),
        (SavesAfterEveryUpdate, [16, 17, 20]),
        (RefusesWhatItCannotDo, [2, 8, 13, 18]),
        (ActsOnSigtermAfterADelay, [15]),
        (CompletesASaveAtTheNext, [19]),
        (StoresTheTiedTensorOnce, [21]),
    ],
)
def test_a_sound_design_passes(check, adapter, numbers):
    run = on(check, adapter, *numbers)

    assert (run.status, len(run.having("passed"))) == (0, len(numbers))


class ClipsOnlyReplicas(EveryLayout):
    def norm(self, own):
        if self.parts() > 1:
            raise NotImplementedError
        return super().norm(own)


class NeverClips(ClipsOnlyReplicas):
    capabilities = Toy.capabilities


def test_a_feature_may_be_refused_in_some_layouts_but_not_in_all(check):
    cases = on(check, ClipsOnlyReplicas, 6).result("DIST-06")["cases"]

    assert {case["name"]: case["outcome"] for case in cases} == {
        "default": "passed",
        "default/fully_sharded": "unsupported",
        "default/hybrid_sharded": "unsupported",
    }
    assert on(check, NeverClips, 6).having("failed") == {"DIST-06"}


class HasNoLayout(Toy):
    capabilities = FEATURES


class ReturnsShards(Toy):
    def whole(self, shards):
        tensors = super().whole(shards)
        return tensors | shards if self.state.updates else tensors


class NeverSaysThatItUpdated(Toy):
    def update(self, window):
        pass


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (HasNoLayout, "name no layout"),
        (ReturnsShards, "Gather each tensor whole"),
        (NeverSaysThatItUpdated, "never called observer.updated()"),
    ],
)
def test_a_wrong_adapter_is_an_error(check, adapter, message):
    result = on(check, adapter, 3).result("DIST-03")

    assert (result["outcome"], message in result["message"]) == ("error", True)


class HasTwoGpus(Toy):
    devices = ("cpu", "gpu")
    placed_on = "gpu"

    def why_absent(self, device):
        return None

    def device_count(self, device):
        return 2

    def train(self, job, folder, observer):
        return dataclasses.replace(super().train(job, folder, observer), devices=[self.placed_on])


class StaysOnTheCpu(HasTwoGpus):
    placed_on = "cpu"


@pytest.mark.parametrize(
    ("adapter", "on_two"), [(HasTwoGpus, "passed"), (StaysOnTheCpu, "not_run")]
)
def test_each_rank_needs_a_gpu_of_its_own(check, adapter, on_two):
    run = check(adapter, "--mlconform-device=gpu", "--mlconform-requirement=DIST-07")

    outcomes = {case["name"]: case["outcome"] for case in run.result("DIST-07", "gpu")["cases"]}
    assert (outcomes, run.status) == ({"default": "not_run", "accumulate": on_two}, 2)


def test_the_oracles_gradient_is_the_slope_of_its_loss():
    weights = {name: each.astype(float) for name, each in problems.weights().items()}
    rows = dataclasses.replace(problems.rows(3, [4, 0, 2]), uses_branch=np.array([1, 1, 0], bool))
    _, gradients = loss_and_gradients(weights, rows, [0, 1, 2, 2])

    for name, gradient in gradients.items():
        step = np.random.default_rng(0).normal(size=gradient.shape) * 1e-6
        ahead, behind = (
            loss_and_gradients(weights | {name: weights[name] + sign * step}, rows, [0, 1, 2, 2])[0]
            for sign in (1, -1)
        )
        assert (ahead - behind) / 2 == pytest.approx((gradient * step).sum(), rel=1e-5), name
