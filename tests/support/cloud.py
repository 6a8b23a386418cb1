"""A cloud for Ray's real autoscaler, whose instances are hosts of `hosts.py`.

The provider runs on the head, and keeps a file for each instance. `Cloud` runs in the tests, and has a
host for each file.
"""

import json
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider


def _instances(folder):
    found = {}
    for path in Path(folder).glob("*.json"):
        with suppress(FileNotFoundError):
            found[path.stem] = json.loads(path.read_text())
    return found


def add_instance(folder, name, kind, role="worker", **tags):
    draft = Path(folder, name)
    draft.write_text(json.dumps({"ray-node-type": role, "ray-user-node-type": kind, **tags}))
    draft.rename(draft.with_suffix(".json"))


class FileProvider(NodeProvider):
    def non_terminated_nodes(self, tag_filters):
        found = _instances(self.provider_config["folder"])
        self._tags = getattr(self, "_tags", {}) | found
        return [name for name, tags in found.items() if tag_filters.items() <= tags.items()]

    def node_tags(self, node_id):
        return self._tags[node_id]

    def is_running(self, node_id):
        return True

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        kind = tags["ray-user-node-type"]
        for _ in range(count):
            add_instance(self.provider_config["folder"], f"{kind}-{uuid.uuid4().hex[:6]}", kind, **tags)

    def terminate_node(self, node_id):
        Path(self.provider_config["folder"], f"{node_id}.json").unlink(missing_ok=True)


class Cloud:
    """`boot(name, kind)` gives a new instance its host, or None for one that never comes up."""

    def __init__(self, folder, boot):
        self.folder, self._boot, self._done = folder, boot, threading.Event()
        self.running, self.launched = {}, []
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _serve(self):
        while not self._done.wait(0.2):
            wanted = {name: tags for name, tags in _instances(self.folder).items() if name != "head"}
            for name in wanted.keys() - self.running.keys():
                self.launched.append(wanted[name]["ray-user-node-type"])
                self.running[name] = self._boot(name, self.launched[-1])
            for name in self.running.keys() - wanted.keys():
                if host := self.running[name]:
                    host.power_off()
                del self.running[name]

    def close(self):
        self._done.set()
        self._thread.join()
