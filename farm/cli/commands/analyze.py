"""`farm analyze`."""

from collections.abc import Iterator
from textwrap import indent

from farm.api.analyze import AnalysisReport, AnalyzeResult, analyze
from farm.cli.command import runs
from farm.cli.display import print_table, say, warn
from farm.records import Quantisation
from farm.util.text import one_line

_SHOWN_NODES = 40


def _row(report: AnalysisReport) -> list[object]:
    row: list[object] = [report.model, report.precision, report.status]
    if (analysis := report.analysis) is None:
        return [*row, "-", "-", "-", "-"]
    errors = ", ".join(f"{name} {error.max_rel:.2%}" for name, error in analysis.errors.items())
    return [
        *row,
        analysis.inputs,
        len(analysis.kept_fp32),
        "-" if analysis.fp32_share is None else f"{analysis.fp32_share:.0%}",
        f"{errors} on {analysis.judged_on} inputs" if errors else "-",
    ]


def _listed(nodes: tuple[str, ...]) -> str:
    more = f" and {len(nodes) - _SHOWN_NODES} more, which --json lists" if len(nodes) > _SHOWN_NODES else ""
    return one_line(", ".join(nodes[:_SHOWN_NODES])) + more


def _describe(found: Quantisation) -> Iterator[str]:
    yield f"Layers quantised: {found.layers} of {found.layers + len(found.unquantised)}"
    yield f"Samples: {found.calibrated_on} to calibrate, {found.judged_on} to judge"
    yield one_line(f"RMS error: {', '.join(f'{name} {rms:.2%}' for name, rms in found.rms.items())}")
    if found.unquantised:
        yield f"Left unquantised: {_listed(found.unquantised)}"


@runs(analyze)
def analyze_command(result: AnalyzeResult) -> None:
    """Run graphs on the CPU: their errors in each precision, and what stays in fp32."""
    headings = ("model", "precision", "status", "inputs", "kept in fp32", "work in fp32", "largest error")
    print_table(headings, map(_row, result.analyses))
    for report in result.analyses:
        kept = report.analysis.kept_fp32 if report.analysis else ()
        quantisation = report.analysis and report.analysis.quantisation
        lines = [
            report.reason and f"Skipped: {report.reason}.",
            report.analysis and report.analysis.note,
            *(f"Score: {score.describe()}" for score in (report.analysis.scores if report.analysis else ())),
            *(_describe(quantisation) if quantisation else ()),
            kept and f"Kept in fp32: {_listed(kept)}",
            report.path and f"Written to {report.path}",
        ]
        if text := "\n".join(str(line) for line in lines if line):
            say(f"\n{report.model} {report.precision}:\n{indent(text, '  ')}")
    for report in (report for report in result.analyses if report.error):
        warn(f"\n{report.model} {report.precision}: failed\n{indent(str(report.error), '  ')}")
