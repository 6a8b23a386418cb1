"""`farm plan`."""

from typing import Any

from farm.api.submit import plan
from farm.cli.building import ADDRESS, PLAN, with_options
from farm.cli.builds_table import run_and_show
from farm.cli.common import Outcome


@with_options(PLAN, ADDRESS)
def command(**options: Any) -> Outcome:
    """Show what a submit would build, and why."""
    return run_and_show(plan, options, planned=True)
