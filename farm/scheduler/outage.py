"""What a run does when the store stays down for longer than anyone waits."""

from farm.errors import FarmError, StoreUnavailable
from farm.planner.requirements import Node
from farm.scheduler.loop import Promise, in_background
from farm.util.progress import Event, Progress
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask
from farm.worker.worker import StoreUnreachable

KEPT = "The finished engine is kept on its node, and the same command will only upload it."


class StoreWatch:
    """The judge of whether one node has lost the store, or everyone has.

    A node that has is `cut_off`, and its work goes to others. If the driver cannot reach the store either,
    no further task starts, and the run ends with `error` once those under way are in their outboxes.
    """

    def __init__(self, settings: RunSettings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        self._trial: Promise[None] | None = None
        self._held: list[tuple[Node, AnyTask, StoreUnreachable]] = []
        self._cause: StoreUnavailable | None = None
        self.cut_off: dict[str, str] = {}
        self.kept: set[str] = set()

    @property
    def is_down(self) -> bool:
        return self._cause is not None

    @property
    def holds_work(self) -> bool:
        return self.is_down or self._trial is not None

    def unreachable_from(self, node: Node, task: AnyTask, message: StoreUnreachable) -> None:
        self._held.append((node, task, message))
        if message.kept:
            self.kept.add(task.key)
        if not self.holds_work and node.id not in self.cut_off:
            self._trial = in_background(self._settings.try_store)

    def give_up(self, cause: StoreUnavailable) -> None:
        if not self.is_down:
            self._cause = cause
            first = str(cause).splitlines()[0]
            self._progress(
                Event("warning", f"{first} Nothing further starts; builds under way will be kept.")
            )

    def to_run_elsewhere(self) -> list[AnyTask]:
        """The tasks of nodes that turned out to be alone with their trouble."""
        if self._trial and self._trial.done():
            trial, self._trial = self._trial, None
            try:
                trial.result()
            except FarmError:
                self.give_up(StoreUnavailable(self._held[0][2].cause))
        if self.holds_work:
            return []
        held, self._held = self._held, []
        for node, _, message in held:
            if node.id not in self.cut_off:
                self.cut_off[node.id] = message.cause
                self._progress(
                    Event("warning", f"Node {node.name} is left out: {message.cause.splitlines()[0]}")
                )
        return [task for _, task, _ in held]

    def error(self) -> StoreUnavailable:
        return StoreUnavailable(
            f"{self._cause}\nNothing was published. Finished engines are kept on the nodes that built them: "
            "run the same command again, and it only uploads those."
        )
