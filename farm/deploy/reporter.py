"""Writing a device's report in the background, where it cannot hold up a pull."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from farm.deploy.reports import LONGEST_HEARTBEAT, DeviceReport, open_reports, report_key
from farm.store.backends.base import Backend
from farm.util.progress import Event, Progress

_POLLS_PER_HEARTBEAT = 10
_SHORTEST_HEARTBEAT = 1.0
# How long a pull that has done its work stays for its last report.
_LINGER = 2.0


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
