"""A script for Polygraphy's `--trt-config-postprocess-script`, which has no flag to embed plugins."""

from typing import Any

from farm.builder.child.convert import to_embed


def postprocess_config(builder: Any, network: Any, config: Any) -> None:
    if to_embed:
        config.plugins_to_serialize = list(to_embed)
