"""`farm submit`."""

from typing import Any

from farm.api.submit import submit
from farm.cli.building import CLUSTER, PLAN, RUN, with_options
from farm.cli.builds_table import run_and_show
from farm.cli.common import Outcome


@with_options(PLAN, CLUSTER, RUN)
def command(**options: Any) -> Outcome:
    """Build on Ray what the store lacks, check it and publish it."""
    return run_and_show(submit, options)
