"""Settings that were meant for us are used or refused, and never passed over."""

import pytest

from mlconform.core.errors import UsageError
from mlconform.core.known_failures import read_known_failures
from mlconform.core.settings import parse_settings

TARGET = 'target = "mine:Adapter"\n'


@pytest.fixture
def target_with(tmp_path, monkeypatch):
    def target_with(content):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "pyproject.toml").write_bytes(content)
        return parse_settings({}.get).target

    monkeypatch.chdir(tmp_path)
    return target_with


@pytest.mark.parametrize(
    "heading",
    [
        *("[tool.mlconfrom]", "[tool.ml-conform]", "[tool.ml_conform]", "[tool.MLConform]"),
        *("[tools.mlconform]", "[Tool.mlconform]", "[mlconform]", '["tool.mlconform"]'),
        *("[tool-mlconform]", "[tool.pytest.mlconform]", "[tool.mlc]", "[[tool.mlconforms]]"),
        "[tool.mlconform]\nstrict = true\n[tool.mlconfirm]",
    ],
)
def test_a_misspelt_heading_is_refused(target_with, heading):
    with pytest.raises(UsageError, match=r"would be ignored. Put them under \[tool.mlconform\]"):
        target_with(f"{heading}\n{TARGET}")


def test_a_command_under_a_misspelt_heading_is_refused(target_with):
    with pytest.raises(UsageError, match="would be ignored"):
        target_with('[tool.mlconfrom]\ncommand = "python train.py"')


def test_our_option_among_pytests_settings_is_refused(target_with):
    with pytest.raises(UsageError, match="would be ignored"):
        target_with(f"[tool.pytest.ini_options]\nmlconform_{TARGET}")


@pytest.mark.parametrize(
    "table",
    [
        '[tool.uv.sources]\nmlconform = { git = "url", rev = "1" }',
        '[tool.tox.env.mlconform]\ncommands = [["mlconform", "run"]]',
        '[project.entry-points."mlconform.targets"]\njson = "a:b"',
        '[dependency-groups]\nmlconform = ["pytest"]',
        '[tool.mlflow]\ntarget = "a"\n[tool.mypy]\nstrict = true',
    ],
)
def test_other_tools_tables_are_left_alone(target_with, table):
    assert target_with(f"[tool.mlconform]\n{TARGET}{table}") == "mine:Adapter"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"[tool.mlconform]\n{TARGET}".encode("utf-16"), "Save it as UTF-8"),
        (f"[tool.mlconform]\n{TARGET}".encode("utf-16-le"), "not valid TOML"),
        (f"[tool.mlconfrom\n{TARGET}", "not valid TOML"),
    ],
)
def test_an_unreadable_file_is_refused(target_with, content, message):
    with pytest.raises(UsageError, match=rf"pyproject\.toml.*{message}"):
        target_with(content)


def test_a_link_to_nowhere_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").symlink_to("gone")

    with pytest.raises(UsageError, match="No such file"):
        parse_settings({}.get)


def test_a_package_inside_a_repository_gets_its_settings(target_with, tmp_path, monkeypatch):
    target_with(f"[tool.mlconform]\n{TARGET}")
    (package := tmp_path / "package").mkdir()
    (package / "pyproject.toml").write_text('[project]\nname = "package"')
    monkeypatch.chdir(package)
    assert parse_settings({}.get).target == "mine:Adapter"

    (package / ".git").mkdir()

    assert parse_settings({}.get).target == "reference"


EXCESSES = {
    "lists": ("reason = " + "[" * 2000 + "]" * 2000, "more than 32 levels"),
    "few lists": ("reason = " + "[" * 40 + "]" * 40, "more than 32 levels"),
    "a dotted key": ("a." * 500_000 + "a = 1", "more than 32 levels"),
    "a quoted heading": ("[" + '"a" . ' * 100_000 + "a]", "more than 32 levels"),
    "size": ("#" * 10_000_000, "larger than 10 MB"),
    "a long value": (f"reason = {list(range(50_000))}", "reason"),
    "a long key": ("k" * 500_000 + ' = "a"', "Unknown key"),
    "a long number": ("reason = " + "9" * 5000, "not valid TOML"),
}


@pytest.mark.parametrize("excess", EXCESSES)
def test_excess_gets_a_short_message(target_with, tmp_path, excess):
    line, message = EXCESSES[excess]
    (tmp_path / "known.toml").write_text(f"[EMA-01]\n{line}")

    with pytest.raises(UsageError, match=message) as settings:
        target_with(f"[tool.mlconform]\n{line}")
    with pytest.raises(UsageError, match=message) as known:
        read_known_failures(tmp_path / "known.toml")

    assert max(len(str(settings.value)), len(str(known.value))) <= 1000
