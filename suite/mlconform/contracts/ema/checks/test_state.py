"""Saving the average, and loading it."""

import os
from pathlib import Path

import numpy as np

from mlconform.checking import (
    Device,
    NotApplicable,
    Raised,
    Violation,
    assert_close,
    assert_identical,
    case,
    holds,
    is_close,
    refuses,
    requirement,
)
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.model_tensors import (
    FLOAT64_AND_HALF,
    HALF,
    every_role,
    layer,
    parameter,
)
from mlconform.contracts.ema.harness.twins import Twins
from mlconform.contracts.ema.protocol import Schedule, Tensor, Wrapper

FIRST, LAST = parameter("first", (4,)), parameter("last", (4,))


@requirement(
    "EMA-20",
    case("warm-up", schedule=Schedule(0.9)),
    case("interval", needs=["interval"], schedule=Schedule(0.9, interval=3)),
    case("delay", needs=["delay"], schedule=Schedule(0.9, delay=4)),
)
def test_continues_from_an_early_save(ema: Ema, device: Device, schedule: Schedule) -> None:
    second_blend = ema.decays(schedule).calls_for(blends=2)
    for calls in sorted({1, 2, second_blend, second_blend + 1}):
        unbroken = ema.build(every_role(), schedule, device)
        for _ in range(calls):
            unbroken.update()
        Twins(ema.restored(unbroken), unbroken).follow(blends=3)


@requirement("EMA-20", case("before-the-first-call"))
def test_continues_from_a_save_at_the_start(ema: Ema, device: Device) -> None:
    if ema.conventions.start is None:
        raise NotApplicable("It has no average before the first update.")
    unbroken = ema.build(every_role(), Schedule(0.9), device)
    Twins(ema.restored(unbroken), unbroken).follow(blends=3)


@requirement("EMA-20", case("plateau"))
def test_continues_from_a_late_save_twice_over(ema: Ema, device: Device) -> None:
    unbroken = ema.build(every_role(), Schedule(0.99), device)
    unbroken.settle()
    unbroken.advance(blends=3)
    Twins(ema.restored(ema.restored(unbroken)), unbroken).follow(blends=3)


@requirement("EMA-20", case("stochastic", needs=["half"]))
def test_continues_on_average_with_stochastic_rounding(ema: Ema, device: Device) -> None:
    if ema.conventions.rounding != "stochastic":
        raise NotApplicable("It declares rounding to nearest.")
    size = 16_384
    weight = parameter("weight", (size,), "bfloat16", values=np.ones(size))
    unbroken = ema.build([weight], Schedule(0.9), device)
    unbroken.settle({"weight": weight.values})
    restored = ema.restored(unbroken)
    for subject in (unbroken, restored):
        subject.hold({"weight": 2 * weight.values}, blends=5)
    assert_close(
        got={"the mean": restored.anchor()["weight"].mean(dtype=float)},
        expected={"the mean": unbroken.anchor()["weight"].mean(dtype=float)},
        # Ten standard errors: five roundings of at most half of 2**-7 each, in two runs.
        tolerance=10 * 2**-8 * (10 / size) ** 0.5,
        when="five updates after a load, compared with an uninterrupted run",
    )


@requirement("EMA-22", case("float32", dtype="float32"), *FLOAT64_AND_HALF)
def test_keeps_its_precision(ema: Ema, device: Device, dtype: str) -> None:
    unbroken = ema.build(layer(dtype, size=256), Schedule(0.5), device)
    unbroken.settle()
    unbroken.advance(blends=5)
    saved = unbroken.read_declared()
    restored = ema.restored(unbroken)
    assert_identical(got=restored.read(), expected=saved, when="after save and load")
    # What a user reads may be rounded from a more precise average, whose loss shows only later.
    if dtype in HALF and ema.conventions.rounding == "nearest" and resumes_in_float32(ema, device):
        Twins(restored, unbroken).follow(blends=3)


def resumes_in_float32(ema: Ema, device: Device) -> bool:
    """If not, that is EMA-20's to report, and no matter of precision."""
    unbroken = ema.build(layer(), Schedule(0.5), device)
    unbroken.settle()
    unbroken.advance(blends=5)
    return holds(lambda: Twins(ema.restored(unbroken), unbroken).follow(blends=3))


@requirement(
    "EMA-23",
    case("renamed", other=[FIRST, parameter("renamed", (4,))]),
    # This shape broadcasts, so that no copy raises by luck.
    case("reshaped", other=[FIRST, parameter("last", (1,))]),
    case("fewer", other=[FIRST]),
    case("more", other=[FIRST, LAST, parameter("more", (4,))]),
)
def test_refuses_the_state_of_another_model(ema: Ema, device: Device, other: list[Tensor]) -> None:
    stranger = ema.build(other, Schedule(0.9), device)
    stranger.advance(blends=5)
    foreign_state = ema.saved(stranger)
    subject = ema.build([FIRST, LAST], Schedule(0.9), device, plain=[FIRST, LAST])
    subject.advance(blends=2)
    ema.restored(subject)
    before = subject.read_declared()

    if not refuses(lambda: subject.load(foreign_state)):
        names = ", ".join(f"{tensor.name} {tensor.values.shape}" for tensor in other)
        raise Violation(
            f"load accepted a state with the tensors {names} for a model with first (4,), last (4,)"
        )

    assert_identical(got=subject.read(), expected=before, when="after a refused load")
    subject.follow(blends=2)


@requirement(
    "EMA-18",
    *(case(f"{name}-load", needs=["state"], wrapper=name) for name in ("data_parallel", "compile")),
    shares="wrappers",
)
def test_loads_across_a_wrapper_or_raises(ema: Ema, device: Device, wrapper: Wrapper) -> None:
    def load(saved_in: Wrapper | None, loaded_in: Wrapper | None) -> None:
        saver = ema.build(layer(), Schedule(0.9), device, wrapper=saved_in)
        saver.advance(blends=2)
        loader = ema.stranger(saver, loaded_in)
        loader.load(ema.saved(saver))
        when = f"after a save with {saved_in or 'no wrapper'} and a load with {loaded_in or 'none'}"
        assert_close(got=loader.read(), expected=saver.read_declared(), tolerance=0.01, when=when)

    if not holds(lambda: load(None, None)):
        raise NotApplicable("It does not load without a wrapper either, which EMA-20 reports.")
    refuses(lambda: load(wrapper, None))
    refuses(lambda: load(None, wrapper))


@requirement("EMA-34")
def test_a_save_during_a_swap_mixes_nothing_up(ema: Ema, device: Device) -> None:
    saver = ema.build(layer(), Schedule(0.9), device)
    saver.advance(blends=3)
    saver.model.write(live := saver.next_values())
    control, loader, folder = ema.restored(saver), ema.stranger(saver), ema.folder()
    saver.evaluate(lambda: None)
    try:
        saver.evaluate(lambda: saver.save(folder))
    except Raised:
        return
    loader.load(folder)
    when = "loaded from a save during a swap, compared with a save before it"
    average = control.read_declared()
    assert_close(
        got=loader.read(), expected=average, tolerance=1e-5, when=f"of the average, {when}"
    )
    if is_close(got=control.model.read(), expected=live, tolerance=0.0):
        got = loader.model.read()
        assert_close(got=got, expected=live, tolerance=1e-5, when=f"of the live model, {when}")


@requirement("EMA-37", case("truncated", kept=0.5), case("missing", kept=None))
def test_never_passes_over_a_damaged_state(ema: Ema, device: Device, kept: float | None) -> None:
    saver = ema.build(layer(), Schedule(0.9), device)
    saver.advance(blends=2)
    intact, folder = ema.restored(saver).read_declared(), ema.saved(saver)
    for path in filter(Path.is_file, list(folder.rglob("*"))):
        if kept is None:
            path.unlink()
        else:
            os.truncate(path, int(kept * path.stat().st_size))
    loader = ema.stranger(saver)
    if not refuses(lambda: loader.load(folder)):
        when = f"after a load that raised no error, from files that are {'cut' if kept else 'gone'}"
        assert_identical(got=loader.read(), expected=intact, when=when)
