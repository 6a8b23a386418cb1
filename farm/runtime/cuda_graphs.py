"""CUDA graphs of the calls that keep coming with the same sizes and addresses.

RTX can capture graphs itself, but 1.4 then replays some after the shapes have changed, and gives
wrong answers with no error. So its setting stays off.
"""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from farm.errors import GpuError
from farm.runtime.context import ExecutionContext, Sizes
from farm.runtime.cuda import api, call
from farm.runtime.program import last_errors

log = logging.getLogger(__name__)

MAX_GRAPHS = 4  # each keeps a context, which costs device memory
CAPTURE_AT_CALL = 3
_MAX_COUNTED = 1024
# A graph is replaced only after this many calls without it, or many shapes would cause constant capture.
_IDLE_CALLS = 1000


@dataclass
class _CudaGraph:
    executable: Any
    context: ExecutionContext  # its own: a context must not change once it is captured
    used: int


def _key(sizes: Sizes, addresses: Mapping[str, int]) -> Hashable:
    return (sizes, *addresses.values())


class CudaGraphs:
    """A small cache of CUDA graphs, one for each call that an engine keeps getting."""

    def __init__(self, stream: int, *, enabled: bool) -> None:
        self._stream = stream
        self._enabled = enabled
        self._graphs: dict[Hashable, _CudaGraph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._calls = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def launch(self, sizes: Sizes, addresses: Mapping[str, int]) -> bool:
        """Run the call, if it has a graph."""
        self._calls += 1
        graph = self._graphs.get(_key(sizes, addresses))
        if graph is None:
            return False
        graph.used = self._calls
        call("cuGraphLaunch", graph.executable, self._stream)
        return True

    def should_capture(self, sizes: Sizes, addresses: Mapping[str, int]) -> bool:
        """Count a call that ran without a graph, and tell whether it should now be captured."""
        if len(self._seen) >= _MAX_COUNTED:
            self._seen.clear()
        key = _key(sizes, addresses)
        self._seen[key] += 1
        if not self._enabled or self._seen[key] < CAPTURE_AT_CALL:
            return False
        return len(self) < MAX_GRAPHS or self._calls - self._graphs[self._oldest()].used >= _IDLE_CALLS

    def adopt(self, context: ExecutionContext, sizes: Sizes, addresses: Mapping[str, int]) -> None:
        """Take `context` over, and capture the call that it has just run."""
        if len(self) >= MAX_GRAPHS:
            self._drop(self._oldest())
        try:
            executable = self._capture(context, sizes, addresses)
        except GpuError as error:
            log.info("The engine runs without CUDA graphs: %s (%s)", error, last_errors())
            self._enabled = False
            api().cuStreamSynchronize(self._stream)
            context.close()
        else:
            self._graphs[_key(sizes, addresses)] = _CudaGraph(executable, context, self._calls)

    def clear(self) -> None:
        for key in list(self._graphs):
            self._drop(key)
        self._seen.clear()

    def _capture(self, context: ExecutionContext, sizes: Sizes, addresses: Mapping[str, int]) -> Any:
        call("cuStreamBeginCapture", self._stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        with ExitStack() as cleanup:
            try:
                context.enqueue(sizes, addresses)
            finally:
                recorded = call("cuStreamEndCapture", self._stream)
                cleanup.callback(api().cuGraphDestroy, recorded)
            return call("cuGraphInstantiate", recorded, 0)

    def _oldest(self) -> Hashable:
        return min(self._graphs, key=lambda key: self._graphs[key].used)

    def _drop(self, key: Hashable) -> None:
        graph = self._graphs.pop(key)
        api().cuStreamSynchronize(self._stream)
        api().cuGraphExecDestroy(graph.executable)
        graph.context.close()
