"""A build request: everything that decides an engine's bytes, its key, and its Polygraphy command."""

import glob
import re
from dataclasses import asdict, dataclass, field
from functools import cached_property

from farm.builder.process import ENGINE_FILE, GRAPH_FILE
from farm.graph.info import REWRITE_VERSION, Rewrites
from farm.records import RTX, Profile, SideFile
from farm.util.hashing import hash_value


@dataclass(frozen=True)
class Options:
    """The builder's options. `precision_flag` is set only for a weakly typed network."""

    strongly_typed: bool = True
    precision_flag: str | None = None
    tf32: bool = True
    optimization_level: int | None = None
    workspace: int | None = None
    tactic_sources: tuple[str, ...] | None = None
    extra_args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Hardware:
    """The GPUs that an engine is built for.

    An Ampere-plus engine has no `ccs`. `use_gpu` is TensorRT-RTX on a GPU that it does not list.
    """

    ccs: tuple[str, ...] = ()
    gpu: str | None = None
    use_gpu: bool = False


@dataclass(frozen=True)
class Platform:
    """The runtime and system that an engine is built for.

    `cuda` is set only where a target asks for one; `os` is None for RTX, whose engines move.
    """

    runtime: str
    os: str | None
    arch: str
    cross: bool = False
    cuda: int | None = None
    l4t: str | None = None


@dataclass(frozen=True)
class Compatibility:
    """The flags that let an engine load on later TensorRTs or on other GPUs."""

    forward: bool = False
    same_cc: bool = False
    ampere_plus: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that decides an engine's bytes except the exact TensorRT. Its field names are in the keys.

    `fixed` are inputs whose shapes the graph fixes, which the command need not mention. `analysis`
    is a hash of the analysis's inputs, if one chooses the nodes that stay in fp32. `added` are narrower
    profiles for speed: they come last in the engine, and are not analysed.
    """

    graph: str
    rewrites: Rewrites
    profiles: tuple[Profile, ...]
    options: Options
    hardware: Hardware
    platform: Platform
    compatibility: Compatibility
    plugins: tuple[SideFile, ...] = ()
    fixed: tuple[str, ...] = ()
    analysis: str | None = None
    added: tuple[Profile, ...] = ()

    @property
    def all_profiles(self) -> tuple[Profile, ...]:
        return (*self.profiles, *self.added)

    @cached_property
    def parts(self) -> dict[str, str]:
        """A hash of each kind of input, under the words that tell a user what changed."""
        rewritten = self.rewrites != Rewrites()
        inputs = {
            "graph or weights": self.graph,
            "rewrites": [_chosen(self.rewrites, Rewrites()), REWRITE_VERSION] if rewritten else None,
            "shapes": profile_sizes(self.all_profiles),
            "builder options": _chosen(self.options, Options()),
            "plugins": [plugin.sha256 for plugin in self.plugins],
            "GPU": _chosen(self.hardware, Hardware()),
            "platform": _chosen(self.platform, Platform("", None, "")),
            "compatibility flags": _chosen(self.compatibility, Compatibility()),
        }
        if self.analysis:
            inputs["samples or analysis"] = self.analysis
        return {name: hash_value(value) for name, value in inputs.items()}

    @cached_property
    def digest(self) -> str:
        return hash_value(self.parts)

    def toolchain(self, version: str) -> str:
        return f"{self.platform.runtime}-{version}"

    def key(self, version: str) -> str:
        return hash_value([self.digest, self.toolchain(version)])

    def command(self) -> tuple[str, ...]:
        """For RTX it needs `POLYGRAPHY_USE_TENSORRT_RTX=1` in the environment."""
        options = self.options
        words = ["polygraphy", "convert", GRAPH_FILE, "--convert-to", "trt", "-o", ENGINE_FILE]
        words += self._rtx_flags() if self.platform.runtime == RTX else self._classic_flags()
        if options.optimization_level is not None:
            words += ["--builder-optimization-level", str(options.optimization_level)]
        if options.workspace is not None:
            words += ["--pool-limit", f"workspace:{options.workspace}"]
        if options.tactic_sources is not None:
            words += ["--tactic-sources", *options.tactic_sources]
        if self.plugins:
            words += ["--plugins", *(f"./{plugin.name}" for plugin in self.plugins)]
        words += options.extra_args
        for profile in self.all_profiles:
            ranges = {name: sizes for name, sizes in profile.items() if name not in self.fixed}
            for bound in ("min", "opt", "max") if ranges else ():
                words.append(f"--trt-{bound}-shapes")
                words += [_shape_argument(name, getattr(sizes, bound)) for name, sizes in ranges.items()]
        return tuple(words)

    def _rtx_flags(self) -> list[str]:
        # Not REQUIRE_USER_ALLOCATION: on 1.4, such an engine crashed the process at its first call.
        return ["--use-gpu"] if self.hardware.use_gpu else ["--compute-capabilities", *self.hardware.ccs]

    def _classic_flags(self) -> list[str]:
        options, compatibility = self.options, self.compatibility
        flags = {
            "--strongly-typed": options.strongly_typed,
            f"--{options.precision_flag}": options.precision_flag,
            "--tf32": options.tf32,
            "--version-compatible": compatibility.forward,
            "--hardware-compatibility-level same_compute_capability": compatibility.same_cc,
            "--hardware-compatibility-level ampere_plus": compatibility.ampere_plus,
            # The plugin for instance norm works with neither kind of compatibility.
            "--onnx-flags native_instancenorm": compatibility != Compatibility(),
            "--runtime-platform windows_amd64": self.platform.cross,
        }
        return [word for flag, wanted in flags.items() if wanted for word in flag.split()]


def profile_sizes(profiles: tuple[Profile, ...]) -> object:
    """Profiles in the form in which keys hash them."""
    return [{name: [each.min, each.opt, each.max] for name, each in profile.items()} for profile in profiles]


def _chosen(
    value: Rewrites | Options | Hardware | Platform | Compatibility, default: object
) -> dict[str, object]:
    """The fields that are not at their defaults, so that a new option leaves old keys as they are."""
    return {name: item for name, item in asdict(value).items() if item != getattr(default, name)}


def _shape_argument(name: str, sizes: tuple[int, ...]) -> str:
    """Polygraphy formats the name, reads it as a glob, and would take a leading dash for a flag."""
    pattern = re.sub(r"^-", "[-]", glob.escape(name)).replace("{", "{{").replace("}", "}}")
    return f"{pattern}:[{','.join(map(str, sizes))}]"
