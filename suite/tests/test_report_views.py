"""HTML, Markdown and JUnit say what the run found, and a target's text stays text in them."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from mlconform.core.outcome import Trajectory
from mlconform.report.plot import BOTTOM, LEFT, RIGHT, TOP, lay_out
from toys.hostile import MARKUP

HOSTILE = "toys.hostile:Hostile"
SOME = [f"--requirement=EMA-{number}" for number in (1, 6, 15, 20)]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.links = [], "", set()
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links |= {value for name, value in attributes if name in ("src", "href")}

    def handle_data(self, data):
        self.text += data


def in_chromium(path):
    """The page as the browser has built it, with any script run."""
    if not shutil.which("chromium") and not os.environ.get("MLCONFORM_REQUIRE_CHROMIUM"):
        pytest.skip("It needs a browser: apt-get install chromium")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={path}.profile",
        *offline,
    ]
    run = subprocess.run([*command, "--dump-dom", path.as_uri()], capture_output=True, timeout=120)
    return Page(run.stdout.decode())


def assert_is_text(page):
    assert MARKUP in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert not {"\x1b", "\x00"} & set(page.text)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_run_in_a_browser(project, workers):
    run = project.run(HOSTILE, *SOME, "--html=run.html", "-n", workers)

    page = in_chromium(project.folder / "run.html")

    assert_is_text(page)
    assert run.having("failed") == {"EMA-01", "EMA-20"}
    assert page.tags.count("article") == 2
    assert page.text.index("not_conformant") < page.text.index(run.result("EMA-01")["rerun"])
    assert "got (solid)" in page.text
    plotted = next(
        case["trajectory"] for case in run.result("EMA-01")["cases"] if case["trajectory"]
    )
    assert len(plotted["steps"]) == len(plotted["got"]) > 10
    assert plotted["got"] != plotted["expected"]
    assert page.tags.count("circle") >= 2 * len(plotted["steps"])


def test_the_scoreboard_in_a_browser(project):
    project.mlconform("run", HOSTILE, *SOME, "--json=hostile.json")
    project.mlconform("run", "toys.sound:Full", *SOME, "--json=sound.json")
    hostile = project.folder / "hostile.json"
    hostile.write_text(
        hostile.read_text().replace(HOSTILE, MARKUP.replace("\\", "\\\\").replace('"', '\\"'))
    )

    run = project.mlconform(
        "compare", "hostile.json", "sound.json", "--html=s.html", "--markdown=s.md"
    )

    assert run.status == 0, run.stderr
    page = in_chromium(project.folder / "s.html")
    assert_is_text(page)
    assert page.tags.count("tr") == 3 + 2 + 40
    assert_is_text(rendered(project.folder / "s.md"))


def rendered(path):
    return Page(MarkdownIt("commonmark").enable("table").render(path.read_text()))


def test_markdown(project):
    run = project.run(HOSTILE, *SOME, "--markdown=run.md")

    page = rendered(project.folder / "run.md")

    assert_is_text(page)
    assert [page.tags.count(tag) for tag in ("h1", "h2", "tr", "td", "strong")] == [1, 2, 4, 15, 1]
    assert run.result("EMA-20")["rerun"] in page.text


@pytest.mark.parametrize(
    ("known", "status", "failures"),
    [
        ([], 1, ["EMA-01", "EMA-20", "exit"]),
        (["EMA-01", "EMA-20"], 0, []),
        (["EMA-01", "EMA-15", "EMA-20"], 1, ["exit"]),
    ],
)
def test_junit_fails_exactly_when_the_run_does(project, known, status, failures):
    project.write("k.toml", "".join(f'[{name}]\nreason = "r"\n' for name in known))

    run = project.run(HOSTILE, *SOME, "--junit=run.xml", "--known-failures=k.toml")

    root = ElementTree.parse(project.folder / "run.xml").getroot()
    assert run.status == status
    assert [case.get("name").split()[0] for case in root.findall(".//failure/..")] == failures
    assert (root.get("failures"), root.get("tests")) == (str(len(failures)), str(40 + status))
    assert MARKUP in "".join(root.itertext())


@pytest.mark.parametrize(("options", "tag"), [([], "skipped"), (["--strict"], "failure")])
def test_a_should_fails_in_junit_only_if_strict(project, options, tag):
    project.run("test_known_failures:Broken", "--requirement=EMA-19", "--junit=run.xml", *options)

    cases = ElementTree.parse(project.folder / "run.xml").iter("testcase")
    assert [child.tag for case in cases if "EMA-19" in case.get("name") for child in case] == [tag]


def test_no_junit_name_is_shared_by_two_targets(project):
    def names(target):
        project.run(target, "--requirement=EMA-32", "--junit=run.xml")
        elements = ElementTree.parse(project.folder / "run.xml").iter()
        return {e.get(key) for e in elements for key in ("name", "classname")} - {None}

    first, second = names(HOSTILE), names("toys.unruly:raises_markup")

    assert f"{HOSTILE}.ema.cpu" in first
    assert not first & second


def test_two_reports_cannot_share_a_file(project):
    run = project.run(HOSTILE, "--html=report.json")

    assert (run.status, run.report) == (2, None)
    assert "it is the html report too" in run.stderr


@pytest.mark.parametrize("got", [(1.0, 1.0), (None, None), (-1.7e308, 1.7e308)])
def test_any_values_fit_in_a_plot(got):
    plot = lay_out(Trajectory("w", (3, 3), got, (1.0, 1.0)))

    assert len(plot.got) + len(plot.not_finite) == 2
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in (*plot.got, *plot.expected))
