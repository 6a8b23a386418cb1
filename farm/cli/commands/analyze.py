"""`farm analyze`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

from typer import Option

from farm.api.analyze import AnalysisReport, AnalyzeResult, analyze
from farm.cli.building import PLAN, RUN, WHAT, interruptible, with_options
from farm.cli.common import Outcome, plain, print_table, say
from farm.cli.display import showing_progress
from farm.records import Quantisation

_SHOWN_NODES = 40
_OPTIONS = {
    **WHAT,
    **{name: PLAN[name] for name in ("targets", "variant", "store", "api_key", "onnx_dir", "trust")},
    **{name: RUN[name] for name in ("single_writer", "sign_key")},
    "rebuild": Annotated[bool, Option("--rebuild", help="Analyse even what is cached.")],
    "out": Annotated[
        Path | None,
        Option(metavar="DIR", help="Write each graph, as TensorRT gets it, to DIR/<model>/<precision>/."),
    ],
}


@with_options(_OPTIONS)
def command(**options: Any) -> Outcome:
    """Run graphs on the CPU: their errors in each precision, and what stays in fp32."""
    with interruptible(), showing_progress() as progress:
        result = analyze(**options, progress=progress)
    return Outcome(result.to_json(), lambda: _show(result), int(not result.ok))


def _row(report: AnalysisReport) -> list[object]:
    row: list[object] = [report.model, report.precision, report.status]
    if (analysis := report.analysis) is None:
        return [*row, "-", "-", "-"]
    errors = ", ".join(f"{name} {error.max_rel:.2%}" for name, error in analysis.errors.items())
    return [*row, analysis.inputs, len(analysis.kept_fp32), errors or "-"]


def _listed(nodes: tuple[str, ...]) -> str:
    more = f" and {len(nodes) - _SHOWN_NODES} more, which --json lists" if len(nodes) > _SHOWN_NODES else ""
    return ", ".join(nodes[:_SHOWN_NODES]) + more


def _describe(found: Quantisation) -> Iterator[str]:
    yield f"Layers quantised: {found.layers} of {found.layers + len(found.unquantised)}"
    yield f"Samples: {found.calibrated_on} to calibrate, {found.judged_on} held out"
    yield f"RMS error on those held out: {', '.join(f'{name} {rms:.2%}' for name, rms in found.rms.items())}"
    if found.unquantised:
        yield f"Left unquantised: {_listed(found.unquantised)}"


def _show(result: AnalyzeResult) -> None:
    headings = ("model", "precision", "status", "inputs", "kept in fp32", "largest error")
    print_table(headings, map(_row, result.analyses))
    for report in result.analyses:
        kept = report.analysis.kept_fp32 if report.analysis else ()
        quantisation = report.analysis and report.analysis.quantisation
        lines = [
            report.reason and f"Skipped: {report.reason}.",
            report.analysis and report.analysis.note,
            *(_describe(quantisation) if quantisation else ()),
            kept and f"Kept in fp32: {_listed(kept)}",
            report.path and f"Written to {report.path}",
        ]
        if text := "\n".join(str(line) for line in lines if line):
            say(f"\n{report.model} {report.precision}:\n{indent(text, '  ')}")
    sys.stdout.flush()
    for report in (report for report in result.analyses if report.error):
        print(
            plain(f"\n{report.model} {report.precision}: failed\n{indent(str(report.error), '  ')}"),
            file=sys.stderr,
        )
