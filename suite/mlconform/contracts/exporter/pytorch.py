"""The part of an exporter's adapter that is the same for every model of PyTorch."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mlconform.checking import Arrays, Device
from mlconform.checking.torch_devices import devices_of, torch_device, why_no_gpu
from mlconform.contracts.exporter.protocol import ExporterAdapter

__all__ = ["MODEL_CAPABILITIES", "TorchAdapter", "torch_device"]

MODEL_CAPABILITIES = frozenset({"framework_state", "snapshot"})
"""What can be read of any PyTorch model. Add `modes` if train mode changes its outputs."""

# Shares of the weights' norm: enough to change the outputs, and too little to spoil a detector.
_STEP, _DECAY = 0.002, 0.01


class TorchAdapter(ExporterAdapter[nn.Module]):
    capabilities: Collection[str] = MODEL_CAPABILITIES
    devices: Sequence[Device] = ("cpu",)

    def why_absent(self, device: Device) -> str | None:
        if device != "gpu":
            return super().why_absent(device)
        if reason := why_no_gpu():
            return reason
        # The tolerances are those of float32. The variable reaches the checks' own processes too.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        return None

    def model_devices(self, model: nn.Module) -> Collection[str]:
        return devices_of(model.state_dict().values())

    def snapshot(self, model: nn.Module) -> Arrays:
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        for name, parameter in model.named_parameters():
            tensors[f"{name}.requires_grad"] = torch.tensor(parameter.requires_grad)
        for name, module in model.named_modules():
            tensors[f"{name}.training".lstrip(".")] = torch.tensor(module.training)
        return {
            name: (each.double() if each.dtype == torch.bfloat16 else each).numpy(force=True)
            for name, each in tensors.items()
        }

    def set_training(self, model: nn.Module) -> None:
        """All but its first layer, which stays in eval mode as a frozen one does."""
        model.train()
        layers = (
            each for each in model.modules() if each is not model and not list(each.children())
        )
        for layer in layers:
            if not isinstance(layer, nn.Dropout | nn.modules.batchnorm._BatchNorm):
                layer.eval()
                break

    def training_step(self, model: nn.Module) -> Callable[[Arrays], None] | None:
        """SGD with weight decay, on the squares of what `run_eager` makes the model compute."""
        found = model.parameters() if isinstance(model, nn.Module) else ()
        if not (weights := [each for each in found if each.requires_grad]):
            return None

        def step(inputs: Arrays) -> None:
            # Not every model has a backward pass in eval mode. The decay still changes it.
            with contextlib.suppress(Exception):
                self._backward(model, inputs)
            with torch.inference_mode():
                gradients = list(map(_gradient, weights))
                rate = _STEP * _norm(weights) / (_norm(gradients) or 1)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.mul_(1 - _DECAY).sub_(rate * gradient)

        return step

    def _backward(self, model: nn.Module, inputs: Arrays) -> None:
        """Repeat the call that `run_eager` makes, with gradients on."""
        calls: list[Any] = []

        def note(_: nn.Module, *arguments: Any) -> None:
            with torch.inference_mode(False):
                calls.append(copy.deepcopy(arguments))

        with model.register_forward_pre_hook(note, with_kwargs=True, prepend=True):
            self.run_eager(model, inputs)
        args, kwargs = calls[0]
        with torch.enable_grad():
            outputs = (each.nan_to_num(0, 0, 0).float() for each in _floats(model(*args, **kwargs)))
            loss: Any = sum(each.square().mean() for each in outputs)
            loss.backward()

    def framework_state(self) -> Mapping[str, object]:
        return {
            "torch's random state": torch.get_rng_state().numpy().tobytes(),
            "grad mode": torch.is_grad_enabled(),
            "the number of threads": torch.get_num_threads(),
            "the default dtype": torch.get_default_dtype(),
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "the use of cuDNN": torch.backends.cudnn.enabled,
            "the use of oneDNN": torch.backends.mkldnn.enabled,
            "the fast path of attention": torch.backends.mha.get_fastpath_enabled(),
            "flash attention": torch.backends.cuda.flash_sdp_enabled(),
        }


def _floats(nest: object) -> Iterator[torch.Tensor]:
    if isinstance(nest, torch.Tensor) and nest.is_floating_point() and nest.numel():
        yield nest
    elif isinstance(nest, Mapping | list | tuple):
        for each in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _floats(each)


def _gradient(weight: torch.Tensor) -> torch.Tensor:
    gradient, weight.grad = weight.grad, None
    return torch.zeros_like(weight) if gradient is None else gradient.to_dense().nan_to_num(0, 0, 0)


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return math.hypot(*(float(each.abs().float().norm()) for each in tensors))
