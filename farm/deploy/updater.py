"""One update of a device: fetch a release, try it, put it in place, or else stay on the last good one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.deploy.choose import matching_models
from farm.deploy.hooks import Hooks, Unhealthy
from farm.deploy.last_good import LastGood, PullMemory, ServedEngine, content_of
from farm.deploy.puller import Puller
from farm.deploy.release_source import Snapshot
from farm.deploy.results import HeldBack, PullResult
from farm.errors import FarmError
from farm.records import Entry, Step
from farm.util.hashing import hash_value
from farm.util.progress import Event

if TYPE_CHECKING:
    from farm.deploy.export import Export

_ATTEMPTS = 3
_KEPT_BAD = 100


class _BadRelease(FarmError):
    """The end of a pull whose release has failed the health check, now or before."""

    def __init__(self, release: HeldBack) -> None:
        self.release = release


@dataclass(frozen=True)
class Updater:
    """A pull of some models into one place, with its hooks. Each `update` brings the place up to date."""

    puller: Puller
    patterns: Sequence[str]
    export: "Export | None"
    hooks: Hooks

    def update(self) -> PullResult:
        # A trim of the cache may take one model while the next is being fetched.
        for _ in range(_ATTEMPTS):
            try:
                result = self._take_newest()
            except _BadRelease as bad:
                result = self._stay(bad.release)
            if result:
                self._announce(result)
                return result
        raise FarmError("The cache was emptied again and again during this pull. Let `farm cache` keep more.")

    @property
    def _root(self) -> Path | None:
        return self.export.root if self.export else None

    def _last_good(self, health_check: str | None) -> LastGood:
        """What one health check has passed or failed says nothing of another."""
        return LastGood([self.puller.scope, str(self._root or ""), health_check])

    @property
    def _memory(self) -> LastGood:
        return self._last_good(self.hooks.health_check)

    def _good(self) -> dict[str, ServedEngine]:
        """A device that has just been given a health check starts from what it had without one."""
        good = self._memory.read().good or self._last_good(None).read().good
        return {model: good[model] for model in self._named(good.values())}

    def _named(self, among: Iterable[ServedEngine]) -> list[str]:
        entries = [served.entry for served in among]
        return list(dict.fromkeys(m for pattern in self.patterns for m in matching_models(pattern, entries)))

    def _take_newest(self) -> PullResult | None:
        snapshots: list[Snapshot] = []

        def approve(snapshot: Snapshot, entries: Sequence[Entry]) -> None:
            snapshots.append(snapshot)
            memory = self._memory.read()
            held, reason = memory.held_back, memory.bad.get(_content(entries))
            if held and snapshot.remembered and (snapshot.sequence or 0) < (held.sequence or 0):
                raise _BadRelease(held)  # a trim has taken the bad one
            if reason and not self.puller.recheck:
                raise _BadRelease(HeldBack(snapshot.digest, snapshot.sequence, reason))
            if self.export:
                for entry in entries:
                    self.export.approve(entry)

        result = self.puller.pull(self.patterns, approve)
        content = _content(pulled.engine for pulled in result.pulled)
        try:
            placed = self._place(result, snapshots[-1].step, self.hooks)
        except Unhealthy as fault:
            verdict = (content, str(fault))
            self._memory.update(lambda was: {"bad": dict([*was.bad.items(), verdict][-_KEPT_BAD:])})
            raise _BadRelease(HeldBack(result.manifest, result.sequence, str(fault))) from None
        if placed:
            self._memory.update(
                lambda was: {"held_back": None, "bad": {k: why for k, why in was.bad.items() if k != content}}
            )
        return placed

    def _stay(self, bad: HeldBack) -> PullResult | None:
        """The last good release was current when it was taken, so staying on it is no replay."""
        self._memory.update(lambda was: {"held_back": bad})
        good = list(self._good().values())
        again = "To try it again, add:  --recheck"
        if not good or not all(matching_models(p, [each.entry for each in good]) for p in self.patterns):
            raise Unhealthy(f"{bad.sentence()} There is no earlier good release to serve.\n{again}")
        if not self.puller.allow_stale:
            raise Unhealthy(f"{bad.sentence()}\n{again}")
        steps = [Step.model_validate(served.step) if served.step else None for served in good]
        for each in filter(None, steps):
            self.puller.source.require_signed(each)
        sequence = steps[0].sequence if steps[0] else None
        staying = f"step {sequence}" if sequence else f"manifest {good[0].manifest[:12]}"
        self.puller.progress(Event("warning", f"{bad.sentence()} Staying on {staying}.\n{again}"))
        result = PullResult(good[0].manifest, sequence, True, (), (), held_back=bad)
        placed = [self.export.find(served.entry) if self.export else None for served in good]
        if all(placed):
            return replace(result, pulled=tuple(filter(None, placed)))
        pulled = tuple(self.puller.fetch(served.entry) for served in good)
        return self._place(replace(result, pulled=pulled), steps[0], replace(self.hooks, health_check=None))

    def _place(self, result: PullResult, step: Step | None, hooks: Hooks) -> PullResult | None:
        """Try the files and swap them in. None if the cache has lost some meanwhile."""
        changed: list[str] = []

        def before_swap(staged: PullResult, models: Sequence[str], root: Path | None) -> None:
            hooks.check(staged, models, root)
            changed.extend(models)
            if models and hooks.on_change:  # noted first, so that a power cut cannot lose it
                self._memory.update(lambda was: {"unannounced": tuple(sorted({*was.unannounced, *models}))})

        if not all(pulled.is_present() for pulled in result.pulled):
            return None
        if self.export:
            try:
                result = self.export.write(result, self.puller.recheck, before_swap)
            except OSError as error:
                if not all(pulled.is_present() for pulled in result.pulled):
                    return None
                raise FarmError(f"{self._root} cannot be written: {error.strerror or error}.") from error
        else:
            had = {model: content_of(served.entry) for model, served in self._good().items()}
            entries = [pulled.engine for pulled in result.pulled]
            before_swap(result, [e.model for e in entries if had.get(e.model) != content_of(e)], None)
        self._remember(result, step)
        pulled = tuple(replace(each, changed=each.engine.model in changed) for each in result.pulled)
        return replace(result, pulled=pulled)

    def _remember(self, result: PullResult, step: Step | None) -> None:
        signed = step.model_dump(mode="json", exclude_unset=True) if step else None
        served = {
            pulled.engine.model: ServedEngine(entry=pulled.engine, manifest=result.manifest, step=signed)
            for pulled in result.pulled
        }

        def change(was: PullMemory) -> dict[str, object]:
            replaced = self._named(was.good.values())
            return {
                "good": {model: each for model, each in was.good.items() if model not in replaced} | served
            }

        self._memory.update(change)

    def _announce(self, result: PullResult) -> None:
        """Run `on_change` for this swap, and for one that an earlier pull was stopped from announcing."""
        waiting = self._memory.read().unannounced if self.hooks.on_change else ()
        models = [each.engine.model for each in result.pulled if each.changed or each.engine.model in waiting]
        if not models or not self.hooks.on_change:
            return
        fault = self.hooks.announce(result, models, self._root)
        self._memory.update(lambda was: {"unannounced": tuple(m for m in was.unannounced if m not in models)})
        if fault:
            raise FarmError(f"The new files of {', '.join(models)} are in place, but --on-change {fault}.")


def _content(entries: Iterable[Entry]) -> str:
    return hash_value({entry.model: content_of(entry) for entry in entries})
