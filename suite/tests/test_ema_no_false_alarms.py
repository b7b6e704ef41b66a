"""Correct implementations pass, however they are built."""

import dataclasses

import pytest

from faults.ema import SCHEDULES, ConstantEma, PerTensor
from faults.ema.predictions import WithACopy
from faults.ema.recurrence import SwapsDecayAndMomentum
from faults.ema.tensors import WalksTheStateDict
from mlconform.contracts.ema import Conventions
from mlconform.core.spec import specs
from mlconform.targets.reference.ema import ReferenceEma
from mlconform_reference.ema import EmaHook, InverseRamp, ModelEma
from toys import sound

REQUIREMENTS = specs()["ema"].requirements.keys()


class InverseRampEma(WithACopy, ReferenceEma):
    conventions = Conventions(float_buffers="copied", other_buffers="copied")
    capabilities = WithACopy.capabilities - {"jump"}

    def averager(self, *args, **options):
        return ModelEma(*args, **options, buffers="copy")

    def decay(self, nominal):
        return InverseRamp(nominal, offset=2)

    def declared_decay(self, nominal, update):
        return min(nominal, update / (2 + update))


@pytest.mark.parametrize("adapter", [ConstantEma, InverseRampEma])
def test_the_reference_passes_in_other_configurations(check, adapter):
    run = check(adapter, "--mlconform-strict")

    assert run.status == 0
    assert run.having("passed") == REQUIREMENTS


@pytest.mark.parametrize("schedule", ["ramp", "constant"])
def test_a_wrong_recurrence_is_not_blamed_on_features_that_work(check, schedule):
    class RunsAhead(ModelEma):
        def _next_decay(self):
            return 0.9 * super()._next_decay()

    class Hook(EmaHook):
        def __init__(self, decay, **options):
            super().__init__(lambda t: 0.9 * (decay(t) if callable(decay) else decay), **options)

    run = check(type("Wrong", (SCHEDULES[schedule],), {"averager": RunsAhead, "ema_hook": Hook}))

    about_the_arithmetic = {"EMA-01", "EMA-02", "EMA-07", "EMA-14", "EMA-27", "EMA-30"}
    assert run.having("failed") == about_the_arithmetic
    left_to_them = {"EMA-33"}
    assert run.having("passed") == REQUIREMENTS - about_the_arithmetic - left_to_them


class ShowsLiveWeightsUnderLaterNames(ModelEma):
    def average(self):
        live = self._model.state_dict()
        return super().average() | {name: live[name] for name in self._first_names}


@pytest.mark.parametrize("second", [WalksTheStateDict, ShowsLiveWeightsUnderLaterNames])
def test_a_wrong_recurrence_does_not_excuse_a_second_fault(check, second):
    class Both(second, SwapsDecayAndMomentum):
        pass

    run = check(type("Wrong", (ConstantEma,), {"averager": Both}), "-k", "EMA-08")

    assert run.having("failed") == {"EMA-08"}


@pytest.mark.parametrize(
    ("adapter", "broken"),
    [
        (sound.Minimal, set()),
        (sound.Full, set()),
        (sound.StartsFromZeros, set()),
        (sound.SlowStarter, set()),
        (sound.WritesBack, set()),
        (sound.OncePerEpoch, set()),
        (sound.FreezesAtOne, set()),
        (sound.CopiesThenFreezesAtOne, set()),
        (sound.ReadsInTheModelsDtype, set()),
        # It declares one update per batch.
        (sound.CopiesDuringTheDelay, {"EMA-28"}),
        # Dividing a rounded sum really does not give the constant back.
        (sound.Debiased, {"EMA-05"}),
    ],
)
def test_unusual_conventions_are_not_blamed(check, adapter, broken):
    run = check(adapter)

    bad = [r for r in run.report["results"] if r["outcome"] not in ("passed", "unsupported")]
    assert {result["requirement"] for result in bad} == broken, [r["message"] for r in bad]
    assert run.verdicts == {"cpu": "conformant"}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_base_of_the_faults_is_sound(check, schedule):
    adapter = type("Sound", (SCHEDULES[schedule],), {"averager": PerTensor})

    run = check(adapter, "--mlconform-strict")

    assert run.status == 0
    assert run.having("passed") == REQUIREMENTS


def test_a_loop_that_finds_its_epoch_by_its_steps_is_not_blamed(check):
    class GoesBackAfterSkippedSteps(sound.Full):
        def train(self, job):
            repeated = job.resume and job.skip_nonfinite
            return super().train(dataclasses.replace(job, epochs=job.epochs + repeated))

    assert check(GoesBackAfterSkippedSteps, "-k", "EMA-21").having("passed") == {"EMA-21"}


def test_a_scenario_is_named_after_the_features_that_meet_and_has_a_plot(check):
    class ForgetsItsPlaceInTheInterval(ModelEma):
        def state_dict(self):
            calls = self._calls - (self._calls % self._interval if self._first_names else 0)
            return super().state_dict() | {"calls": calls}

    adapter = type("Wrong", (ConstantEma,), {"averager": ForgetsItsPlaceInTheInterval})

    cases = check(adapter, "-k", "EMA-20").result("EMA-20")["cases"]

    (failed,) = (case for case in cases if case["outcome"] == "failed")
    assert failed["name"] == "scenarios/interval+tied"
    assert failed["trajectory"]["got"] != failed["trajectory"]["expected"]
