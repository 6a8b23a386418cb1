"""farm keygen"""

from pathlib import Path
from typing import Annotated

import typer

from farm.api.release import keygen
from farm.cli.common import Outcome, say


def command(path: Annotated[Path, typer.Argument(help="Where to write the private key.")]) -> Outcome:
    """Write an Ed25519 signing key to PATH, and its public half to PATH.pub."""
    pair = keygen(path)

    def show() -> None:
        say(f"Wrote key {pair.id[:12]}.")
        say(f"Keep this one secret, and sign with it:  --sign-key {pair.private_key}")
        say(f"Give this one to devices:                --trust {pair.public_key}")

    return Outcome(pair.to_json(), show)
