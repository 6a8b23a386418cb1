"""`farm fleet` on 10,000 reports in MinIO on loopback, as a whole command."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import farm
from benchmarks.builds import seconds
from benchmarks.pull import own_server
from farm.deploy.reports import DeviceReport, open_reports, report_key
from farm.store.store import open_store
from tests.support.cli import FARM
from tests.support.fleet import KINDS, Device, release

DEVICES, ROUNDS, GOAL = 10_000, 3, 20.0


def run(folder: Path) -> list[dict]:
    """The reports are copies of real ones. Those that differ each have a reason of their own."""
    rows = []
    with own_server(folder, folder / "cache"):
        store = open_store("s3://engines/store")
        release(store, 1, channel="prod")
        for number, gpu in enumerate(KINDS):
            options = Device(str(number), gpu, store, str(folder / "real")).options
            farm.pull("m", **options | {"out": None})
        real = [DeviceReport.model_validate_json(path.read_bytes()) for path in (folder / "real").iterdir()]
        for name, reason in (("of three kinds", ""), ("that all differ", "fault {}")):
            place = open_reports(f"s3://engines/reports-{len(rows)}", store)
            reports = [
                real[n % len(real)].model_copy(update={"reason": reason.format(n)}) for n in range(DEVICES)
            ]
            keys = [report_key(f"device-{number}", report) for number, report in enumerate(reports)]
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(place.write, keys, map(DeviceReport.encode, reports)))
            command = [*FARM, "fleet", "--store", store.url, "--channel", "prod", "--reports", place.url]
            taken = statistics.median(seconds(command) for _ in range(ROUNDS))
            work = f"farm fleet, {DEVICES:,} reports {name}"
            rows.append(
                {"work": work, "baseline": "its limit", "ours_s": taken, "baseline_s": GOAL, "goal": 1}
            )
    return rows
