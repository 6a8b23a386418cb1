"""The table and the messages at the end of a plan or a submit."""

import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from textwrap import indent
from typing import Any

from farm.cli.building import interruptible
from farm.cli.common import Outcome, plain, print_table, say
from farm.cli.display import showing_progress
from farm.compat.versions import runtime_title
from farm.deploy.check_summary import describe_levels
from farm.deploy.tuning_summary import describe_tuning
from farm.driver.results import FINISHED, BuildReport, FaultyEngine, SubmitResult
from farm.driver.withdraw import describe_faulty
from farm.store.store import store_url
from farm.util.text import format_size, precision_title


def run_and_show(
    run: Callable[..., SubmitResult], options: dict[str, Any], *, planned: bool = False
) -> Outcome:
    with interruptible(), showing_progress() as progress:
        result = run(**options, progress=progress)
    store = store_url(options["store"])
    return Outcome(result.to_json(), lambda: show_builds(result, store, planned), int(not result.ok))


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
    checked = describe_levels(build.checked, build.check_inputs) if build.size else "-"
    time = "-" if build.seconds is None else f"{build.seconds:.1f} s"
    return [*row, format_size(build.size) if build.size else "-", time, checked]


def show_builds(result: SubmitResult, store: str | None = None, planned: bool = False) -> None:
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
    sys.stdout.flush()
    _show_errors(result.builds, store)
    show_faulty(result.faulty)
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
        print(plain("\n".join(["", *lines, indent(error, "  ")])), file=sys.stderr)


def show_faulty(engines: Iterable[FaultyEngine]) -> None:
    for line in describe_faulty(engines):
        print(plain(line), file=sys.stderr)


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
