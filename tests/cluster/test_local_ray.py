"""A local Ray stays on its own machine. It is watched in a network namespace that has only loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import graphs
from tests.support.jobs import model, write_jobs

NO_ROUTE_OUT = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def addresses_tried_by(program):
    """Run a program, and give what it printed and each address that any of its processes named."""
    if not shutil.which("strace") or subprocess.run([*NO_ROUTE_OUT, "true"], check=False).returncode:
        pytest.skip("needs strace, iproute2 and the right to make a network namespace")
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-o", "calls", "-e", "signal=none"]
    trace += ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]
    # What the tests set for themselves must not do the product's work.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not re.search("proxy|telemetry|^RAY_", name, re.IGNORECASE)
    }
    command = [*NO_ROUTE_OUT, *trace, sys.executable, "-c", program]
    printed = subprocess.check_output(command, env=environment, text=True)
    named = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', Path("calls").read_text())
    return printed, {address.removeprefix("::ffff:") for address in named}


def test_a_local_ray_contacts_nothing_whatever_the_program_has_imported():
    printed, addresses = addresses_tried_by("import ray, farm; print(farm.submit().builds[0].status)")
    assert printed == "built\n"
    assert "127.0.0.1" in addresses and addresses <= {"127.0.0.1", "::1"}
