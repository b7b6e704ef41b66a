"""The reference passes every case of every contract."""

import pytest

from frameworks import needing
from mlconform.core.spec import specs
from mlconform.core.targets import target_folders


@pytest.mark.parametrize(
    ("target", "component"),
    [
        needing(part.framework, target, component, id=f"{target.name}-{component}")
        for target in target_folders().values()
        if not target.is_real
        for component, part in target.components.items()
    ],
)
def test_the_reference_passes_every_requirement(project, target, component):
    project.environment |= target.tests.environment

    run = project.run(target.name, "--strict", f"--component={component}")

    assert run.status == 0, run.stdout
    needs_a_gpu = set() if "gpu" in run.verdicts else {"EXP-32"}
    assert run.having("passed") == specs()[component].requirements.keys() - needs_a_gpu
    assert "Not checked" not in run.stdout
    assert set(run.verdicts.values()) == {"conformant"}
