"""A checked pull of 1 GiB from MinIO on loopback, and a pull from the cache, each as a whole command.

Needs `minio`. A baseline whose tool (`aws`, `s5cmd`) is not on PATH is left out.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from farm.store.layout import blob_key
from farm.store.store import open_store
from tests.support.releases import make_entry, publish
from tests.support.s3 import s3_server

DEVICE = Path(__file__).parent.parent / "examples" / "rtx-4090.json"
STORE = "s3://engines/benchmark"
MEBIBYTES = 1024
COLD_ROUNDS, CACHED_ROUNDS = 15, 11
SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "farm-benchmark",
    "AWS_SECRET_ACCESS_KEY": "farm-benchmark-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
}
UNSET = ("AWS_PROFILE", "AWS_SESSION_TOKEN", "FARM_TRUST")

Commands = list[list[str]]


@contextmanager
def own_server(folder: Path, cache: Path) -> Iterator[str]:
    """Start MinIO, and keep every client away from the user's own account and cache."""
    with mock.patch.dict(os.environ, SETTINGS, FARM_CACHE=str(cache)):
        for name in UNSET:
            os.environ.pop(name, None)
        with s3_server(folder) as endpoint:
            os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = endpoint
            yield endpoint


def publish_engine(path: Path) -> str:
    """Publish seeded noise as an engine, and return its address."""
    noise, store = random.Random(0), open_store(STORE)
    with path.open("wb") as file:
        for _ in range(MEBIBYTES):
            file.write(noise.randbytes(1 << 20))
    blob = store.put_file(path)
    path.unlink()
    publish(store, make_entry(store).model_copy(update=dict(blob)))
    return f"{STORE}/{blob_key(blob.sha256)}"


def medians(contenders: dict[str, Commands], rounds: int, emptied: Path | None = None) -> dict[str, float]:
    """The contenders take turns in a shuffled order: each leaves the machine's memory in another state."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    turns = random.Random(0)
    for _ in range(rounds):
        for name, commands in turns.sample(list(contenders.items()), len(contenders)):
            if emptied:
                shutil.rmtree(emptied, ignore_errors=True)
                emptied.mkdir()
            start = time.perf_counter()
            for command in commands:
                subprocess.run(command, check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def run(folder: Path) -> list[dict]:
    """`goal` is the least ratio of `baseline_s` to `ours_s`."""
    downloads = folder / "downloads"
    with own_server(folder, cache=downloads) as endpoint:
        address, copy = publish_engine(folder / "engine"), str(downloads / "copy")
        ours = [[sys.executable, "-m", "farm", "pull", "m", "--store", STORE, "--device", str(DEVICE)]]
        # OpenSSL's SHA-256 uses the CPU's hash instructions; that of coreutils may not.
        sha256 = ["openssl", "dgst", "-sha256", copy] if shutil.which("openssl") else ["sha256sum", copy]
        baselines = {
            "aws s3 cp": ([["aws", "--endpoint-url", endpoint, "s3", "cp", "--quiet", address, copy]], 2.0),
            "s5cmd, then SHA-256": (
                [["s5cmd", "--endpoint-url", endpoint, "cp", address, copy], sha256],
                1.1,
            ),
        }
        present = {
            name: commands for name, (commands, _) in baselines.items() if shutil.which(commands[0][0])
        }
        for name in baselines.keys() - present.keys():
            print(f"Left out, as it is not on the PATH: {name}.", file=sys.stderr)
        cold = medians(present | {"ours": ours}, COLD_ROUNDS, emptied=downloads)
        client = [[sys.executable, "-c", "import boto3; boto3.client('s3')"]]
        cached = medians({"ours": ours, "client": client}, CACHED_ROUNDS)
    rows = [("checked pull of 1 GiB", name, cold["ours"], cold[name], baselines[name][1]) for name in present]
    rows.append(
        ("pull of a cached 1 GiB", "Python and a boto3 client", cached["ours"], cached["client"], 1 / 1.5)
    )
    return [dict(zip(("work", "baseline", "ours_s", "baseline_s", "goal"), row, strict=True)) for row in rows]
