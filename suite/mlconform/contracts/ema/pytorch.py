"""The part of an EMA adapter that is the same for every library built on PyTorch."""

import gc
import os
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
import torch.distributed
from torch import nn
from torch.utils.data import DataLoader

from mlconform.checking import Array, Arrays, Device, needed_for
from mlconform.checking.torch_devices import devices_of, torch_device, why_no_gpu
from mlconform.contracts.ema import pytorch_networks
from mlconform.contracts.ema.protocol import (
    Average,
    EmaAdapter,
    Job,
    Model,
    Network,
    Role,
    Tensor,
    Wrapper,
)

__all__ = [
    "MODEL_CAPABILITIES",
    "TorchAdapter",
    "TorchAverage",
    "TorchModel",
    "data_parallel",
    "devices_of",
    "probe_loader",
    "probe_model",
    "to_numpy",
    "torch_device",
]

MODEL_CAPABILITIES = frozenset(
    {"autograd", "complex", "float64", "half", "layouts", "restructure", "tied", "wrappers"}
)
"""What any PyTorch model can be, whichever library averages it."""

_WRAPPER_ATTRIBUTES = ("module", "_orig_mod")


def to_numpy(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
        .numpy(force=True)
        .copy()
        for name, tensor in tensors.items()
    }


def data_parallel(module: nn.Module, kind: type[nn.DataParallel] = nn.DataParallel) -> nn.Module:  # type: ignore[type-arg]
    """Wrap `module` and leave it where it is: on a machine with a GPU, torch would move it."""
    device = next(module.parameters()).device
    wrapper = kind(nn.Identity(), device_ids=[device.index or 0])
    wrapper.module = module
    if device.type == "cpu":
        wrapper.device_ids = []
    return wrapper


class TorchModel(Model):
    """Hand `module` to the library, and read it anew on each call: a wrapper replaces it."""

    def __init__(self, tensors: Sequence[Tensor], device: Device) -> None:
        self._bare = pytorch_networks.Root()
        self.module: nn.Module = self._bare
        self.device = torch_device(device)
        self._owns_process_group = False
        self._add(tensors, reuse={})
        # Gradients and mixed modes, so that an average which disturbs either one shows.
        for parameter in self._bare.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.full_like(parameter, 0.5)
        self._bare.add_module("dropout", nn.Dropout().eval())

    def _add(self, tensors: Sequence[Tensor], reuse: Mapping[str, torch.Tensor]) -> None:
        made: dict[str, torch.Tensor] = {}
        for tensor in tensors:
            value = made[tensor.tied_to] if tensor.tied_to else reuse.get(tensor.name)
            if value is None or value.shape != tensor.values.shape:
                value = self._make(tensor)
            owner, attribute = self._slot(tensor.name)
            if isinstance(value, nn.Parameter):
                value.requires_grad = tensor.role != "frozen"
                owner.register_parameter(attribute, value)
            else:
                owner.register_buffer(attribute, value)
            made[tensor.name] = value
        self._optimized = self._trainable()

    def _trainable(self) -> dict[str, tuple[nn.Parameter, torch.dtype]]:
        parameters = self._bare.named_parameters(remove_duplicate=False)
        return {name: (each, each.dtype) for name, each in parameters if each.requires_grad}

    def _make(self, tensor: Tensor) -> torch.Tensor:
        value = torch.tensor(tensor.values, device=self.device).to(getattr(torch, tensor.dtype))
        match tensor.layout:
            case "transposed":
                value = value.mT.contiguous().mT
            case "channels_last":
                value = value.contiguous(memory_format=torch.channels_last)
            case "strided":
                value = torch.stack([value, value], dim=-1)[..., 0]
        return value if tensor.role == "buffer" else nn.Parameter(value, requires_grad=False)

    def _slot(self, name: str) -> tuple[nn.Module, str]:
        *path, attribute = name.split(".")
        owner: nn.Module = self._bare
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        return owner, attribute

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._bare.state_dict(keep_vars=True)

    def read(self) -> Arrays:
        return to_numpy(self._tensors())

    def write(self, values: Arrays) -> None:
        for name, array in values.items():
            getattr(*self._slot(name)).detach().copy_(torch.from_numpy(array))

    def rebind(self, values: Arrays) -> None:
        for name, array in values.items():
            owner, attribute = self._slot(name)
            setattr(owner, attribute, torch.tensor(array).to(getattr(owner, attribute)))

    def devices(self) -> Collection[str]:
        return devices_of(self._tensors().values())

    def training_state(self) -> Arrays:
        state = {
            f"{name or 'model'}.training": torch.tensor(module.training)
            for name, module in self._bare.named_modules()
        }
        for name, parameter in self._bare.named_parameters():
            state[f"{name}.requires_grad"] = torch.tensor(parameter.requires_grad)
            state[f"{name}.itemsize"] = torch.tensor(parameter.element_size())
            if parameter.grad is not None:
                state[f"{name}.grad"] = parameter.grad
        return to_numpy(state)

    def lost_to_the_optimizer(self) -> Collection[str]:
        now = self._trainable()
        return [
            name
            for name, (parameter, dtype) in self._optimized.items()
            if name not in now or now[name][0] is not parameter or parameter.dtype != dtype
        ]

    def add_network(self, network: Network) -> Sequence[Tensor]:
        self._bare.network = pytorch_networks.build(network).to(self.device)
        self._optimized = self._trainable()
        first_names: dict[int, str] = {}
        described = []
        for name, tensor in self._bare.network.state_dict(
            prefix="network.", keep_vars=True
        ).items():
            first = first_names.setdefault(id(tensor), name)
            role: Role = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
            values = tensor.numpy(force=True).copy()
            tied_to = None if first == name else first
            described.append(Tensor(name, values, values.dtype.name, role, tied_to))
        return described

    def predict(self, inputs: Array, *, training: bool) -> Array:
        modes = {module: module.training for module in self._bare.modules()}
        with torch.no_grad():
            outputs = self._bare.train(training)(torch.tensor(inputs, device=self.device))
        for module, mode in modes.items():
            module.training = mode
        return np.asarray(outputs.numpy(force=True))

    def in_graph(self) -> bool:
        """A leaf holds its gradient node weakly, so a mark on it lasts only inside a graph."""

        def marks(parameter: torch.Tensor) -> dict[str, bool]:
            return torch.autograd.graph.get_gradient_edge(parameter).node.metadata  # type: ignore[return-value]

        trainable = [parameter for parameter in self._bare.parameters() if parameter.requires_grad]
        for parameter in trainable:
            marks(parameter)["mlconform"] = True
        if any("mlconform" in marks(parameter) for parameter in trainable):
            gc.collect()  # A graph that only garbage holds is not kept.
        return any("mlconform" in marks(parameter) for parameter in trainable)

    def wrap(self, wrapper: Wrapper) -> None:
        match wrapper:
            case "data_parallel":
                self.module = data_parallel(self.module)
            case "ddp":
                self._join_process_group()
                self.module = nn.parallel.DistributedDataParallel(self.module)
            case "compile":
                self.module = torch.compile(self.module, backend="eager")  # type: ignore[assignment]

    def _join_process_group(self) -> None:
        if not torch.distributed.is_initialized():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store = torch.distributed.HashStore()  # type: ignore[attr-defined]
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            self._owns_process_group = True

    def restructure(self, tensors: Sequence[Tensor]) -> None:
        earlier = self._tensors()
        for name in earlier:
            delattr(*self._slot(name))
        self._add(tensors, reuse=earlier)

    def close(self) -> None:
        if self._owns_process_group:
            torch.distributed.destroy_process_group()
            self._owns_process_group = False


class TorchAverage(Average):
    @abstractmethod
    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The average by name. A wrapper's `module.` or `_orig_mod.` in front does no harm."""

    def read(self) -> Arrays:
        return to_numpy({_unwrapped(name): tensor for name, tensor in self.tensors().items()})

    def devices(self) -> Collection[str]:
        return devices_of(self.tensors().values())

    @needed_for("averaged_model")
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Run the library's averaged copy of the model, as its manual says to for evaluation."""
        raise NotImplementedError

    def predict(self, inputs: Array) -> Array:
        device = next(iter(self.tensors().values())).device
        with torch.no_grad():
            return self.forward(torch.tensor(inputs, device=device)).numpy(force=True)


def _unwrapped(name: str) -> str:
    first, _, rest = name.partition(".")
    return _unwrapped(rest) if first in _WRAPPER_ATTRIBUTES else name


class TorchAdapter(EmaAdapter[TorchModel]):
    capabilities: Collection[str] = MODEL_CAPABILITIES
    devices: Sequence[Device] = ("cpu", "gpu")

    def why_absent(self, device: Device) -> str | None:
        return why_no_gpu() if device == "gpu" else super().why_absent(device)

    def model(self, tensors: Sequence[Tensor], device: Device) -> TorchModel:
        return TorchModel(tensors, device)


def probe_model(job: Job) -> nn.Linear:
    """The job's model. The loss of a batch is `model(batch).flatten()[0]`."""
    model = nn.Linear(2, 1, device=torch_device(job.device))
    nn.init.constant_(model.weight, job.weight)
    nn.init.constant_(model.bias, job.bias)
    return model


def probe_loader(job: Job) -> DataLoader[torch.Tensor]:
    """The job's batches, each a tensor on the job's device."""
    samples = torch.tensor(job.samples, device=torch_device(job.device))
    return DataLoader(samples, batch_size=1)  # type: ignore[arg-type]
