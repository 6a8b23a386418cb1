"""`farm worker`."""

from typing import Annotated

import typer

from farm.cli.building import interruptible
from farm.cli.common import Outcome, say
from farm.cluster.join import join
from farm.cluster.labels import node_labels
from farm.util.extras import require
from farm.worker.node_info import probe_machine
from farm.worker.settings import RunSettings


def command(
    address: Annotated[
        str | None, typer.Option(help="The head node's HOST:PORT. Without it, only show the labels.")
    ] = None,
    cpus: Annotated[int | None, typer.Option(min=0, help="Cores to offer. Default: all.")] = None,
    block: Annotated[bool, typer.Option(help="Stay in the foreground, and leave on Ctrl-C.")] = True,
) -> Outcome:
    """Probe this machine, and join a Ray cluster with labels for what it has."""
    require("build", "ray", "psutil")
    node = probe_machine(RunSettings(store=""), ())
    labels = node_labels(node.gpus, node.arch)
    ending = "\n".join(f"{key}={value}" for key, value in labels.items())
    if address:
        say(f"Joining {address} with {node.describe()}.")
        with interruptible():
            cpus = node.cpus if cpus is None else cpus
            ending = join(address, labels, gpus=len(node.gpus), cpus=cpus, block=block)
    toolchains = [toolchain.title for toolchain in node.toolchains]
    return Outcome({"labels": labels, "gpus": len(node.gpus), "toolchains": toolchains}, lambda: say(ending))
