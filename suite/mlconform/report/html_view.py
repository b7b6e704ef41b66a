"""Reports as one HTML file each, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

from mlconform.core.spec import find_requirement
from mlconform.report import plot
from mlconform.report.comparison import FINDING_KINDS, Comparison
from mlconform.report.model import Report
from mlconform.report.terminal import describe_environment, likely_causes, printable, tally


def as_html(report: Report) -> str:
    return _rendered(
        "run.html",
        report=report,
        environment=describe_environment(report),
        requirement_of=find_requirement,
        likely_causes=likely_causes,
        tally=tally,
        plot=plot,
    )


def comparison_as_html(comparison: Comparison) -> str:
    return _rendered("scoreboard.html", comparison=comparison, kinds=FINDING_KINDS)


def _rendered(template: str, **context: Any) -> str:
    # Imported late: the plugin loads in every pytest run.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(context) + "\n"
