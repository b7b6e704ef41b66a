"""What an export must leave alone, outside its folder."""

from mlconform.checking import Device, Processes, Violation, case, requirement
from mlconform.contracts.exporter.harness.exporter import Exporter
from mlconform.contracts.exporter.harness.side_effects import footprint_of


@requirement("EXP-02", seconds=8, shares="side effects")
def test_leaves_no_stray_file(exporter: Exporter, processes: Processes, device: Device) -> None:
    if stray := footprint_of(exporter, processes).stray_files:
        raise Violation(f"files left by an export: got {', '.join(stray[:5])}, expected none")


@requirement(
    "EXP-31",
    case("python", kind="python"),
    case("framework", needs=["framework_state"], kind="framework"),
    case("failed", needs=["unexportable"], kind="failed"),
    shares="side effects",
)
def test_leaves_global_state_alone(
    exporter: Exporter, processes: Processes, kind: str, device: Device
) -> None:
    if changed := footprint_of(exporter, processes).changed[kind]:
        export = "a failed export" if kind == "failed" else "an export"
        raise Violation(f"{export} changed {', '.join(changed)}")
