"""`farm device` and `coverage`."""

from farm.api.device import CoverageResult, DeviceCoverage, coverage, device
from farm.cli.command import runs
from farm.cli.display import print_table, say
from farm.compat.device import Device
from farm.deploy.explain import describe_model
from farm.errors import NoEngineFits


@runs(device)
def device_command(found: Device) -> None:
    """Describe this machine's GPU and TensorRT. Save --json as a file for --device."""
    for key, value in found.model_dump(exclude={"runtimes"}, exclude_none=True).items():
        say(f"{key}: {value}")
    say("runtimes:" if found.runtimes else "runtimes: none")
    for name, version in found.runtimes.items():
        say(f"  {name}: {version}")


@runs(coverage, exit_code=lambda result: 0 if result.complete else NoEngineFits.exit_code)
def coverage_command(result: CoverageResult) -> None:
    """Show which device gets which engine, and fail if one gets none."""
    print_table(("device", "model", "engine", "target"), map(_row, result.coverage))
    for row in result.coverage:
        if row.problem:
            say(f"\n{row.device}: {row.problem}")


def _row(row: DeviceCoverage) -> tuple[str, ...]:
    if row.engine is None:
        return row.device, row.model, "none", ""
    return row.device, describe_model(row.engine), row.engine.precision, row.engine.target
