"""The search through combinations of features."""

import itertools
import re

import pytest

from mlconform.checking import (
    ForAll,
    NotApplicable,
    PartsFailed,
    Trajectory,
    Vacuous,
    Violation,
    require,
)
from mlconform.core.outcome import Finding, Outcome

GROUPS = [["a"], ["b"], ["c"], ["d"], ["e"], ["f"], ["g"], ["x1", "x2", "x3"], ["y1", "y2"]]


def search(check, *, thorough=False, conflicts=(), known=()):
    """The features of each scenario that passed, and the finding of each part."""
    passed = []

    def recording(scenario):
        check(scenario)
        passed.append(set(scenario.features))

    try:
        ForAll(thorough, shrink=True, known_parts=known).scenarios(recording, GROUPS, conflicts)
    except PartsFailed as error:
        return passed, dict(error.finding.parts)
    return passed, {}


def failing_on(*sets, ending=Violation):
    def check(scenario):
        if any(set(each) <= set(scenario.features) for each in sets):
            raise ending("wrong")

    return check


def never_met(passed, strength):
    """Combinations that no scenario had, with None for a group that is off."""
    return [
        set(names) - {None}
        for groups in itertools.combinations(GROUPS, strength)
        for names in itertools.product(*([*group, None] for group in groups))
        if not any(
            all(
                on & set(group) == {name} - {None}
                for group, name in zip(groups, names, strict=True)
            )
            for on in passed
        )
    ]


@pytest.mark.parametrize(("thorough", "strength", "most"), [(False, 2, 16), (True, 3, 50)])
def test_every_combination_meets_in_few_scenarios(thorough, strength, most):
    passed, parts = search(failing_on(), thorough=thorough)

    assert not parts
    assert not never_met(passed, strength)
    assert passed[0] == set()
    assert len(passed) <= most


def test_a_thorough_run_starts_with_the_default_run():
    default, thorough = (search(failing_on(), thorough=each)[0] for each in (False, True))

    assert thorough[: len(default)] == default


def test_each_failing_pair_is_found_and_named():
    for first, second in itertools.combinations(GROUPS, 2):
        for pair in itertools.product(first, second):
            assert list(search(failing_on(pair))[1]) == ["+".join(pair)]


def test_one_fault_hides_no_other():
    passed, parts = search(failing_on(["a"], ["b", "x2"], ["c", "g"]))

    assert parts.keys() == {"a", "b+x2", "c+g"}
    assert all("a" in on or on in ({"b", "x2"}, {"c", "g"}) for on in never_met(passed, 2))


def test_known_failures_spare_the_shrinking_and_change_no_result():
    failing, runs = failing_on(["a", "c"], ["b", "x2"], ["c", "g"], ["f"]), []

    def search_with(*known):
        runs.clear()
        parts = search(lambda scenario: runs.append(scenario) or failing(scenario), known=known)[1]
        return list(parts), len(runs)

    parts, without = search_with()

    assert search_with(*reversed(parts))[0] == parts
    assert len(runs) < without / 2
    assert sorted(search_with("d+e", "f", "absent")[0]) == sorted(parts)


def test_a_triple_is_found_in_a_thorough_run():
    assert list(search(failing_on(["b", "x3", "y1"]), thorough=True)[1]) == ["b+x3+y1"]


def test_a_failure_without_features_ends_the_search():
    passed, parts = search(failing_on([]))

    assert (passed, list(parts)) == ([], ["plain"])


def test_the_search_stops_after_eight_failures():
    assert len(search(failing_on(*([name] for group in GROUPS for name in group)))[1]) == 8


def test_conflicts_and_refusals_are_left_out():
    refusing = failing_on(["a", "y2"], ending=NotApplicable)

    passed, parts = search(refusing, conflicts=[["b", "c"]])

    assert parts == {"a+y2": Finding(Outcome.UNSUPPORTED, "wrong")}
    assert sorted(map(sorted, never_met(passed, 2))) == [["a", "y2"], ["b", "c"]]


def test_refusing_the_plain_scenario_leaves_nothing_to_check():
    with pytest.raises(NotApplicable):
        search(failing_on([], ending=NotApplicable))


def test_a_failure_gives_the_steps_and_the_plot_of_its_smallest_scenario():
    def check(scenario):
        rows = scenario.pick("rows", [1, 2, 3, 4, 5, 6])
        scenario.step(f"Read {rows} rows.")
        for name in scenario.features:
            scenario.step(f"Use {name}.")
        if "d" in scenario and rows >= 2:
            error = Violation("wrong")
            error.trajectory = Trajectory.of("id", [(0, rows, 1), (1, float("nan"), 2)], "row")
            raise error

    (finding,) = search(check)[1].values()

    steps = "  1. Read 2 rows.\n  2. Use d."
    assert finding.message == f"wrong\nThe smallest scenario that fails is d:\n{steps}"
    assert finding.trajectory == Trajectory("id", (0, 1), (2.0, None), (1.0, 2.0), "row")


def test_a_vacuous_scenario_blames_nobody():
    with pytest.raises(Vacuous) as caught:
        search(lambda scenario: require("e" not in scenario, "e is off"))

    assert "In the scenario" in caught.value.__notes__[0]


REFUSING = """
from toys.trainer import Toy

class Refusing(Toy):
    def train(self, job, folder):
        if job.clip and job.accumulate > 1:
            raise NotImplementedError("no <clipping> of sums")
        return super().train(job, folder)
"""


def test_every_view_lists_a_refused_combination(project):
    project.write("adapter.py", REFUSING)

    views = "--html=r.html", "--markdown=r.md"
    run = project.run("adapter.py:Refusing", "--requirement=TRN-42", *views)

    outcomes = {case["name"]: case["outcome"] for case in run.result("TRN-42")["cases"]}
    assert (run.status, outcomes.pop("scenarios")) == (0, "passed")
    assert outcomes == {
        f"scenarios/clip+{name}": "unsupported"
        for name in ("accumulate", "short-window", "mid-window")
    }
    for text in (run.stdout, (project.folder / "r.md").read_text()):
        assert re.search(r"\[scenarios/clip\+accumulate\].*Error: no <clipping> of sums", text)
    assert "no &lt;clipping&gt; of sums" in (project.folder / "r.html").read_text()
