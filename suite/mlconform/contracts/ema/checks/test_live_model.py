"""How the average and the live model get on with each other."""

from mlconform.checking import (
    Device,
    NotApplicable,
    Violation,
    assert_close,
    assert_identical,
    call,
    case,
    each,
    holds,
    is_close,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.model_tensors import (
    WRAPPERS,
    every_role,
    frozen,
    layer,
    parameter,
    tied,
)
from mlconform.contracts.ema.protocol import Schedule, Tensor, Wrapper

FIRST, MIDDLE, LAST = (parameter(name, (4,)) for name in ("first", "middle", "last"))


@requirement(
    "EMA-15", case("float32", dtype="float32"), case("half", needs=["half"], dtype="float16")
)
def test_leaves_the_live_model_alone(ema: Ema, device: Device, dtype: str) -> None:
    model = ema.model(every_role(dtype), device)
    live, rest = model.read(), model.training_state()
    subject = ema.attach(model, Schedule(0.9))
    when = "of the live model, after attaching the average"
    assert_identical(got=model.read() | model.training_state(), expected=live | rest, when=when)
    for _ in subject.steps(blends=max(3, ema.conventions.write_back_every or 0)):
        live = subject.next_values()
        subject.update(live)
        average = subject.read_declared()
        when = f"of the live model, {subject.when}"
        if subject.wrote_back:
            written = {
                name: average[name] for name in subject.oracle.names("averaged") if name in average
            }
            tolerance = {name: subject.oracle.tolerance(name) for name in written}
            assert_close(got=model.read(), expected=written, tolerance=tolerance, when=when)
            live = {name: live[name] for name in subject.oracle.names("untracked")}
        assert_identical(got=model.read() | model.training_state(), expected=live | rest, when=when)


def assert_unmoved_by_a_write(subject: Subject, when: str) -> None:
    before = subject.read_declared()
    subject.model.write(subject.model.values_at(subject.calls + 1000))
    assert_identical(
        got=subject.read_declared(), expected=before, when=f"after a write to the live model {when}"
    )


@requirement("EMA-16", case("update"))
def test_shares_no_memory_with_the_model(ema: Ema, device: Device) -> None:
    subject = ema.build(every_role(), Schedule(0.9), device)
    assert_unmoved_by_a_write(subject, subject.when)
    for _ in subject.steps(blends=2):
        subject.update()
        assert_unmoved_by_a_write(subject, subject.when)


@requirement("EMA-16", case("load", needs=["state"]))
def test_shares_no_memory_after_a_load(ema: Ema, device: Device) -> None:
    original = ema.build(every_role(), Schedule(0.9), device)
    original.advance(blends=2)
    assert_unmoved_by_a_write(ema.restored(original), "after a load")


@requirement(
    "EMA-16",
    case("swap", needs=["swap"], dtype="float32"),
    case("swap-half", needs=["swap", "half"], dtype="bfloat16"),
)
def test_a_swap_leaves_the_average_alone(ema: Ema, device: Device, dtype: str) -> None:
    subject = ema.build(every_role(dtype, size=256), Schedule(0.9), device)
    subject.advance(blends=3)
    before = subject.read_declared()
    subject.evaluate(lambda: None)
    assert_identical(got=subject.read(), expected=before, when="of the average, after a swap")
    assert_unmoved_by_a_write(subject, "after a swap")


@requirement("EMA-17")
def test_keeps_no_autograd_graph(ema: Ema, device: Device) -> None:
    model = ema.model(layer(), device)
    require(not model.in_graph(), "the model starts outside any autograd graph")
    subject = ema.attach(model, Schedule(0.9))
    subject.advance(blends=3)
    if model.in_graph():
        raise Violation(f"{subject.when}: an autograd graph that reaches the live weights is alive")


@requirement("EMA-18", *each("wrapper", WRAPPERS), shares="wrappers")
def test_works_through_a_wrapper_or_raises(ema: Ema, device: Device, wrapper: Wrapper) -> None:
    ema.build(every_role(), Schedule(0.9), device).advance(blends=3)
    model = ema.model(every_role(), device)
    model.wrap(wrapper)
    refuses(lambda: ema.attach(model, Schedule(0.9), plain=every_role()).follow(blends=3))


@requirement(
    "EMA-18",
    *(case(f"{wrapper}-later", wrapper=wrapper) for wrapper in WRAPPERS),
    shares="wrappers",
)
def test_works_or_raises_when_wrapped_later(ema: Ema, device: Device, wrapper: Wrapper) -> None:
    subject = ema.build(every_role(), Schedule(0.9), device, plain=every_role())
    subject.advance(blends=1)
    subject.model.wrap(wrapper)
    refuses(lambda: subject.follow(blends=3))


@requirement(
    "EMA-19",
    case("added", changed=[FIRST, MIDDLE, LAST, parameter("extra", (4,))]),
    case("removed", changed=[FIRST, LAST]),
    # This shape broadcasts, so that no arithmetic raises by luck.
    case("reshaped", changed=[FIRST, parameter("middle", (1,)), LAST]),
)
def test_raises_when_the_model_changes(ema: Ema, device: Device, changed: list[Tensor]) -> None:
    subject = ema.build([FIRST, MIDDLE, LAST], Schedule(0.9), device)
    subject.advance(blends=2)
    subject.model.restructure(changed)
    # Past the oracle, which has no answer for the changed model.
    if not refuses(lambda: [call(subject.native.update) for _ in subject.steps(blends=1)]):
        now = ", ".join(f"{tensor.name} {tensor.values.shape}" for tensor in changed)
        raise Violation(
            "update raised no error after the model's tensors changed from first (4,), middle "
            f"(4,), last (4,) to {now}"
        )


@requirement("EMA-19", case("reordered"))
def test_never_mixes_up_reordered_tensors(ema: Ema, device: Device) -> None:
    tensors = [FIRST, MIDDLE, LAST]
    subject = ema.build(tensors, Schedule(0.9), device, plain=tensors)
    subject.advance(blends=2)
    subject.model.restructure([LAST, FIRST, MIDDLE])
    refuses(lambda: subject.follow(blends=2))


@requirement("EMA-19", case("untied", needs=["tied"]))
def test_never_keeps_a_tie_that_the_model_has_undone(ema: Ema, device: Device) -> None:
    subject = ema.build([FIRST, MIDDLE, tied("last", FIRST)], Schedule(0.9), device)
    subject.advance(blends=2)
    subject.model.restructure([FIRST, MIDDLE])
    subject.model.restructure([FIRST, MIDDLE, LAST])
    if refuses(lambda: subject.advance(blends=2)):
        return
    average = subject.read()
    if not {"first", "last"} <= average.keys() or (average["first"] == average["last"]).all():
        raise Violation(
            f"first and last {subject.when}: the model no longer ties them, but they have one "
            "average, and update raised no error"
        )


@requirement("EMA-36", case("replaced"))
def test_follows_a_replaced_parameter_or_raises(ema: Ema, device: Device) -> None:
    tensors = [FIRST, MIDDLE, LAST]
    subject = ema.build(tensors, Schedule(0.9), device, plain=tensors)
    subject.advance(blends=2)
    subject.model.restructure([FIRST, LAST])
    subject.model.restructure(tensors)
    refuses(lambda: subject.follow(blends=2))


@requirement(
    "EMA-36",
    case("unfrozen", before=frozen("first", (4,)), after=FIRST),
    case("frozen", before=FIRST, after=frozen("first", (4,))),
)
def test_follows_a_change_of_role_or_raises(
    ema: Ema, device: Device, before: Tensor, after: Tensor
) -> None:
    subject = ema.build([before, MIDDLE, LAST], Schedule(0.9), device)
    if not holds(lambda: subject.follow(blends=2)):
        raise NotApplicable("It is wrong before the change, which EMA-01 or EMA-07 reports.")
    state = subject.model.training_state()
    subject.model.restructure([after, MIDDLE, LAST])
    if is_close(got=subject.model.training_state(), expected=state, tolerance=0.0):
        raise NotApplicable(
            "Model.training_state() does not show that restructure() changes roles."
        )

    def go_on() -> None:
        # Where the tensor's average starts, and whether it goes on once frozen, is left open.
        subject.oracle.policies["first"] = "untracked"
        subject.oracle.expected.pop("first", None)
        subject.follow(blends=1)
        if after.role == "parameter":
            subject.oracle.policies["first"] = "averaged"
            subject.anchor()
        subject.follow(blends=2)

    refuses(go_on)


def assert_on_device(subject: Subject, when: str) -> None:
    if (found := subject.devices()) != {subject.model.device}:
        where = ", ".join(sorted(found)) or "no device"
        raise Violation(f"the average {when}: got {where}, expected {subject.model.device}")


@requirement("EMA-31", case("update"))
def test_stays_on_the_device(ema: Ema, device: Device) -> None:
    subject = ema.build(every_role(), Schedule(0.9), device)
    subject.advance(blends=2)
    assert_on_device(subject, subject.when)


@requirement("EMA-31", case("load", needs=["state"]))
def test_stays_on_the_device_after_a_load(ema: Ema, device: Device) -> None:
    original = ema.build(every_role(), Schedule(0.9), device)
    original.advance(blends=2)
    assert_on_device(ema.restored(original), "after a load")
