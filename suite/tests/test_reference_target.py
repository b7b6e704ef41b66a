"""The reference passes every case of every contract."""

import pytest

from mlconform.spec import specs


@pytest.mark.parametrize(
    ("target", "component"),
    [*(("reference", name) for name in specs()), ("reference-dask", "collector")],
)
def test_the_reference_passes_every_requirement(project, target, component):
    run = project.run(target, "--strict", f"--component={component}")

    assert run.status == 0, run.stdout
    assert run.having("passed") == set(specs()[component].requirements)
    assert set(run.verdicts.values()) == {"conformant"}
