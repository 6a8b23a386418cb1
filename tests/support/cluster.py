"""A real multi-node Ray cluster on loopback, held by a process of its own so that pytest never joins it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from farm.cluster.local_head import LOCAL_ONLY, agent_ports, private_home


def eventually(find, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def processes(words, under=None, variable=None):
    """Live processes with `words` in their command line, below a process or with a (name, value) set."""
    found = []
    for process in psutil.Process(under).children(recursive=True) if under else psutil.process_iter():
        with suppress(psutil.Error):
            if words in " ".join(process.cmdline()) and (
                variable is None or process.environ().get(variable[0], "").startswith(variable[1])
            ):
                found.append(process)
    return found


class Cluster:
    def __init__(self, folder, process, settings):
        self.folder, self.process, self.settings = folder, process, settings
        self.address = self.dashboard = None

    def _ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, (self.folder / "log").read_text()
        return json.loads(answer)

    def add(self, name, environment=(), **options):
        """Start a node with a cache of its own; the first is the head."""
        environment = {"FARM_CACHE": str(self.folder / "cache" / name), **dict(environment)}
        self.address, self.dashboard = self._ask(add=name, environment=environment, options=options)

    def remove(self, name, gracefully=False):
        self._ask(remove=name, gracefully=gracefully)

    def pending_groups(self):
        """The bundles of the placement groups that wait for a place."""
        return self._ask(pending=True)

    def evaluate(self, expression):
        return self._ask(evaluate=expression)

    def builders(self, node=""):
        return processes(
            "child/__main__.py serve", variable=("FARM_CACHE", str(self.folder / "cache" / node))
        )

    def actors(self):
        return processes("ray::WorkerActor", under=self.process.pid)

    def leftovers(self):
        return [*self.builders(), *self.actors(), *self.folder.glob("cache/*/work/*")]


@contextmanager
def ray_cluster(launcher_config="{}", auth_mode="token"):
    folder = Path(tempfile.mkdtemp(prefix="c-", dir="/tmp"))
    home = private_home(folder)
    (folder / "ray_bootstrap_config.yaml").write_text(launcher_config)
    (folder / "token").touch(mode=0o600)
    (folder / "token").write_text(os.urandom(16).hex())
    settings = {**LOCAL_ONLY, "RAY_AUTH_TOKEN_PATH": str(folder / "token"), "RAY_TMPDIR": str(folder)}
    environment = {
        **os.environ,
        **home,
        **settings,
        "RAY_AUTH_MODE": auth_mode,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        # Beside busy tests, workers at Ray's usual low priority would hardly run.
        "RAY_worker_niceness": "0",
        "RAY_raylet_start_wait_time_s": "120",
    }
    # The nodes learn the S3 endpoint from each driver.
    environment.pop("AWS_ENDPOINT_URL", None)
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment,
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    try:
        yield Cluster(folder, process, settings)
    finally:
        process.communicate()
        shutil.rmtree(folder, ignore_errors=True)


def _cut_the_power(node):
    """Ray would kill only the raylet, which its workers outlive by a second.

    Their process groups are orphans then, so the kernel wakes a builder that a test has stopped. Where
    SIGHUP is ignored, as under nohup, that second can be enough to finish the build on a "lost" node.
    """
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    raylet.suspend()
    for process in raylet.children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import ray
    import ray.cluster_utils

    # Ray 2.60 follows the variable. Later releases follow this argument, which 2.60 lacks.
    tokenless = os.environ["RAY_AUTH_MODE"] == "disabled" and not ray.__version__.startswith("2.60.")
    cluster = ray.cluster_utils.Cluster(**{"enable_token_auth": False} if tokenless else {})
    nodes, plain = {}, dict(os.environ)
    for request in map(json.loads, sys.stdin):
        answer = None
        if "add" in request:
            os.environ.update(request["environment"])
            options = {
                "include_dashboard": False,
                "include_log_monitor": False,
                "object_store_memory": 80 << 20,
            }
            nodes[request["add"]] = cluster.add_node(**options | agent_ports() | request["options"])
            for name in request["environment"]:
                os.environ.pop(name)
            os.environ.update(plain)
            answer = cluster.address, f"http://{cluster.webui_url}"
        elif "remove" in request:
            node = nodes.pop(request["remove"])
            if not request["gracefully"]:
                _cut_the_power(node)
            cluster.remove_node(node, allow_graceful=request["gracefully"])
        else:
            ray.init(cluster.address, ignore_reinit_error=True)
            groups = ray.util.placement_group_table().values()
            pending = [group["bundles"] for group in groups if group["state"] == "PENDING"]
            answer = eval(request["evaluate"], {"ray": ray}) if "evaluate" in request else pending
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    try:
        _serve()
    except Exception:
        import traceback

        traceback.print_exc()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)
