"""TensorRT's tensors and types as plain values. Standard library only, for the builder process."""

from typing import Any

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


def describe_engine(trt: Any, engine: Any) -> dict[str, Any]:
    """A loaded engine's `inputs`, `outputs` and `profiles`, in the form that an entry has them."""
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
        {tensor["name"]: _range(engine, tensor, index) for tensor in inputs}
        for index in range(engine.num_optimization_profiles)
    ]
    return {"inputs": inputs, "outputs": outputs, "profiles": profiles}


def _range(engine: Any, tensor: dict[str, Any], profile: int) -> dict[str, tuple[int, ...]]:
    if not tensor["shape_tensor"]:
        bounds = engine.get_tensor_profile_shape(tensor["name"], profile)
    else:
        try:
            bounds = engine.get_tensor_profile_values(profile, tensor["name"])
        except TypeError:  # the documented order, which the bindings so far have reversed
            bounds = engine.get_tensor_profile_values(tensor["name"], profile)
    return dict(zip(("min", "opt", "max"), map(tuple, bounds), strict=True))
