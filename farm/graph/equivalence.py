"""Confirming on the CPU that a repaired or opened graph computes what its source does."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from farm.errors import FarmError
from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.consistent_shapes import consistent_shapes
from farm.graph.info import SQUEEZE_REPAIR, Rewrites, Source
from farm.graph.read_structure import read_structure
from farm.graph.rewrite_cache import rewritten
from farm.graph.scope import RANDOM_OPERATORS, Array
from farm.graph.trial import GraphTrial
from farm.graph.walk import all_nodes
from farm.records import Profile
from farm.util.hashing import hash_value

# The inputs of each block, and the source graph's outputs for them.
_Blocks = tuple[list[Arrays], list[Arrays]]
_Shapes = dict[str, tuple[int, ...]]

_BLOCKS = 3
_SMALL = 4
# A file beside the rewritten graph. Rename it with a stricter rule, so that graphs are confirmed again.
_MARK = "confirmed-2"
_EXPORT_AGAIN = "Export the model with a dynamic batch axis, or leave axis 0 as the graph has it."
_ONE_RANK = (
    "The graph squeezes a dynamic axis where that is 1, and then computes something else. "
    "Fix that size at 1, or start its range at 2."
)


def confirm_rewrites(path: Path, source: Source, rewrites: Rewrites, profile: Profile) -> str | None:
    """Raise if a rewrite that should be exact changes the outputs. Returns why it could not be confirmed."""
    exact = Rewrites(
        open_batch=rewrites.open_batch,
        repairs=rewrites.repairs,
        fix_dims=rewrites.fix_dims,
        faster_forms=rewrites.faster_forms,
        activations_apart=rewrites.activations_apart,
        keep_fp32=rewrites.keep_fp32 if rewrites.faster_forms else (),
    )
    changed = rewritten(path, source.sha256, exact)
    corners = _sizes_of_one(profile) if SQUEEZE_REPAIR in exact.repairs else []
    mark = changed.with_name(f"{_MARK}-{hash_value(corners)[:16]}" if corners else _MARK)
    if mark.exists():
        return None
    opened = " and ".join(f'"{name}"' for name in exact.open_batch)
    other = "the faster forms" if exact.faster_forms else f"the repair {' and '.join(exact.repairs)}"
    what = f"axis 0 of {opened} open" if opened else other
    batched = _batched(profile, exact.open_batch)
    advice = f"\n{_EXPORT_AGAIN}" if opened else f"\n{_ONE_RANK}" if corners else ""
    try:
        runs = _run_source(path, source, profile, batched, corners)
    except CannotRun as reason:
        if opened:
            raise _unproven(what, str(reason)) from None
        return f"{what} could not be confirmed on the CPU: {reason}."
    try:
        trial = GraphTrial(changed, source)
        results = [
            trial.run(blocks[0] | {name: np.concatenate([each[name] for each in blocks]) for name in batched})
            for blocks, _ in runs
        ]
    except CannotRun as reason:
        raise FarmError(f"The graph does not run with {what}: {reason}.{advice}") from None
    per_row = _computed_from(path, batched) if opened else set()
    outputs = [
        (name, values, [each[name] for each in expected])
        for got, (_, expected) in zip(results, runs, strict=True)
        for name, values in got.items()
    ]
    for name, values, expected in outputs:
        if not _agrees(values, expected, per_row=name in per_row):
            raise FarmError(
                f'With {what}, output "{name}" differs from the source graph\'s on the CPU.{advice}'
            )
    if opened and all(_is_constant(expected) for _, _, expected in outputs):
        raise _unproven(what, "made-up inputs all give the same outputs")
    mark.touch()
    return None


def _unproven(what: str, reason: str) -> FarmError:
    return FarmError(f"No CPU run can show that it works with {what}: {reason}.\n{_EXPORT_AGAIN}")


def _batched(profile: Profile, opened: Sequence[str]) -> dict[str, str]:
    """The inputs that grow with the batch, each with the opened input whose range it shares."""
    leading = {name: (sizes.min[:1], sizes.opt[:1], sizes.max[:1]) for name, sizes in profile.items()}
    varying = [name for name in opened if leading[name][0] != leading[name][2]]
    followers = {name: other for other in varying for name in profile if leading[name] == leading[other]}
    return followers | {name: name for name in opened}


def _sizes_of_one(profile: Profile) -> list[_Shapes]:
    """Small shapes with each dynamic size at 1 in turn, where a Squeeze without axes drops it too."""

    def with_one(chosen: tuple[int, int, int]) -> _Shapes:
        return consistent_shapes(profile, lambda *sizes: 1 if sizes == chosen else _SMALL)

    ranges = {sizes for each in profile.values() for sizes in zip(each.min, each.opt, each.max, strict=True)}
    return [with_one(sizes) for sizes in sorted(ranges) if sizes[0] <= 1 < sizes[2]]


def _run_source(
    path: Path, source: Source, profile: Profile, batched: dict[str, str], corners: Sequence[_Shapes]
) -> list[_Blocks]:
    """Several blocks of the graph's own batch size, small if it takes that, with its switches each way.

    It also runs at those of the `corners` that it takes.
    """
    if any(node.op_type.startswith(RANDOM_OPERATORS) for node in all_nodes(read_structure(path))):
        raise CannotRun("the graph draws random numbers")
    trial = GraphTrial(path, source)
    fixed = {tensor.name: tensor.shape[0] for tensor in source.info.inputs if tensor.shape}

    def run(shapes: _Shapes) -> list[_Blocks]:
        shapes |= {name: (int(fixed[opened] or 0), *shapes[name][1:]) for name, opened in batched.items()}
        drawn = [trial.inputs(shapes, seed) for seed in range(_BLOCKS if batched else 1)]
        blocks = [drawn[0] | {name: each[name] for name in batched} for each in drawn]
        runs = [(blocks, [trial.run(block) for block in blocks])]
        switches = {n: np.asarray(~a) for n, a in drawn[0].items() if a.dtype == bool and a.size == 1}
        if switches:
            blocks = [block | switches for block in blocks]
            with suppress(CannotRun):
                runs.append((blocks, [trial.run(block) for block in blocks]))
        return runs

    try:
        found = run(consistent_shapes(profile, lambda least, best, most: _SMALL))
    except CannotRun:
        found = run({name: sizes.opt for name, sizes in profile.items()})
    for shapes in corners:
        with suppress(CannotRun):
            found += run(shapes)
    return found


def _computed_from(path: Path, inputs: Iterable[str]) -> set[str]:
    """The tensors that the values of these inputs may reach. A subgraph may read any of them."""
    reached = set(inputs)
    for node in read_structure(path).graph.node:
        reads = not reached.isdisjoint(node.input) or any(each.HasField("g") for each in node.attribute)
        if reads and node.op_type not in ("Shape", "Size"):
            reached.update(filter(None, node.output))
    return reached


def _is_constant(blocks: list[Array]) -> bool:
    return all(_close(block, blocks[0]) for block in blocks)


def _agrees(got: Array, blocks: list[Array], *, per_row: bool) -> bool:
    """Whether `got` is the blocks side by side along some axis or, unless `per_row`, their common value."""
    if any(block.shape != blocks[0].shape for block in blocks):
        return False
    # A Squeeze without axes drops a batch of 1.
    joined = [np.stack(blocks), *(np.concatenate(blocks, axis) for axis in range(blocks[0].ndim))]
    return any(_close(got, each) for each in joined) or (not per_row and _is_constant([got, *blocks]))


def _close(got: Array, expected: Array) -> bool:
    got, expected = got.squeeze(), expected.squeeze()
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if "float" not in got.dtype.name:
        return np.array_equal(got, expected)
    # Another batch size may sum in another order. `floor` is for channels that are near 0 by chance.
    share, floor = 1e-3, 1e-5
    got, expected = got.astype(float), expected.astype(float)
    sizes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    # Each channel, along any axis, has its own scale: boxes must not set that of the scores beside them.
    scale = largest = sizes.max(initial=0)
    for axis in range(sizes.ndim):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        scale = np.minimum(scale, sizes.max(others, keepdims=True, initial=0))
    tolerance = np.maximum(share * scale, floor * largest)
    return bool(np.isclose(got, expected, rtol=0, atol=tolerance, equal_nan=True).all())
