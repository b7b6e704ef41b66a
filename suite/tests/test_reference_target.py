"""The reference passes every case of every contract."""

from frameworks import needing
from mlconform.core.spec import specs
from mlconform.core.targets import target_folders


def pytest_generate_tests(metafunc):
    has_backends = metafunc.config.getoption("other_backends")
    runs = [
        needing(part.framework, target, component, id=f"{target.name}-{component}")
        for target in target_folders().values()
        if not target.is_real and (target.name != "reference") == has_backends
        for component, part in target.components.items()
    ]
    metafunc.parametrize(("target", "component"), runs)


def test_the_reference_passes_every_requirement(project, target, component):
    project.environment |= target.tests.environment

    run = project.run(target.name, "--strict", f"--component={component}")

    assert run.status == 0, run.stdout
    needs_a_gpu = set() if "gpu" in run.verdicts else {"EXP-32"}
    assert run.having("passed") == specs()[component].requirements.keys() - needs_a_gpu
    assert "Not checked" not in run.stdout
    assert set(run.verdicts.values()) == {"conformant"}
