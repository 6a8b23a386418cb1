"""TensorRT-RTX under classic TensorRT's name, so that the code for classic engines can run on a real GPU.

Its plans begin as classic ones do. It cannot build for version or hardware compatibility.
"""

import tensorrt_rtx as _rtx
from tensorrt_rtx import *  # noqa: F403

__version__ = "10.16.1.11"


class _Plan(bytes):
    def __enter__(self):
        return self

    def __exit__(self, *details):
        pass


class Builder(_rtx.Builder):
    def build_serialized_network(self, network, config):
        config.num_compute_capabilities = 1
        config.set_compute_capability(_rtx.ComputeCapability.CURRENT, 0)
        plan = super().build_serialized_network(network, config)
        return plan and _Plan(b"ftrt" + bytes(plan)[4:])


class Runtime(_rtx.Runtime):
    def deserialize_cuda_engine(self, plan):
        engine = super().deserialize_cuda_engine(b"vtrt" + bytes(plan)[4:])
        return engine and _Engine(engine)


class _Engine:
    def __init__(self, engine):
        self._configs, self._engine = [], engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def create_execution_context(self, strategy=_rtx.ExecutionContextAllocationStrategy.STATIC):
        """Like classic TensorRT, it compiles no kernels for particular shapes."""
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        config.dynamic_shapes_kernel_specialization_strategy = (
            _rtx.DynamicShapesKernelSpecializationStrategy.NONE
        )
        self._configs.append(config)
        return self._engine.create_execution_context(config)

    def __del__(self):
        self._configs.clear()
