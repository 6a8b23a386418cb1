"""What a job file says, as typed and frozen configs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from farm.compat.precisions import clean_precision
from farm.config import fields
from farm.config.builder_options import Env, ExtraArgs, Plugins
from farm.errors import BadInput

LOCAL = "local"
RANGES = ("dims", "shapes", "values")


@dataclass(frozen=True)
class ShapeOptions:
    """What the command line asks of shapes; None leaves a choice to the job file."""

    batch_size: int | None = None
    static_batch: bool | None = None
    static_shape: bool | None = None
    settings: Mapping[str, int] = field(default_factory=dict)
    dims: Mapping[str, tuple[int, int, int] | str] = field(default_factory=dict)


class Config(BaseModel):
    """A frozen part of a job file, which refuses keys that it does not know."""

    # Pydantic would quote the input in its errors, and that may hold the values of `builder.env`.
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, data: Any) -> Any:
        """A key with nothing after it, as when its items are commented out, means the default."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class NamedConfig(Config):
    """A config with a name, which remembers where it was written."""

    name: SkipJsonSchema[fields.Name] = ""
    place: SkipJsonSchema[str] = Field("", exclude=True, repr=False)

    @property
    def subject(self) -> str:
        """How a message about this model or target begins."""
        kind = "model" if isinstance(self, PartConfig) else "target"
        return f'{self.place}{": " if self.place else ""}{kind} "{self.name}"'


class ProfileConfig(Config):
    """The ranges of one optimisation profile."""

    dims: dict[str, fields.Dim] = Field({}, description="By name: [min, opt, max], one size, or a formula.")
    shapes: fields.ShapesByInput = Field({}, description="By input name: {min, opt, max}, or one shape.")
    values: fields.ValuesByInput = Field({}, description="For inputs that TensorRT reads as shapes.")


class BuilderConfig(Config):
    """Options for TensorRT's builder."""

    optimization_level: int | None = Field(None, ge=0, le=5)
    workspace: fields.Bytes | None = Field(None, description="The most scratch memory, like 12GiB.")
    tf32: bool = True
    tactic_sources: fields.TacticSources | None = None
    strongly_typed: bool = Field(
        True, description="false: on TensorRT 10, use the builder's precision flags."
    )
    plugins: Plugins = Field((), description="Plugin libraries to ship with the engine, or a list by target.")
    extra_args: ExtraArgs = Field((), description="More flags for polygraphy convert.")
    env: Env = Field({}, repr=False, description="Variables for the builder. They are part of the build key.")


class VerifyConfig(Config):
    """How an engine is compared with its graph."""

    inputs: fields.Text | None = Field(None, description="An .npz file with an array for each input.")
    outputs: fields.Text | None = Field(None, description="An .npz file with the expected outputs.")
    atol: float | None = Field(None, ge=0)
    rtol: float | None = Field(None, ge=0)


class EvaluateConfig(Config):
    """Your own measures of an engine against the fp32 graph, each with the least score that passes."""

    data: fields.Text = Field(description="An .npz file with an array for each input, or a folder of them.")
    top1: fields.Share | None = Field(None, description="The share of top classes that are kept, like 0.99.")
    cosine: fields.Share | None = Field(None, description="The mean cosine similarity of the rows.")
    boxes: fields.Share | None = Field(
        None, description="The share of boxes that match by class and overlap."
    )
    labels: fields.Text | None = Field(
        None,
        description="The array of right classes. top1 is then the share of fp32's accuracy that is kept.",
    )
    function: fields.Text | None = Field(None, description="FILE.py:NAME, of (outputs, reference, data).")
    limit: float | None = Field(
        None, description="The least mean that the function has to give. Default: 0.99."
    )
    output: fields.Text | None = Field(None, description="The output to measure. Default: the first.")

    @model_validator(mode="after")
    def _consistent(self) -> "EvaluateConfig":
        if self.function and not re.fullmatch(r".+:(?!(top1|cosine|boxes)$)[^\W\d]\w*", self.function):
            raise ValueError(
                "has a function that is not FILE.py:NAME, with a name unlike those of the measures."
            )
        if not self.limits:
            raise ValueError("names no measure. Add top1, cosine or boxes with its limit, like top1: 0.99.")
        if self.labels and self.top1 is None and not self.function:
            raise ValueError("has labels, which only top1 reads. Add:  top1: 0.99")
        if self.limit is not None and not self.function:
            raise ValueError("has a limit, which is a function's. Give a measure its own, like top1: 0.99.")
        return self

    @property
    def limits(self) -> dict[str, float]:
        limits = {"top1": self.top1, "cosine": self.cosine, "boxes": self.boxes}
        if self.function:
            limits[self.function.rpartition(":")[2]] = 0.99 if self.limit is None else self.limit
        return {measure: limit for measure, limit in limits.items() if limit is not None}


def _graphs(value: object) -> object:
    if not isinstance(value, dict):
        return str(value) if hasattr(value, "__fspath__") else value
    graphs = {clean_precision(str(key)): graph and str(graph) for key, graph in value.items()}
    if not graphs or len(graphs) < len(value):
        raise BadInput("give one graph for each precision.")
    return graphs


class PartConfig(NamedConfig, ProfileConfig):
    """The keys of one graph. A part takes those of its model unless it has its own."""

    onnx: Annotated[str | dict[str, str], fields.cleaned(_graphs)] = Field(
        "", description="A path, hf://org/repo@revision/path or s3://bucket/key; or one for each precision."
    )
    precision: fields.Precisions = Field((), description="Preferred first. Default: as the graph is.")
    profiles: tuple[ProfileConfig, ...] = ()
    hot: fields.HotShapes = Field((), description="Shapes that each get an exact profile, like {batch: 1}.")
    tune: bool | None = Field(
        None, description="Publish the fastest of several builds; false: the plain one."
    )
    io_precision: dict[str, fields.FloatPrecision] = Field(
        {}, description="The type of float inputs and outputs, by name or pattern."
    )
    truncate_long_and_double: bool = False
    keep_fp32: fields.Texts = Field((), description="Operator types and node name patterns to leave in fp32.")
    calibration: fields.Text | None = Field(
        None,
        description="Real inputs to quantise an fp32 graph to int8 or fp8 with: an .npz file or a folder.",
    )
    float_precision: fields.FloatPrecision | None = Field(
        None, description="fp16 or fp32, for what a quantised engine computes in floats."
    )
    analyze: bool = Field(True, description="false: build without first running the graph on the CPU.")
    files: fields.Texts = Field(
        (), description="Files, folders or patterns to ship and pull beside the engine."
    )
    builder: BuilderConfig = Field(default_factory=BuilderConfig)
    verify: VerifyConfig = Field(default_factory=VerifyConfig)
    evaluate: EvaluateConfig | None = None
    settings: SkipJsonSchema[dict[str, int]] = {}
    compute: SkipJsonSchema[Callable[[ShapeOptions], Mapping[str, Any]] | None] = Field(None, exclude=True)


class ModelConfig(PartConfig):
    """A model to build: one graph, or `parts` that are released together.

    In a Python job file, `compute` may give the shapes: it takes `ShapeOptions`, whose settings are
    `settings` as `--set` changed them, and returns what `shapes` would hold.
    """

    targets: fields.Names = Field((), description="Default: every declared target.")
    parts: dict[str, PartConfig] = Field({}, description="The graphs of a model that has several, by name.")

    @model_validator(mode="after")
    def _consistent(self) -> "ModelConfig":
        if self.onnx and self.parts and all(part.onnx for part in self.parts.values()):
            raise ValueError("has an onnx that none of its parts takes. Make it a part too, or remove it.")
        if self.parts:
            return self  # Its keys are judged in each part that takes them.
        if not self.onnx:
            raise ValueError('the key "onnx" is missing.')
        if self.profiles and (self.dims or self.shapes or self.values or self.compute):
            raise ValueError("has both profiles and ranges of its own. Move the ranges into a profile.")
        if isinstance(self.onnx, dict):
            for precision in set(self.precision) - self.onnx.keys():
                raise ValueError(f"lists the precision {precision}, but onnx has no graph for it.")
        if self.calibration and not self.analyze:
            raise ValueError("has calibration with analyze: false, but the analysis calibrates. Remove one.")
        if self.float_precision == "bf16":
            raise ValueError("has float_precision: bf16. Around quantised nodes, use fp16 or fp32.")
        if self.verify.outputs and not self.verify.inputs:
            raise ValueError("has verify.outputs without the verify.inputs that give them.")
        return self

    def part(self, name: str) -> "ModelConfig":
        """A part with the model's keys, but for its `files`. Ranges are taken name by name."""
        part = self.parts[name]
        ours, own = ({key: getattr(each, key) for key in each.model_fields_set} for each in (self, part))
        if own.keys() & {"targets", "parts"}:
            raise BadInput("a part has no targets or parts of its own. Give them to its model.")
        others = RANGES if "profiles" in own else ("profiles",) if own.keys() & {*RANGES} else ()
        taken = {key: value for key, value in ours.items() if key not in ("parts", "files", *others)}
        ranges = {key: taken[key] | own[key] for key in RANGES if key in taken and key in own}
        named = {"name": f"{self.name}.{name}", "place": part.place or self.place}
        return ModelConfig(**taken | own | ranges | named)

    @property
    def precisions(self) -> tuple[str, ...]:
        """Preferred first; empty if the graph decides."""
        return self.precision or (tuple(self.onnx) if isinstance(self.onnx, dict) else ())

    @property
    def baseline_graph(self) -> str | None:
        """The fp32 graph that `evaluate` measures against, where each precision has a graph of its own."""
        return self.onnx.get("fp32") if self.evaluate and isinstance(self.onnx, dict) else None

    def graph(self, precision: str | None) -> str:
        return self.onnx[str(precision)] if isinstance(self.onnx, dict) else self.onnx


class TargetConfig(NamedConfig):
    """A kind of device in the fleet."""

    runtime: fields.Runtime | None = Field(None, description="tensorrt or tensorrt-rtx.")
    gpu: fields.Text | None = Field(None, description="A GPU model, like L4.")
    cc: fields.Ccs = Field((), description="One compute capability or several.")
    version: fields.Versions = Field((), description="A prefix of the TensorRT version, or a list of them.")
    cuda: int | None = Field(None, ge=11, le=99, description="The CUDA major that the toolchain must have.")
    os: fields.System = "linux"
    arch: fields.Architecture | None = Field(
        None, description="Default: x86_64; aarch64 for Jetson, GB10 and Grace."
    )
    forward_compatible: bool | None = None
    same_cc_compatible: bool | None = None
    ampere_plus: bool = False
    allow_unsupported_gpu: bool = Field(
        False, description="Build TensorRT-RTX on a GPU that it does not list."
    )
    external: bool = Field(False, description="Built on the device itself, with farm build.")
    image: fields.Text | None = Field(None, description="A container image that holds the toolchain.")
    precision: fields.Precisions = Field((), description="Build only these precisions for this target.")


class JobFile(Config):
    """A trt-farm job file."""

    model_config = ConfigDict(json_schema_extra={"patternProperties": {"^x-": {}}})

    models: dict[str, ModelConfig] = {}
    targets: dict[str, TargetConfig] = {}
