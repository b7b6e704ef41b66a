"""The specs are whole, and agree with the checks."""

import pytest

from mlconform.core.checks import cases_of, checks_of
from mlconform.core.contracts import contracts
from mlconform.core.spec import specs

pytestmark = pytest.mark.parametrize("spec", specs().values(), ids=list(specs()))


def test_ids_count_up_without_a_gap(spec):
    numbers = [int(name.rpartition("-")[2]) for name in spec.requirements]

    assert numbers == list(range(1, len(numbers) + 1))


def test_every_requirement_is_explained(spec):
    for requirement in spec.requirements.values():
        causes = [cause.text for cause in requirement.causes]
        assert all(text.endswith(".") for text in (requirement.statement, requirement.why, *causes))
        for case in cases_of(requirement):
            assert any(cause.explains([case.name]) for cause in requirement.causes), case.name
        assert 1 <= requirement.since <= spec.version


def test_every_requirement_has_cases_of_distinct_names(spec):
    for requirement in spec.requirements.values():
        names = [case.name for case in cases_of(requirement)]
        assert names
        assert len(names) == len({name.lower() for name in names if name.islower()})


def test_every_needed_capability_is_defined(spec):
    for requirement in spec.requirements.values():
        needs = {
            *requirement.needs,
            *(need for case in cases_of(requirement) for need in case.needs),
        }
        assert needs <= spec.capabilities.keys()


def test_every_test_function_of_a_contract_is_a_check(spec):
    sources = (path.read_text() for path in contracts()[spec.component].folder.glob("checks/*.py"))

    assert sum(text.count("\ndef test_") for text in sources) == len(checks_of(spec.component))
