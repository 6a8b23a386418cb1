"""The user's data under `calibration` and `evaluate`, as a task is given it."""

from dataclasses import dataclass

from farm.graph.info import Source
from farm.records import Blob
from farm.util.hashing import hash_value


@dataclass(frozen=True)
class DataSet:
    """Private blobs in the order of their hashes, with `rows` in all. Their `names` are for messages."""

    files: tuple[Blob, ...]
    names: tuple[str, ...]
    rows: int

    @property
    def digest(self) -> str:
        return hash_value([file.sha256 for file in self.files])


@dataclass(frozen=True)
class Baseline:
    """The data under `evaluate`, and the fp32 graph whose outputs for it are right."""

    source: Source
    data: DataSet
