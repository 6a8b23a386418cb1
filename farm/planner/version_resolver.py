"""Which exact TensorRT a partial version stands for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from farm.compat.versions import is_exact, numbers, starts_with
from farm.errors import BadInput
from farm.planner.plan import ResolvedModel
from farm.planner.requirements import Node, Requirements
from farm.planner.targets import Defaults, ResolvedTarget, ToolchainVersion, at_version
from farm.records import Entry


class VersionResolver:
    """Makes a partial version exact: the one that the channel has for the target, else the nodes' newest.

    Calling it gives a target at its exact version, or as it was if that cannot be known yet.
    """

    def __init__(self, published: Iterable[Entry], nodes: Sequence[Node], defaults: Defaults) -> None:
        self._nodes, self._defaults = nodes, defaults
        # By target and runtime: each toolchain in use, and the models and slots that use it.
        self._used: dict[tuple[str, str], dict[ToolchainVersion, set[tuple[str, ...]]]] = defaultdict(dict)
        self._found: dict[Requirements, list[ToolchainVersion]] = {}
        for entry in published:
            if not entry.imported:
                place = entry.built_for
                toolchains = self._used[entry.target, place.runtime]
                users = toolchains.setdefault(ToolchainVersion(place.version, place.cuda, place.l4t), set())
                users.update(_names(entry.whole_name, entry.precision, entry.variant, entry.target_version))

    def __call__(self, model: ResolvedModel, target: ResolvedTarget) -> ResolvedTarget:
        toolchains = self._published(model, target) or self._on_nodes(target.requirements)
        for toolchain in toolchains[:-1]:
            # A newer release may have dropped the GPU.
            with suppress(BadInput):
                return at_version(target, toolchain, self._defaults)
        return at_version(target, toolchains[-1], self._defaults) if toolchains else target

    def _published(self, model: ResolvedModel, target: ResolvedTarget) -> list[ToolchainVersion]:
        """The toolchain of the engine that this replaces, else of its model, else any of the target's."""
        used = self._used[target.config.name, target.runtime]
        # The parts of a model need one version, whatever their precisions.
        slot = ("", "") if model.whole else (model.precision, model.variant)
        own = _names(model.whole_name, *slot, target.written)
        fitting = [
            toolchain
            for toolchain in used
            if starts_with(toolchain.version, target.written) and target.cuda in (None, toolchain.cuda)
        ]
        return sorted(fitting, key=lambda toolchain: (len(own & used[toolchain]), _age(toolchain)))[-1:]

    def _on_nodes(self, requirements: Requirements) -> list[ToolchainVersion]:
        """Newest first. An exact version leaves the CUDA major open, so that any node with it will do."""
        if requirements not in self._found:
            found = {
                ToolchainVersion(
                    toolchain.version, None if is_exact(requirements.version) else toolchain.cuda, node.l4t
                )
                for node in filter(requirements.takes_hardware, self._nodes)
                for toolchain in requirements.toolchains_on(node)
            }
            self._found[requirements] = sorted(found, key=_age, reverse=True)
        return self._found[requirements]


def _names(model: str, precision: str, variant: str, written: str) -> set[tuple[str, ...]]:
    return {(model, written), (model, written, precision, variant)}


def _age(toolchain: ToolchainVersion) -> tuple[tuple[int, ...], int, str]:
    return numbers(toolchain.version), toolchain.cuda or 0, toolchain.l4t or ""
