"""The graph that TensorRT is given: rewritten once on each machine, then found in its cache."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from farm.errors import FarmError, Transient
from farm.graph.info import REWRITE_VERSION, Rewrites
from farm.graph.inspect import read_summary
from farm.util.extras import require
from farm.util.files import TEMPORARY_PREFIX, cache_root
from farm.util.hashing import fingerprint, hash_file, hash_value

if TYPE_CHECKING:
    from onnx import ModelProto

    from farm.graph.lazy_weights import Weights

_GRAPH_FILE = "model.onnx"


def rewritten(
    path: Path,
    source_sha256: str,
    rewrites: Rewrites,
    kept_fp32: Collection[str] = (),
    ranges: Path | None = None,
) -> Path:
    """The graph at `path` after `rewrites`, with any external data beside it.

    `kept_fp32` has the nodes that an analysis of the same graph and rewrites keeps out of fp16, and
    `ranges` is the file that it wrote for a graph that the farm quantises.
    """
    if rewrites == Rewrites():
        return path
    request = {"source": source_sha256, "rewrites": asdict(rewrites), "version": REWRITE_VERSION}
    assert bool(ranges) == rewrites.calibrate
    request |= {"ranges": hash_file(ranges)} if ranges else {}
    key = hash_value(request | {"kept": sorted(kept_fp32)} if kept_fp32 else request)
    result = cache_root() / "rewrites" / key / _GRAPH_FILE
    if not result.is_file():
        try:
            _make_once(path, rewrites, kept_fp32, ranges, result)
        except OSError as error:
            raise FarmError(
                f"{path}: cannot be rewritten into {result.parent.parent}: {error}. "
                "FARM_CACHE chooses that folder."
            ) from error
    return result


def _fingerprints(files: list[Path]) -> list[list[int] | None]:
    return [fingerprint(file) if file.exists() else None for file in files]


def _make_once(
    path: Path, rewrites: Rewrites, kept_fp32: Collection[str], ranges: Path | None, result: Path
) -> None:
    from filelock import FileLock

    before = _fingerprints([path])
    data = [path.parent / name for name in read_summary(path, str(path)).info.data_files]
    before += _fingerprints(data)
    folder = result.parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if result.is_file():
            return
        # The name is the lock holder's alone, so what a killed process left there is cleared here.
        draft = folder.with_name(TEMPORARY_PREFIX + folder.name)
        for leftover in (draft, folder):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        try:
            _rewrite(path, rewrites, kept_fp32, ranges, draft / _GRAPH_FILE)
            # Other weights under this source's hash would go into every later build of it.
            if _fingerprints([path, *data]) != before:
                raise Transient(f"{path} changed while it was being rewritten.")
            os.replace(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _rewrite(
    path: Path, rewrites: Rewrites, kept_fp32: Collection[str], ranges: Path | None, destination: Path
) -> None:
    require("build", "onnx", "onnx_ir")
    from farm.graph import lazy_weights

    with rewrite_errors(path):
        model, weights = lazy_weights.load(path)
        model = apply_precision(prepare(model, weights, rewrites), weights, rewrites, kept_fp32, ranges)
        weights.save(model, destination)


def prepare(model: "ModelProto", weights: "Weights", rewrites: Rewrites) -> "ModelProto":
    """The passes that leave a graph's results as they are. They may use `model` up."""
    from farm.graph import walk
    from farm.graph.passes import open_batch, repairs, truncate

    if rewrites.open_batch:
        open_batch.open_batch(model, rewrites.open_batch)
    if rewrites.repairs:
        model = repairs.repair(model, weights, rewrites.repairs)
    for declared in walk.all_tensor_types(model):
        for dimension in declared.shape.dim:
            if dimension.dim_param in rewrites.unname_dims:
                dimension.ClearField("dim_param")
    if rewrites.truncate:
        model = truncate.truncate(model)
    return model


def apply_precision(
    model: "ModelProto",
    weights: "Weights",
    rewrites: Rewrites,
    kept_fp32: Collection[str],
    ranges: Path | None = None,
) -> "ModelProto":
    """The passes that round. They leave `model` as it is: an analysis tries them again and again."""
    from farm.graph.passes import io_precision, mixed_precision, quantise

    if rewrites.quantised:
        quantiser = quantise.Quantiser(model, weights, rewrites)
        model = quantiser.rewrite(quantise.read_ranges(ranges)[1] if ranges else {}, kept_fp32)
    elif rewrites.precision:
        model = mixed_precision.to_half(
            model, weights, rewrites.precision, rewrites.keep_fp32, kept_fp32, rewrites.half_norms
        )
    if rewrites.io_types:
        model = io_precision.set_io_types(model, dict(rewrites.io_types))
    return model


@contextmanager
def rewrite_errors(path: Path) -> Iterator[None]:
    """Turn what ONNX's libraries raise for a malformed graph, which has no common type, into a FarmError."""
    try:
        yield
    except (FarmError, OSError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        line = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise FarmError(f"{path}: cannot be rewritten: {line}") from error
