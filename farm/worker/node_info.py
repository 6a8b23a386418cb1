"""What this machine can build with."""

import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from farm.builder.containers import image_toolchains
from farm.builder.toolchain import find_gpus, find_toolchains
from farm.errors import FarmError
from farm.planner.requirements import Node, Requirements
from farm.system.host import available_memory, host_arch, host_cpus, host_l4t, host_os
from farm.worker.settings import RunSettings


def probe_machine(settings: RunSettings, needs: Iterable[Requirements]) -> Node:
    """An image is pulled only if work that this hardware can do has no other toolchain here."""
    with ThreadPoolExecutor(1) as pool:
        gpus = pool.submit(find_gpus)
        toolchains, problems = ([], {}) if settings.options.mode == "container" else find_toolchains()
    node = Node(
        id="local",
        name=socket.gethostname(),
        os=host_os(),
        arch=host_arch(),
        l4t=host_l4t(),
        cpus=host_cpus(),
        memory=available_memory(),
        gpus=gpus.result(),
        toolchains=tuple(toolchains),
    )
    images = {
        requirements.image: next(filter(requirements.takes_gpu, node.gpus), None)
        for requirements in needs
        if requirements.image
        and settings.options.mode != "python"
        and requirements.takes_hardware(node)
        and not requirements.toolchain_on(node)
    }
    for image, gpu in images.items():
        try:
            toolchains += image_toolchains(image, local_only=settings.options.use_local_images, gpu=gpu)
        except FarmError as error:
            problems[image] = str(error)
    return replace(node, toolchains=tuple(toolchains), problems=tuple(problems.items()))
