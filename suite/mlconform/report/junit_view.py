"""The report as JUnit XML. It has a failure or an error exactly if the exit status is not 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from mlconform.outcome import Outcome
from mlconform.report.model import Report, Result
from mlconform.report.terminal import describe_result, printable
from mlconform.spec import Level, find_requirement


def as_junit(report: Report) -> str:
    root = Element("testsuites", name=printable(report.target))
    for component in dict.fromkeys(result.component for result in report.results):
        suite = SubElement(root, "testsuite", name=component)
        for result in report.results:
            if result.component == component:
                _add_case(suite, result, report.strict)
    if report.problems:
        # Some problems are no requirement's, such as a known failure that now passes.
        run = SubElement(SubElement(root, "testsuite", name="run"), "testcase", classname="run")
        run.set("name", "exit status")
        text = printable("\n".join(problem.message for problem in report.problems))
        SubElement(run, "failure", message=text).text = text
    for group in (root, *root):
        counted = {"tests": "testcase", "failures": "failure", "errors": "error"}
        for attribute, tag in (counted | {"skipped": "skipped"}).items():
            group.set(attribute, str(len(group.findall(f".//{tag}"))))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode") + "\n"


def _add_case(suite: Element, result: Result, strict: bool) -> None:
    name = f"{result.requirement} {result.level} {find_requirement(result.requirement).statement}"
    case = SubElement(suite, "testcase", classname=f"{result.component}.{result.device}", name=name)
    if result.outcome is Outcome.PASSED:
        return
    if result.outcome is Outcome.ERROR:
        tag, label = "error", "error"
    elif result.outcome.broke and not result.known and (result.level is Level.MUST or strict):
        tag, label = "failure", result.outcome.value
    else:
        tag, label = "skipped", "known failure" if result.known else result.outcome.value
    summary = printable(f"{label}: {result.message}").partition("\n")[0]
    SubElement(case, tag, message=summary).text = "\n".join(describe_result(result))
