"""A target is one folder, and all that is said of it elsewhere derives from that folder."""

import os
import re
import shutil

import pytest

from findings_page import broken, known_failures, real_targets, reproductions
from generate import outdated
from generated_blocks import filled
from manual import ROOT, blocks
from mlconform.core.errors import UsageError
from mlconform.core.spec import specs
from mlconform.core.target_folder import read_target_folders
from mlconform.core.targets import target_folders

COMPONENT = '[components.ema]\ndescription = "Mine"\nadapter = "ema:Mine"\n'
BLOCKS = ("contracts", "found", "targets collector")


def marked(name):
    return f"<!-- generated: {name} -->\n<!-- /generated -->\n"


@pytest.fixture
def checkout(project):
    """The targets' folder, in a copy of the checkout in which `project` runs its commands."""
    for name in ("suite", "docs"):
        ignored = shutil.ignore_patterns("__pycache__", "stored")
        shutil.copytree(ROOT / name, project.folder / name, ignore=ignored)
    for name in ("conftest.py", "pyproject.toml", "tox.ini", "toxfile.py"):
        shutil.copy(ROOT / name, project.folder)
    roots = (project.folder / "suite", ROOT / "fixtures", ROOT / "reference_impl")
    project.environment["PYTHONPATH"] = os.pathsep.join(map(str, roots))
    return project.folder / "suite/mlconform/targets"


def test_a_copy_of_a_folder_is_a_new_target(project, checkout):
    # The original goes, so the copy cannot lean on it. A hyphen is the harder name to import.
    (checkout / "process_pool").rename(checkout / "my-pool")
    page = project.write("README.md", "".join(map(marked, BLOCKS)))
    path = "suite/mlconform/targets/my-pool"

    listed = project.mlconform("list")
    run = project.run("my-pool", "--requirement=COL-01")
    reproduced = project.pytest(f"{path}/reproductions", "-k", "col_07")
    tox = project.python("-m", "tox", "list", "--workdir=tox", "--no-desc", "-m", "targets")
    generated = project.python("docs/generate.py")

    assert re.search(r"^my-pool +collector +ready$", listed.stdout, re.M)
    assert run.having("passed") == {"COL-01"}
    assert "1 passed" in reproduced.stdout
    assert "target-my-pool" in tox.stdout.split()
    assert generated.status == 0, generated.stderr
    assert page.read_text().count("`my-pool`") == len(BLOCKS)
    section = (project.folder / "docs/findings.md").read_text().partition("## my-pool\n")[2]
    assert f"(../{path}/reproductions/test_collector.py)" in section.partition("\n## ")[0]


@pytest.mark.parametrize("target", target_folders().values(), ids=lambda target: target.name)
def test_a_folder_can_be_copied(target):
    own_name = re.compile(rf"\btargets(\.| import ){target.path.name}\b")

    assert [path for path in target.path.rglob("*.py") if own_name.search(path.read_text())] == []
    assert target.components.keys() <= specs().keys()


@pytest.mark.parametrize("target", real_targets(), ids=lambda target: target.name)
def test_each_known_failure_has_a_reproduction(target):
    assert reproductions(target).keys() == {requirement.id for requirement in broken(target)}


@pytest.mark.parametrize("target", real_targets(), ids=lambda target: target.name)
def test_each_finding_has_a_kind(target):
    assert [entry for entry in known_failures(target) if not entry.kind] == []


def test_reproductions_use_nothing_of_ours_but_each_other():
    files = list(ROOT.glob("suite/mlconform/targets/*/reproductions/*.py"))
    ours = re.compile(r"mlconform(?!\.targets\.\w+\.reproductions\.)|from \.\.")

    assert files
    assert [path for path in files if ours.search(path.read_text())] == []


def test_reproductions_are_collected_only_by_name(project):
    run = project.pytest(
        "--collect-only", "-p", "no:cacheprovider", ROOT / "suite/mlconform/targets"
    )

    assert run.status == pytest.ExitCode.NO_TESTS_COLLECTED, run.stdout


def test_the_generated_parts_of_the_manual_are_current():
    assert list(outdated()) == [], "Run: tox -e generate"


def test_a_block_is_replaced_and_the_rest_is_kept(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- generated: found -->\nStale\n<!-- /generated -->\nAfter\n")

    page.write_text(text := filled(page))

    assert text.startswith("Before\n<!-- generated: found -->\n\n| Target |")
    assert text.endswith("|\n\n<!-- /generated -->\nAfter\n")
    assert re.search(r"`timm`.*findings.md#timm\) \| timm [\d.]+ \| ema \| 2 \| 7 \|", text)
    assert "Stale" not in text
    assert filled(page) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (marked("targets emma"), "Did you mean 'targets ema'"),
        ("<!-- generated: found -->\nKept\n" + marked("contracts"), "has no <!-- /generated -->"),
    ],
)
def test_a_wrong_marker_is_refused(tmp_path, text, message):
    (page := tmp_path / "page.md").write_text(text)

    with pytest.raises(UsageError, match=f"page.md.*{message}"):
        filled(page)


def write_target(parent, text, name="mine"):
    (folder := parent / name).mkdir()
    (folder / "ema.py").touch()
    (folder / "target.toml").write_text(text, encoding="utf-8")
    return folder / "target.toml"


def test_the_manuals_example_is_valid(tmp_path):
    write_target(tmp_path, "\ufeff" + blocks("docs/adding-a-target.md", "toml")[0], "my_lib")

    assert read_target_folders(tmp_path)["my-lib"].components["ema"].framework == "torch"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[components", "not valid TOML"),
        ("", "no `components`"),
        ("[component.ema]", "Did you mean 'components'"),
        ("components.ema = 1", "In [components.ema]: It is 1"),
        ('[components.ema]\ndescription = "Mine"', "In [components.ema]: `adapter` is missing"),
        (COMPONENT.replace('"Mine"', '""'), "`description` is missing"),
        (COMPONENT.replace("ema:", "emma:"), "`adapter` is 'emma:Mine'"),
        (COMPONENT.replace("ema:Mine", "ema"), "`adapter` is 'ema'"),
        (COMPONENT + "import = []", "Did you mean 'imports'"),
        (COMPONENT + 'imports = "torch"', "`imports` is 'torch'. Make it a list"),
        (COMPONENT + 'imports = ["ruamel.yaml"]', "`imports` has 'ruamel.yaml'"),
        (COMPONENT + 'imports = ["torch"]', "`install` is missing"),
        (COMPONENT + 'quick = "yes"', "`quick` is 'yes'. Make it true or false"),
        (COMPONENT + '[tests]\npins = ["timm>=1"]', "In [tests]: `pins` has 'timm>=1'"),
        (COMPONENT + '[tests]\nalso_install = ["a b"]', "`also_install` has 'a b'"),
        (COMPONENT + '[tests]\nno_deps = ["timm"]', "`no_deps` has 'timm'"),
        (COMPONENT + '[tests]\nno_build_isolation = ["a"]', "`no_build_isolation` has 'a'"),
        (COMPONENT + "[tests]\nenvironment = { A = 1 }", "`environment` is {'A': 1}"),
        (COMPONENT + "[tests]\ntimeout = 0", "`timeout` is 0"),
        (COMPONENT + '[tests]\nreproductions_from = "min"', "`reproductions_from` is wrong"),
    ],
)
def test_a_wrong_file_is_refused_by_its_path_and_key(tmp_path, text, message):
    path = write_target(tmp_path, text)

    with pytest.raises(UsageError) as raised:
        read_target_folders(tmp_path)

    assert str(path) in str(raised.value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("my-lib", "both the target 'my-lib'"), ("my_lib copy", "Name its folder")],
)
def test_a_folder_needs_a_name_of_its_own(tmp_path, name, message):
    for each in ("my_lib", name):
        write_target(tmp_path, COMPONENT, each)

    with pytest.raises(UsageError, match=message):
        read_target_folders(tmp_path)


def test_a_wrong_file_is_a_usage_error_on_the_command_line(project, checkout):
    path = write_target(checkout, "[component.ema]")

    for run in (project.mlconform("list"), project.run("mine")):
        assert run.status == 2
        assert str(path) in run.stderr
        assert "Traceback" not in run.stderr
