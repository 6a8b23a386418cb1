"""Whether the farm quantises a model, and what it does to a graph that is quantised already."""

from dataclasses import dataclass

from farm.config.models import ModelConfig
from farm.errors import BadInput
from farm.graph.info import GraphInfo
from farm.planner.data_set import DataSet
from farm.util.hashing import hash_value

# Raise this whenever the same graph and data could get other layers or ranges: it is in keys.
QUANTISATION_VERSION = 2
CALIBRATED = ("int8", "fp8")


@dataclass(frozen=True)
class Calibration:
    """The data that a graph is quantised with, and the user's tolerance for the result, if any."""

    data: DataSet
    atol: float | None = None
    rtol: float | None = None

    @property
    def digest(self) -> str:
        return hash_value(
            [[file.sha256 for file in self.data.files], self.atol, self.rtol, QUANTISATION_VERSION]
        )


def can_calibrate(info: GraphInfo, precision: str) -> bool:
    return precision in CALIBRATED and info.precision == "fp32"


def converts_floats_to_fp16(
    config: ModelConfig, info: GraphInfo, *, calibrate: bool, strongly_typed: bool
) -> bool:
    """Whether what a quantised engine computes in floats is converted to fp16."""
    asked = config.float_precision
    if asked and asked != info.float_precision and (info.float_precision != "fp32" or not strongly_typed):
        cause = f"its graph has them in {info.float_precision}" if strongly_typed else "it is weakly typed"
        raise BadInput(
            f"{config.subject} asks for its floats in {asked}, but {cause}.\nRemove float_precision."
        )
    wanted = asked or ("fp16" if calibrate else None)
    return wanted == "fp16" and strongly_typed and info.float_precision == "fp32"
