"""Getting each reference once, from the task cache or from a worker that holds no GPU."""

from collections.abc import Callable

from farm.driver.runner import TaskRunner
from farm.graph.accuracy.memory import analysis_memory
from farm.graph.accuracy.shapes import ANALYSIS_VERSION, COMPARE_VERSION
from farm.graph.info import Source
from farm.planner.requirements import Requirements
from farm.records import Blob, Profile, ReferenceRecord, Verification
from farm.store.task_cache import TaskCache
from farm.util.hashing import hash_value
from farm.util.progress import Event, Progress
from farm.worker.reference import ReferenceTask, reference_place
from farm.worker.tasks import Completed, Estimate, Result


class References:
    """The references of one run."""

    def __init__(self, cache: TaskCache, runner: TaskRunner, progress: Progress) -> None:
        self._cache, self._runner, self._progress = cache, runner, progress
        self._found: dict[str, Blob | None] = {}

    def request(
        self,
        model: str,
        source: Source,
        profiles: tuple[Profile, ...],
        verify: Verification | None,
        then: Callable[[Blob | None], object] = lambda reference: None,
        ranges: Blob | None = None,
    ) -> None:
        """`then` gets the reference's private blob, or None if no worker could make it."""
        verify = verify or Verification()
        shapes = [{name: [r.min, r.opt, r.max] for name, r in profile.items()} for profile in profiles]
        key = hash_value([source.sha256, shapes, verify.samples, ANALYSIS_VERSION, COMPARE_VERSION])
        key = hash_value([key, ranges.sha256]) if ranges else key
        is_first = key not in self._found
        if is_first:
            self._found[key] = self._look_up(key)
        if self._found[key]:
            then(self._found[key])
            return
        estimate = Estimate(0, analysis_memory(source), source.sha256)
        task = ReferenceTask(key, model, Requirements(None), estimate, source, profiles, verify, ranges)

        def ended(result: Result[ReferenceRecord]) -> None:
            made = isinstance(result, Completed)
            if is_first:
                self._progress(Event("reference", model, finished=True, detail="" if made else "not made"))
            then(result.record.reference if isinstance(result, Completed) else None)

        self._runner.add(task, ended, again=True)

    def _look_up(self, key: str) -> Blob | None:
        place = reference_place(key)
        record = self._cache.read(ReferenceRecord, [place]).get(place)
        if record is None or self._cache.store.missing([record.reference], private=True):
            return None
        return record.reference
