"""All that farm uses of Ray's private modules."""

from importlib import import_module

from farm.errors import FarmError


def take_package(name: str) -> bytes | None:
    """Read and remove what was uploaded to the dashboard under this name, if it has come.

    Ray offers a running job no other input. Only a submit from outside the cluster needs this.
    """
    key = f"gcs://{name}"
    try:
        table = import_module("ray.experimental.internal_kv")
        data: bytes | None = table._internal_kv_get(key)
        if data is not None:
            table._internal_kv_del(key)
    except (ImportError, AttributeError, TypeError) as error:
        raise FarmError(
            "With the cluster's release of Ray, farm cannot be driven from outside.\n"
            "Run the command on a node, or let the cluster drive the submit:  --detach"
        ) from error
    return data
