"""Every kind of tensor that a model holds."""

import numpy as np

from mlconform.checking import (
    Device,
    NotApplicable,
    Violation,
    assert_close,
    assert_identical,
    assert_present,
    case,
    each,
    is_close,
    label,
    refuses,
    requirement,
)
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.model_tensors import (
    FLOAT64_AND_HALF,
    HALF,
    buffer,
    frozen,
    layer,
    parameter,
    representable,
    similar_names,
    tied,
)
from mlconform.contracts.ema.protocol import Layout, Role, Schedule, Tensor

# Past the chunk sizes of common multi-tensor kernels, and no multiple of any of them.
LARGE = 2**22 + 3


def require_tracked(policy: str, tensors: str) -> None:
    if policy == "untracked":
        raise NotApplicable(f"It declares {tensors} untracked.")


@requirement(
    "EMA-07",
    case("many", shapes=[(3,)] * 130),
    case("odd-shapes", shapes=[(), (1,), (0,), (3, 0), (2, 3, 1, 5, 2), (7,)]),
    case("large", shapes=[(3,), (LARGE,), (3,)]),
)
def test_averages_every_parameter(ema: Ema, device: Device, shapes: list[tuple[int, ...]]) -> None:
    names = ("weight", "bias", "scale")
    tensors = [
        parameter(f"blocks.{index // 3}.{names[index % 3]}", shape)
        for index, shape in enumerate(shapes)
    ]
    ema.build(tensors, Schedule(0.9), device).follow(blends=1 if (LARGE,) in shapes else 2)


@requirement("EMA-07", case("similar-names"))
def test_tells_similar_names_apart(ema: Ema, device: Device) -> None:
    ema.build(similar_names(), Schedule(0.9), device).follow(blends=2)


@requirement("EMA-07", case("frozen"))
def test_treats_frozen_parameters_as_declared(ema: Ema, device: Device) -> None:
    tensors = [frozen("stem.weight"), parameter("body.weight"), frozen("body.bias"), *layer()]
    ema.build(tensors, Schedule(0.9), device).follow(blends=4)


@requirement(
    "EMA-08", case("parameter", role="parameter"), case("buffer", needs=["buffers"], role="buffer")
)
def test_tied_weights_are_updated_once(ema: Ema, device: Device, role: Role) -> None:
    if role == "buffer" and ema.conventions.float_buffers != "averaged":
        raise NotApplicable("It does not average buffers.")
    embedding = parameter("embed.weight", values=np.zeros(1), role=role)
    # Two updates in one launch of a GPU race, and may look like one. A launch takes 448 tensors.
    between = [parameter(f"layer{n}.weight", (1,)) for n in range(0 if device == "cpu" else 450)]
    before, after = [embedding, parameter("body.weight", (1,)), *between], parameter("tail.weight")
    tensors = [*before, tied("head.weight", embedding), after]
    subject = ema.build(tensors, Schedule(0.9), device, plain=[*before, after])
    for _ in subject.steps(blends=3):
        height = np.full(1, subject.calls + 1, np.float32)
        subject.model.write({"embed.weight": height})
        subject.model.require_values({"head.weight": height}, "after writing to embed.weight")
        subject.update(subject.next_values() | {"embed.weight": height})
        subject.assert_as_declared()
    subject.require_lag()


@requirement("EMA-09", case("in-place", rebind=False), case("rebound", rebind=True))
def test_treats_float_buffers_as_declared(ema: Ema, device: Device, rebind: bool) -> None:
    require_tracked(ema.conventions.float_buffers, "float buffers")
    buffers = [buffer("norm.mean"), buffer("norm.variance"), buffer("scale", ())]
    as_parameters = [parameter(tensor.name, tensor.values.shape) for tensor in buffers]
    plain = layer() + (as_parameters if ema.conventions.float_buffers == "averaged" else [])
    subject = ema.build([*layer(), *buffers], Schedule(0.9), device, plain)
    for _ in subject.steps(blends=4):
        values = subject.next_values()
        if rebind:
            subject.model.rebind({tensor.name: values[tensor.name] for tensor in buffers})
        subject.update(values)
        subject.assert_as_declared()
    subject.require_lag()


@requirement("EMA-09", case("large"))
def test_treats_a_large_buffer_as_declared(ema: Ema, device: Device) -> None:
    require_tracked(ema.conventions.float_buffers, "float buffers")
    shape = (2, LARGE // 2)
    as_parameter = [parameter("queue", shape)] * (ema.conventions.float_buffers == "averaged")
    tensors = [*layer(), buffer("queue", shape)]
    ema.build(tensors, Schedule(0.9), device, layer() + as_parameter).follow(blends=1)


def discrete_buffers() -> list[Tensor]:
    return [
        buffer("positions", dtype="int64", values=np.arange(2048)),
        # float32 cannot hold these.
        buffer("token_ids", dtype="int64", values=2**24 + 1 + 2 * np.arange(8)),
        buffer("norm.count", (), "int64"),
        buffer("queue", (16,), "int32"),
        buffer("keep", (16,), "bool"),
    ]


@requirement("EMA-10", case("values-held"))
def test_never_invents_an_integer(ema: Ema, device: Device) -> None:
    require_tracked(ema.conventions.other_buffers, "integer and bool buffers")
    # Whether a blend of equal integers truncates depends on the decay's last bits.
    for decay in (0.9, 0.99, 0.9999):
        model = ema.model([*layer(), *discrete_buffers()], device, still=("positions", "token_ids"))
        subject = ema.attach(model, Schedule(decay))
        held = [model.read()]
        subject.settle(held[0])
        for _ in subject.steps(blends=4):
            held.append(subject.next_values())
            subject.update(held[-1])
        average = subject.read()
        for name in (tensor.name for tensor in discrete_buffers()):
            assert_present(got=average, expected={name: held[0][name]}, when=subject.when)
            history = np.stack([values[name] for values in held])
            for index in map(tuple, np.argwhere((history != average[name]).all(axis=0))):
                values = np.unique(history[(slice(None), *index)]).tolist()
                raise Violation(
                    f"{label(name, index, average[name])} {subject.when} (decay {decay}): "
                    f"got {average[name][index]}, expected one of {values}"
                )


@requirement("EMA-10", case("policy"))
def test_treats_integer_buffers_as_declared(ema: Ema, device: Device) -> None:
    if ema.conventions.other_buffers not in ("copied", "kept"):
        raise NotApplicable("It declares integer and bool buffers neither copied nor kept.")
    ema.build([*layer(), *discrete_buffers()], Schedule(0.9), device, layer()).follow(blends=4)


@requirement("EMA-11")
def test_a_mask_stays_infinite(ema: Ema, device: Device) -> None:
    require_tracked(ema.conventions.float_buffers, "float buffers")
    mask = buffer("attention.mask", values=np.array([[0, -np.inf], [np.inf, 0]]))
    # `lerp` has one formula for weights below 0.5 and another above.
    for decay in (0.9, 0.3):
        subject = ema.attach(
            ema.model([*layer(), mask], device, still=[mask.name]), Schedule(decay)
        )
        subject.settle()
        subject.advance(blends=2)
        when = f"{subject.when} (decay {decay})"
        assert_identical(got=subject.read(), expected={mask.name: mask.values}, when=when)


@requirement("EMA-40")
def test_an_infinite_parameter_stays_infinite(ema: Ema, device: Device) -> None:
    dtype = "float16" if ema.has("half") else "float32"
    transitions = parameter("crf.transitions", values=np.array([[0, -np.inf], [0, 0]]))
    limit = parameter("limit", dtype=dtype, values=np.array([np.inf]))
    values = {tensor.name: tensor.values for tensor in (transitions, limit)}
    model = ema.model([*layer(), transitions, limit], device, still=values)
    subject = ema.attach(model, Schedule(0.9))
    subject.advance(blends=2)
    assert_identical(got=subject.read(), expected=values, when=subject.when)


@requirement("EMA-12")
def test_complex_parameters_are_averaged_or_refused(ema: Ema, device: Device) -> None:
    ema.build(layer(), Schedule(0.9), device).advance(blends=3)
    model = ema.model([*layer(), parameter("spectrum", (4,), "complex64")], device)
    plain = [*layer(), parameter("spectrum", (4,))]
    refuses(lambda: ema.attach(model, Schedule(0.9), plain).follow(blends=3))


@requirement(
    "EMA-13", *each("layout", ["transposed", "channels_last", "strided"], needs=["layouts"])
)
def test_memory_layout_makes_no_difference(ema: Ema, device: Device, layout: Layout) -> None:
    tensors = [*layer(), parameter("conv.weight", (2, 3, 4, 5), layout=layout), parameter("last")]
    plain = [parameter(tensor.name, tensor.values.shape) for tensor in tensors]
    ema.build(tensors, Schedule(0.9), device, plain).follow(blends=3)


@requirement("EMA-13", *FLOAT64_AND_HALF)
def test_a_mix_of_dtypes_makes_no_difference(ema: Ema, device: Device, dtype: str) -> None:
    plain = [parameter(f"w{index}", (64,)) for index in range(3)]
    for dtypes in ((dtype, "float32", dtype), ("float32", dtype, "float32")):
        tensors = [parameter(f"w{index}", (64,), name) for index, name in enumerate(dtypes)]
        # At this decay an update is far larger than half precision's rounding: EMA-14 has the rest.
        subject = ema.build(tensors, Schedule(0.5), device, plain)
        subject.settle()
        subject.follow(blends=3)


@requirement("EMA-14", *each("dtype", HALF))
def test_half_precision_does_not_stall(ema: Ema, device: Device, dtype: str) -> None:
    # Both ways and at two distances: in one setting alone, rounding errors can cancel in the mean.
    assert_mean_moves(ema, device, dtype, starts=(1.0, 1.25), gaps=(0.1, 0.4), updates=200)
    assert_mean_moves(ema, device, dtype, starts=(1.5, 2.0), gaps=(-0.15, -0.05), updates=400)


def assert_mean_moves(
    ema: Ema,
    device: Device,
    dtype: str,
    starts: tuple[float, float],
    gaps: tuple[float, float],
    updates: int,
) -> None:
    # The mean of this many elements shows stochastic rounding's drift to 0.4%.
    size = 16_384
    random = np.random.default_rng(0)
    weight = parameter("weight", dtype=dtype, values=random.uniform(*starts, size))
    start = {"weight": weight.values}
    goal = {"weight": representable(weight.values + random.uniform(*gaps, size), dtype)}
    subject = ema.build([weight], Schedule(0.999), device)
    subject.settle(start)
    if not is_close(got=subject.oracle.expected, expected=start, tolerance=0.1):
        subject.hold(start, blends=4000)  # Up from a start at zero.
    before = subject.anchor()["weight"].mean(dtype=float)

    subject.hold(goal, blends=updates)

    due = subject.oracle.expected["weight"].mean() - before
    moved = subject.anchor()["weight"].mean(dtype=float) - before
    assert_close(
        got={"the mean's movement": moved},
        expected={"the mean's movement": due},
        tolerance=0.05 * abs(due),
        when=f"from {before:.4g} in {updates} updates (decay 0.999)",
    )
