"""Causes in logs of classic TensorRT, as its users report them."""

from farm.builder.log_parser import cause_in


def test_a_missing_library_of_tensorrts_own_plugins_names_its_package():
    log = (
        "[E] In node -1 with name:  and operator:  (parseFromFile): INTERNAL_ERROR: "
        "Unable to open library: libnvinfer_vc_plugin.so.10\n[!] Could not parse ONNX correctly\n"
    )
    assert cause_in(log).endswith("apt install libnvinfer-vc-plugin10")
