"""`farm plan`, `submit`, `build` and `status`."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from textwrap import indent

from farm.api import submit as api
from farm.api.detached import JobStatus, status
from farm.cli.command import runs
from farm.cli.display import print_table, say, warn
from farm.compat.versions import runtime_title
from farm.deploy.check_summary import describe_levels
from farm.deploy.tuning_summary import describe_tuning
from farm.driver.results import FINISHED, BuildReport, SubmitResult
from farm.driver.withdraw import describe_faulty
from farm.store.store import store_url
from farm.util.text import format_size, precision_title

_ON_A_CLUSTER = ("wait", "detach")
_WHILE_BUILDING = (
    *("env_file_path", "timeout", "concurrency", "require_check", "allow_partial", "prune"),
    *("allow", "labels", "message", "single_writer", "sign_key"),
)


@runs(api.plan, without=(*_ON_A_CLUSTER, *_WHILE_BUILDING))
def plan_command(result: SubmitResult, store: str | None) -> None:
    """Show what a submit would build, and why."""
    _show_builds(result, store_url(store), planned=True)


@runs(api.submit)
def submit_command(result: SubmitResult, store: str | None) -> None:
    """Build on Ray what the store lacks, check it and publish it."""
    _show_builds(result, store_url(store))


@runs(api.build, without=("address", *_ON_A_CLUSTER))
def build_command(result: SubmitResult, store: str | None) -> None:
    """Do the work of a submit on this device, with no Ray."""
    _show_builds(result, store_url(store))


@runs(status, exit_code=lambda found, stop: int(found.ended and found.status != "succeeded" and not stop))
def status_command(found: JobStatus) -> None:
    """Follow a detached submit."""
    if found.result:
        _show_builds(found.result)
    say(f"{found.job}: {found.status}")


def _title(build: BuildReport) -> str:
    return f"{build.model} ({build.variant})" if build.variant else build.model


def _row(build: BuildReport, planned: bool) -> list[str]:
    toolchain = f"{runtime_title(build.runtime)} {build.version}".strip()
    row = [
        _title(build),
        precision_title(build.precision, build.weights),
        ", ".join(build.targets),
        " ".join(build.cc),
        toolchain,
        build.status,
    ]
    if planned:
        return [*row, build.reason or ""]
    # A failed engine with no pass may well have run on a GPU, so it is not shown as "never run".
    has_level = build.checked or (build.size and build.status != "failed")
    checked = describe_levels(build.checked, build.check_inputs) if has_level else "-"
    time = "-" if build.seconds is None else f"{build.seconds:.1f} s"
    return [*row, format_size(build.size) if build.size else "-", time, checked]


def _show_builds(result: SubmitResult, store: str | None = None, planned: bool = False) -> None:
    if result.job:
        say(f"The cluster is running {result.job}. To follow it:  farm status {result.job}")
        return
    last = ["why"] if planned else ["size", "time", "checked"]
    print_table(
        ["model", "precision", "targets", "cc", "toolchain", "status", *last],
        (_row(build, planned) for build in result.builds),
    )
    for target, reasons in result.exempt.items():
        say("\n".join(f"{target} is exempt from {reason}." for reason in reasons))
    for note in dict.fromkeys(_note(build) for build in result.builds):
        if note:
            say(note)
    for build in result.builds:
        subject = f"{_title(build)} {build.precision} for {', '.join(build.targets)}"
        if build.tuning:
            say(f"Tuned {subject}: {describe_tuning(build.tuning)}.")
        elif build.untuned:
            say(f"Not tuned{' yet' if planned else ''}: {subject}: {build.untuned}.")
    _show_errors(result.builds, store)
    for line in describe_faulty(result.faulty):
        warn(line)
    counts = ", ".join(
        f"{number} {status}" for status, number in Counter(b.status for b in result.builds).items()
    )
    if not planned and result.checks.engines:
        say(f"\n{result.checks.sentences()}")
    say(f"\n{counts or 'Nothing to build'}.{'' if planned else f' {_channel(result, store)}'}")
    if waiting := {b.model: None for b in result.builds if b.model in result.held and b.status in FINISHED}:
        say(
            f"Left as they were: {', '.join(waiting)}. Finished builds are cached; "
            "--allow-partial publishes them."
        )


def _show_errors(builds: Iterable[BuildReport], store: str | None) -> None:
    """Builds that failed alike share one message."""
    where = f" --store {shlex.quote(store)}" if store and store != store_url(None) else ""
    heads: dict[str, list[str]] = defaultdict(list)
    for build in (build for build in builds if build.error):
        log = f"\nFull log:  farm logs {build.log}{where}" if build.log else ""
        heads[f"{build.error}{log}"].append(
            f"{_title(build)} {build.precision} for {', '.join(build.targets)}: {build.status}"
        )
    for error, lines in heads.items():
        warn("\n".join(["", *lines, indent(error, "  ")]))


def _note(build: BuildReport) -> str:
    targets = ", ".join(build.targets)
    if build.status == "skipped":
        return f"Skipped for {targets}: {build.reason}."
    if build.status == "external":
        return (
            f"To build for {targets}, run on such a device:  farm build --targets {','.join(build.targets)}"
        )
    if build.repairs:
        return f"Repairs to {_title(build)} before its build: {', '.join(build.repairs)}."
    return ""


def _channel(result: SubmitResult, store: str | None) -> str:
    if result.manifest is None:
        return "Nothing was published."
    verb = "is now" if result.moved else "stays"
    where = f" of {store}" if store else ""
    return f'Channel "{result.channel}"{where} {verb} at step {result.sequence}, manifest {result.manifest}.'
