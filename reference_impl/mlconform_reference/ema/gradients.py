"""This rank's part of the gradient, whether the model is plain, replicated or sharded."""

from collections.abc import Iterable
from typing import Any

import torch

from mlconform_reference.ema.sharding import Layout, is_sharded, local


class Gradients:
    def __init__(self, parameters: Iterable[torch.Tensor], ranks: int) -> None:
        self._parts: list[torch.Tensor] = []
        self._shares: list[float] = []
        for parameter in parameters:
            if (gradient := _reduced(parameter)) is not None and local(gradient).numel():
                self._parts.append(local(gradient))
                self._shares.append(
                    (Layout.of(gradient).parts if is_sharded(gradient) else 1) / ranks
                )

    def _dense(self) -> list[torch.Tensor]:
        return [part.coalesce().values() if part.is_sparse else part for part in self._parts]

    def are_finite(self) -> bool:
        """By the largest magnitude, which unlike a sum of squares cannot overflow."""
        dense = [part for part in self._dense() if part.numel()]
        return bool(torch.nn.utils.get_total_norm(dense, norm_type=torch.inf).isfinite())

    def share_of_the_squared_norm(self) -> float:
        """The sum of this over the ranks counts each element once."""
        if not self._parts:
            return 0.0
        # In float32 at least, since a norm soon overflows in half precision.
        wide = [part.float() if part.element_size() < 4 else part for part in self._dense()]
        norms = torch._foreach_norm(wide)
        values = torch.stack([norm.to(norms[0].device, torch.float64) for norm in norms]).tolist()
        return float(sum(norm**2 * share for norm, share in zip(values, self._shares, strict=True)))

    def multiply(self, factor: float) -> None:
        if factor != 1 and self._parts:
            torch._foreach_mul_(self._parts, factor)


def _reduced(parameter: Any) -> torch.Tensor | None:
    """Tensor parallelism may leave each rank with only its term of a replicated gradient."""
    if is_sharded(parameter.grad) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    gradient: torch.Tensor | None = parameter.grad
    return gradient
