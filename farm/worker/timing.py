"""The task that times the candidates for one engine against each other, and summaries of times."""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from farm.builder.process import LOG_FILE
from farm.compat.profiles import tightest_profile
from farm.graph.info import Source
from farm.records import EngineTiming, Entry, LayerTime, Shapes, TimingRecord, Verification
from farm.store import layout
from farm.util.progress import Event
from farm.worker.reference import fetch_samples
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Completed, Task

# Raise this whenever the same engines could be timed otherwise: it is in keys.
TIMING_VERSION = 1
# Every device reads the manifest, and TensorRT names a fused layer after all of its nodes.
_MOST_LAYERS, _LONGEST_NAME = 5, 120


@dataclass(frozen=True)
class TimingTask(Task[TimingRecord]):
    """Time engines of one graph at the same shapes, each under the profile that `farm.load` would take."""

    kind, activity = TimingRecord, "time"

    source: Source
    entries: tuple[Entry, ...]
    shapes: tuple[Shapes, ...]

    @property
    def place(self) -> str:
        return f"{layout.TIMINGS}{self.key}.json"

    def describe(self, result: Completed[TimingRecord]) -> str:
        return f"{sum(not each.error for each in result.record.engines.values())} candidates"

    def run(self, context: TaskContext) -> TimingRecord:
        from farm.worker.engine_requests import call_builder, write_inputs

        assert context.gpu is not None
        context.progress(Event("time", self.name))
        (context.folder / LOG_FILE).write_text(f"# {self.name} on {context.gpu.name}\n", "utf-8")
        first = self.entries[0]
        inputs = write_inputs(first, context.folder, self._inputs(context))

        def described(entry: Entry) -> dict[str, Any]:
            cases = [
                {"profile": tightest_profile(entry.profiles, shapes), "inputs": files}
                for shapes, files in zip(self.shapes, inputs, strict=True)
            ]
            return {"engine": str(context.fetch(entry, f"{entry.sha256}.engine")), "cases": cases}

        # Engines that would fill the GPU together are timed one after another.
        fit = sum(entry.size for entry in self.entries) < (context.gpu.memory or math.inf) / 2
        timings = {}
        for group in [self.entries] if fit else [(entry,) for entry in self.entries]:
            ran = call_builder(first, context, {"op": "time", "engines": list(map(described, group))})
            for entry, result in zip(group, ran["engines"], strict=True):
                error = context.settings.redacted(result.get("error", ""))
                timings[entry.sha256] = EngineTiming(error=error) if error else summarize(result["rounds"])
        return TimingRecord(key=self.key, source=self.source.sha256, gpu=context.gpu.name, engines=timings)

    def _inputs(self, context: TaskContext) -> list[dict[str, Any]]:
        """A check's ordinary inputs: a graph may refuse zeros, and a GPU runs faster on them."""
        from farm.graph.accuracy.input_ranges import input_domains
        from farm.graph.accuracy.synthetic import InputMaker

        first = self.entries[0]
        samples = fetch_samples(context, self.source, first.profiles, first.verify or Verification())
        domains = input_domains(context.graph(self.source))
        maker = InputMaker(self.source.info, domains, samples[0].inputs if samples else None)
        return [maker.ordinary(shapes) for shapes in self.shapes]


def summarize(rounds: list[list[float]]) -> EngineTiming:
    """`rounds` has a time for each shape in each round."""
    rounds = [[max(each, 1e-6) for each in times] for times in rounds]  # an event may measure no time at all
    low, middle, high = statistics.quantiles(map(statistics.geometric_mean, rounds))
    medians = tuple(float(f"{statistics.median(times):.4g}") for times in zip(*rounds, strict=True))
    return EngineTiming(latency_ms=medians, spread=round((high - low) / middle, 4))


def slowest_layers(milliseconds: dict[str, float]) -> tuple[LayerTime, ...]:
    """The blocks of a network repeat, so layers whose names differ only in their numbers count together."""
    kinds: dict[str, dict[str, float]] = defaultdict(dict)
    for name, time in milliseconds.items():
        kinds[re.sub(r"\d+", "", name)][name] = time
    total = sum(milliseconds.values())
    found = (
        LayerTime(
            name=max(times, key=times.__getitem__)[:_LONGEST_NAME],
            count=len(times),
            share=round(sum(times.values()) / total, 3),
        )
        for times in (kinds.values() if total else ())
    )
    return tuple(sorted(found, key=lambda each: -each.share)[:_MOST_LAYERS])
