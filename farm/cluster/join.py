"""Making this machine a node of a cluster."""

import os
import re
import subprocess
import sys
import tempfile

from farm.cluster.connection import explain_refusal, require_listening
from farm.cluster.labels import Labels
from farm.cluster.local_head import LOCAL_ONLY
from farm.errors import FarmError


def join(address: str, labels: Labels, *, gpus: int, cpus: int, block: bool) -> None:
    """Run `ray start`. With `block` the node lasts until this process is interrupted."""
    require_listening(address)
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--address={address}"]
    command += [f"--num-gpus={gpus}", f"--num-cpus={cpus}", *(["--block"] if block else [])]
    command += ["--labels", ",".join(f"{key}={value}" for key, value in labels.items())]
    environment = {"RAY_USAGE_STATS_ENABLED": LOCAL_ONLY["RAY_USAGE_STATS_ENABLED"], **os.environ}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            code = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            return
        if code:
            output.seek(0)
            raise explain_refusal(
                address,
                FarmError(re.sub(r"\x1b\[\d+m", "", "\n".join(output.read().strip().splitlines()[-8:]))),
            )
