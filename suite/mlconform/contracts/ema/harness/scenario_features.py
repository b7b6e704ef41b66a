"""What the features of a scenario mean for the model and the schedule, and whom to blame."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from mlconform.checking import Device, NotApplicable, Raised, Scenario, Violation
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.model_tensors import (
    HALF,
    WRAPPERS,
    buffer,
    frozen,
    layer,
    parameter,
    similar_names,
    tied,
)
from mlconform.contracts.ema.protocol import Schedule, Tensor, Wrapper

INTERVALS = (3, 2)
DELAYS = (4, 1, 2, 3)
MODEL_FEATURES = ("buffers", "frozen", "tied", "similar-names", "half", "float64", "wrapper")
# Exact in half precision, and far enough from 1 that an update is larger than its rounding.
_DECAY = 0.75


def model_features(ema: Ema) -> list[str | Sequence[str]]:
    dtypes = [dtype for dtype in ("half", "float64") if ema.has(dtype)]
    always = ["buffers", "frozen", "similar-names"]
    return [*always, *ema.given("tied", "tied"), dtypes, *ema.given("wrappers", "wrapper")]


def wrapper_of(scenario: Scenario) -> Wrapper | None:
    return scenario.pick("wrapper", WRAPPERS) if "wrapper" in scenario else None


def _tensors(scenario: Scenario) -> list[Tensor]:
    """The special ones come first, so that pairing by position goes wrong for the rest."""
    dtype = "float64" if "float64" in scenario else "float32"
    dtype = scenario.pick("dtype", HALF) if "half" in scenario else dtype
    weight, bias = layer(dtype)
    buffers = [buffer("norm.mean", dtype=dtype), buffer("norm.count", (), "int64")]
    return [
        *([frozen("stem.weight")] if "frozen" in scenario else []),
        *(buffers if "buffers" in scenario else []),
        *(weight, bias),
        *([tied("head.weight", weight)] if "tied" in scenario else []),
        *(similar_names() if "similar-names" in scenario else []),
        parameter("tail.weight"),
    ]


def subject_of(ema: Ema, device: Device, scenario: Scenario, *, is_delayed: bool) -> Subject:
    interval = scenario.pick("interval", INTERVALS) if "interval" in scenario else 1
    schedule = Schedule(_DECAY, interval, scenario.pick("delay", DELAYS) if is_delayed else 0)
    with refusal_allowed():
        return ema.build(_tensors(scenario), schedule, device, wrapper=wrapper_of(scenario))


def describe(scenario: Scenario, subject: Subject) -> None:
    tensors = ", ".join(
        f"{t.name} ({f'tied to {t.tied_to}' if t.tied_to else f'{t.dtype} {t.role}'})"
        for t in subject.model.tensors
    )
    wrapper = wrapper_of(scenario)
    scenario.step(f"Build a model{f' in {wrapper}' if wrapper else ''} of {tensors}.")
    scenario.step(f"Attach an average with {subject.decays.schedule}.")


@contextmanager
def refusal_allowed(is_allowed: bool = True) -> Iterator[None]:
    try:
        yield
    except Raised as error:
        if is_allowed:
            raise NotApplicable(f"It refuses: {str(error).splitlines()[-1]}") from error
        raise


def blaming_combinations(
    run: Callable[[Scenario], None], judged_alone: Collection[str]
) -> Callable[[Scenario], None]:
    """Leave out a feature that is broken by itself, if another case reports that."""

    def check(scenario: Scenario) -> None:
        try:
            run(scenario)
        except (Violation, Raised):
            for alone in ([], *([name] for name in scenario.features if name in judged_alone)):
                try:
                    run(simpler := Scenario(alone, scenario.seed, scenario.picks))
                except (Violation, Raised) as error:
                    raise NotApplicable(
                        f"The scenario {simpler.name!r} fails already, which another case reports."
                    ) from error
            raise

    return check
