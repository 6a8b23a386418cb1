"""Reading the reports of a fleet, any of which may be broken or hostile."""

import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import unquote

from farm.deploy.reports import MOST_REPORT_BYTES, DeviceReport
from farm.errors import BadInput, IntegrityError
from farm.records import decode
from farm.store.backends.base import Backend, ObjectInfo
from farm.store.backends.retry import RetryingBackend
from farm.util.text import one_line

_NAME = re.compile(r"([^/@]+)@[0-9a-f]{8}\.json")
_MISSED_HEARTBEATS = 3
# S3 gives a file's time in whole seconds, and a write takes a moment.
_SLACK = 2.0
_THREADS = 16


@dataclass(frozen=True)
class DatedReport:
    """A device's report, and when it was last written."""

    report: DeviceReport
    time: float

    def is_silent(self, now: float) -> bool:
        heartbeat = self.report.heartbeat
        return heartbeat is not None and now - self.time > _MISSED_HEARTBEATS * heartbeat + _SLACK


@dataclass(frozen=True)
class FleetReports:
    """The reports by channel and device, as they were at `time`, and the files that are none."""

    url: str
    time: float
    channels: dict[str, dict[str, list[DatedReport]]]
    unreadable: list[str]


def read_reports(place: Backend) -> FleetReports:
    """Devices in the same state write the same bytes, which are read once."""
    now, patient = time.time(), RetryingBackend(place)
    listed = [info for info in patient.list("") if not info.key.rpartition("/")[2].startswith(".")]
    named = [info for info in listed if _NAME.fullmatch(info.key) and 0 < info.size <= MOST_REPORT_BYTES]

    def read(info: ObjectInfo) -> tuple[DeviceReport | None, str | None]:
        try:
            stored = patient.read(info.key)
            if stored is None or len(stored.data) > MOST_REPORT_BYTES:
                return None, None
            return decode(DeviceReport, stored.data, info.key), stored.tag
        except (BadInput, IntegrityError):
            return None, None

    with ThreadPoolExecutor(_THREADS) as pool:
        first = list({info.tag or info.key: info for info in named}.values())
        found = dict(zip((info.key for info in first), pool.map(read, first), strict=True))
        # By the tag that came with the bytes, as a device may have written again since the listing.
        by_tag = {tag: report for report, tag in found.values() if tag}
        rest = [info for info in named if info.key not in found and info.tag not in by_tag]
        found |= zip((info.key for info in rest), pool.map(read, rest), strict=True)
    channels: dict[str, dict[str, list[DatedReport]]] = defaultdict(lambda: defaultdict(list))
    readable = set()
    for info in named:
        if report := found[info.key][0] if info.key in found else by_tag[info.tag or ""]:
            device = one_line(unquote(info.key.partition("@")[0]))
            channels[report.channel][device].append(DatedReport(report, info.modified))
            readable.add(info.key)
    unreadable = [one_line(info.key) for info in listed if info.key not in readable]
    return FleetReports(place.url, now, channels, unreadable)
