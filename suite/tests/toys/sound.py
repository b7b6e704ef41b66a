"""Correct averages with unusual conventions. No check may blame one of these."""

import dataclasses
import pickle

import numpy as np

from mlconform.contracts.ema import Average, Conventions, EmaAdapter, Model, Tensor, Trained


def rounded(values, dtype):
    if dtype != "bfloat16":
        return np.array(values, dtype)
    bits = np.array(values, np.float32).view(np.uint32)
    return np.asarray((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


class ToyModel(Model):
    def __init__(self, tensors, device):
        self.device = device
        self.restructure(tensors)

    def restructure(self, tensors):
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.arrays = {tensor.name: tensor.values for tensor in tensors}

    def read(self):
        return self.arrays

    def write(self, values):
        for name, array in values.items():
            self.arrays[name][...] = rounded(array, self.tensors[name].dtype)

    def rebind(self, values):
        self.arrays.update(values)

    def devices(self):
        return {self.device}


class ToyAverage(Average):
    def __init__(self, adapter, model, schedule):
        if not 0 <= schedule.decay <= 1:
            raise ValueError("no such decay")
        self.adapter, self.model, self.schedule = adapter, model, schedule
        self.device = model.device
        self.calls = 0
        self.is_swapped = False
        self.shapes = {name: array.shape for name, array in model.arrays.items()}
        conventions = adapter.conventions
        self.policies = {}
        for name, tensor in model.tensors.items():
            buffers = (
                conventions.float_buffers if "float" in tensor.dtype else conventions.other_buffers
            )
            policy = {"parameter": "averaged", "frozen": conventions.frozen}.get(
                tensor.role, buffers
            )
            if policy != "untracked":
                self.policies[name] = policy
        self.arrays = {} if conventions.start is None else self.snapshot()
        if conventions.start == "zeros" or conventions.debiased:
            self.arrays |= {name: np.zeros(self.shapes[name], np.float32) for name in self.averaged}

    @property
    def averaged(self):
        return [name for name, policy in self.policies.items() if policy == "averaged"]

    def snapshot(self):
        live = self.model.arrays
        return {
            name: np.array(live[name], np.float32 if name in self.averaged else None)
            for name in self.policies
        }

    def update(self):
        if {name: array.shape for name, array in self.model.arrays.items()} != self.shapes:
            raise RuntimeError("the model has changed")
        self.calls += 1
        decay = self.adapter.decay_at(self.calls, self.schedule)
        if decay is not None:
            for name, live in self.snapshot().items():
                if name not in self.arrays or self.policies[name] == "copied":
                    self.arrays[name] = live
                elif self.policies[name] == "averaged":
                    self.arrays[name] = np.asarray(self.blend(self.arrays[name], live, decay))
        every = self.adapter.conventions.write_back_every
        if every and self.calls % every == 0:
            self.model.write(self.read())

    def blend(self, average, live, decay):
        if decay == 0:
            return live
        with np.errstate(invalid="ignore"):
            return np.where(average == live, live, decay * average + (1 - decay) * live)

    def read(self):
        return self.arrays

    def devices(self):
        return {self.device}

    def save(self, folder):
        (folder / "state").write_bytes(pickle.dumps((self.shapes, self.calls, self.arrays)))

    def load(self, folder):
        shapes, calls, arrays = pickle.loads((folder / "state").read_bytes())
        if shapes != self.shapes:
            raise ValueError("the state is of another model")
        self.calls, self.arrays = calls, arrays

    def evaluate(self, function):
        if self.is_swapped:
            raise RuntimeError("already swapped")
        backup = {name: array.copy() for name, array in self.model.arrays.items()}
        self.is_swapped = True
        self.model.write(self.read())
        try:
            function()
        finally:
            self.is_swapped = False
            self.model.write(backup)


class Minimal(EmaAdapter):
    """No capability at all."""

    average_class = ToyAverage

    def model(self, tensors, device):
        return ToyModel(tensors, device)

    def average(self, model, schedule):
        return self.average_class(self, model, schedule)


class Full(Minimal):
    packages = ("numpy",)
    capabilities = frozenset(
        {"buffers", "half", "float64", "restructure", "state", "swap", "managed_swap"}
        | {"loop", "accumulate", "skip_nonfinite"}
    )
    conventions = Conventions(float_buffers="averaged", other_buffers="copied")

    def train(self, job):
        start = {"weight": np.full((1, 2), job.weight), "bias": np.full(1, job.bias)}
        model = ToyModel([Tensor(n, v.astype(np.float32)) for n, v in start.items()], job.device)
        average = self.average(model, job.schedule)
        done, velocity = 0, dict.fromkeys(start, np.float32(0))
        if job.resume:
            done, model.arrays, velocity = pickle.loads((job.folder / "run").read_bytes())
            average.load(job.folder)

        def tick(event):
            if event == self.conventions.clock:
                average.update()

        for _ in range(done, job.epochs):
            for index in range(1, len(job.samples) + 1):
                window = job.samples[max(index - job.accumulate, 0) : index, :1]
                if index % job.accumulate == 0 and np.isfinite(window).all():
                    for name, gradient in (("weight", window.mean(axis=0)), ("bias", 1)):
                        velocity[name] = job.momentum * velocity[name] + gradient
                        model.arrays[name] -= job.learning_rate * velocity[name]
                    tick("step")
                tick("batch")
            tick("epoch")
        (job.folder / "run").write_bytes(pickle.dumps((job.epochs, model.arrays, velocity)))
        average.save(job.folder)
        final = average.read() if self.conventions.write_back_at_end and average.arrays else None
        return Trained(live=model.arrays, average=average.read(), final=final, devices={job.device})


def varied(**conventions):
    return dataclasses.replace(Full.conventions, **conventions)


class StartsFromZeros(Full):
    conventions = varied(start="zeros", frozen="copied", float_buffers="copied")


class Debiased(Full):
    """As optax: a sum from zero, divided in float32 by the weight that it has collected."""

    conventions = varied(start=None, debiased=True, float_buffers="copied")

    class average_class(ToyAverage):  # noqa: N801
        def blend(self, average, live, decay):
            return self.schedule.decay * average + (1 - self.schedule.decay) * live

        def read(self):
            collected = 1 - np.float32(self.schedule.decay) ** np.float32(self.calls)
            return self.arrays | {name: self.arrays[name] / collected for name in self.averaged}

    def decay_at(self, call, schedule):
        decay = schedule.decay
        return decay * (1 - decay ** (call - 1)) / (1 - decay**call)


class SlowStarter(Full):
    """Has no value for 100 calls, then updates on every fifth, with a ramp and no jump."""

    conventions = varied(start=None, frozen="kept", float_buffers="kept", other_buffers="kept")

    def decay_at(self, call, schedule):
        update, remainder = divmod(call - 100, 5)
        if update < 0 or remainder:
            return None
        return min(schedule.decay, 1 - (1 + update) ** -2)


class WritesBack(Full):
    conventions = varied(write_back_every=4, write_back_at_end=True)


class OncePerEpoch(Full):
    conventions = varied(clock="epoch", frozen="untracked", other_buffers="untracked")


class ReadsInTheModelsDtype(Full):
    """Keeps float32, but shows the user half precision."""

    class average_class(ToyAverage):  # noqa: N801
        def read(self):
            tensors = self.model.tensors
            return {
                name: rounded(array, tensors[name].dtype) for name, array in self.arrays.items()
            }


class FreezesAtOne(Full):
    """Copies on its first update, except that a decay of 1 turns it off altogether."""

    class average_class(ToyAverage):  # noqa: N801
        def update(self):
            if self.schedule.decay < 1:
                super().update()

    def decay_at(self, call, schedule):
        return 0 if call == 1 else schedule.decay


class CopiesThenFreezesAtOne(Full):
    """As ema-pytorch: the first call copies whatever the decay, and a ramp follows."""

    class average_class(ToyAverage):  # noqa: N801
        def update(self):
            if self.schedule.decay < 1 or not self.calls:
                super().update()

    def decay_at(self, call, schedule):
        return min(schedule.decay, 1 - 1 / call)


class CopiesDuringTheDelay(Full):
    """Its interval counts from the start of the run, and it copies until the delay has ended."""

    capabilities = Full.capabilities | {"delay", "interval"}
    conventions = varied(start=None, clock="batch", write_back_at_end=True)

    def decay_at(self, call, schedule):
        if (call - 1) % schedule.interval:
            return None
        return schedule.decay if call > schedule.delay + 1 else 0


class WithPretendGpu(Full):
    """Its arrays only carry a label, which is enough to test how the suite treats devices."""

    devices = ("cpu", "gpu", "tpu")

    def why_absent(self, device):
        return None
