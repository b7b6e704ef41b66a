"""The buffers of torch's own modules that mean nothing once they are averaged.

A blend of masks is no mask, a blend of unit vectors or rotations is neither, and a blended scale
does not fit its zero point. So these are copied, and spectral norm's vectors are then found again
for the averaged weight.
"""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _Orthogonal, _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm


@dataclass(frozen=True)
class _SingularVectors:
    """The names of one spectral norm's tensors."""

    u: str
    v: str
    dim: int
    originals: list[str]
    earlier: Mapping[str, nn.Module]
    """By prefix, the parametrisations between the originals and the norm."""

    def fit(self, average: Mapping[str, torch.Tensor]) -> None:
        inputs = tuple(average[name] for name in self.originals)
        for prefix, module in self.earlier.items():
            own = {n.removeprefix(prefix): t for n, t in average.items() if n.startswith(prefix)}
            inputs = (torch.func.functional_call(copy.deepcopy(module).eval(), own, inputs),)
        matrix = inputs[0].movedim(self.dim, 0).flatten(1)
        if matrix.isfinite().all():
            u, v = _top_singular_vectors(matrix)
            average[self.u].copy_(u)
            average[self.v].copy_(v)


def _top_singular_vectors(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From the smaller Gram matrix, which is several times as quick as a whole SVD."""
    if matrix.shape[0] > matrix.shape[1]:
        v, u = _top_singular_vectors(matrix.mH)
        return u, v
    with torch.autocast(matrix.device.type, enabled=False):
        u = torch.linalg.eigh(matrix @ matrix.mH).eigenvectors[:, -1]
        return u, nn.functional.normalize(matrix.mH @ u, dim=0)


class UnaveragedBuffers:
    """Takes a model's modules, each with the prefix of its tensors' names."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self.copied: set[str] = set()
        self.resizable: set[str] = set()
        """Those of the copied that take their shape from the first batch."""
        self._vectors: list[_SingularVectors] = []
        for prefix, module in modules:
            own = {prefix + key for key in module._buffers}
            if isinstance(module, _Orthogonal | _SpectralNorm):
                self.copied |= own
            elif isinstance(module, ParametrizationList):
                self._add_parametrizations(prefix, module)
            elif _quantizes_or_sparsifies(module):
                self.copied |= own
                self.resizable |= own
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod):
                    self.copied.add(f"{prefix}{hook._tensor_name}_mask")
                elif isinstance(hook, SpectralNorm):
                    u, v, weight = (f"{prefix}{hook.name}_{end}" for end in ("u", "v", "orig"))
                    self.copied |= {u, v}
                    self._vectors.append(_SingularVectors(u, v, hook.dim, [weight], {}))

    def _add_parametrizations(self, prefix: str, chain: ParametrizationList) -> None:
        originals = [prefix + key for key in (*chain._parameters, *chain._buffers)]
        earlier: dict[str, nn.Module] = {}
        for position, module in enumerate(chain):
            own = f"{prefix}{position}."
            if isinstance(module, _SpectralNorm):
                self._vectors.append(
                    _SingularVectors(f"{own}_u", f"{own}_v", module.dim, originals, dict(earlier))
                )
            earlier[own] = module

    def refuse_sharded(self, sharded: Collection[str]) -> None:
        for name in (n for vectors in self._vectors for n in vectors.originals if n in sharded):
            raise ValueError(
                f"{name} has a spectral norm, whose average needs the whole weight. Unshard it."
            )

    def fit_to(self, average: Mapping[str, torch.Tensor]) -> None:
        """Make the buffers that follow from a weight agree with the averaged one."""
        for vectors in self._vectors:
            # A norm of a vector has no buffers, and another hook may make the weight.
            if all(name in average for name in (vectors.u, *vectors.originals)):
                vectors.fit(average)


def _quantizes_or_sparsifies(module: nn.Module) -> bool:
    """By the package's name, since importing the first of these warns and the second is extra."""
    return not isinstance(module, _NormBase) and any(
        kind.__module__.startswith(("torch.ao.", "torchao.")) for kind in type(module).__mro__
    )
