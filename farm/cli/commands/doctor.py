"""`farm doctor`."""

from typing import Annotated

import typer

from farm.api.doctor import doctor
from farm.cli.common import ApiKey, Outcome, Store, say


def command(
    store: Store = None,
    address: Annotated[str | None, typer.Option(help="A running Ray cluster to look at.")] = None,
    api_key: ApiKey = None,
) -> Outcome:
    """Check toolchains, GPUs, cluster, store and hub token."""
    diagnosis = doctor(store=store, address=address, api_key=api_key)

    def show() -> None:
        for finding in diagnosis.findings:
            say(f"{finding.state:<9}{finding.topic:<12}{finding.detail}")
            if finding.remedy:
                say(f"{'':<21}{finding.remedy}")

    return Outcome(diagnosis.to_json(), show, int(not diagnosis.ok))
