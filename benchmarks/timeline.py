"""`python -m benchmarks.timeline COMMAND...`: when each kind of process starts, and the CPU time it takes.

Processes are sampled ten times a second, so each one's last moments are missing.
"""

import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress

import psutil

KINDS = {
    "builders": r"__main__\.py serve",
    "actors": r"ray::(Worker|IDLE)|default_worker|setup_worker",
    "Ray's own": r"gcs_server|raylet|Agent|agent|farm\.cluster\.local_head",
    "the probe": r"__main__\.py (gpus|describe)",
}


def sample(command: list[str]) -> tuple[float, list[dict]]:
    started, seen = time.monotonic(), {}
    with subprocess.Popen(command, stdout=sys.stderr) as top:
        root = psutil.Process(top.pid)
        while top.poll() is None:
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    record = seen.setdefault(process.pid, {"start": time.monotonic() - started})
                    record["user"], record["system"] = process.cpu_times()[:2]
                    record["program"] = " ".join(process.cmdline()[:4]) or record.get("program", "")
            time.sleep(0.1)
    return time.monotonic() - started, [record for record in seen.values() if "program" in record]


if __name__ == "__main__":
    seconds, records = sample(sys.argv[1:])
    groups = defaultdict(list)
    for each in records:
        kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, each["program"]))
        groups[next(kinds, "the command")].append(each)
    print("| processes | from, s | user CPU, s | system CPU, s |\n| --- | --- | --- | --- |")
    for kind, group in groups.items():
        user, system = (sum(each[name] for each in group) for name in ("user", "system"))
        print(f"| {kind} | {group[0]['start']:.1f} | {user:.1f} | {system:.1f} |")
    print(f"\n{seconds:.1f} s in all.")
