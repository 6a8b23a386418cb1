"""The warnings that every submit repeats, as a cached engine is no better than it was."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from farm.deploy.choose import check_times
from farm.driver.results import FINISHED, BuildOutcome
from farm.records import Entry

# Checks run at different times, so their latencies compare less closely than a tuning's.
_MARGIN = 1.1


def cautions(outcomes: Sequence[BuildOutcome], held: Collection[str]) -> list[str]:
    released = (entry for outcome in outcomes for entry in outcome.released if entry.model not in held)
    withheld = (each.withheld for each in outcomes if each.withheld and each.status in FINISHED)
    return list(dict.fromkeys([*_of_analyses(outcomes), *withheld, *slower_precisions(released)]))


def _of_analyses(outcomes: Iterable[BuildOutcome]) -> Iterator[str]:
    for outcome in outcomes:
        model, recipe, analysis = outcome.build.model, outcome.build.recipe, outcome.analysis
        if analysis is None or recipe is None or not (outcome.status in FINISHED or outcome.released):
            continue
        subject = f'Model "{model.name}" in {model.precision}'
        if not analysis.ran and (model.precision != "fp32" or recipe.rewrites.io_types):
            yield f"{subject} is unmeasured, and may overflow. {analysis.note}"
        elif analysis.warns:
            yield f"{subject}: {analysis.note}"


def slower_precisions(entries: Iterable[Entry]) -> Iterator[str]:
    """Only engines for the same target that one GPU model timed with one TensorRT at one opt are compared."""
    timed: dict[tuple[str, ...], list[tuple[int, float, str]]] = defaultdict(list)
    for entry in entries:
        for check in entry.checks:
            for shapes, median in check_times(entry, check)[:1]:
                place = (entry.model, entry.variant, check.gpu, entry.target, check.version, repr(shapes))
                timed[place].append((entry.rank, median, entry.precision))
    for (model, variant, gpu, *_), times in timed.items():
        times.sort()
        for rank, slow, preferred in times:
            later = [(median, precision) for other, median, precision in times if other > rank]
            if later and slow > _MARGIN * min(later)[0]:
                fast, precision = min(later)
                subject = f'Model "{model}" ({variant})' if variant else f'Model "{model}"'
                yield (
                    f"{subject} prefers {preferred} to {precision}, "
                    f"but on {gpu} {preferred} took {slow:.3g} ms and {precision} {fast:.3g} ms. "
                    f"List {precision} first, or pull with --fastest."
                )
