"""Models of which this process holds only a part: FSDP2's, and tensor parallel ones.

Their classes are looked up and not imported, since that takes a second and some builds lack them.
"""

import math
import sys
from typing import Any, NamedTuple, Self

import torch
from torch import nn

_UNSUPPORTED_TYPES = {"FullyShardedDataParallel", "ShardedTensor"}
_UNSUPPORTED_MARKS = {"_fsdp_flattened": "FSDP1", "ds_id": "DeepSpeed's ZeRO 3"}


def _dtensors() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(value: object) -> bool:
    return isinstance(value, getattr(_dtensors(), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, in the same memory."""
    part: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return part


class Layout(NamedTuple):
    """How one tensor is spread over the ranks."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> Self:
        return cls(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())

    @property
    def parts(self) -> int:
        """How many different ones there are."""
        return math.prod(self.mesh.size(axis) for axis in self._split_axes)

    @property
    def own_place(self) -> tuple[int, ...]:
        """Ranks with the same place hold the same part."""
        return tuple(self.mesh.get_local_rank(axis) for axis in self._split_axes)

    @property
    def _split_axes(self) -> list[int]:
        return [axis for axis, each in enumerate(self.placements) if not each.is_replicate()]

    def around(self, part: torch.Tensor) -> torch.Tensor:
        """`part` stays where it is. `from_local` would move it to the mesh's device."""
        kind, sizes = _dtensors().DTensor, {"shape": self.shape, "stride": self.stride}
        hollow = kind.from_local(part.to("meta"), self.mesh, self.placements, **sizes)
        whole: torch.Tensor = kind(part, hollow._spec, requires_grad=False)
        return whole

    def spread(self, tensor: Any) -> torch.Tensor:
        """A plain tensor is the whole one, of which each rank keeps its part."""
        if is_sharded(tensor):
            tensor = tensor.redistribute(self.mesh, self.placements)
        else:
            tensor = _dtensors().distribute_tensor(
                tensor, self.mesh, self.placements, src_data_rank=None
            )
        return self.around(local(tensor))


def fsdp_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward one, FSDP2 leaves gathered copies in the model."""
    for module in fsdp_modules(model):
        module.reshard()


def refuse_unsupported(model: nn.Module) -> None:
    for name, part in (*model.named_modules(), *model.named_parameters(), *model.named_buffers()):
        signs = [
            kind.__name__ for kind in type(part).__mro__ if kind.__name__ in _UNSUPPORTED_TYPES
        ]
        signs += [sign for mark, sign in _UNSUPPORTED_MARKS.items() if mark in vars(part)]
        if signs:
            raise ValueError(
                f"{name or 'The model'} is sharded with {signs[0]}, which hides where each shard "
                "belongs. Use fully_shard, tensor parallelism or DistributedDataParallel."
            )
