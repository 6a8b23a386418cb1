"""The samples under `verify`, and the outputs that the user expects for them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from farm.errors import BadInput
from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.data_files import DataFile, batch_inputs
from farm.graph.info import GraphInfo, GraphTensor
from farm.records import Profile
from farm.util.text import suggest


def read_samples(
    info: GraphInfo, profiles: Sequence[Profile], inputs: Path | None, outputs: Path | None = None
) -> list[Case]:
    """One case, or one for each batch if they have more rows than a profile takes."""
    if inputs is None:
        return []
    file = DataFile(info, inputs)
    _refuse_unknown(file, (*info.inputs, *info.outputs))
    count, (profile, (least, _, most)) = file.count(), file.profile_for(profiles)
    expected, cases = _expected(info, file, outputs if outputs != inputs else None, bool(outputs)), []
    for batch in file.batches(least, most):
        part = expected
        if expected and file.batched and not least <= count <= most:
            if odd := next((name for name, array in expected.items() if array.shape[:1] != (count,)), None):
                raise BadInput(
                    f'{file.shown}: its {count} rows are run {most} at a time, and output "{odd}" has no '
                    "row for each.\nSave one batch, or leave the outputs out."
                )
            rows = batch.start + np.arange(max(batch.rows, least)) % batch.rows
            part = {name: array[rows] for name, array in expected.items()}
        cases.append(Case("samples", profile, batch.inputs, part, rows=batch.rows))
    return cases


def _expected(info: GraphInfo, inputs: DataFile, path: Path | None, promised: bool) -> Arrays | None:
    outputs = DataFile(info, path) if path else inputs
    if path:
        _refuse_unknown(outputs, info.outputs)
    elif not promised and inputs.shapes.keys() <= {tensor.name for tensor in info.inputs}:
        return None
    expected = {}
    for tensor in info.outputs:
        # An output that is also an input is expected to come back as it went in.
        file = inputs if tensor.name not in outputs.shapes and tensor.name in inputs.shapes else outputs
        file.require(tensor, "output", info.outputs, from_axis=int(bool(batch_inputs(info))))
        expected[tensor.name] = file.numbers(tensor, file.read(tensor.name))
    return expected


def _refuse_unknown(file: DataFile, tensors: Sequence[GraphTensor]) -> None:
    known = {tensor.name for tensor in tensors}
    for name in sorted(file.shapes.keys() - known):
        raise BadInput(
            f'{file.shown}: array "{name}" is not a name that belongs here.\n{suggest(name, known)}'
        )
