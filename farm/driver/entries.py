"""The entries that a build's engine would have in a manifest."""

from farm.planner.plan import Build
from farm.planner.profiles import has_batch_axis
from farm.planner.recipe import Recipe
from farm.records import EngineArtifact, Entry, SourceRef


def request_of(recipe: Recipe) -> dict[str, str]:
    return {name: digest[:12] for name, digest in recipe.parts.items()}


def entries_for(build: Build, engine: EngineArtifact, recipe: Recipe) -> tuple[Entry, ...]:
    """One for each target. `recipe` gave the engine, and may cover more GPUs than the build asks for."""
    model, source, rewrites = build.model, build.model.source, recipe.rewrites
    by_flag = recipe.options.precision_flag not in (None, source.info.precision)
    converted = bool(rewrites.precision or rewrites.quantised or rewrites.io_types or by_flag)
    known = {"command": recipe.command(), "computes_in": "fp32" if engine.stayed_in_fp32 else None}

    def entry(target: str, written: str) -> Entry:
        ccs = tuple(each.cc for each in build.targets if each.cc and each.config.name == target)
        return Entry(
            **dict(engine) | known,
            model=model.name,
            precision=model.precision,
            variant=model.variant,
            target=target,
            target_version=written,
            rank=model.rank,
            key=recipe.key(build.requirements.version),
            source=SourceRef(address=source.address, revision=source.revision, sha256=source.sha256),
            request=request_of(recipe),
            files=(*model.plugins[target].shipped, *model.files),
            batch_axis=has_batch_axis(source.info, model.shapes),
            verify=model.verify,
            target_cc=ccs,
            unchecked=ccs,
            weights=source.info.weights,
            metadata=model.metadata,
            converted=converted,
            whole=model.whole.record if model.whole else None,
        )

    slots = dict.fromkeys((each.config.name, each.written) for each in build.targets)
    return tuple(entry(*slot) for slot in slots)
