"""All that farm uses of Ray's private modules."""

from importlib import import_module


def reread_settings(*, multi_node: bool) -> bool:
    """Have a Ray that is already imported follow the environment, which it reads only once.

    False if this release of Ray keeps its settings under other names.
    """
    try:
        constants, config = import_module("ray._private.ray_constants"), import_module("ray._raylet").Config
        _ = constants.ENABLE_RAY_CLUSTER
        if not import_module("ray").is_initialized():
            config.initialize("")
    except (ImportError, AttributeError, TypeError):
        return False
    vars(constants).update(ENABLE_RAY_CLUSTER=multi_node)
    return True
