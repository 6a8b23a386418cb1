"""Calibration data: .npz files, read one at a time and cut into the samples that the graph is run on."""

from collections.abc import Iterator
from pathlib import Path

from farm.errors import BadInput
from farm.graph.accuracy.sample_files import Arrays, read_inputs
from farm.graph.info import GraphInfo, GraphTensor, names_batch

_ONE_IN, _MOST_HELD_OUT = 5, 32


def calibration_files(path: Path) -> list[Path]:
    """The file itself, or those in and below a folder. Archivers leave hidden files with this ending."""
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() == ".npz" and not file.is_dir()
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise BadInput(
            f"the calibration folder {path} has no .npz file.\n"
            "Write some with:  numpy.savez(file, **{name: array})"
        )
    return files


def samples_in(info: GraphInfo, path: Path) -> Iterator[Arrays]:
    """Each row of a file, or as many rows as the graph fixes. Without a batch axis, the whole file."""
    arrays, batched = read_inputs(info, path), _batched(info)
    for tensor in info.inputs:
        _require_sizes(path, tensor, arrays[tensor.name].shape, from_axis=int(tensor.name in batched))
    if not batched:
        yield arrays
        return
    rows = {name: len(arrays[name]) for name in batched}
    count, step = min(rows.values()), max(batched.values())
    if count != max(rows.values()):
        listed = ", ".join(f'{length} of "{name}"' for name, length in rows.items())
        raise BadInput(f"{path}: its arrays differ in their rows: {listed}.\nSave as many for each input.")
    if count < step:
        raise BadInput(f"{path}: has {count} rows, and the graph takes {step} at a time.\nSave more.")
    for start in range(0, count - step + 1, step):
        yield arrays | {name: arrays[name][start : start + step].copy() for name in batched}


def held_out(count: int) -> set[int]:
    """Which of so many samples are kept for judging: some from all over, since data is often sorted."""
    wanted = min(max(count // _ONE_IN, 1), _MOST_HELD_OUT)
    return {(2 * index + 1) * count // (2 * wanted) for index in range(wanted)}


def _batched(info: GraphInfo) -> dict[str, int]:
    """The inputs that lead with the batch, each with the rows that it takes at a time."""
    shapes = {tensor.name: tensor.shape for tensor in info.inputs if tensor.shape and not tensor.shape_tensor}
    named = [
        (axis, size) for shape in shapes.values() for axis, size in enumerate(shape) if names_batch(size)
    ]
    if not shapes or any(axis for axis, _ in named) or any(tensor.shape_tensor for tensor in info.inputs):
        return {}
    lead = named[0][1] if named else max(shapes.values(), key=len)[0]
    # Exporters name the one batch after each input, like `ids_dynamic_axes_1`.
    return {
        name: lead if isinstance(lead, int) else 1
        for name, shape in shapes.items()
        if shape[0] == lead or not (named or isinstance(lead, int) or isinstance(shape[0], int))
    }


def _require_sizes(path: Path, tensor: GraphTensor, shape: tuple[int, ...], from_axis: int) -> None:
    for axis, size in enumerate(tensor.shape or ()):
        if axis >= from_axis and isinstance(size, int) and size != shape[axis]:
            raise BadInput(
                f'{path}: "{tensor.name}" has shape {list(shape)}, and dimension {axis} of the input is '
                f"{size}.\nSave the arrays as the graph is given them."
            )
