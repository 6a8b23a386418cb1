import importlib.util

import pytest

from tests.support.toolchains import tool


@pytest.fixture(scope="session")
def schema():
    """Triton's model_config. The generated module alone: the package around it needs gRPC."""
    path = tool("triton") / "tritonclient" / "grpc" / "model_config_pb2.py"
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
