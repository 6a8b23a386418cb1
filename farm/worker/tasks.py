"""What the driver sends to a worker and what comes back: small values, never a graph or an engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from farm.graph.info import Source
from farm.planner.requirements import Requirements
from farm.records import Blob, TaskRecord
from farm.util.progress import Activity
from farm.worker.task_context import TaskContext

R = TypeVar("R", bound=TaskRecord)


@dataclass(frozen=True)
class Estimate:
    """What a task is likely to take. Tasks with the same `graph` are faster on the same worker."""

    seconds: float = 0
    memory: int = 0
    graph: str = ""


@dataclass(frozen=True)
class Task(ABC, Generic[R]):
    """A piece of work that gives a record, which the task cache keeps.

    `key` hashes all that decides the record, so tasks with one key are one task. `name` is for people.
    `kind` is the class of its record. `token` is the user's login to the hub, if its graph needs that.
    """

    kind: ClassVar[type[Any]]
    activity: ClassVar[Activity]

    key: str
    name: str
    requirements: Requirements
    estimate: Estimate
    source: Source | None
    token: str | None = field(default=None, kw_only=True, repr=False)

    @property
    @abstractmethod
    def place(self) -> str:
        """Where in the store its record is looked for."""

    def places(self, record: R) -> tuple[str, ...]:
        """Where a new record is written."""
        return (self.place,)

    def describe(self, result: "Completed[R]") -> str:
        """A few words for the line that says that it has ended."""
        return ""

    @abstractmethod
    def run(self, context: TaskContext) -> R:
        """Do the work on a node. Raising `Transient` asks for another try."""


@dataclass(frozen=True)
class Completed(Generic[R]):
    """A task that ran to its end. `seconds` is how long it held its worker."""

    record: R
    seconds: float = 0.0
    log: Blob | None = None


@dataclass(frozen=True)
class Failed:
    """A task that gave no record. With `retry`, the fault may pass."""

    error: str
    retry: bool = False
    log: Blob | None = None


@dataclass(frozen=True)
class Unschedulable:
    """A task that no node could take."""

    error: str


AnyTask = Task[Any]
Result = Completed[R] | Failed | Unschedulable
