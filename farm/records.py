"""What a store holds, as frozen values. Fields that a later release added are kept as they are."""

import json
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    StringConstraints,
    ValidationError,
    model_serializer,
)

from farm.errors import BadInput, IntegrityError
from farm.util.hashing import canonical, hash_value
from farm.util.text import format_size

FORMAT = 1
# Raise this whenever a check's cases or verdicts could change: it is in the keys of references and checks.
COMPARE_VERSION = 3
MAX_RECORD_BYTES = 256 << 20
MAX_RECORD_DEPTH = 64

RTX = "tensorrt-rtx"
CLASSIC = "tensorrt"

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Level = Literal["loaded", "compared"]
InputKind = Literal["samples", "synthetic"]


class Value(BaseModel):
    """A frozen value that is stored or printed as JSON."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, protected_namespaces=())

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Part(Value):
    """A range of a blob, with its own hash."""

    offset: int
    size: int
    sha256: Digest


class Blob(Value):
    """A whole file in the store. `parts` covers it with ranges that can be checked apart."""

    sha256: Digest
    size: int
    parts: tuple[Part, ...] = ()


class SideFile(Blob):
    """A file that travels with an engine. A plugin is a library that is loaded before the engine."""

    name: str
    plugin: bool = False


class Tensor(Value):
    """An input or output. `dtype` is the engine's, `source_dtype` the graph's; -1 is a dynamic size."""

    name: str
    dtype: str
    source_dtype: str
    shape: tuple[int, ...]
    shape_tensor: bool = False


class DeclaredTensor(Value):
    """An input or output as an import's graph declares it. The engine may differ in type, and fix sizes.

    -1 is a size that the graph leaves open, and None a type or a rank that it does not state.
    """

    name: str
    dtype: str | None
    shape: tuple[int, ...] | None
    shape_tensor: bool = False


class Range(Value):
    """The shapes that an input may have, or for a shape tensor its values."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def holds(self, sizes: Sequence[int]) -> bool:
        return len(sizes) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True)
        )


Profile = dict[str, Range]
# By input, its shape, or for a shape tensor its values.
Shapes = dict[str, tuple[int, ...]]


class SourceRef(Value):
    """The graph before any rewrite. With external data, `sha256` covers those files too."""

    address: str
    revision: str | None = None
    sha256: Digest


class BuiltFor(Value):
    """Where an engine loads. With `ampere_plus`, `cc` is that of the GPU that built it.

    `multiprocessors` and `gpu_memory` are that GPU's. With `embeds_plugins`, the engine loads its own.
    """

    runtime: str
    version: str
    cuda: int | None = None
    cc: tuple[str, ...]
    gpu: str | None = None
    os: str = "linux"
    arch: str = "x86_64"
    l4t: str | None = None
    forward_compatible: bool = False
    same_cc_compatible: bool = False
    ampere_plus: bool = False
    host_code: bool = False
    unsupported_gpu: bool = False
    multiprocessors: int | None = None
    gpu_memory: int | None = None
    embeds_plugins: bool = False


class Deviation(Value):
    """An output's largest error: as it is, and as a share of the largest magnitude in its part."""

    max_abs: float
    max_rel: float


class Score(Value):
    """What one of the user's measures gave on so many samples, and the least that it had to give."""

    measure: str
    value: float
    limit: float
    samples: int

    def describe(self) -> str:
        # Rounding down, so that a score below its limit never reads as the limit.
        return f"{self.measure} {math.floor(self.value * 1e4 + 1e-9) / 1e4:g} on {self.samples} samples"


class Latency(Value):
    """The time of one inference, in milliseconds."""

    median: float
    p99: float


class HotLatency(Latency):
    """The time of one inference at the shapes of an exact profile."""

    shapes: Shapes


class LayerTime(Value):
    """The `share` of an inference in `count` layers that differ by their numbers. `name` is the slowest's."""

    name: str
    count: int
    share: float


class Check(Value):
    """What one GPU found when it ran an engine. `note` says what was left unchecked, and why.

    `inputs` says whether the user's samples were among its inputs; older checks do not tell. `rule` is
    the `COMPARE_VERSION` that it was made by, or 0 before there was a third.
    """

    key: str
    cc: str
    gpu: str
    version: str
    level: Level
    inputs: InputKind | None = None
    errors: dict[str, Deviation] = {}
    latency_ms: Latency | None = None
    hot_latency_ms: tuple[HotLatency, ...] = ()
    slowest_layers: tuple[LayerTime, ...] = ()
    device_memory: int | None = None
    kernel_cache: Blob | None = None
    note: str = ""
    scores: tuple[Score, ...] = ()
    rule: int = 0

    @property
    def is_by_earlier_rule(self) -> bool:
        return self.level == "compared" and self.rule < COMPARE_VERSION


class Quantisation(Value):
    """How the farm quantised an fp32 graph. `ranges` is the file that makes the same graph again.

    `layers` counts those that are quantised, and `unquantised` names the others. `rms` is each output's
    root mean square error on `judged_on` samples, as a share of its own.
    """

    ranges: Blob
    layers: int
    unquantised: tuple[str, ...] = ()
    calibrated_on: int
    judged_on: int
    rms: dict[str, float] = {}


class Analysis(Value):
    """What a run of the graph on the CPU found, with the rounding of the engine's precision.

    `kept_fp32` has the nodes that it left in fp32. `note` says what was left unmeasured or is amiss,
    and with `warns` a submit repeats it. `ran` is false if the CPU could not measure it in that precision.
    `errors` are the largest on `judged_on` inputs; older analyses do not count them. `fp32_share` estimates
    how much of a converted graph's work stays in fp32, by rule or by measurement. With `rules_lifted`, its
    comparisons took the place of the rules that only guess at magnitudes.
    """

    key: str
    inputs: InputKind
    errors: dict[str, Deviation] = {}
    kept_fp32: tuple[str, ...] = ()
    note: str = ""
    ran: bool = True
    warns: bool = False
    quantisation: Quantisation | None = None
    judged_on: int = 0
    scores: tuple[Score, ...] = ()
    fp32_share: float | None = None
    rules_lifted: bool = False


def ranges_of(analysis: Analysis | None) -> Blob | None:
    return analysis.quantisation.ranges if analysis and analysis.quantisation else None


class Trial(Value):
    """One candidate of a tuning: its median time at each of the shapes, and in `note` why it was out."""

    name: str
    key: str | None = None
    size: int | None = None
    latency_ms: tuple[float, ...] = ()
    note: str = ""


class Tuning(Value):
    """The candidates that were timed for an entry, the plain one first, and the name of the chosen one.

    `noise` is the share by which one had to be faster to count as faster. `left_out` are the shapes at which
    an exact profile failed by itself, so that the candidates were tried again without it.
    """

    gpu: str
    chosen: str
    shapes: tuple[Shapes, ...]
    noise: float
    candidates: tuple[Trial, ...]
    left_out: tuple[Shapes, ...] = ()


class Evaluation(Value):
    """The user's measures and limits. `baseline` is the key of the fp32 graph's outputs for their data.

    `function` is one of the measures, and `private_code` the file that has it.
    """

    baseline: str
    limits: dict[str, float]
    labels: str | None = None
    output: str | None = None
    function: str | None = None
    private_code: Blob | None = None

    @property
    def digest(self) -> str:
        code = self.private_code.sha256 if self.private_code else None
        return hash_value([self.baseline, self.limits, self.labels, self.output, self.function, code])


class Verification(Value):
    """The job file's samples and tolerances, so that any machine can check an entry the same way.

    The private blobs lie where devices may not read. Older entries have theirs among the other blobs.
    """

    inputs: Blob | None = None
    outputs: Blob | None = None
    private_inputs: Blob | None = None
    private_outputs: Blob | None = None
    atol: float | None = None
    rtol: float | None = None
    evaluation: Evaluation | None = None

    @property
    def samples(self) -> tuple[str | None, str | None]:
        """The hashes of the inputs and of the expected outputs, wherever they lie."""
        inputs, outputs = self.private_inputs or self.inputs, self.private_outputs or self.outputs
        return inputs.sha256 if inputs else None, outputs.sha256 if outputs else None


class WholeModel(Value):
    """A model of several parts, as one job file described it. Its side files are in `files`.

    `digest` covers the graphs and side files of all parts: only entries with one digest belong together.
    `precisions` has those that the job file lists for each part.
    """

    name: str
    part_names: tuple[str, ...]
    precisions: dict[str, tuple[str, ...]] = {}
    files: tuple[SideFile, ...] = ()
    digest: Digest

    @property
    def models(self) -> tuple[str, ...]:
        """The names under which its parts stand in a manifest, like `t5.encoder`."""
        return tuple(f"{self.name}.{part}" for part in self.part_names)


class Slot(NamedTuple):
    """A place in a manifest, which each new build for it takes over."""

    model: str
    precision: str
    variant: str
    target: str
    version: str


class EngineArtifact(Blob):
    """An engine and all that is true of it under any name.

    `chunks` is its chunk index, which makes updates smaller. Nothing fails for the lack of it.
    `computes_in` is fp32 for a 16-bit engine whose every node stayed in fp32.
    """

    command: tuple[str, ...] | None = None
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    profiles: tuple[Profile, ...] = ()
    built_for: BuiltFor
    analysis: Analysis | None = None
    chunks: Blob | None = None
    computes_in: str | None = None

    @property
    def stayed_in_fp32(self) -> bool:
        """Before 0.3, only the note of the analysis said so."""
        noted = self.analysis is not None and "Every node stays in fp32" in self.analysis.note
        return self.computes_in == "fp32" or noted


class Entry(EngineArtifact):
    """An engine in a slot of a manifest.

    `target_version` is the version as the job file wrote it. `request` has a short hash for each
    input of the build, to tell later which one changed. `unchecked` lists the compute capabilities
    on which the engine has not run. `stale` marks a slot left behind on other weights.
    `weights` is int4 for a float engine whose weights are stored so. `metadata` has the small values
    of the graph's metadata; the large ones are in one of `files`.
    `batch_axis` says that the graph leads all its inputs and outputs with one dimension.
    `narrowed_from` is where the engine was built to load, if a failed check took some of that away.
    `labels` are those of the submits or the import that published it, and are no part of its key.
    `converted` says that the farm chose types that the graph does not have; entries before 0.3 do not tell.
    An import has no `inputs` and `outputs`; with --onnx it has `graph_inputs` and `graph_outputs`.
    `whole` is the model of which it is a part. Its `files` are then that model's and its own.
    """

    model: str
    precision: str
    variant: str = ""
    target: str
    target_version: str = ""
    target_cc: tuple[str, ...] = ()
    rank: int = 0
    key: str | None = None
    source: SourceRef | None = None
    request: dict[str, str] = {}
    files: tuple[SideFile, ...] = ()
    verify: Verification | None = None
    checks: tuple[Check, ...] = ()
    unchecked: tuple[str, ...] = ()
    narrowed_from: BuiltFor | None = None
    weights: str | None = None
    metadata: dict[str, Any] = {}
    labels: dict[str, str] = {}
    converted: bool | None = None
    imported: bool = False
    graph_inputs: tuple[DeclaredTensor, ...] = ()
    graph_outputs: tuple[DeclaredTensor, ...] = ()
    stale: bool = False
    batch_axis: bool = False
    tuning: Tuning | None = None
    whole: WholeModel | None = None

    @property
    def whole_name(self) -> str:
        """The name under which it is released: `t5` for `t5.encoder`, or its own."""
        return self.whole.name if self.whole else self.model

    @property
    def part_set(self) -> tuple[str, str, str]:
        """Parts that share this were described together and built for one place, and so work together."""
        return self.whole.digest if self.whole else "", self.target, self.built_for.version

    @property
    def part_precisions(self) -> tuple[str, ...]:
        """Those that the job file listed for its part, whether or not each has an engine."""
        return self.whole.precisions.get(self.part_name, ()) if self.whole else ()

    @property
    def part_name(self) -> str:
        """`encoder` for `t5.encoder`; empty for a model of one graph."""
        return self.model.removeprefix(f"{self.whole.name}.") if self.whole else ""

    @property
    def slot(self) -> Slot:
        return Slot(self.model, self.precision, self.variant, self.target, self.target_version)

    @property
    def title(self) -> str:
        """Its name in messages, like `det fp16 for l4`."""
        return " ".join(filter(None, (self.model, self.precision, self.variant, "for", self.target)))

    @property
    def ranges(self) -> Blob | None:
        """The file of ranges, if the farm quantised its graph."""
        return ranges_of(self.analysis)

    @property
    def evaluation(self) -> Evaluation | None:
        return self.verify.evaluation if self.verify else None

    @property
    def scores(self) -> dict[str, tuple[Score, ...]]:
        """The scores of the user's measures, by where they were taken: on the CPU, or on which GPU."""
        found = {"CPU": self.analysis.scores if self.analysis else ()} | {
            c.gpu: c.scores for c in self.checks if c.scores
        }
        return {place: scores for place, scores in found.items() if scores}

    def blobs(self) -> Iterator[Blob]:
        """Every blob that this entry names, but for the private ones."""
        yield self
        yield from self.files
        yield from (file for file in (self.whole.files if self.whole else ()) if file not in self.files)
        yield from filter(None, [self.ranges])
        yield from (check.kernel_cache for check in self.checks if check.kernel_cache)
        if self.verify:
            yield from filter(None, (self.verify.inputs, self.verify.outputs))

    def reaches(self, level: Level, cc: str | None = None) -> bool:
        """Whether a check got to `level` on `cc`; without `cc`, on everything the engine is meant for."""
        reached = {check.cc for check in self.checks if level == "loaded" or check.level == "compared"}
        wanted = {cc} if cc else {*self.built_for.cc, *self.unchecked, *(check.cc for check in self.checks)}
        return wanted <= reached


class Record(Value):
    """A JSON document of its own in the store."""

    format: int = FORMAT

    def encode(self) -> bytes:
        return canonical(self.to_json())


class Signature(Value):
    """An Ed25519 signature, and the id of the key that made it."""

    key: str
    signature: str


class Signed(Record):
    """A record that may carry signatures."""

    signatures: tuple[Signature, ...] = ()


class Manifest(Record):
    """The engines of one release."""

    engines: tuple[Entry, ...] = ()

    def with_engines(self, engines: Iterable[Entry]) -> "Manifest":
        """This manifest with other entries, in the one order that makes equal content equal bytes."""
        ordered = sorted(engines, key=lambda entry: (entry.slot, entry.built_for.cc, entry.sha256))
        return self.model_copy(update={"engines": tuple(ordered)})


class Policy(Value):
    """The gates that a channel sets for what comes into it. Each field is the option of its name."""

    require_check: Level | None = None
    checked_on: str = "all"
    require_samples: bool = False
    require_evaluated: bool = False
    same_interface: bool = False
    no_rolled_back: bool = False
    max_slowdown: str | None = None
    reports: str | None = None
    max_failures: str | None = None

    def options(self) -> str:
        """The options of `farm policy` that set it."""
        chosen = self.model_dump(exclude_defaults=True)
        return " ".join(
            f"--{name.replace('_', '-')}{'' if value is True else f' {shlex.quote(str(value))}'}"
            for name, value in chosen.items()
        )


class Rollout(Value):
    """A release that a channel offers to `percent` of its devices, `since` the step of that number."""

    manifest: Digest
    percent: float
    salt: str
    since: int

    @property
    def share(self) -> str:
        return f"{self.percent:g}% of its devices"

    def includes(self, device_id: str) -> bool:
        """Each device has a place between 0 and 100, so a larger share keeps those of a smaller one."""
        return int(hash_value([self.salt, device_id])[:12], 16) / 16**12 * 100 < self.percent


class Step(Signed):
    """One move of a channel. `parent` is the digest of the step before it.

    The fields after `action` are stored and signed only where they were set. A promotion has a `source`,
    a rollback the sequence that it `restores`, and either has `models` if it moved only some. `allowed`
    names the gates that were waived, and `withdrawn` has short hashes of the engines that were found
    wrong. During a `rollout`, `manifest` is the stable release, which is all that devices before 0.3 know
    of. The rest is the `ChannelMemory` that each step hands on.
    """

    channel: str
    sequence: int
    manifest: Digest
    parent: Digest | None = None
    time: str
    action: str
    source: str | None = None
    restores: int | None = None
    models: tuple[str, ...] | None = None
    labels: dict[str, str] = {}
    message: str = ""
    allowed: tuple[str, ...] = ()
    rollout: Rollout | None = None
    policy: Policy | None = None
    rolled_back: dict[str, int] = {}
    rolled_back_weights: dict[str, int] = {}
    former_weights: dict[str, int] = {}
    withdrawn: tuple[str, ...] = ()

    def withdraws(self, entry: Entry) -> bool:
        """Whether an engine that this step takes from a device was wrong, and not replaced or retired."""
        # Before 0.3, a step did not name them.
        return entry.sha256.startswith(self.withdrawn) if self.withdrawn else self.action == "verify"

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        stored = self.model_fields_set | {"format", "signatures", "parent"}
        return {name: value for name, value in serialize(self).items() if name in stored}


class TaskRecord(Signed):
    """What a task gave, as the task cache keeps it. The name of each subclass is in its signed bytes."""

    def is_named(self, names: list[str]) -> bool:
        """Whether these are the parts of its place, so that no record can stand in for another."""
        raise NotImplementedError

    def needs(self, private: bool) -> tuple[Blob, ...]:
        """The public or the private blobs without which it is of no use."""
        return ()

    def is_reusable(self) -> bool:
        return True


class BuildRecord(TaskRecord):
    """Which engine a recipe gave with one toolchain."""

    key: Digest
    engine: EngineArtifact

    def is_named(self, names: list[str]) -> bool:
        return self.key == hash_value(names)

    def needs(self, private: bool) -> tuple[Blob, ...]:
        return () if private else (self.engine,)


class CheckRecord(TaskRecord):
    """A GPU's verdict on an engine: `failure` is the cause if it did not pass.

    With `on_samples`, it is wrong on the user's samples as they are, and not only on made-up inputs.
    """

    engine: Digest
    check: Check
    failure: str | None = None
    on_samples: bool = False

    def is_named(self, names: list[str]) -> bool:
        return [name.partition("-")[0] for name in names] == [self.engine, self.check.key]


class KeyedRecord(TaskRecord):
    """The record of a task on a graph, named by the task's key. `source` is the graph's hash."""

    key: Digest
    source: Digest

    def is_named(self, names: list[str]) -> bool:
        return names == [self.key]


class AnalysisRecord(KeyedRecord):
    """An analysis, or the `failure` that it found in the graph.

    A failure `in_weights` holds for every precision and shape, and one `on_samples` is an overflow on the
    user's samples. One `in_scores` holds only under the user's evaluation. gc keeps `private_calibration` as
    long as an entry names the ranges that came of it.
    """

    analysis: Analysis | None = None
    failure: str | None = None
    in_weights: bool = False
    on_samples: bool = False
    in_scores: bool = False
    private_calibration: tuple[Blob, ...] = ()

    def needs(self, private: bool) -> tuple[Blob, ...]:
        return () if private else tuple(filter(None, [ranges_of(self.analysis)]))


class ReferenceRecord(KeyedRecord):
    """The private blob that holds a check's inputs and their right outputs. `note` says which it lacks.

    `samples` is the hash of the user's inputs among them: gc keeps this copy no longer than those. The
    baseline of an evaluation goes on in `more` blobs, and names the `data` that it was made from.
    """

    reference: Blob
    samples: Digest | None = None
    note: str = ""
    more: tuple[Blob, ...] = ()
    data: tuple[Blob, ...] = ()

    def needs(self, private: bool) -> tuple[Blob, ...]:
        return (self.reference, *self.more) if private else ()


class EngineTiming(Value):
    """An engine's median time at each shape, or the `error` that kept it from running.

    `spread` is the interquartile range of its rounds, as a share of their median.
    """

    latency_ms: tuple[float, ...] = ()
    spread: float = 0.0
    error: str = ""


class TimingRecord(KeyedRecord):
    """The times of several engines of a graph, by their hashes, as one GPU ran them in turn."""

    gpu: str
    engines: dict[str, EngineTiming]

    def is_reusable(self) -> bool:
        """What kept an engine from running may have passed, as a want of memory does."""
        return not any(timing.error for timing in self.engines.values())


R = TypeVar("R", bound=Record)


def decode(kind: type[R], data: bytes, where: str) -> R:
    """Read a record that was found at `where`."""
    if len(data) > MAX_RECORD_BYTES:
        raise IntegrityError(f"{where} is larger than the limit of {format_size(MAX_RECORD_BYTES)}.")
    too_deep = IntegrityError(f"{where} is nested deeper than the limit of {MAX_RECORD_DEPTH} levels.")
    try:
        document = json.loads(data)
        if _deeper_than(document, MAX_RECORD_DEPTH):
            raise too_deep
        if not isinstance(document, dict) or not isinstance(document.get("format"), int):
            raise ValueError("it has no format number")
        if document["format"] > FORMAT:
            raise BadInput(
                f"{where} has format {document['format']}, and this release reads up to {FORMAT}: "
                "upgrade farm."
            )
        return kind.model_validate(document)
    except RecursionError:
        raise too_deep from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise IntegrityError(f"{where} is damaged ({cause}). Run:  farm fsck") from error
    except ValueError as error:
        raise IntegrityError(f"{where} is damaged ({error}). Run:  farm fsck") from error


def _deeper_than(document: object, limit: int) -> bool:
    level = [document]
    for _ in range(limit):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not level:
            return False
    return True
