"""TensorRT's tensors and types as plain values. Standard library only, for the builder process."""

from collections.abc import Mapping, Sequence
from typing import Any

from farm.errors import GpuError

# Types that NumPy lacks have the names that ml_dtypes gives them.
_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "E8M0": "float8_e8m0fnu",
    "FP4": "float4_e2m1fn",
}


def numpy_name(trt_dtype: Any) -> str:
    """The name of a `DataType` of any TensorRT, like `float32`, `bfloat16` or `int64`."""
    name: str = trt_dtype.name
    return _NAMES.get(name, name.lower())


def describe_engine(
    trt: Any, engine: Any, recorded: Sequence[Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """A loaded engine's `inputs`, `outputs` and `profiles`, in the form that an entry has them.

    Where `recorded` profiles are given, the ranges of shape tensors come from those.
    """
    inputs: list[dict[str, Any]] = []
    outputs: list[dict[str, Any]] = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        tensor = {
            "name": name,
            "dtype": numpy_name(engine.get_tensor_dtype(name)),
            "shape": tuple(engine.get_tensor_shape(name)),
            "shape_tensor": engine.get_tensor_location(name) == trt.TensorLocation.HOST,
        }
        (inputs if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else outputs).append(tensor)
    profiles = [
        {tensor["name"]: _range(engine, tensor, index, recorded) for tensor in inputs}
        for index in range(engine.num_optimization_profiles)
    ]
    return {"inputs": inputs, "outputs": outputs, "profiles": profiles}


def _range(
    engine: Any, tensor: dict[str, Any], profile: int, recorded: Sequence[Mapping[str, Any]] | None
) -> dict[str, tuple[int, ...]]:
    name = tensor["name"]
    if not tensor["shape_tensor"]:
        bounds = engine.get_tensor_profile_shape(name, profile)
    elif recorded is not None:
        if not recorded:
            raise GpuError(
                f'The range of the shape tensor "{name}" cannot be read from an engine that may embed an '
                "older TensorRT. Build it with farm, which records the range."
            )
        return dict(recorded[profile][name])
    elif hasattr(engine, "get_tensor_profile_values"):
        # The bindings take these in the reverse of the order that they document.
        try:
            bounds = engine.get_tensor_profile_values(profile, name)
        except TypeError:
            bounds = engine.get_tensor_profile_values(name, profile)
    else:  # TensorRT 8.6
        bounds = engine.get_profile_shape_input(profile, name)
    return dict(zip(("min", "opt", "max"), map(tuple, bounds), strict=True))
