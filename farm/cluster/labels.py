"""Node labels, by which the driver asks an autoscaler for the right hardware."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from farm.compat.gpus import cc_of, default_arch, gpu_identity
from farm.planner.requirements import Requirements
from farm.system.cuda import Gpu
from farm.util.text import split_list

CC, GPU, ARCH = "trt-farm/cc", "trt-farm/gpu", "trt-farm/arch"
Labels = dict[str, str]
# Ray's cluster launcher leaves the cluster's configuration here on the head node.
_LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"


def _model_label(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", gpu_identity(name))


def node_labels(gpus: Sequence[Gpu], arch: str) -> Labels:
    labels = {ARCH: arch}
    for key, values in ((CC, {gpu.cc for gpu in gpus}), (GPU, {_model_label(gpu.name) for gpu in gpus})):
        if values:
            labels[key] = values.pop() if len(values) == 1 else "mixed"
    return labels


def _allowed(requirements: Requirements) -> dict[str, tuple[str, ...]]:
    wanted = {
        ARCH: (requirements.arch,) if requirements.runtime else (),
        CC: requirements.ccs,
        GPU: (_model_label(requirements.gpu),) if requirements.gpu else (),
    }
    return {key: values for key, values in wanted.items() if values}


def selector(requirements: Requirements, kinds: Sequence[Labels] = ()) -> Labels:
    """It names the architecture only if those of the `kinds` that would do are labelled with it."""
    unlabelled = any(ARCH not in kind and satisfies(kind, requirements) for kind in kinds)
    return {
        key: values[0] if len(values) == 1 else f"in({','.join(values)})"
        for key, values in _allowed(requirements).items()
        if not (key == ARCH and unlabelled)
    }


def rules_out(labels: Mapping[str, str], requirements: Requirements) -> bool:
    """Whether the labels that a node has show that it is not for this work."""
    return any(
        labels.get(key, "mixed") not in ("mixed", *values) for key, values in _allowed(requirements).items()
    )


def satisfies(labels: Mapping[str, str], requirements: Requirements) -> bool:
    """RTX builds need no GPU, so a GPU node is not worth waking for them."""
    labels = {ARCH: default_arch(labels.get(GPU), labels.get(CC)), **labels}
    fitting = all(labels.get(key) in values for key, values in _allowed(requirements).items())
    return fitting and requirements.os in (None, "linux") and (CC in labels) == bool(requirements.ccs)


def scalable_kinds() -> list[Labels]:
    """On a head node: the labels of each kind of node that the autoscaler may add.

    They come from the cluster launcher's file, or for KubeRay from `FARM_AUTOSCALES`, which lists
    GPU models, and `cpu` for a group without GPUs.
    """
    kinds = [
        node_labels(
            [] if name.lower() == "cpu" else [Gpu(name, cc_of(name) or "", "", 0)], default_arch(name, None)
        )
        for name in split_list(os.environ.get("FARM_AUTOSCALES"))
    ]
    try:
        config = yaml.safe_load(Path(_LAUNCHER_CONFIG).expanduser().read_text()) or {}
    except (OSError, yaml.YAMLError):
        return kinds
    for name, kind in config.get("available_node_types", {}).items():
        if name != config.get("head_node_type") and kind.get("max_workers", 1) > 0:
            kinds.append({key: str(value) for key, value in kind.get("labels", {}).items()})
    return kinds
