"""`farm verify`."""

from dataclasses import dataclass, replace
from typing import Annotated

from farm.api.verify import VerifyOptions, VerifyReport, VerifyResult, verify
from farm.cli.command import runs
from farm.cli.display import print_table, say, warn
from farm.deploy.check_summary import describe_levels
from farm.driver.withdraw import describe_faulty
from farm.util.options import Argument, Option, takes, values_of


@dataclass(frozen=True, kw_only=True)
class _NamesOrModels(VerifyOptions):
    names: Annotated[list[str] | None, Argument("Default: all.", metavar="MODEL", many=True)] = None
    models: Annotated[list[str] | None, Option("The same, as an option.", ("--models", "-m"), many=True)] = (
        None
    )


@takes(_NamesOrModels)
def _verify(options: _NamesOrModels) -> VerifyResult:
    both = replace(options, models=[*(options.names or ()), *(options.models or ())])
    return verify(**values_of(both, VerifyOptions))


@runs(_verify)
def verify_command(result: VerifyResult, channel: str) -> None:
    """Check published engines on this machine's GPU or a cluster's, without rebuilding."""
    print_table(["model", "precision", "target", "checked"], map(_row, result.engines))
    for engine in (engine for engine in result.engines if engine.error):
        fate = " was withdrawn" if engine.withdrawn else ""
        say(f"\n{engine.model} {engine.precision} for {engine.target}{fate}:\n  {engine.error}")
    for line in describe_faulty(result.faulty):
        warn(line)
    say(f'\nChannel "{channel}" is at step {result.sequence}, manifest {result.manifest}.')


def _row(engine: VerifyReport) -> list[str]:
    checked = "failed" if engine.error else describe_levels(engine.checked, engine.check_inputs)
    return [engine.model, engine.precision, engine.target, checked]
