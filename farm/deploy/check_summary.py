"""How far a set of engines has been checked, in numbers and in plain words."""

from collections import Counter
from collections.abc import Iterable, Mapping

from farm.records import Analysis, Check, Entry, InputKind, Score, Value
from farm.util.text import precision_title

_INPUTS = {"samples": "real inputs", "synthetic": "synthetic inputs"}


class CheckSummary(Value):
    """Engines counted by their best check: none, only loaded, or compared on synthetic or real inputs.

    `partly` counts those that have run on some of their compute capabilities, but not on all, and
    `earlier_rule` those that only an earlier release's weaker rule has compared.
    """

    engines: int = 0
    never_run: int = 0
    loaded: int = 0
    synthetic: int = 0
    samples: int = 0
    partly: int = 0
    earlier_rule: int = 0

    def sentences(self) -> str:
        def some(count: int, one: str, many: str, what: str) -> str:
            noun = "engine" if self.engines == 1 else "engines"
            return f"{count} of {self.engines} {noun} {one if count == 1 else many} {what}." if count else ""

        said = (
            some(self.never_run, "has", "have", "never run on a GPU"),
            some(self.loaded, "has", "have", "run on a GPU, but the outputs were not compared"),
            some(self.synthetic, "was", "were", "checked on a GPU with synthetic inputs only"),
            some(self.samples, "was", "were", "checked on a GPU with real inputs"),
            some(self.partly, "has", "have", "not run on every compute capability that gets it"),
            some(
                self.earlier_rule, "was", "were", "compared only by an earlier rule, until farm verify runs"
            ),
        )
        return " ".join(filter(None, said))


def inputs_of(check: Check, entry: Entry) -> InputKind:
    """An older check does not say, but then a comparison used the entry's samples if it had any."""
    had_samples = check.level == "compared" and entry.verify is not None and entry.verify.samples[0]
    return check.inputs or ("samples" if had_samples else "synthetic")


def summarize(entries: Iterable[Entry]) -> CheckSummary:
    """An engine that fills several slots counts once."""
    engines = {(entry.model, entry.sha256): entry for entry in entries}.values()
    counts = Counter(_best(entry) for entry in engines)
    partly = sum(bool(entry.checks and entry.unchecked) for entry in engines)
    earlier = sum(bool(by_earlier_rule(entry)) for entry in engines)
    return CheckSummary(engines=len(engines), partly=partly, earlier_rule=earlier, **counts)


def by_earlier_rule(entry: Entry) -> list[str]:
    """The CCs on which an engine was compared, but not by today's rule."""
    renewed = {
        check.cc for check in entry.checks if check.level == "compared" and not check.is_by_earlier_rule
    }
    return list(dict.fromkeys(c.cc for c in entry.checks if c.is_by_earlier_rule and c.cc not in renewed))


def _best(entry: Entry) -> str:
    kinds = {inputs_of(check, entry) for check in entry.checks if check.level == "compared"}
    return min(kinds, default="loaded" if entry.checks else "never_run")


def describe_precision(entry: Entry) -> str:
    title = precision_title(entry.precision, entry.weights)
    return f"{title} (computes in fp32)" if entry.stayed_in_fp32 else title


def describe_checks(entry: Entry) -> str:
    """A table's cell, like `compared on 8.9 (real inputs)`."""
    best = {check.cc: check for check in sorted(entry.checks, key=lambda each: each.level == "compared")}
    return describe_levels(
        {cc: check.level for cc, check in best.items()},
        {cc: inputs_of(check, entry) for cc, check in best.items()},
    ) + (" by an earlier rule" if by_earlier_rule(entry) else "")


def describe_scores(scores: Mapping[str, Iterable[Score]]) -> str:
    """Like `top1 0.993 on 1000 samples (CPU)`."""
    return "; ".join(f"{', '.join(s.describe() for s in each)} ({place})" for place, each in scores.items())


def describe_levels(levels: dict[str, str], inputs: dict[str, InputKind]) -> str:
    cells = (
        f"{level} on {cc}" + (f" ({_INPUTS[inputs[cc]]})" if level == "compared" and cc in inputs else "")
        for cc, level in levels.items()
    )
    return ", ".join(cells) or "never run"


def describe_analysis(analysis: Analysis) -> str:
    """Like `0.2% off at most on 9 synthetic inputs, 3 nodes kept in fp32`."""
    worst = max((error.max_rel for error in analysis.errors.values()), default=None)
    scores = "".join(f", {score.describe()}" for score in analysis.scores)
    if worst is None:
        return analysis.note or f"it runs on {_INPUTS[analysis.inputs]}{scores}"
    count = len(analysis.kept_fp32)
    kept = f", {count} {'node' if count == 1 else 'nodes'} kept in fp32" if count else ""
    if found := analysis.quantisation:
        kept = f", {found.layers} of {found.layers + len(found.unquantised)} layers quantised{kept}"
    note = f". {analysis.note}" if analysis.note else ""
    inputs = (
        _INPUTS[analysis.inputs] if found or analysis.inputs == "synthetic" else "real and synthetic inputs"
    )
    extent = (
        f"at most on {analysis.judged_on} {inputs}"
        if analysis.judged_on
        else f"on {inputs}, by an earlier rule"
    )
    return f"{worst:.2%} off {extent}{scores}{kept}{note}"
