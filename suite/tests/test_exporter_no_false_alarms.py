"""Correct exporters pass, however they are built, and a fault is blamed where it belongs."""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from faults.exporter import exporter_of, outputs
from mlconform.checking.compare import holds
from mlconform.contracts.exporter import ExporterAdapter, Format
from mlconform.contracts.exporter.oracles.matching import Matcher
from toys import attention_runtime, token_runtime
from toys.attention_exporter import AttentionExporter
from toys.blob_exporter import BlobExporter, Portable
from toys.blob_runtime import Artifact


class Minimal(ExporterAdapter):
    """No capability, two inputs of integers, one file, and a loader that puts off its work."""

    formats = (Format("npy", dynamic={"length": range(4, 65, 4)}),)
    example_sizes = {"batch": 2, "length": 32}  # noqa: RUF012
    load = staticmethod(token_runtime.load)

    def make_model(self, seed, device):
        return np.random.default_rng(seed).normal(size=(50, 50)).astype(np.float32)

    def make_inputs(self, sample):
        tokens = np.random.default_rng(sample.seed).integers(50, size=[*sample.sizes.values()])
        return {"tokens": tokens, "mask": tokens > 0}

    def run_eager(self, model, inputs):
        return token_runtime.forward(model, inputs)

    def export(self, model, request):
        np.save(request.folder / "model.npy", model)
        return {"npy": request.folder / "model.npy"}


class OneFormatAtATime(BlobExporter):
    capabilities = BlobExporter.capabilities - {"multi_format", "skip", "styles"}

    def chosen(self, request):
        (name,) = request.formats
        return [name]


class Fussy(BlobExporter):
    """It refuses all that it may."""

    capabilities = BlobExporter.capabilities - {"skip"}

    def export_one(self, model, name, request):
        is_empty = not len(model(request.example)["scores"])
        if model.training or is_empty or request.dtype or (request.folder / name).exists():
            raise ValueError("no")
        return super().export_one(model, name, request)

    def run_batch(self, predictor, rows):
        (row,) = rows
        return [predictor(row)]


class Talkative(BlobExporter):
    """It fills a cache, and writes notes that nothing reads."""

    def framework_state(self):
        return {"generators": {"numpy": np.random.get_state()}}

    def write(self, model, name, request, folder):
        super().write(model, name, request, folder)
        (folder / "README").write_text("A detector.")
        (folder / ".empty").touch()
        if len(request.formats) > 1 and "temporary" in tempfile.gettempdir():
            Path(tempfile.gettempdir(), "kernels.cache").write_text(json.dumps([name]))


@pytest.mark.parametrize(
    "adapter", [Minimal, AttentionExporter, Portable, OneFormatAtATime, Fussy, Talkative]
)
def test_unusual_designs_pass(check, adapter):
    run = check(adapter, "--mlconform-strict")

    bad = [r for r in run.report["results"] if r["outcome"] not in ("passed", "unsupported")]
    assert [(result["requirement"], result["message"]) for result in bad] == []
    assert len(run.having("passed")) >= (37 if adapter is Portable else 12)


class PadsAndReverses(Artifact):
    def __call__(self, inputs):
        found = super().__call__(inputs)
        padding = {name: np.zeros((7 - len(a), *a.shape[1:]), a.dtype) for name, a in found.items()}
        padding["classes"] -= 1
        return {name: np.concatenate([a[::-1], padding[name]]) for name, a in found.items()}


# These need an adapter that another process can import.
IN_ONE_PROCESS = "not EXP-02 and not EXP-12 and not EXP-31 and not EXP-38"


def test_declared_padding_and_another_order_pass(check):
    formats = [dataclasses.replace(each, padded_to=7) for each in BlobExporter.formats]

    run = check(exporter_of(PadsAndReverses, formats=formats), "-k", IN_ONE_PROCESS)

    assert not run.having("failed", "error")
    assert len(run.having("passed")) == 33


@pytest.mark.parametrize(
    ("artifact", "blamed"),
    [
        (outputs.RoundsAConstant, {15, 18, 19, 25, 26, 33}),
        (outputs.LeavesBoxesInTheResizedFrame, {19, 24, 29}),
        (outputs.RoundsTheWidthDown, {19}),
        (outputs.ReturnsFlatEmptyArrays, {17, 29}),
    ],
)
def test_a_wrong_value_is_not_blamed_on_what_works(check, artifact, blamed):
    run = check(exporter_of(artifact), "-k", IN_ONE_PROCESS)

    assert run.having("failed", "error") <= {f"EXP-{number}" for number in blamed}
    assert run.having("failed")


class RoundsDifferently(attention_runtime.Artifact):
    """Its sums take another order at each position, which tips ties both ways."""

    def impute(self, x):
        steps = np.random.default_rng(x.shape).integers(-2, 3, x.shape, np.int8)
        steps.flat[:1] = 0
        return super().impute(x) * (1 + steps * np.finfo(np.float32).eps)


class RanksTiesInReverse(attention_runtime.Artifact):
    def best(self, scores):
        return np.argsort(scores, kind="stable")[..., :-4:-1]


class RefusesWhatItHasNotSeen(attention_runtime.Artifact):
    def __call__(self, inputs):
        x, mask = inputs["x"], inputs["mask"]
        if not (x.flags.c_contiguous and 0 < x.min() <= x.max() < 1 and mask[:, 0].all()):
            raise ValueError("no")
        return super().__call__(inputs)


class ComputesInHalfPrecision(attention_runtime.Artifact):
    def normalise(self, x):
        half = x.astype(np.float16)
        return half / np.maximum(np.linalg.norm(half, axis=-1, keepdims=True), np.float16(1e-4))


@pytest.mark.parametrize(
    ("artifact", "tolerance"),
    [
        (RoundsDifferently, 1e-4),
        (RanksTiesInReverse, 1e-4),
        (RefusesWhatItHasNotSeen, 1e-4),
        (ComputesInHalfPrecision, 1e-2),
    ],
)
def test_edge_inputs_blame_no_rounding_order_or_refusal(check, artifact, tolerance):
    formats = [dataclasses.replace(AttentionExporter.formats[0], tolerance=tolerance)]

    run = check(exporter_of(artifact, formats=formats), "-k", "EXP-19 or EXP-35 or EXP-36")

    assert [
        r["message"] for r in run.report["results"] if r["outcome"] in ("failed", "error")
    ] == []
    assert run.having("passed") >= {"EXP-19", "EXP-35"}


def test_an_edge_on_which_the_model_gives_nan_blames_nobody(check):
    class Unguarded(AttentionExporter):
        def make_model(self, seed, device):
            model = super().make_model(seed, device)
            model.normalise = lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)
            return model

    assert check(Unguarded, "-k", "EXP-35").having("passed") == {"EXP-35"}


@pytest.mark.parametrize(("score", "is_fair"), [(0.5 - 1e-7, True), (0.499, False)])
def test_rounding_may_tip_a_threshold(score, is_fair):
    def oracle(inputs):
        return {"is_found": inputs["x"][1:2] > 0.5}

    inputs, got = {"x": np.array([0, score, 1])}, {"is_found": np.array([True])}
    matcher = Matcher(Format("any"), ())

    assert (
        holds(lambda: matcher.assert_follows(got=got, oracle=oracle, inputs=inputs, when=""))
        == is_fair
    )


@pytest.mark.parametrize(
    ("got", "flipped", "is_same"),
    [
        ({}, 0, True),
        ({"logits": [-1e9, np.nan, 2.01]}, 0, False),
        ({"logits": [-1.00001e9, np.nan, 2.0001]}, 0, True),
        ({"logits": [-1e9, 0, 2]}, 0, False),
        ({"tags": [1, 2, 9]}, 0, False),
        ({"tags": [1, 2, 9]}, 0.01, True),
        ({"tags": [1, 9, 9]}, 0.01, False),
    ],
)
def test_sentinels_nans_and_flipped_integers(got, flipped, is_same):
    expected = {"logits": np.array([-1e9, np.nan, 2]), "tags": np.array([1, 2, 3])}
    got = expected | {name: np.array(values) for name, values in got.items()}

    assert Matcher(Format("any", flipped=flipped), ()).is_same(got, expected) == is_same


@pytest.mark.parametrize("error", [RuntimeError(), ModuleNotFoundError(name="quantiser")])
def test_one_formats_error_is_not_the_others(check, error):
    class Partly(BlobExporter):
        def export_one(self, model, name, request):
            if name == "small":
                raise error
            return super().export_one(model, name, request)

    run = check(Partly, "-k", IN_ONE_PROCESS)

    cases = [case for result in run.report["results"] for case in result["cases"]]
    blamed = {case["name"] for case in cases if case["outcome"] in ("failed", "error")}
    assert all(name.endswith("/small") for name in blamed), blamed
    assert run.having("passed") >= {"EXP-03", "EXP-06", "EXP-15", "EXP-27"}
    assert "EXP-01" not in run.having("passed")


def test_a_predictors_state_does_not_reach_the_next_check(check):
    run = check(exporter_of(outputs.KeepsItsLargestBuffer), "-k", IN_ONE_PROCESS)

    assert "EXP-22" in run.having("failed")
    assert run.having("passed") >= {"EXP-08", "EXP-15"}


def unseeded(self, seed, device):
    return np.random.default_rng().normal(size=(50, 50))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"formats": ()}, "one or more Format"),
        ({"formats": [Format("npy", dynamic={"width": range(9)})]}, "the size 'width'"),
        ({"formats": [Format("npy", runtime="numpy")]}, "tuple of names"),
        ({"formats": [Format("npy", int8_quality=0.9)]}, "the capability 'int8'"),
        ({"capabilities": ["precision"]}, "lacks weight_dtypes()"),
        ({"capabilities": ["postprocess"]}, "needs 'detection'"),
        ({"capabilities": ["detection"]}, "From run_eager(), boxes: missing"),
        ({"make_model": unseeded}, "Seed the inputs and the weights"),
        ({"export": lambda *_: None}, "dict of paths by format"),
        ({"load": lambda *_: {}}, "Return a function of inputs"),
    ],
)
def test_an_adapters_mistake_is_one_error(check, changes, message):
    run = check(type("Mistaken", (Minimal,), changes))

    (error,) = (result for result in run.report["results"] if result["outcome"] == "error")
    assert message in error["message"]
    assert not run.having("failed", "passed")


def test_inputs_that_never_vary_earn_nothing(check):
    class Constant(Minimal):
        def make_inputs(self, sample):
            return super().make_inputs(dataclasses.replace(sample, seed=0))

    assert check(Constant, "-k", "EXP-15").having("error") == {"EXP-15"}
