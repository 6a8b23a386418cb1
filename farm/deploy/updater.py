"""One update of a device: fetch a release, try it, put it in place, or else stay on the last good one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.deploy.choose import matching_models
from farm.deploy.hooks import HookNotStarted, Hooks, Unhealthy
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
    """The newest release has failed the health check, in this pull or an earlier one."""

    def __init__(self, release: HeldBack, offline: bool) -> None:
        self.release, self.offline = release, offline


class _NeverPlaced(FarmError):
    """In an outage: the cache has a newer release that never reached the folder, so the folder's stays."""

    def __init__(self, in_place: PullResult) -> None:
        self.in_place = in_place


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
                result = result and replace(result, offline=bad.offline)
            except _NeverPlaced as outage:
                result = outage.in_place
                self._warn(f"Serving the last good pull, from {_title(result)}, which is in {self._root}.")
            if result:
                self._run_on_change(result)
                return result
        raise FarmError("The cache was emptied again and again during this pull. Let `farm cache` keep more.")

    @property
    def _root(self) -> Path | None:
        return self.export.root if self.export else None

    @property
    def _memory(self) -> LastGood:
        """The record of what is in place, which all health checks share."""
        return LastGood([self.puller.scope, str(self._root or "")])

    @property
    def _verdicts(self) -> LastGood:
        """The record with `bad` and `held_back`. Each health check command has its own."""
        return LastGood([self.puller.scope, str(self._root or ""), self.hooks.health_check])

    def _good(self) -> dict[str, ServedEngine]:
        good = self._memory.read().good
        return {model: good[model] for model in self._named(good.values())}

    def _good_release(self) -> list[ServedEngine]:
        """The last good engines, if there is one for every pattern."""
        good = list(self._good().values())
        entries = [served.entry for served in good]
        return good if all(matching_models(pattern, entries) for pattern in self.patterns) else []

    def _named(self, among: Iterable[ServedEngine]) -> list[str]:
        entries = [served.entry for served in among]
        return list(dict.fromkeys(m for pattern in self.patterns for m in matching_models(pattern, entries)))

    def _take_newest(self) -> PullResult | None:
        snapshots: list[Snapshot] = []

        def approve(snapshot: Snapshot, entries: Sequence[Entry]) -> None:
            snapshots.append(snapshot)
            self._approve(snapshot, entries)

        result = self.puller.pull(self.patterns, approve)
        content = _content(pulled.engine for pulled in result.pulled)
        try:
            placed = self._place(result, snapshots[-1].step, self.hooks)
        except Unhealthy as fault:
            verdict = (content, str(fault))
            self._verdicts.update(lambda was: {"bad": dict([*was.bad.items(), verdict][-_KEPT_BAD:])})
            held = HeldBack(result.manifest, result.sequence, str(fault))
            raise _BadRelease(held, result.offline) from None
        except HookNotStarted as fault:
            if not self._good_release():
                raise
            # The command may be at fault, so the next pull tries the release again.
            held = HeldBack(result.manifest, result.sequence, str(fault).rstrip("."))
            raise _BadRelease(held, result.offline) from None
        except FarmError as error:
            if not result.offline or not (in_place := self._in_place(self._good_release())):
                raise
            self._warn(f"The files of {_title(result)} cannot be put in place: {error}")
            raise _NeverPlaced(in_place) from None
        if placed:
            self._verdicts.update(
                lambda was: {"held_back": None, "bad": {k: why for k, why in was.bad.items() if k != content}}
            )
            models = {pulled.engine.model for pulled in placed.pulled}
            self._memory.update(lambda was: {"unplaced": tuple(m for m in was.unplaced if m not in models)})
        return placed

    def _approve(self, snapshot: Snapshot, entries: Sequence[Entry]) -> None:
        verdicts, good, content = self._verdicts.read(), self._good_release(), _content(entries)
        is_new = content != _content(served.entry for served in good)
        held, reason = verdicts.held_back, verdicts.bad.get(content)
        if held and snapshot.remembered and (snapshot.sequence or 0) < (held.sequence or 0):
            raise _BadRelease(held, offline=True)  # a trim has removed the bad release from the cache
        if reason and is_new and not self.puller.recheck:
            raise _BadRelease(HeldBack(snapshot.digest, snapshot.sequence, reason), snapshot.remembered)
        if not self.export:
            return
        for entry in entries:
            self.export.approve(entry)
        models = {entry.model for entry in entries}
        if snapshot.remembered:
            unplaced = models.intersection(self._memory.read().unplaced)
            if unplaced and not self.puller.recheck and (in_place := self._in_place(good)):
                raise _NeverPlaced(in_place)
        elif good and is_new:  # noted before the download, which may fill the disk
            self._memory.update(lambda was: {"unplaced": tuple(sorted({*was.unplaced, *models}))})

    def _stay(self, bad: HeldBack) -> PullResult | None:
        self._verdicts.update(lambda was: {"held_back": bad})
        again = "To try it again, add:  --recheck"
        if not (good := self._good_release()):
            raise Unhealthy(f"{bad.sentence()} There is no earlier good release to serve.\n{again}")
        if not self.puller.may_fall_back:
            raise Unhealthy(f"{bad.sentence()}\n{again}")
        result = replace(self._last_good_result(good), held_back=bad)
        self._warn(f"{bad.sentence()} Staying on {_title(result)}.\n{again}")
        if in_place := self._in_place(good):
            return replace(in_place, held_back=bad)
        pulled = tuple(self.puller.fetch(served.entry) for served in good)
        return self._place(
            replace(result, pulled=pulled), _step(good[0]), replace(self.hooks, health_check=None)
        )

    def _last_good_result(self, good: Sequence[ServedEngine]) -> PullResult:
        """Its step must be signed, but may be older than the newest seen: staying on it is no replay."""
        steps = [_step(served) for served in good]
        for each in filter(None, steps):
            self.puller.source.history.require_signed(each)
        sequence = steps[0].sequence if steps[0] else None
        return PullResult(good[0].manifest, sequence, offline=True, pulled=(), rejected=())

    def _in_place(self, good: Sequence[ServedEngine]) -> PullResult | None:
        """The last good release, if the folder holds all of it."""
        placed = [self.export.find(served.entry) if self.export else None for served in good]
        if not placed or not all(placed):
            return None
        return replace(self._last_good_result(good), pulled=tuple(filter(None, placed)))

    def _place(self, result: PullResult, step: Step | None, hooks: Hooks) -> PullResult | None:
        """Try the files and swap them in. None if the cache has lost some meanwhile."""
        with hooks.stoppable() as stoppable:
            return self._swap(result, step, stoppable)

    def _swap(self, result: PullResult, step: Step | None, hooks: Hooks) -> PullResult | None:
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

    def _run_on_change(self, result: PullResult) -> None:
        """Run `on_change` for this swap, and for an earlier one whose hook was cut short."""
        waiting = self._memory.read().unannounced if self.hooks.on_change else ()
        models = [each.engine.model for each in result.pulled if each.changed or each.engine.model in waiting]
        if not models or not self.hooks.on_change:
            return
        done = f"The new files of {', '.join(models)} are in place"
        try:
            with self.hooks.stoppable() as hooks:
                fault = hooks.run_on_change(result, models, self._root)
        except HookNotStarted as error:  # the next pull runs it again, and a watch must go on
            raise FarmError(f"{done}, but {error}") from None
        self._memory.update(lambda was: {"unannounced": tuple(m for m in was.unannounced if m not in models)})
        if fault:
            raise FarmError(f"{done}, but --on-change {fault}.")

    def _warn(self, message: str) -> None:
        self.puller.progress(Event("warning", message))


def _step(served: ServedEngine) -> Step | None:
    return Step.model_validate(served.step) if served.step else None


def _title(result: PullResult) -> str:
    return f"step {result.sequence}" if result.sequence else f"manifest {result.manifest[:12]}"


def _content(entries: Iterable[Entry]) -> str:
    return hash_value({entry.model: content_of(entry) for entry in entries})
