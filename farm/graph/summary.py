"""All that a graph file says by itself, as a value that can be kept without onnx."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from farm.errors import BadInput
from farm.graph.info import GraphInfo
from farm.util.files import misplaced
from farm.util.text import nearest


@dataclass(frozen=True)
class GraphSummary:
    """What is cached of a graph file: its description, and the least size of each external data file."""

    info: GraphInfo
    data_lengths: dict[str, int]


@contextmanager
def reading_graph(path: Path, shown: str) -> Iterator[None]:
    """Refuse a path that is no regular file, and explain a failure to read it."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = min(path.glob("*.onnx"), default=path / "model.onnx").name
            raise BadInput(f"{shown}: is a folder.\nName the ONNX file in it, like {Path(shown) / inside}")
        if not stat.S_ISREG(mode):
            raise BadInput(f"{shown}: is not a regular file.\nSave the graph to a file, and name that.")
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        match = nearest(path.name, {other.name for other in path.parent.glob("*.onnx")} - {path.name})
        advice = f'Did you mean "{match}"?' if match else "Correct the path, or export the model there."
        advice = misplaced(path) or advice
        raise BadInput(f"{shown}: the file does not exist.\n{advice}") from error
    except OSError as error:
        raise BadInput(f"{shown}: cannot be read: {error.strerror}.") from error
