"""Which models, precisions and targets a submit's options name. Nothing is downloaded here."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from farm.builder.toolchain import find_gpus
from farm.compat.gpus import gpu_model
from farm.config.addresses import graph_address, looks_like_graph, name_for
from farm.config.fields import clean_name
from farm.config.models import LOCAL, ModelConfig, TargetConfig
from farm.config.registry import Registry, load_registry
from farm.driver.options import ModelOptions, Names, SubmitOptions
from farm.errors import BadInput
from farm.records import CLASSIC, RTX
from farm.util.text import split_list, suggest

# None stands for a graph's own precision.
Precisions = tuple[str | None, ...]
DEFAULT_TARGET = TargetConfig(name="desktop", runtime=RTX, cc=("8.6", "8.9", "12.0"))


@dataclass(frozen=True)
class Selection:
    """The models that a submit's options name, and by model all of its targets.

    `named` has the targets that the options name, or is None where they name none.
    `local` is the name that the target "local" has taken from this machine.
    `unnamed` are the models that have their names from the addresses of their graphs.
    `precisions` has those to build of each model, and `wholes` the model of each part among them.
    """

    models: tuple[ModelConfig, ...]
    targets: dict[str, tuple[TargetConfig, ...]]
    named: tuple[str, ...] | None
    local: str | None
    unnamed: frozenset[str]
    precisions: dict[str, Precisions]
    wholes: dict[str, ModelConfig]


def select_models(
    options: ModelOptions, targets: Names = None
) -> tuple[Registry, list[ModelConfig], frozenset[str]]:
    """The job files, the selected models, and the names that were taken from addresses."""
    given = os.fspath(options.models) if isinstance(options.models, os.PathLike) else options.models
    # A file's name may hold a comma.
    items = [given] if isinstance(given, str) else list(given or ())
    names = [name for item in items for name in ([item] if os.path.isfile(item) else split_list(item))]
    if not names:
        raise BadInput("--models is empty. Give all, names, a glob or an .onnx file.")
    bare = all(map(looks_like_graph, names)) and not options.jobs and split_list(targets) in ((), (LOCAL,))
    registry = Registry() if bare else load_registry(options.jobs)
    models: dict[str, ModelConfig] = {}
    unnamed = set()
    for name in names:
        if not looks_like_graph(name) or registry.find(name):
            found = registry.matching(name)
        elif (pair := re.fullmatch(r"([\w.-]+)=(.+)", name)) and not os.path.exists(name):
            found = [ModelConfig(name=clean_name(pair[1]), onnx=graph_address(pair[2], Path()))]
        else:
            address = graph_address(name, Path())
            found = [ModelConfig(name=name_for(address), onnx=address)]
            unnamed.add(found[0].name)
        for model in found:
            if models.setdefault(model.name, model) != model:
                raise BadInput(
                    f'Two graphs would both be called "{model.name}".\n'
                    "Name them in a job file, or like this:  --models NAME=GRAPH"
                )
    return registry, list(models.values()), frozenset(unnamed)


def precisions_of(model: ModelConfig, asked: tuple[str, ...]) -> Precisions:
    """Any precision may be asked of one graph; with a graph for each, only those that have one."""
    if not asked:
        return model.precisions or (None,)
    return tuple(each for each in asked if isinstance(model.onnx, str) or each in model.onnx)


def listed_precisions(part: ModelConfig, asked: tuple[str, ...]) -> Precisions:
    """Those of the asked precisions that a part lists, or else its preferred one."""
    return (
        tuple(each for each in asked if each in part.precisions)
        or precisions_of(part, ())[: 1 if asked else None]
    )


def select(options: SubmitOptions) -> Selection:
    registry, models, unnamed = select_models(options, options.targets)
    asked, named = options.precisions, split_list(options.targets)
    fleet = _Fleet(registry, named)
    targets = {model.name: fleet.targets_of(model) for model in models}
    if not any(precisions_of(model, asked) for model in models):
        have = sorted({precision for model in models for precision in model.precisions})
        raise BadInput(
            f"No selected model has a graph for {' or '.join(asked)}. They have: {', '.join(have)}."
        )
    names = tuple(fleet.find(name, "--targets").name for name in named) or None
    models = [m for m in models if names is None or any(target.name in names for target in targets[m.name])]
    if not models:
        raise BadInput(f"No selected model is for the target {' or '.join(named)}.")
    wholes = {model.name: registry.wholes[model.name] for model in models if model.name in registry.wholes}
    # A precision that some parts list, as fp8 for a transformer, is not forced on the others.
    listing = {wholes[m.name].name for m in models if m.name in wholes and {*asked} & {*m.precisions}}
    parts = {name for name, whole in wholes.items() if whole.name in listing}
    precisions = {m.name: (listed_precisions if m.name in parts else precisions_of)(m, asked) for m in models}
    chosen = tuple(model for model in models if precisions[model.name])
    wholes = {name: whole for name, whole in wholes.items() if precisions[name]}
    local = fleet.local.name if fleet.local else None
    return Selection(chosen, targets, names, local, unnamed, precisions, wholes)


class _Fleet:
    def __init__(self, registry: Registry, named: tuple[str, ...]) -> None:
        self._named = named
        self._targets = dict(registry.targets)
        self.local: TargetConfig | None = None
        if not self._targets:
            implied = TargetConfig(name=LOCAL) if LOCAL in named or find_gpus() else DEFAULT_TARGET
            self._targets[implied.name] = implied

    def find(self, name: str, place: str) -> TargetConfig:
        if name == LOCAL:
            self.local = self.local or _this_machine(self._targets.get(LOCAL) or TargetConfig(name=LOCAL))
            return self.local
        if name not in self._targets:
            raise BadInput(f'{place}: no target is called "{name}". {suggest(name, {*self._targets, LOCAL})}')
        return self._targets[name]

    def targets_of(self, model: ModelConfig) -> tuple[TargetConfig, ...]:
        """`--targets local` applies to every model. Other `--targets` leave this machine unprobed."""
        names = list(model.targets or self._targets)
        if self._named:
            names = [name for name in names if name != LOCAL] + [LOCAL] * (LOCAL in self._named)
        return tuple(self.find(name, model.subject) for name in names)


def _this_machine(declared: TargetConfig) -> TargetConfig:
    """A job file may give `local` a runtime and flags. All else is probed."""
    from farm.system.probe import probe_device

    for key in declared.model_fields_set & {"gpu", "cc", "version", "cuda", "os", "arch"}:
        raise BadInput(f"{declared.subject} is this machine, so it cannot have {key}. Give it another name.")
    if not find_gpus():
        raise BadInput('The target "local" is this machine\'s GPU, and there is none.')
    device = probe_device()
    runtime = declared.runtime or (CLASSIC if CLASSIC in device.runtimes else RTX)
    if runtime not in device.runtimes:
        raise BadInput('The target "local" needs TensorRT here. Install trt-farm[rtx] or trt-farm[tensorrt].')
    version = device.runtimes[runtime]
    platform = [word for word in (device.os, device.arch) if word not in ("linux", "x86_64")]
    words = [gpu_model(device.gpu or device.cc), *platform, *filter(None, [device.l4t]), runtime, version]
    return declared.model_copy(
        update={
            "name": re.sub(r"[^a-z0-9._]+", "-", "-".join(words).lower()),
            "runtime": runtime,
            "gpu": device.gpu,
            "cc": (device.cc,),
            "version": (version,),
            "os": device.os,
            "arch": device.arch,
            "external": device.os == "windows",
        }
    )
