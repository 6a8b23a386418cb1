"""What a driver and its gateway tell each other.

The driver sends pickled commands, as Ray would. Reports come back as JSON, so that a cluster cannot run
code on the machine that holds the signing key.
"""

from dataclasses import dataclass
from typing import Any, get_args

from farm.builder.toolchain import Toolchain
from farm.cluster.labels import Labels
from farm.planner.requirements import Node
from farm.system.cuda import Gpu
from farm.worker import encoding
from farm.worker.tasks import Completed, Failed, Unschedulable
from farm.worker.worker import Message

# The name of a method of the gateway, and its arguments.
Command = tuple[str, tuple[Any, ...]]
# Each side says something at least this often.
HEARTBEAT_SECONDS = 5.0
_MARK = "farm-gateway "


@dataclass(frozen=True)
class NodeStatus:
    """A live node of the cluster. Until it is `probed`, `node` has only what Ray knows of it.

    `gpus` is how many Ray offers there. `kept` are the keys of the results that wait in its outbox.
    A node that is `retrying` takes no work until it reaches the store.
    """

    node: Node
    gpus: int
    labels: Labels
    is_head: bool
    probed: bool = False
    retrying: bool = False
    store_problem: str | None = None
    kept: tuple[str, ...] = ()


@dataclass(frozen=True)
class ClusterView:
    """The nodes, and the labels of the kinds that an autoscaler may add.

    `needs` counts the requirements with an image that the nodes were probed for.
    """

    nodes: tuple[NodeStatus, ...] = ()
    scalable: tuple[Labels, ...] = ()
    needs: int = -1


@dataclass(frozen=True)
class Joined:
    """A gateway's first report: it is a driver of the cluster whose head is at `address`."""

    address: str


@dataclass(frozen=True)
class Relayed:
    """A message from the worker of this number, or an event of the gateway's own."""

    worker: int | None
    message: Message


@dataclass(frozen=True)
class Ended:
    """A gateway's last report, with the error that ended it if there was one."""

    error: str | None = None
    bad_input: bool = False


Report = Joined | ClusterView | Relayed | Ended
_CLASSES = (*get_args(Report), *get_args(Message), NodeStatus, Node, Gpu, Toolchain)


def to_line(number: int, reports: list[Report]) -> bytes:
    """Marked and numbered, since a job's log has other lines too, and may be read twice."""
    return f"\n{_MARK}{number} {encoding.encode(reports)}\n".encode()


def from_line(line: bytes) -> tuple[int, tuple[Report, ...]] | None:
    """None for any other line, and for one that was cut off."""
    if not (line.startswith(_MARK.encode()) and line.endswith(b"\n")):
        return None
    _, number, text = line.decode().split(" ", 2)
    return int(number), encoding.decode(text, (*_CLASSES, Completed, Failed, Unschedulable))
