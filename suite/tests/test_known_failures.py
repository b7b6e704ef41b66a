import pytest

from faults.exporter.outputs import CastsAnything
from mlconform.core.errors import UsageError
from mlconform.core.known_failures import KnownFailure, read_known_failures
from toys.blob_exporter import BlobExporter
from toys.blob_runtime import Artifact
from toys.sound import Full, ToyAverage, WithPretendGpu


class Lax(ToyAverage):
    """Breaks the SHOULD EMA-19 in three cases, and the MUST EMA-31 in its case `load`."""

    def update(self):
        if self.shapes == {name: array.shape for name, array in self.model.arrays.items()}:
            super().update()

    def load(self, folder):
        super().load(folder)
        self.device = "disk"


class Broken(Full):
    average_class = Lax


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "known.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_known_failures(path)

    return read


@pytest.fixture
def run_with(check, tmp_path):
    def run_with(text, *arguments, adapter=Broken):
        path = tmp_path / "known.toml"
        path.write_text(text)
        selection = ["-k", "EMA-19 or EMA-31 or EMA-17"]
        return check(adapter, f"--mlconform-known-failures={path}", *selection, *arguments)

    return run_with


def test_a_file_from_windows_with_a_lower_case_id(read):
    content = '\ufeffformat = 1\r\n\r\n[ema-8]\r\nreason = "caf\xe9"\r\ndevice = "CPU"\r\n'

    assert read(content) == (KnownFailure("EMA-08", "caf\xe9", device="cpu"),)


def test_several_entries_for_one_id(read):
    entry = '[[EMA-14]]\nreason = "r"\ncase = "{}"\nversions = "<2"\n'

    assert read(entry.format("float16") + entry.format("bfloat16")) == (
        KnownFailure("EMA-14", "r", case="float16", versions="<2"),
        KnownFailure("EMA-14", "r", case="bfloat16", versions="<2"),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[EMA-08\n", r"not valid TOML.*line 1"),
        ('[EMA-08]\nreason = "a"\n[EMA-08]\nreason = "b"', r"write \[\[ID\]\]"),
        ('[EMA-08]\nreason = "a"'.encode("utf-16"), "Save it as UTF-8"),
        ("format = 2", "format is 2.*upgrade"),
        ('[EMA-99]\nreason = "a"', "Unknown requirement 'EMA-99'"),
        ('EMA-08 = "a"', r"Write a line \[EMA-08\]"),
        ("EMA-08 = []", r"Write a line \[EMA-08\]"),
        ("[EMA-08]", r"In \[EMA-08\]: There is no reason"),
        ('[EMA-08]\nreason = " "', "There is no reason"),
        ('[EMA-08]\nreson = "a"', "Unknown key 'reson'. Did you mean 'reason'"),
        ('[EMA-08]\nreason = "a"\ndevice = ["cpu"]', "one quoted string"),
        ('[EMA-08]\nreason = "a"\ndevice = "cuda"', "Unknown device 'cuda'"),
        ('[EMA-14]\nreason = "a"\ncase = "fp16"', "Unknown case 'fp16'.*bfloat16, float16"),
        ('[EMA-08]\nreason = "a"\nversions = "1.2"', "Write a range"),
    ],
)
def test_a_malformed_file(read, content, message):
    with pytest.raises(UsageError, match=rf"known\.toml.*{message}"):
        read(content)


def test_a_known_failure_passes_the_run_but_not_the_verdict(run_with):
    run = run_with('[EMA-31]\nreason = "r"')

    assert (run.status, run.verdicts) == (0, {"cpu": "not_conformant"})
    assert (run.result("EMA-31")["outcome"], run.result("EMA-31")["known"]) == ("failed", True)
    assert not run.result("EMA-19")["known"]


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ('case = "load"', 0),
        ('device = "cpu"', 0),
        ('device = "gpu"', 1),
        ('versions = ">=1"', 0),
        ('versions = "<1"', 1),
        ('python = ">=3.11"', 0),
        ('python = "<3.11"', 1),
    ],
)
def test_an_entry_covers_only_what_it_names(run_with, condition, status):
    assert run_with(f'[EMA-31]\nreason = "r"\n{condition}').status == status


def test_one_known_case_does_not_hide_another(run_with):
    known = '[EMA-31]\nreason = "r"\n[EMA-19]\nreason = "r"\ncase = "added"'

    run = run_with(known, "--mlconform-strict")

    assert (run.status, run.result("EMA-19")["known"]) == (1, False)
    assert run.result("EMA-19")["message"].startswith("[removed]")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('[EMA-19]\ncase = "reordered"', "EMA-19 [reordered] now passes"),
        ("[EMA-19]", "EMA-19 now passes"),
        ("[EMA-17]", "EMA-17 now is unsupported"),
    ],
)
def test_an_entry_that_no_longer_fails_fails_the_run(run_with, entry, message):
    run = run_with(f'{entry}\nreason = "r"', adapter=Full)

    assert run.status == 1
    assert message in run.report["problems"][0]["message"]


def test_an_entry_must_hold_on_every_device_that_it_covers(run_with):
    class OnlyOnTheGpu(WithPretendGpu):
        def average(self, model, schedule):
            return (Lax if model.device == "gpu" else ToyAverage)(self, model, schedule)

    assert run_with('[EMA-31]\nreason = "r"', adapter=OnlyOnTheGpu).status == 1
    assert run_with('[EMA-31]\nreason = "r"\ndevice = "gpu"', adapter=OnlyOnTheGpu).status == 0


def test_an_entry_that_is_filtered_out_is_not_judged(run_with):
    assert run_with('[EMA-01]\nreason = "r"\n[EMA-24]\nreason = "r"', adapter=Full).status == 0


def test_an_error_is_never_known(run_with):
    class BadScaffolding(Full):
        def model(self, tensors, device):
            assert len(tensors) == 2
            return super().model(tensors, device)

    run = run_with('[EMA-31]\nreason = "r"', adapter=BadScaffolding)

    assert run.status == 2
    assert (run.result("EMA-31")["outcome"], run.result("EMA-31")["known"]) == ("error", False)


def test_a_version_range_needs_a_version(run_with, capsys):
    class Unversioned(Broken):
        packages = ()

    assert run_with('[EMA-31]\nreason = "r"\nversions = "<9"', adapter=Unversioned).status == 2
    assert "version is unknown" in capsys.readouterr().out


def test_a_known_failure_is_not_shrunk(check, tmp_path):
    attempts = []

    class FailsOnMatrices(Full):
        def average(self, model, schedule):
            if any(array.ndim > 1 for array in model.arrays.values()):
                attempts.append(model)
                raise ValueError("no matrices")
            return super().average(model, schedule)

    path = tmp_path / "known.toml"
    path.write_text('[EMA-01]\nreason = "r"')
    check(FailsOnMatrices, "-k", "EMA-01-generated", f"--mlconform-known-failures={path}")
    unshrunk = len(attempts)
    run = check(FailsOnMatrices, "-k", "EMA-01-generated")

    assert unshrunk == 2  # Found, then shown again.
    assert "Example: shapes=[(1, 1)], decay=0.9, " in run.result("EMA-01")["message"]


class TwoFormatsTakeBytes(BlobExporter):
    """Breaks EXP-23 in its case `dtype`, in `plain` and `small`."""

    def load(self, name, path, device):
        return (Artifact if "@" in name else CastsAnything)(path, device)


@pytest.mark.parametrize(
    ("cases", "status", "known"),
    [
        ([], 1, []),
        (["dtype/plain"], 1, ["dtype/plain"]),
        (["DTYPE/plain", "dtype/small"], 0, ["dtype/plain", "dtype/small"]),
        (["dtype"], 0, ["dtype/plain", "dtype/small"]),
        (["dtype", "dtype/plain@c2_ops"], 1, ["dtype/plain", "dtype/small"]),
        (["dtype", "rank/plain"], 1, ["dtype/plain", "dtype/small"]),
    ],
)
def test_one_formats_failure_hides_no_others(project, cases, status, known):
    project.write("k.toml", "".join(f'[[EXP-23]]\nreason = "r"\ncase = "{c}"\n' for c in cases))
    target = "test_known_failures:TwoFormatsTakeBytes"

    run = project.run(target, "--requirement=EXP-23", "--strict", "--known-failures=k.toml", "-n=2")

    assert run.status == status, run.stdout
    assert [c["name"] for c in run.result("EXP-23")["cases"] if c["known_reason"]] == known
    assert ("small] image as uint8" in run.stdout) == ("dtype/small" not in known)
    assert ("now passes" in run.stdout) == (status == 1 and "dtype" in cases)


@pytest.mark.parametrize("typed", ["missing-feature", "Missing feature ", "missing_feature"])
def test_the_report_gives_a_failures_kind(run_with, typed):
    run = run_with(f'[EMA-31]\nkind = "{typed}"\nreason = "x"\n[EMA-19]\nreason = "y"')

    def kinds(requirement):
        return {c["known_kind"] for c in run.result(requirement)["cases"] if c["known_reason"]}

    assert (kinds("EMA-31"), kinds("EMA-19")) == ({"missing-feature"}, {None})


def test_an_unknown_kind_is_refused(read):
    with pytest.raises(UsageError, match="Did you mean 'bug'"):
        read('[EMA-31]\nkind = "bugs"\nreason = "x"')
