"""Requests and answers as lines of JSON. Whatever else is printed goes to the request's log."""

import json
import os
import queue
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from farm.errors import EngineFault, GpuError
from farm.system.cuda import visible_gpus
from farm.system.tensorrt_version import MODULES, cuda_major, load_lean_runtime, loaded_version

_POLYGRAPHY = "0.53"


def main(arguments: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if arguments[0] == "gpus":
        print(json.dumps([asdict(gpu) for gpu in visible_gpus()]), file=answers)
    elif arguments[0] == "describe":
        print(json.dumps(_describe(arguments[1])), file=answers)
    else:
        requests: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(requests,), daemon=True).start()
        while True:
            print(json.dumps(_answer(json.loads(requests.get()))), file=answers)


def _listen(requests: "queue.SimpleQueue[str]") -> None:
    """The input closes when the parent ends, however it ends: then stop, even inside a build."""
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)


def _describe(runtime: str) -> dict[str, Any] | None:
    if find_spec(MODULES[runtime]) is None:
        return None
    for needed in ("polygraphy", "numpy"):
        if find_spec(needed) is None:
            sys.exit(f"it has {runtime} but not {needed}")
    from polygraphy import __version__ as polygraphy

    if not polygraphy.startswith(f"{_POLYGRAPHY}."):
        sys.exit(
            f"it has Polygraphy {polygraphy}, and farm needs {_POLYGRAPHY}.x "
            f'(pip install "polygraphy=={_POLYGRAPHY}.*")'
        )
    lean = runtime == "tensorrt" and load_lean_runtime()
    return {"version": loaded_version(runtime), "cuda": cuda_major(runtime), "lean": lean}


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    with open(request["log"], "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        _require_as_planned(request)
        if request["op"] == "convert":
            from farm.builder.child.convert import convert

            return {"result": convert(request)}
        if request["op"] == "merge_timings":
            from farm.builder.child.convert import merge_timings

            return {"result": merge_timings(request)}
        if request["op"] == "time":
            from farm.builder.child.time_engines import time_engines

            return {"result": time_engines(request)}
        from farm.builder.child.run_engine import run_engine

        return {"result": run_engine(request)}
    except EngineFault as error:
        return {"error": str(error), "engine_fault": True}
    except GpuError as error:
        return {"error": str(error)}
    except (Exception, SystemExit) as error:
        # A RuntimeError is in TensorRT's or our own words; anything else wants a traceback.
        if type(error) is not RuntimeError:
            with suppress(OSError):
                traceback.print_exc()
        return {"error": str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"}
    finally:
        with suppress(OSError):  # on a full disk the answer must still get out
            sys.stdout.flush()


def _require_as_planned(request: dict[str, Any]) -> None:
    """An engine is labelled with the plan's toolchain and GPU, so they have to be the real ones."""
    version = loaded_version(request["runtime"])
    if version != request["version"]:
        raise RuntimeError(f"The toolchain changed from {request['version']} to {version} during the run.")
    if planned := request["gpu"]:
        real = [(gpu.uuid, gpu.cc) for gpu in visible_gpus()[:1]]
        if real != [(planned["uuid"], planned["cc"])]:
            raise RuntimeError(
                f"The builder was meant to have {planned['name']}, but sees {real or 'no GPU'}."
            )
