"""What is known of a graph without its weights, and what is to be changed in it. Plain values."""

from dataclasses import dataclass, field

Dimension = int | str | None
NORMS = frozenset(("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization"))
COSTLY_ACTIVATIONS = frozenset(("Erf", "Gelu", "Sigmoid", "Swish", "Tanh"))
# The conditions under which some obstacles apply.
STAYS_IN_FP32, SIZE_OF_ONE = "the graph stays in fp32", "a dynamic size can be 1"
SQUEEZE_REPAIR = "name_squeeze_axes"


def names_batch(dimension: Dimension) -> bool:
    return "batch" in str(dimension).lower()


@dataclass(frozen=True)
class GraphTensor:
    """An input or output, with NumPy's name for its type.

    A dimension is a size, the name that the graph gives it, or None if it has neither. `shape` is
    None if even the rank is unknown. TensorRT reads the values of a shape tensor while it plans.
    `numbered` are the axes whose size the graph gives as a name, like "512": TensorRT takes them as dynamic.
    """

    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None
    shape_tensor: bool = False
    numbered: tuple[int, ...] = ()


@dataclass(frozen=True)
class Obstacle:
    """The nodes of one operator that TensorRT refuses for one cause.

    `runtimes` has each runtime that refuses them, with the release that no longer does, or "" for none.
    `repair` is the pass that removes the obstacle, if there is one. One with `when` applies only to some
    builds. One that `stops` is sure to fail in TensorRT-RTX, so that no build is tried there.
    """

    operator: str
    nodes: tuple[str, ...]
    cause: str
    runtimes: dict[str, str] = field(hash=False)
    repair: str | None = None
    when: str | None = None
    stops: bool = False


@dataclass(frozen=True)
class GraphInfo:
    """What a graph says of itself. `inputs` leaves out weights that old exports list as inputs.

    `float_precision` is fp32, fp16 or bf16: what most floating-point weights are. `quantised` holds
    those of fp8, fp4 and int8 that the graph quantises to. `doubles` names tensors of that type,
    inputs and outputs first. `data_files` are the external data, relative to the graph's folder.
    `weights` is int4 if the graph stores them so and computes in floats.
    `operators` are the types of its nodes.
    """

    inputs: tuple[GraphTensor, ...]
    outputs: tuple[GraphTensor, ...]
    float_precision: str = "fp32"
    quantised: tuple[str, ...] = ()
    doubles: tuple[str, ...] = ()
    data_files: tuple[str, ...] = ()
    opset: int = 0
    weights: str | None = None
    metadata: dict[str, str] = field(default_factory=dict, hash=False)
    obstacles: tuple[Obstacle, ...] = ()
    operators: tuple[str, ...] = ()

    @property
    def precision(self) -> str:
        """The precision of an engine built from the graph as it is."""
        return next((kind for kind in ("fp4", "fp8", "int8") if kind in self.quantised), self.float_precision)


@dataclass(frozen=True)
class GraphSummary:
    """What is cached of a graph file: its description, and the least size of each external data file."""

    info: GraphInfo
    data_lengths: dict[str, int]


@dataclass(frozen=True)
class SourceFile:
    """A graph's file or one of its external data. `name` is relative to the graph's folder."""

    name: str
    sha256: str
    size: int


@dataclass(frozen=True)
class Source:
    """A graph pinned to its bytes. `files` starts with the graph; its external data follow.

    `address` is an `hf://` or `s3://` address or an absolute path, and `revision` a hub commit.
    `sha256` is the graph file's hash, or with external data a hash of all the files' hashes.
    """

    address: str
    revision: str | None
    sha256: str
    files: tuple[SourceFile, ...]
    info: GraphInfo

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_local(self) -> bool:
        return not self.address.startswith(("hf://", "s3://"))


# Raise this whenever the same rewrites of the same graph would give other bytes: it is in build keys.
REWRITE_VERSION = 1


@dataclass(frozen=True)
class Rewrites:
    """Changes to a graph before TensorRT sees it. The default changes nothing.

    `precision` is fp16 or bf16, for an fp32 graph; `keep_fp32` has operator types and patterns of
    node names to leave in fp32. `truncate` makes int64 and double inputs and outputs 32 bits wide, and
    doubles inside the graph floats. `unname_dims` are names that axes of different sizes share.
    `open_batch` are inputs whose fixed axis 0 becomes dynamic, `repairs` the passes that remove
    obstacles, and `io_types` the inputs and outputs that get another precision. `quantised` is the
    precision of a graph that is quantised: with `calibrate` by the farm, else beforehand. `precision`
    is then that of the rest. With `half_norms`, the operators in `NORMS` take and give `precision` too.
    `fix_dims` are dynamic axes of inputs that get one size, each as its input, axis and size.
    With `float_weights`, the farm leaves the weights that it quantises as floats behind a QuantizeLinear.
    `measured` lifts the rules that only guess at magnitudes, for a graph that an analysis compares without
    them. With `faster_forms`, operators are replaced by equal ones that may have faster kernels.
    `activations_apart` adds a form that is faster only on some GPUs.
    """

    precision: str | None = None
    keep_fp32: tuple[str, ...] = ()
    truncate: bool = False
    unname_dims: tuple[str, ...] = ()
    open_batch: tuple[str, ...] = ()
    repairs: tuple[str, ...] = ()
    io_types: tuple[tuple[str, str], ...] = ()
    quantised: str | None = None
    calibrate: bool = False
    half_norms: bool = False
    fix_dims: tuple[tuple[str, int, int], ...] = ()
    float_weights: bool = False
    measured: bool = False
    faster_forms: bool = False
    activations_apart: bool = False
