"""The commands that read reports."""

import cProfile
import json
import pstats
import tomllib
from dataclasses import replace

import pytest

from mlconform.cli import main
from mlconform.core.known_failures import read_known_failures
from mlconform.core.outcome import Outcome
from mlconform.core.spec import statement_of
from mlconform.report.comparison import ChangeKind, compare
from mlconform.report.json_view import read_json
from mlconform.report.model import CaseResult
from test_known_failures import Broken, TwoFormatsTakeBytes
from toys.blob_exporter import BlobExporter
from toys.sound import Full, WithPretendGpu

SOME = "EMA-15 or EMA-19 or EMA-31"


class BrokenWithAGpu(Broken, WithPretendGpu):
    pass


@pytest.fixture
def report(check, tmp_path, monkeypatch):
    """Write the report of an adapter, as one of the target `mine` at some version."""
    monkeypatch.chdir(tmp_path)

    def report(adapter, version="1.0", chosen=SOME, target="mine"):
        document = check(adapter, "-k", chosen).report | {"target": target}
        document["environment"]["packages"] = {"mine": version}
        for verdict in document["verdicts"]:
            verdict["packages"] = ["mine"]
        (tmp_path / f"{target}-{version}.json").write_text(json.dumps(document))
        return f"{target}-{version}.json"

    return report


@pytest.fixture
def command(capsys):
    def command(*words):
        capsys.readouterr()
        return main(list(map(str, words))), *capsys.readouterr()

    return command


@pytest.mark.parametrize(
    ("adapter", "chosen"), [(Broken, SOME), (BrokenWithAGpu, SOME), (TwoFormatsTakeBytes, "EXP-23")]
)
def test_a_baseline_makes_its_run_pass(report, command, check, tmp_path, adapter, chosen):
    name = report(adapter, chosen=chosen)
    status, printed, _ = command("baseline", name)
    (tmp_path / "k.toml").write_text(printed)

    run = check(adapter, "-k", chosen, "--mlconform-strict", "--mlconform-known-failures=k.toml")

    assert (status, run.status) == (0, 0)
    assert run.having("failed")
    command("baseline", name, "--output=k.toml")
    assert (tmp_path / "k.toml").read_text() == printed


EARLIER = """# Ask the platform team before you add to this.
format = 1

[ema-19]  # on the roadmap
case = "added"
reason = "Mine, with an é."

[EMA-15]
reason = "Fixed since."

[EMA-01]
reason = "Not in this run."

[[EMA-31]]
reason = "Of an old version."
versions = "<1"

[[EMA-31]]
case = "update"
reason = "Fixed too."
"""


def test_a_baseline_keeps_what_still_holds(report, command, tmp_path):
    (tmp_path / "k.toml").write_text(EARLIER)

    assert command("baseline", report(Broken), "--output=k.toml")[0] == 0

    text = (tmp_path / "k.toml").read_text()
    entries = tomllib.loads(text)
    assert list(entries) == ["format", "ema-19", "EMA-01", "EMA-31"]
    assert entries["ema-19"][0] == {"case": "added", "reason": "Mine, with an é."}
    assert len(entries["ema-19"]) == 3
    assert [entry.get("case") for entry in entries["EMA-31"]] == [None, "load"]
    assert "# Ask the platform team" in text
    assert "# on the roadmap" in text


def test_a_baseline_leaves_a_file_that_it_cannot_read(report, command, tmp_path):
    (tmp_path / "k.toml").write_text("[EMA-19\n")

    status, _, error = command("baseline", report(Broken), "--output=k.toml")

    assert (status, (tmp_path / "k.toml").read_text()) == (2, "[EMA-19\n")
    assert "not valid TOML" in error


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            'format = 1\n\n# of 15\n[EMA-15]\nreason = "a"\n# also\n\n# Part two\n\n'
            '# of 20\n[EMA-20]\nreason = "b"',
            'format = 1\n\n# Part two\n\n# of 20\n[EMA-20]\nreason = "b"\n',
        ),
        (
            '[[EMA-20]]\nreason = "a"\n# of 15\n[EMA-15]\nreason = "b"\n# of 21\n[EMA-21]\n'
            'reason = "c"\n# of the second 20\n[["EMA-20"]]  # too\n  reason  = \'d\'\n',
            '[[EMA-20]]\nreason = "a"\n# of 21\n[EMA-21]\n'
            'reason = "c"\n# of the second 20\n[["EMA-20"]]  # too\n  reason  = \'d\'\n',
        ),
        ('# top\n[EMA-15]\nreason = "a"\n', "# top\n"),
        (
            '[EMA-20]\nreason = """\n[EMA-15]\n\n# text"""\n[EMA-15]\nreason = "a"',
            '[EMA-20]\nreason = """\n[EMA-15]\n\n# text"""\n',
        ),
    ],
)
def test_a_comment_goes_only_with_its_own_entry(report, command, tmp_path, before, after):
    (path := tmp_path / "k.toml").write_text(before)
    path.chmod(0o600)

    command("baseline", report(Full, chosen="EMA-15"), "--output=k.toml")

    assert (path.read_text(), path.stat().st_mode & 0o777) == (after, 0o600)


def test_the_work_of_a_baseline_grows_as_its_entries_do(report, command, tmp_path):
    name = report(Broken)

    def calls(count):
        entry = '# Why.\n[[EMA-31]]\nreason = """\n[r]\n"""\nversions = "==2.{}"\n\n'
        (tmp_path / "k.toml").write_text(text := "".join(map(entry.format, range(count))))
        with cProfile.Profile() as profile:
            command("baseline", name, "--output=k.toml")
        assert (tmp_path / "k.toml").read_text().startswith(text)
        return pstats.Stats(profile).total_calls

    calls(1)  # The imports.

    assert calls(400) < 4.5 * calls(100)


@pytest.mark.parametrize(
    "text", ['EMA-19 = {reason = "r"}', 'EMA-19 = [{reason = "r"}]', 'EMA-19.reason = "r"']
)
def test_an_inline_entry_is_refused_and_kept(report, command, tmp_path, text):
    (path := tmp_path / "k.toml").write_text(text)

    status, _, error = command("baseline", report(Broken), "--output=k.toml")

    assert (status, path.read_text()) == (2, text)
    assert "under a line [EMA-19]" in error


def test_a_run_on_the_gpu_says_nothing_of_the_cpu(check, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = check(BrokenWithAGpu, "-k", SOME, "--mlconform-device=gpu")
    (tmp_path / "gpu.json").write_text(json.dumps(run.report))
    (path := tmp_path / "k.toml").write_text('[EMA-15]\nreason = "r"')

    command("baseline", "gpu.json", "--output=k.toml")

    devices = {(entry.requirement, entry.device) for entry in read_known_failures(path)}
    assert devices == {("EMA-15", "cpu"), ("EMA-19", "gpu"), ("EMA-31", "gpu")}


def test_versions_are_those_of_the_components_own_framework(report, command, tmp_path):
    path = tmp_path / report(Broken, "9.0", "EMA-31")
    path.write_text(path.read_text().replace('{"mine"', '{"other": "1.0", "mine"'))
    (tmp_path / "k.toml").write_text(text := '[EMA-31]\nreason = "r"\nversions = ">=9"\n')

    command("baseline", path.name, "--output=k.toml")

    assert (tmp_path / "k.toml").read_text() == text


def test_a_run_without_an_answer_hides_no_change(report, command):
    names = report(Full), report(Full, "2.0", "EMA-15"), report(Broken, "3.0")

    status, printed, _ = command("compare", *names)

    assert status == 1
    assert "Newly broken in mine 3.0:\n  EMA-31 MUST" in printed


def test_a_crash_after_one_formats_failure_is_new(report, command, tmp_path):
    old = report(TwoFormatsTakeBytes, chosen="EXP-23")
    new = tmp_path / report(BlobExporter, "2.0", "EXP-23")
    new.write_text(new.read_text().replace('"passed"', '"crashed"'))

    heading, line, *_ = command("compare", old, new.name)[1].splitlines()

    assert heading == "Newly broken in mine 2.0:"
    assert "dtype" in line.partition("[")[2].strip("]").split(", ")


def test_a_forgotten_output_name_costs_no_report(report, command):
    names = report(Full), report(Broken, "2.0")

    status, _, error = command("compare", "--html", *names)

    assert (status, command("compare", names[0])[0]) == (2, 0)
    assert "would replace a .json file" in error


def test_a_tilde_of_no_user_is_a_plain_name(command):
    assert "No such file" in command("compare", "~nobody-at-all/a.json")[2]


def test_what_changed_between_versions(report, command):
    sound, broken = report(Full, "1.0"), report(Broken, "2.0")

    worse, better = command("compare", sound, broken), command("compare", broken, sound)

    assert (worse[0], better[0]) == (1, 0)
    said = f"  EMA-31 MUST on cpu [load]\n    {statement_of('EMA-31')}\n"
    assert worse[1].startswith(f"Newly broken in mine 2.0:\n{said}    ")
    assert better[1].startswith(f"Fixed in mine 1.0:\n{said}  EMA-19 SHOULD")
    assert "EMA-15" not in worse[1]


def test_an_upgrade_that_changes_nothing_says_so(report, command):
    _, printed, _ = command("compare", report(Broken), report(Broken, "2.0"))

    assert printed.startswith("Nothing changed in mine 2.0.\n")


def test_the_table_has_the_kind_of_a_known_failure(check, command, tmp_path):
    (known := tmp_path / "k.toml").write_text('[EMA-31]\nreason = "r"\nkind = "documented"')
    run = check(Broken, "-k", SOME, f"--mlconform-known-failures={known}")
    (path := tmp_path / "r.json").write_text(json.dumps(run.report))

    _, printed, _ = command("compare", path)

    assert printed.splitlines()[-1].split() == ["EMA-31", "MUST", "failed", "(documented)"]
    assert compare([read_json(str(path))], ["r"]).columns[0].findings == {
        "documented": 1,
        "unlabelled": 1,
    }


def test_a_failure_that_was_not_run_again_is_not_fixed(report, command):
    _, printed, _ = command("compare", report(Broken), report(Broken, "2.0", "EMA-15"))

    assert printed.startswith("No longer answered in mine 2.0:\n  EMA-31")
    assert "Fixed" not in printed


def test_one_format_changes(report, command):
    names = report(BlobExporter, chosen="EXP-23"), report(TwoFormatsTakeBytes, "2.0", "EXP-23")

    worse, better = command("compare", *names)[1], command("compare", *names[::-1])[1]

    cases = "  EXP-23 SHOULD on cpu [dtype/plain, dtype/small]"
    assert worse.startswith(f"Newly broken in mine 2.0:\n{cases}")
    assert better.startswith(f"Fixed in mine 1.0:\n{cases}")


@pytest.mark.parametrize(
    ("failing", "is_fixed"),
    [(["a+c"], True), (["a"], False), (["plain"], False), (list("cdefghij"), False)],
)
def test_a_scenario_is_fixed_only_if_the_search_tried_it(report, tmp_path, failing, is_fixed):
    def with_failures(version, names):
        read = read_json(tmp_path / report(Broken, version, "EMA-31"))
        cases = tuple(CaseResult(f"scenarios/{name}", Outcome.FAILED, "", None) for name in names)
        return replace(read, results=(replace(read.results[0], cases=cases),))

    changes = compare([with_failures("1", ["a+b"]), with_failures("2", failing)], "xy").changes

    assert any(change.kind is ChangeKind.FIXED for change in changes) == is_fixed


def test_a_table_across_targets(report, command):
    status, printed, _ = command("compare", report(Full), report(Broken, target="other"))

    assert status == 0
    assert [line.split() for line in printed.splitlines()] == [
        ["mine", "1.0", "other", "1.0"],
        ["ema", "on", "cpu", "incomplete", "not_conformant"],
        ["EMA-19", "SHOULD", "passed", "failed"],
        ["EMA-31", "MUST", "passed", "failed"],
    ]


def test_fields_and_requirements_of_a_later_release_are_read(report, command, tmp_path):
    path = tmp_path / report(Broken)
    path.write_text(
        path.read_text().replace("EMA-31", "EMA-99").replace('"level"', '"x": 1, "level"')
    )

    assert "EMA-99 MUST" in command("compare", path.name, "--html=s.html")[1]


@pytest.mark.parametrize("name", ["baseline", "compare"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-100], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: "[]", "no report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2, and this mlconform"),
        (lambda text: text.replace('"failed"', '"lost"'), "].outcome is 'lost'"),
        (lambda text: text.replace('"verdicts"', '"v"'), "report.verdicts is None"),
    ],
)
def test_a_bad_report_overwrites_nothing(report, command, tmp_path, name, damage, message):
    path = tmp_path / report(Broken, chosen="EMA-31")
    path.write_text(damage(path.read_text()))
    (tmp_path / "earlier").write_text("format = 1")

    status, _, error = command(
        name, path.name, "--output=earlier" if name == "baseline" else "--html=earlier"
    )

    assert (status, (tmp_path / "earlier").read_text()) == (2, "format = 1")
    assert message in error
    assert path.name in error


@pytest.mark.parametrize(("name", "option"), [("baseline", "--output"), ("compare", "--html")])
def test_a_report_is_not_written_over(report, command, name, option):
    path = report(Broken)

    assert command(name, path, option, path)[0] == 2
    assert command("compare", path)[0] == 0
