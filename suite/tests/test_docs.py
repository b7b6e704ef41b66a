"""The manual says what the product does."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from frameworks import needing, on_the_reference
from manual import ROOT, blocks, text_of
from mlconform.core.known_failures import read_known_failures
from mlconform.core.settings import OPTIONS
from mlconform.core.spec import specs


def assert_console_block_is_true(project, page, position=0):
    """The block has a command, its output with `...` for what is left out, and its status."""
    command, *shown, echo, status = blocks(page, "console")[position].splitlines()

    run = project.mlconform(*command.split()[2:])

    pattern = "".join(r"(.*\n)*" if line == "..." else f"{re.escape(line)}\n" for line in shown)
    assert re.fullmatch(pattern, run.stdout), run.stdout + run.stderr
    assert (echo, int(status)) == ("$ echo $?", run.status)


@pytest.mark.framework("torch")
def test_the_readmes_run(project):
    (project.folder / "suite").symlink_to(ROOT / "suite")

    assert_console_block_is_true(project, "README.md", 1)


@pytest.mark.parametrize(
    "position", [needing("torch", 0, id="run"), needing("none", 1, id="explain")]
)
def test_the_commands_on_verdicts(project, position):
    assert_console_block_is_true(project, "docs/verdicts.md", position)


@pytest.mark.framework("torch")
def test_the_readmes_audit(project):
    project.write("train.py", blocks("README.md", "python")[0])
    project.write("pyproject.toml", '[tool.mlconform]\nrequirement = ["RUN-14", "RUN-16"]')
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    assert_console_block_is_true(project, "README.md")


def test_the_example_test_suite(project):
    project.write("my_adapter.py", blocks("docs/pipeline-adapter.md", "python")[0])
    project.write("test_conformance.py", blocks("docs/pytest.md", "python")[0])
    project.write("known.toml", blocks("docs/pytest.md", "toml")[0])

    run = project.pytest("-v")

    assert run.status == 0, run.stdout
    assert "test_conformance[PIPE-08-table-cpu] PASSED" in run.stdout
    assert "test_conformance[PIPE-08-stop-iteration-cpu] XFAIL" in run.stdout


@pytest.mark.parametrize(
    "component",
    [
        needing("torch" if name in ("distributed", "ema", "exporter") else "none", name)
        for name in sorted(specs().keys() - {"script"})
    ],
)
def test_the_example_adapter(project, component):
    page = f"docs/{component}-adapter.md"
    project.write("my_adapter.py", blocks(page, "python")[0])
    if component == "exporter":
        project.write("my_loader.py", blocks(page, "python")[1])

    assert_console_block_is_true(project, page)


@pytest.mark.parametrize(
    ("component", "position", "result"),
    [
        on_the_reference("collector", 0, "stats.json"),
        on_the_reference("ema", 0, "ema.pt"),
        on_the_reference("ema", 1, "run/epoch_3.pt"),
        on_the_reference("exporter", 0, "out/onnx/model.onnx"),
        on_the_reference("exporter", 1, "out/pt2/model.pt2"),
        on_the_reference("pipeline", 0, "position.json"),
        on_the_reference("trainer", 1, "regression/ckpt-200.npz"),
    ],
)
def test_the_references_examples(project, component, position, result):
    run = project.python("-c", blocks(f"docs/reference-{component}.md", "python")[position])

    assert run.status == 0, run.stderr
    assert (project.folder / result).exists()


@pytest.mark.framework("torch")
def test_the_example_from_data_to_picture(project):
    run = project.python("-c", blocks("docs/end-to-end.md", "python")[0])

    assert run.status == 0, run.stderr
    assert run.stdout.endswith(blocks("docs/end-to-end.md", "text")[0])
    assert (project.folder / "detections.png").stat().st_size


@pytest.mark.framework("tensorflow")
def test_the_reference_trainers_command(project):
    page = "docs/reference-trainer.md"
    project.python("-c", blocks(page, "python")[0])
    project.write("small.yaml", blocks(page, "yaml")[0])

    run = project.python(*blocks(page, "sh")[0].replace("\\", "").split()[1:])

    assert run.status == 0, run.stderr
    assert json.loads(run.stdout)["gap"] > 0.9


def test_the_reference_collectors_commands(project):
    if not shutil.which("clang-19") and not os.environ.get("MLCONFORM_REQUIRE_CLANG"):
        pytest.skip("It needs clang: apt-get install clang-19 llvm-19")
    page = "docs/reference-collector.md"

    for command in blocks(page, "sh")[0].splitlines():
        run = project.python(*shlex.split(command)[1:])
        assert run.status == 0, run.stderr

    # The sizes depend on the processor.
    assert run.stdout.splitlines()[0] == blocks(page, "text")[0].splitlines()[0]
    assert (project.folder / "out/round-00001.tfrecord").stat().st_size


@pytest.mark.framework("torch")
def test_the_reference_exporters_command(project):
    page = "docs/reference-exporter.md"
    project.write("shapes.yaml", blocks(page, "yaml")[0])

    for command in blocks(page, "sh")[0].splitlines():
        run = project.python(*shlex.split(command)[1:])
        assert run.status == 0, run.stderr

    assert json.loads(run.stdout)["exported"] == {"pt2": "out/pt2"}


def test_the_example_known_failures(project):
    path = project.write("known.toml", blocks("docs/known-failures.md", "toml")[0])

    assert [entry.requirement for entry in read_known_failures(path)] == ["EMA-08", "EMA-14"]


@pytest.mark.framework("torch")
def test_the_commands_on_reports(project):
    commands = [line.split()[1:] for line in blocks("docs/reports.md", "sh")[0].splitlines()]

    assert [project.mlconform(*words).status for words in commands] == [1, 0, 0, 0]
    assert "EMA-08 MUST" in (project.folder / "scoreboard.html").read_text()


def test_the_example_settings(project):
    project.write("pyproject.toml", blocks("docs/running.md", "toml")[0])
    project.write("tests/my_adapter.py", "from toys.sound import Full as MyAdapter")
    project.write("tests/known.toml", "")

    assert project.run("--requirement=EMA-01").report["strict"]


def test_each_spec_page_has_a_contract():
    assert {path.stem for path in ROOT.glob("docs/spec/*.md")} == specs().keys()


def test_the_example_check_is_a_real_one():
    (example,) = blocks("docs/adding-a-requirement.md", "python")

    assert example in text_of("suite/mlconform/contracts/ema/checks/test_live_model.py")


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[-1] in text_of(".ci/run")


def test_every_option_and_capability_is_described():
    assert [
        name
        for name in OPTIONS
        if not re.search(
            f"--(mlconform-)?{name}", text_of("docs/running.md") + text_of("docs/audit.md")
        )
    ] == []
    for component, spec in specs().items():
        guide = text_of(f"docs/{component}-adapter.md") if spec.capabilities else ""
        assert [name for name in spec.capabilities if f"`{name}`" not in guide] == []


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/**/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    def exists(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose_of(page))

    assert [link for link in links if not exists(*link)] == []


def test_the_readme_links_to_every_page():
    pages = [f"docs/{page.name}" for page in ROOT.glob("docs/*.md")]

    assert [page for page in pages if f"]({page})" not in text_of("README.md")] == []
