"""Outcomes, verdicts and exit statuses, for each way in which a run can go."""

import pytest

from mlconform.core.spec import specs
from toys import unruly
from toys.sound import Full, Minimal, ToyAverage, WithPretendGpu

QUICK = ["-k", "EMA-06 or EMA-31"]


class AcceptsAnyDecay(Minimal):
    def average(self, model, schedule):
        return super().average(model, schedule if 0 <= schedule.decay <= 1 else type(schedule)(0.9))


class WrongOnTheGpu(WithPretendGpu):
    def average(self, model, schedule):
        average = super().average(model, schedule)
        average.device = "cpu"
        return average


class GpuIsAbsent(WithPretendGpu):
    def why_absent(self, device):
        return "no card" if device == "gpu" else None


def test_a_verdict_shows_how_little_it_covers(check):
    run = check(Minimal)

    (verdict,) = run.report["verdicts"]
    assert (run.status, verdict["verdict"], verdict["capabilities"]) == (0, "conformant", [])
    assert verdict["not_applicable"] == len(run.having("unsupported")) == 28
    assert len(run.report["results"]) == len(specs()["ema"].requirements)


def test_a_should_fails_only_a_strict_run_and_never_the_verdict(check):
    lenient, strict = check(AcceptsAnyDecay), check(AcceptsAnyDecay, "--mlconform-strict")

    assert (lenient.status, strict.status) == (0, 1)
    assert lenient.having("failed") == {"EMA-06"}
    assert lenient.verdicts == strict.verdicts == {"cpu": "conformant"}


def test_a_filter_makes_the_verdict_incomplete_but_not_the_run_fail(check):
    run = check(Full, "--mlconform-requirement=ema-31")

    assert (run.status, run.verdicts) == (0, {"cpu": "incomplete"})
    assert run.having("passed") == {"EMA-31"}


def test_a_requirement_that_ran_in_part_has_not_passed(check):
    run = check(Full, "-k", "EMA-31-update")

    assert (run.status, run.result("EMA-31")["outcome"]) == (0, "not_run")


def test_collecting_one_function_does_not_pass_its_requirement(project):
    check = "mlconform.contracts.ema.checks.test_live_model::test_stays_on_the_device"
    options = ["--mlconform-target=toys.sound:Full", "--mlconform-json=report.json"]

    run = project.pytest("--pyargs", check, *options)

    assert [case["outcome"] for case in run.result("EMA-31")["cases"]] == ["not_run", "passed"]


def test_a_selected_must_that_cannot_run_is_no_answer(check):
    run = check(unruly.lacks_a_package, "-k", "EMA-31 or EMA-32")

    assert (run.status, run.result("EMA-32")["outcome"]) == (2, "not_run")
    assert "a_package_that_is_absent" in run.result("EMA-32")["message"]


def test_an_adapter_cannot_skip_its_way_to_a_pass(check):
    run = check(unruly.misbehaving(lambda: pytest.skip("not today")), "-k", "EMA-31 or EMA-32")

    assert (run.status, run.result("EMA-32")["outcome"]) == (2, "not_run")


def test_a_refusal_needs_a_control_that_works(check):
    class NeverLoads(Full):
        class average_class(ToyAverage):  # noqa: N801
            def load(self, folder):
                raise OSError("always")

    assert check(NeverLoads, "-k", "EMA-23").having("failed") == {"EMA-23"}


def test_an_exception_in_the_scaffolding_is_no_refusal(check):
    class CannotBuildComplex(Minimal):
        capabilities = ("complex",)

        def model(self, tensors, device):
            assert all(tensor.dtype == "float32" for tensor in tensors)
            return super().model(tensors, device)

    run = check(CannotBuildComplex, "-k", "EMA-12")

    assert (run.status, run.having("error")) == (2, {"EMA-12"})


def test_a_loop_that_trains_otherwise_is_not_blamed_on_the_hook(check):
    class HalvesTheRate(Full):
        def train(self, job):
            return super().train(type(job)(**vars(job) | {"learning_rate": job.learning_rate / 2}))

    assert check(HalvesTheRate, "-k", "EMA-27").having("error") == {"EMA-27"}


def test_no_check_selected_is_no_answer(check):
    assert check(Full, "-k", "nothing_has_this_name").status == 2


def test_each_device_has_its_own_verdict(check):
    run = check(WrongOnTheGpu, *QUICK)

    assert run.verdicts == {"cpu": "incomplete", "gpu": "not_conformant"}
    assert run.result("EMA-31")["outcome"] == "passed"
    assert run.result("EMA-31", "gpu")["rerun"].endswith("--requirement EMA-31 --device gpu")


def test_a_check_without_a_device_runs_once_and_counts_for_all(check):
    run = check(WithPretendGpu, "--mlconform-device=gpu")

    on_cpu = [r["requirement"] for r in run.report["results"] if r["device"] == "cpu"]
    assert on_cpu == ["EMA-06"]
    assert (run.status, run.verdicts) == (0, {"gpu": "conformant"})
    assert run.report["verdicts"][0]["not_applicable"] == len(run.having("unsupported"))


def test_a_tpu_is_used_only_when_named(check):
    assert "tpu" not in check(WithPretendGpu, *QUICK).verdicts
    assert list(check(WithPretendGpu, "--mlconform-device=tpu", *QUICK).verdicts) == ["tpu"]


def test_a_marker_selects_its_device(check):
    run = check(WithPretendGpu, "-m", "gpu", *QUICK)

    assert run.result("EMA-31", "gpu")["outcome"] == "passed"
    assert run.result("EMA-31", "cpu")["outcome"] == "not_run"


def test_an_absent_device_skips_with_the_reason_and_has_no_verdict(check, capsys):
    run = check(GpuIsAbsent, "-rs", *QUICK)

    assert (run.status, list(run.verdicts)) == (0, ["cpu"])
    assert {"component": "ema", "device": "gpu", "reason": "no card"} in run.report[
        "devices_not_run"
    ]
    assert "Not run on gpu: no card" in capsys.readouterr().out


@pytest.mark.parametrize("selection", [["-m", "gpu"], ["--mlconform-device=gpu"]])
def test_asking_for_an_absent_device_is_no_answer(check, selection):
    assert check(GpuIsAbsent, *selection).status == 2


def test_a_contract_without_devices_runs_beside_one_on_the_gpu(project):
    both = "from toys import pipeline, sound\nboth = [sound.WithPretendGpu, pipeline.Threaded]"
    project.write("adapters.py", both)
    options = ["--device=gpu", "--requirement=PIPE-01"]

    together = project.run("adapters.py:both", *options, "--requirement=EMA-31")
    alone = project.run("adapters.py:both", *options)

    verdicts = [(each["component"], each["device"]) for each in together.report["verdicts"]]
    assert (together.status, verdicts) == (0, [("ema", "gpu"), ("pipeline", "cpu")])
    assert alone.status == 2
    assert "pipeline runs on the cpu alone" in alone.stderr


def test_thorough_tries_many_more_examples_and_the_same_each_time(check):
    def decays_tried(*arguments):
        tried = []

        class Counting(Minimal):
            def average(self, model, schedule):
                tried.append(schedule.decay)
                return super().average(model, schedule)

        assert check(Counting, "-k", "EMA-01-generated", *arguments).status == 0
        return tried

    usual = decays_tried()
    assert usual == decays_tried()
    assert len(decays_tried("--mlconform-thorough")) > 10 * len(usual)
