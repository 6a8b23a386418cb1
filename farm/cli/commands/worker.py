"""`farm worker`."""

from typing import Annotated, Any

from farm.cli.command import runs
from farm.cli.display import say
from farm.cluster.join import join
from farm.cluster.labels import node_labels
from farm.errors import BadInput
from farm.util.extras import require
from farm.util.options import Option
from farm.worker.node_info import probe_machine
from farm.worker.settings import RunSettings


def _work(
    address: Annotated[
        str | None, Option("The head node's HOST:PORT. Without it, only show the labels.")
    ] = None,
    cpus: Annotated[int | None, Option("Cores to offer. Default: all.")] = None,
    block: Annotated[bool, Option("Stay in the foreground, and leave on Ctrl-C.")] = True,
) -> tuple[dict[str, Any], str]:
    """What this machine offers, and what to say at the end."""
    require("build", "ray", "psutil")
    if cpus is not None and cpus < 0:
        raise BadInput(f"--cpus is {cpus}. Give 0 or more.")
    node = probe_machine(RunSettings(store=""), ())
    labels = node_labels(node.gpus, node.arch)
    ending = "\n".join(f"{key}={value}" for key, value in labels.items())
    if address:
        say(f"Joining {address} with {node.describe()}.")
        cpus = node.cpus if cpus is None else cpus
        ending = join(address, labels, gpus=len(node.gpus), cpus=cpus, block=block)
    toolchains = [toolchain.title for toolchain in node.toolchains]
    return {"labels": labels, "gpus": len(node.gpus), "toolchains": toolchains}, ending


@runs(_work, document=lambda result: result[0])
def worker_command(result: tuple[object, str]) -> None:
    """Probe this machine, and join a Ray cluster with labels for what it has."""
    say(result[1])
