"""Showing Ray's autoscaler which nodes are wanted."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MOST_ASKED = 64
# After a request has got its node, the driver needs a moment to see that and to ask for less.
_PAUSE_SECONDS = 5.0


@dataclass(frozen=True)
class Bundle:
    """One worker as the autoscaler sees it: a "CPU" or a "GPU", on a node with these labels."""

    resource: str
    selector: tuple[tuple[str, str], ...]


def placement_group(ray: Any, resources: Mapping[str, int], selector: Mapping[str, str]) -> Any:
    return ray.util.placement_group([resources], bundle_label_selector=[selector] if selector else None)


def is_granted(ray: Any, group: Any) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


class NodeRequests:
    """Pending placement groups, one for each worker that is `wanted`. They end with the gateway.

    A group is removed once it is placed: its node has come, and a real worker needs the resources.
    """

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self.wanted: Mapping[Bundle, int] = {}
        self._groups: dict[Bundle, list[Any]] = {}
        self._granted: dict[Bundle, float] = {}

    def update(self) -> None:
        for bundle in {*self._groups, *self.wanted}:
            groups, number = self._groups.setdefault(bundle, []), min(self.wanted.get(bundle, 0), _MOST_ASKED)
            for group in list(groups):
                if granted := is_granted(self._ray, group):
                    self._granted[bundle] = time.monotonic()
                if granted or len(groups) > number:
                    groups.remove(group)
                    self._ray.util.remove_placement_group(group)
            if bundle not in self._granted or time.monotonic() - self._granted[bundle] > _PAUSE_SECONDS:
                while len(groups) < number:
                    groups.append(placement_group(self._ray, {bundle.resource: 1}, dict(bundle.selector)))
