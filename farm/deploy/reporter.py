"""Making a device's report, and writing it in the background, where it cannot hold up a pull."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from farm.deploy.choose import EngineQuery
from farm.deploy.record import ChosenModel
from farm.deploy.release_source import Snapshot
from farm.deploy.reports import (
    LONGEST_HEARTBEAT,
    LONGEST_REASON,
    DeviceReport,
    ReportedEngine,
    open_reports,
    report_key,
)
from farm.errors import NoEngineFits
from farm.store.backends.base import Backend
from farm.util.progress import Event, Progress
from farm.util.text import one_line

_POLLS_PER_HEARTBEAT = 10
_SHORTEST_HEARTBEAT = 1.0
# How long a pull that has done its work stays for its last report.
_LINGER = 2.0


def describe_pull(
    query: EngineQuery,
    channel: str,
    patterns: Sequence[str],
    head: Snapshot | None,
    placed: Sequence[ChosenModel],
    refused: Sequence[ChosenModel],
    cause: Exception | None,
    trying: Sequence[ChosenModel],
) -> DeviceReport:
    """`cause` is what went wrong first. A release whose `--on-change` has failed counts as refused too."""
    in_place = {model.content for model in placed}
    failed = [model for model in refused if model.content not in in_place]
    failed += (model for model in placed if cause and model.unannounced)
    is_held = failed or (head and isinstance(cause, NoEngineFits))
    is_taken = (
        head and placed and not trying and all(model.origin.manifest == head.digest for model in placed)
    )
    device = query.device if query.target is None else None
    return DeviceReport.model_construct(
        gpu=device.gpu if device else None,
        cc=device.cc if device else None,
        runtimes=device.runtimes if device else {},
        target=query.target,
        channel=channel,
        models=tuple(patterns),
        precisions=query.precisions,
        variants=query.variants,
        sequence=head.sequence if head else None,
        manifest=head.digest if head else None,
        rollout=head.rollout.since if head and head.rollout else None,
        status="held_back" if is_held else "taken" if is_taken else "behind",
        reason=one_line(" ".join(str(cause or "").split()))[:LONGEST_REASON],
        engines=_engines(placed),
        refused=_engines(failed),
        trying=_engines(trying),
    )


def _engines(models: Sequence[ChosenModel]) -> tuple[ReportedEngine, ...]:
    return tuple(ReportedEngine.of(entry) for model in models for entry in model.entries)


class Reporter:
    """Takes the report of each poll. While it is `running`, it writes those that differ to `url`, if any."""

    def __init__(
        self, url: str | os.PathLike[str] | None, store: str, device_id: str, progress: Progress
    ) -> None:
        self._url, self._store, self._device_id, self._progress = url, store, device_id, progress
        self._report: DeviceReport | None = None
        self._place: Backend | None = None
        self._due, self._complaint = threading.Event(), ""

    @property
    def is_on(self) -> bool:
        return self._url is not None

    def tell(self, report: DeviceReport) -> None:
        if report != self._report:
            self._report = report
            self._due.set()

    @contextmanager
    def running(self, interval: float | None = None) -> Iterator[None]:
        """With the `interval` of a watch, the report is repeated as a heartbeat.

        The last one has none, so that a watcher which was stopped in order does not count as silent.
        """
        if not self.is_on:
            yield
            return
        ended, self._due = threading.Event(), threading.Event()
        thread = threading.Thread(
            target=self._run, args=(interval, self._due, ended), name="farm-report", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            ended.set()
            self._due.set()
            thread.join(_LINGER)
            if thread.is_alive():
                self._complain(f"{self._url} does not answer")

    def _run(self, interval: float | None, due: threading.Event, ended: threading.Event) -> None:
        if interval is None:
            self._write(None, None)  # S3's client takes a while to start, which it does as the pull goes on
            ended.wait()
        else:
            heartbeat = min(max(interval * _POLLS_PER_HEARTBEAT, _SHORTEST_HEARTBEAT), LONGEST_HEARTBEAT)
            while not ended.is_set():
                written = self._write(self._report, heartbeat)
                due.wait(heartbeat if written else heartbeat / _POLLS_PER_HEARTBEAT)
                due.clear()
        self._write(self._report, None)

    def _write(self, report: DeviceReport | None, heartbeat: float | None) -> bool:
        try:
            self._place = self._place or open_reports(self._url or "", self._store)
            if report:
                data = report.model_copy(update={"heartbeat": heartbeat}).encode()
                self._place.write(report_key(self._device_id, report), data)
        except Exception as error:  # a watcher whose heartbeat ended would count as silent
            self._complain(str(error).partition("\n")[0].rstrip(".:"))
            return False
        self._complaint = ""
        return True

    def _complain(self, cause: str) -> None:
        if cause != self._complaint:
            self._complaint = cause
            self._progress(Event("warning", f"The report was not written: {cause}."))
