"""From a release to checked files in the cache, or in an outage from the cache alone."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from farm.deploy.cache import CachedFile
from farm.deploy.choose import Choice, EngineQuery, choose, kernel_cache, latencies, matching_models
from farm.deploy.explain import NothingFits, cautions, explain
from farm.deploy.names import ENGINE, KERNEL_CACHE, require_plain_names
from farm.deploy.release_source import ReleaseSource, Snapshot, absent_or_refused
from farm.deploy.results import PulledEngine, PullResult
from farm.errors import BadInput, FarmError, IntegrityError, StoreUnavailable
from farm.records import Entry
from farm.store.backends.base import LoginExpired
from farm.store.delta import Transfer
from farm.util.deadline import Deadline
from farm.util.progress import Event, Progress
from farm.util.text import suggest

# Called with a release and its best engines before any is downloaded or served. Raising refuses them.
Approve = Callable[[Snapshot, Sequence[Entry]], None]


def named_models(snapshot: Snapshot, patterns: Sequence[str]) -> list[str]:
    entries, models = snapshot.manifest.engines, []
    for pattern in patterns:
        if not (found := matching_models(pattern, entries)):
            known = {entry.model for entry in entries}
            raise NothingFits(f'{snapshot.title} has no model "{pattern}". {suggest(pattern, known)}')
        models += found
    return list(dict.fromkeys(models))


def choices(snapshot: Snapshot, patterns: Sequence[str], query: EngineQuery) -> list[Choice]:
    """A choice for each model that the patterns name. One model with no engine fails them all."""
    made = [choose(snapshot.manifest.engines, model, query) for model in named_models(snapshot, patterns)]
    if problems := [explain(choice, query) for choice in made if not choice.ranked]:
        error = NothingFits("\n".join(problems), [r for choice in made for r in choice.rejected])
        error.document |= {"manifest": snapshot.digest, "sequence": snapshot.sequence}
        raise error
    return made


@dataclass(frozen=True)
class _Served:
    """A release, the choices made from it, and the best engines as files."""

    snapshot: Snapshot
    choices: list[Choice]
    pulled: tuple[PulledEngine, ...]
    from_cache: bool


@dataclass(frozen=True)
class Puller:
    """Fetches the engines that answer one query, from one source into the cache.

    With `may_fall_back`, the last good release is served in an outage, or in place of one that is held back.
    """

    source: ReleaseSource
    query: EngineQuery
    offline: bool
    may_fall_back: bool
    recheck: bool
    progress: Progress
    deadline: float
    stop: threading.Event | None = None

    @property
    def scope(self) -> list[object]:
        """The key under which this kind of pull is remembered. A new driver or TensorRT keeps it."""
        query, source = self.query, self.source
        wanted = [query.target, query.precisions, query.variants, query.batch_size, query.fastest]
        allowed = [query.require_check, query.allow_host_code, query.classic_only]
        device = query.device and [query.device.gpu, query.device.cc]
        runtimes = sorted(query.device.runtimes if query.device else query.runtimes)
        return [source.url, None if source.pinned else source.channel, device, runtimes, *wanted, *allowed]

    def pull(self, patterns: Sequence[str], approve: Approve) -> PullResult:
        """The best engine of each model."""
        served = self._serve(patterns, approve)
        rejected = tuple(rejection for choice in served.choices for rejection in choice.rejected)
        offline = served.from_cache and not self.source.pinned
        return PullResult(served.snapshot.digest, served.snapshot.sequence, offline, served.pulled, rejected)

    def candidates(self, model: str, chosen: Callable[[Snapshot], object] = bool) -> Iterator[PulledEngine]:
        """Every engine of one model that fits, best first, each fetched when it is asked for.

        The first `next` raises `NoEngineFits` if there is none, or no such model, or no release.
        `chosen` is called with the release that they are from.
        """

        def only_one(snapshot: Snapshot, entries: Sequence[Entry]) -> None:
            if len(entries) > 1:
                first, second = entries[0].model, entries[1].model
                raise BadInput(f'"{model}" matches both "{first}" and "{second}". Name one model.')

        served = self._serve([model], only_one)
        chosen(served.snapshot)
        yield served.pulled[0]
        tried = {served.pulled[0].engine.sha256}
        for entry in served.choices[0].ranked:
            if entry.sha256 not in tried:
                tried.add(entry.sha256)
                if pulled := self._cached(entry) if served.from_cache else self._fetch(entry):
                    yield pulled

    def fetch(self, entry: Entry) -> PulledEngine:
        """An engine that an earlier pull chose: from the cache, else from the store."""
        if pulled := self._cached(entry):
            return pulled
        if self.offline:
            raise StoreUnavailable(f'--offline keeps to the cache, which has lost the good "{entry.model}".')
        return self._fetch(entry)

    def _serve(self, patterns: Sequence[str], approve: Approve) -> _Served:
        if self.offline:
            return self._last_good(patterns, approve, None)
        try:
            with self._within_deadline(patterns):
                return self._newest(patterns, approve)
        except LoginExpired as error:
            raise BadInput(str(error)) from error
        except StoreUnavailable as error:
            if not self.may_fall_back:
                raise
            outage = error
        try:
            served = self._last_good(patterns, approve, outage)
        except FarmError as error:
            if error.__cause__ is not outage:
                self._warn(str(outage))
            raise
        which = f"step {served.snapshot.sequence}" if served.snapshot.step else "the pinned manifest"
        self._warn(f"{outage}\nServing the last good pull, from {which}.")
        return served

    @contextmanager
    def _within_deadline(self, patterns: Sequence[str]) -> Iterator[None]:
        def can_fall_back() -> bool:
            quiet = replace(self, progress=lambda event: None, recheck=False)
            try:
                return self.may_fall_back and bool(quiet._last_good(patterns, lambda *_: None, None))
            except FarmError as error:
                # --trust refuses an older step from the cache, but the updater may still stay on it.
                return isinstance(error, IntegrityError)

        if self.stop or (self.may_fall_back and self.source.was_pulled_from()):
            message = f"{self.source.url} made no progress for {self.deadline:g} s (--deadline)."
            self.source.deadline = Deadline(self.deadline, message, can_fall_back, self.stop)
        try:
            yield
        finally:
            # A later fetch has nothing to fall back on, but must still end when the watch does.
            self.source.deadline = Deadline(math.inf, "", stop=self.stop) if self.stop else None

    def _newest(self, patterns: Sequence[str], approve: Approve) -> _Served:
        snapshot = self.source.newest(self.progress)
        with self.source.pulling(snapshot):
            made = choices(snapshot, patterns, self.query)
            for choice in made:
                require_plain_names(choice.ranked[0])
                self._warn_of_untimed(choice)
            approve(snapshot, [choice.ranked[0] for choice in made])
            return _Served(snapshot, made, tuple(self._fetch(choice.ranked[0]) for choice in made), False)

    def _last_good(
        self, patterns: Sequence[str], approve: Approve, outage: StoreUnavailable | None
    ) -> _Served:
        for age, snapshot in enumerate(self.source.remembered()):
            try:
                made = choices(snapshot, patterns, self.query)
            except NothingFits:
                if age == 0 and outage is None:
                    raise
                break
            found = [next(filter(None, map(self._cached, choice.ranked)), None) for choice in made]
            approve(snapshot, [p.engine if p else c.ranked[0] for p, c in zip(found, made, strict=True)])
            if all(found):
                if snapshot.step:
                    self.source.history.require_trusted(snapshot.step, cached=True)
                return _Served(snapshot, made, tuple(filter(None, found)), True)
        names = ", ".join(f'"{pattern}"' for pattern in patterns)
        raise StoreUnavailable(
            f"{outage or '--offline keeps to the cache.'}\nThe cache holds no pull of {names} from "
            f"{self.source.url} that fits. Pull once while the store can be reached."
        ) from outage

    def _fetch(self, entry: Entry) -> PulledEngine:
        engine, files, kernels = self._files(entry)

        def fetch(file: CachedFile, title: str) -> Transfer:
            with absent_or_refused("the file is missing"):
                return file.fetch(self.source.store, title, self.progress, self.recheck, self.source.deadline)

        size = fetch(engine, f"{entry.model} {entry.precision}")
        size = sum((fetch(file, f"{entry.model} {name}") for name, file in files.items()), size)
        try:
            size += fetch(kernels, f"{entry.model} kernel cache") if kernels else Transfer()
        except FarmError as error:
            self._warn(f'"{entry.model}" comes without its kernel cache, so it will start slower: {error}')
            kernels = None
            if self.source.deadline:  # the next model has a deadline of its own
                self.source.deadline.progressed()
        return self._pulled(entry, size, engine, files, kernels)

    def _cached(self, entry: Entry) -> PulledEngine | None:
        engine, files, kernels = self._files(entry)
        if not all(file.is_intact(self.recheck) for file in (engine, *files.values())):
            return None
        return self._pulled(
            entry, Transfer(), engine, files, kernels if kernels and kernels.is_intact(self.recheck) else None
        )

    def _files(self, entry: Entry) -> tuple[CachedFile, dict[str, CachedFile], CachedFile | None]:
        require_plain_names(entry)
        kernels = kernel_cache(entry, self.query.device)
        files = {file.name: CachedFile(file, file.name) for file in entry.files}
        return CachedFile(entry, ENGINE), files, CachedFile(kernels, KERNEL_CACHE) if kernels else None

    def _pulled(
        self,
        entry: Entry,
        size: Transfer,
        engine: CachedFile,
        files: dict[str, CachedFile],
        kernels: CachedFile | None,
    ) -> PulledEngine:
        for caution in cautions(entry, self.query):
            self._warn(caution)
        paths = {name: file.path for name, file in files.items()}
        pulled = PulledEngine(engine.path, entry, size.downloaded, paths, reused_bytes=size.reused)
        return replace(pulled, kernel_cache=kernels.path, kernels=kernels.blob) if kernels else pulled

    def _warn_of_untimed(self, choice: Choice) -> None:
        alike = [e for e in choice.ranked if e.variant == choice.ranked[0].variant and not e.stale]
        if not self.query.fastest or len({entry.sha256 for entry in alike}) < 2:
            return
        timed = latencies(alike, self.query.device, self.query.batch_size)
        if untimed := [f"{e.precision} for {e.target}" for e in alike if e.sha256 not in timed]:
            self._warn(
                f'--fastest has no latency on this kind of GPU for "{choice.model}" {", ".join(untimed)} '
                "at the shapes of the others, so a faster engine may be passed over. Give them the same opt, "
                "and on such a GPU run:  farm verify"
            )

    def _warn(self, message: str) -> None:
        self.progress(Event("warning", message))
