"""The fp32 graph's outputs for the data under `evaluate`, which every precision is measured against."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from farm.errors import BadInput
from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.cases import Case, write_cases
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.data_files import Batch, DataFile, batch_inputs
from farm.graph.info import GraphInfo, names_batch
from farm.records import Profile

# A file of the baseline is read whole.
_FILE_BYTES = 128 << 20


def write_baseline(
    cpu: CpuGraph, info: GraphInfo, profiles: Sequence[Profile], data: Iterable[DataFile], folder: Path
) -> Iterator[Path]:
    """Files of cases, each a batch of the size that its profile is built for."""
    cases: list[Case] = []
    independent, size, number = None, 0, 0
    for file in data:
        index, (least, best, most) = file.profile_for(profiles)
        independent = has_batch(cpu, info, file) if independent is None else independent
        for batch in file.batches(least, best if independent else most, extras=True):
            if size >= _FILE_BYTES:
                write_cases(path := folder / f"baseline-{number}.npz", cases)
                cases, size, number = [], 0, number + 1
                yield path
            outputs = outputs_for(cpu, batch)
            case = Case(batch.place, index, batch.inputs, outputs, extras=batch.extras)
            cases.append(
                replace(case, rows=batch.rows, is_filled_up=batch.rows < least) if independent else case
            )
            size += sum(
                array.nbytes for each in (batch.inputs, batch.extras, outputs) for array in each.values()
            )
    write_cases(path := folder / f"baseline-{number}.npz", cases)
    yield path


def outputs_for(cpu: CpuGraph, batch: Batch) -> Arrays:
    try:
        return require_numbers(cpu.run(batch.inputs), batch)
    except CannotRun as reason:
        raise BadInput(f"{batch.place}: the graph does not run on the CPU: {reason}.") from reason


def require_numbers(outputs: Arrays, batch: Batch) -> Arrays:
    for name, array in outputs.items():
        if (wrong := np.isnan(array)).any():
            by_row = array.shape[:1] == (batch.rows,) and batch.rows > 1
            row = f", first for row {batch.start + int(np.argwhere(wrong)[0, 0])}" if by_row else ""
            raise BadInput(
                f'{batch.place}: the graph gives NaN in "{name}"{row}.\nMend or remove that sample.'
            )
    return outputs


def has_batch(cpu: CpuGraph, info: GraphInfo, file: DataFile) -> bool:
    """Whether the rows of a file are samples of their own, unlike the points of a cloud."""
    batched = batch_inputs(info)
    leading = [tensor.shape[0] for tensor in info.inputs if tensor.shape and tensor.name in batched]
    if all(isinstance(size, int) or names_batch(size) for size in leading):
        return True
    if not file.batched:
        return False
    several = next(file.batches(1, 4)).inputs
    try:
        together, alone = cpu.run(several), cpu.run(several | {name: several[name][-1:] for name in batched})
    except CannotRun:
        return False

    def ends_with(name: str) -> bool:
        whole, last = np.atleast_1d(together[name]), np.atleast_1d(alone[name]).astype(float)
        end = whole[len(whole) - len(last) :].astype(float)
        scale = np.abs(last[np.isfinite(last)]).max(initial=0)
        return end.shape == last.shape and np.allclose(end, last, rtol=0, atol=1e-3 * scale, equal_nan=True)

    return all(map(ends_with, together))
