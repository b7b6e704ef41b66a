"""nn.TransformerEncoder has two answers at padded places: zeros without gradients, else not.

An artifact has the second, which is what training saw. That is harmless until a model reads them.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlconform_reference.exporter.calls import Example
from mlconform_reference.exporter.comparing import difference
from mlconform_reference.exporter.errors import ExportError
from mlconform_reference.exporter.runtimes import Array


@contextlib.contextmanager
def fast_path(*, is_enabled: bool) -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(is_enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def refuse_reading_padded_places(
    model: nn.Module,
    run: Callable[[Example], Sequence[Array]],
    trials: Iterable[tuple[Example, Sequence[Array]]],
) -> None:
    encoders = [each for each in model.modules() if getattr(each, "use_nested_tensor", False)]
    masks: list[Tensor] = []

    def note(_: object, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        mask = given[2] if len(given) > 2 else named.get("src_key_padding_mask")
        masks.extend([] if mask is None else [mask.bool()])

    with contextlib.ExitStack() as stack:
        stack.enter_context(fast_path(is_enabled=True))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for encoder in encoders:
            stack.enter_context(encoder.register_forward_pre_hook(note, with_kwargs=True))
        for inputs, outputs in trials if encoders else ():
            masks.clear()
            try:
                fast = run(inputs)
            except RuntimeError:  # It cannot take a batch that is all padding.
                continue
            if len(masks) == 1 and _shows_beyond(masks[0].numpy(), fast, outputs):
                raise ExportError(
                    "The model reads padded places of an nn.TransformerEncoder, which are zeros "
                    "only without gradients, so it has two answers. Mask them, or build the "
                    "encoder with enable_nested_tensor=False to get the answer that training saw."
                )


def _shows_beyond(is_padding: Array, fast: Sequence[Array], plain: Sequence[Array]) -> bool:
    if is_padding[..., 0].any():  # The zeros come only with padding on the right.
        return False
    for got, expected in zip(fast, plain, strict=True):
        if got.shape[:2] == expected.shape[:2] == is_padding.shape:
            if difference(got[~is_padding], expected[~is_padding], is_int8=False):
                return True
        elif is_padding.shape[-1] not in got.shape and difference(got, expected, is_int8=False):
            return True
    return False
