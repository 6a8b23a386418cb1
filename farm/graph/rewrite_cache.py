"""The graph that TensorRT is given: rewritten once on each machine, then found in its cache."""

import os
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from farm.errors import FarmError, Transient
from farm.graph.info import REWRITE_VERSION, Rewrites
from farm.records import Analysis
from farm.util.extras import require
from farm.util.files import TEMPORARY_PREFIX, cache_root, locked_draft
from farm.util.hashing import fingerprint, hash_file, hash_value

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


def as_analysed(
    path: Path, source_sha256: str, rewrites: Rewrites, analysis: Analysis | None, ranges: Path | None
) -> Path:
    """The graph that an analysis chose. Without one, every fixed rule applies."""
    measured = bool(analysis and analysis.rules_lifted)
    kept = analysis.kept_fp32 if analysis else ()
    return rewritten(path, source_sha256, replace(rewrites, measured=measured), kept, ranges)


def _fingerprints(files: list[Path]) -> list[list[int] | None]:
    return [fingerprint(file) if file.exists() else None for file in files]


def _make_once(
    path: Path, rewrites: Rewrites, kept_fp32: Collection[str], ranges: Path | None, result: Path
) -> None:
    require("build", "onnx", "onnx_ir")
    from farm.graph.inspect import read_summary
    from farm.graph.passes.pipeline import rewrite

    before = _fingerprints([path])
    data = [path.parent / name for name in read_summary(path, str(path)).info.data_files]
    before += _fingerprints(data)
    folder = result.parent
    with locked_draft(folder.with_suffix(".lock"), folder.with_name(TEMPORARY_PREFIX + folder.name)) as draft:
        if result.is_file():
            return
        rewrite(path, rewrites, kept_fp32, ranges, draft / _GRAPH_FILE)
        # New weights must not be cached under the old hash: they would go into every later build of it.
        if _fingerprints([path, *data]) != before:
            raise Transient(f"{path} changed while it was being rewritten.")
        shutil.rmtree(folder, ignore_errors=True)
        os.replace(draft, folder)
