"""`farm build`."""

from typing import Any

from farm.api.submit import build
from farm.cli.building import PLAN, RUN, with_options
from farm.cli.builds_table import run_and_show
from farm.cli.common import Outcome


@with_options(PLAN, RUN)
def command(**options: Any) -> Outcome:
    """Do the work of a submit on this device, with no Ray."""
    return run_and_show(build, options)
