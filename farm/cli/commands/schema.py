"""`farm schema`."""

import json

from farm.api.jobs import schema
from farm.cli.common import Outcome, say


def command() -> Outcome:
    """Print a JSON Schema of job files, for editors."""
    document = schema()
    return Outcome(document, lambda: say(json.dumps(document, indent=2)))
