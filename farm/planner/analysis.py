"""Which analysis a build needs."""

from farm.graph.accuracy.shapes import ANALYSIS_VERSION, analysis_shapes
from farm.graph.info import REWRITE_VERSION
from farm.planner.plan import Build
from farm.util.hashing import hash_value


def analysis_key(build: Build) -> str | None:
    """The same for every target, and for all shapes that come to the same small ones."""
    model = build.model
    if build.recipe is None or not model.config.analyze:
        return None
    shapes = analysis_shapes(model.source.info, build.recipe.profiles)
    samples = model.verify.samples[0] if model.verify else None
    rewrites = build.recipe.parts["rewrites"]
    request = [model.source.sha256, rewrites, shapes, samples, ANALYSIS_VERSION, REWRITE_VERSION]
    return hash_value([*request, model.calibration.digest] if model.calibration else request)
