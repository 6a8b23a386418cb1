"""The graph that TensorRT is given: rewritten once on each machine, then found in its cache."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path

from farm.errors import FarmError, Transient
from farm.graph.info import REWRITE_VERSION, Rewrites
from farm.graph.inspect import read_summary
from farm.util.extras import require
from farm.util.files import TEMPORARY_PREFIX, cache_root
from farm.util.hashing import fingerprint, hash_value

_GRAPH_FILE = "model.onnx"


def rewritten(path: Path, source_sha256: str, rewrites: Rewrites) -> Path:
    """The graph at `path` after `rewrites`, with any external data beside it."""
    if rewrites == Rewrites():
        return path
    key = hash_value({"source": source_sha256, "rewrites": asdict(rewrites), "version": REWRITE_VERSION})
    result = cache_root() / "rewrites" / key / _GRAPH_FILE
    if not result.is_file():
        try:
            _make_once(path, rewrites, result)
        except OSError as error:
            raise FarmError(
                f"{path}: cannot be rewritten into {result.parent.parent}: {error}. "
                "FARM_CACHE chooses that folder."
            ) from error
    return result


def _fingerprints(files: list[Path]) -> list[list[int] | None]:
    return [fingerprint(file) if file.exists() else None for file in files]


def _make_once(path: Path, rewrites: Rewrites, result: Path) -> None:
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
            _rewrite(path, rewrites, draft / _GRAPH_FILE)
            # Other weights under this source's hash would go into every later build of it.
            if _fingerprints([path, *data]) != before:
                raise Transient(f"{path} changed while it was being rewritten.")
            os.replace(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _rewrite(path: Path, rewrites: Rewrites, destination: Path) -> None:
    require("build", "onnx", "onnx_ir")
    from farm.graph import lazy_weights, walk
    from farm.graph.passes import mixed_precision, truncate

    try:
        model, weights = lazy_weights.load(path)
        for declared in walk.all_tensor_types(model):
            for dimension in declared.shape.dim:
                if dimension.dim_param in rewrites.unname_dims:
                    dimension.ClearField("dim_param")
        if rewrites.truncate:
            model = truncate.truncate(model)
        if rewrites.precision:
            model = mixed_precision.to_half(model, weights, rewrites.precision, rewrites.keep_fp32)
        weights.save(model, destination)
    except (FarmError, OSError):
        raise
    except Exception as error:  # ONNX's libraries have no common type for a malformed graph.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        line = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise FarmError(f"{path}: cannot be rewritten: {line}") from error
