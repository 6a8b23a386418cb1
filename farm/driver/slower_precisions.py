"""The warning that a job file prefers a precision which measured slower than a later one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from farm.deploy.choose import check_times
from farm.driver.run import SubmitRun
from farm.records import Entry
from farm.util.progress import Event

# Checks run at different times, so their latencies compare less closely than a tuning's.
_MARGIN = 1.1


def warn_of_slower_precisions(run: SubmitRun) -> None:
    released = (entry for state in run.states for entry in state.released if entry.model not in run.held)
    for warning in dict.fromkeys(slower_precisions(released)):
        run.progress(Event("warning", warning))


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
