"""What a build is told of its graph: every obstacle at once, and a profile that cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

from farm.builder.log_parser import inconsistent_profile
from farm.builder.process import LOG_FILE, TimedOut
from farm.errors import FarmError, Transient
from farm.graph.info import GraphInfo
from farm.graph.obstacles import explain_failure, obstacles_for
from farm.planner.recipe import Recipe
from farm.worker.task_context import TaskContext


@contextmanager
def diagnosing(info: GraphInfo, recipe: Recipe, context: TaskContext) -> Iterator[None]:
    """Around the builder's run."""
    try:
        yield
    except (Transient, TimedOut):
        raise
    except FarmError as error:
        obstacles = obstacles_for(info, context.toolchain.runtime, context.toolchain.version)
        raise FarmError(explain_failure(str(error), obstacles, with_plugins=bool(recipe.plugins))) from error
    if cause := inconsistent_profile((context.folder / LOG_FILE).read_text("utf-8", "replace")):
        raise FarmError(cause)
