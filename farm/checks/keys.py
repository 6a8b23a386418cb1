"""The key of a check, and what it tells of how the check was made."""

from collections.abc import Iterator

from farm.compat.gpus import gpu_model
from farm.records import COMPARE_VERSION, Check, Entry, Verification
from farm.util.hashing import hash_value

# How far a check is from what an entry asks for today. A check by an earlier rule of comparison has a
# distance between `WITHOUT_GRAPH` and `OTHER_SETTINGS`.
CURRENT, WITHOUT_GRAPH, OTHER_SETTINGS = 0, 1, 1000


def check_basis(entry: Entry, with_graph: bool = True) -> str:
    """A hash of all that a check's result depends on, but for the engine, the GPU and the runtime."""
    forward = ["forward"] if _is_forward(entry) else []
    return hash_value([*_settings(entry, with_graph), COMPARE_VERSION, *forward])


def check_key(basis: str, gpu: str, version: str) -> str:
    return hash_value([basis, gpu_model(gpu), version])


def distance(check: Check, entry: Entry) -> int:
    """`CURRENT` for a check with the entry's graph, samples and tolerances, by today's rule."""
    keys = (check_key(basis, check.gpu, check.version) for basis in _bases(entry))
    return next((index for index, key in enumerate(keys) if key == check.key), OTHER_SETTINGS)


def is_by_earlier_rule(check: Check, entry: Entry) -> bool:
    return WITHOUT_GRAPH < distance(check, entry) < OTHER_SETTINGS


def has_unproved_flag(entry: Entry) -> bool:
    """Only a check that knew of the flag tells whether an import embeds the runtime that it claims to."""
    return entry.imported and _is_forward(entry)


def is_of_forward_twin(check: Check, entry: Entry) -> bool:
    """Whether the check was made for an entry that differs from this one only by the forward flag."""
    forward = entry.built_for.model_copy(update={"forward_compatible": True})
    twin = entry.model_copy(update={"built_for": forward, "narrowed_from": None})
    return not _is_forward(entry) and distance(check, twin) <= WITHOUT_GRAPH


def _bases(entry: Entry) -> Iterator[str]:
    yield check_basis(entry)
    yield check_basis(entry, with_graph=False)
    # Stored keys from before 0.3 leave out the forward flag.
    for rule in () if has_unproved_flag(entry) else range(COMPARE_VERSION, 0, -1):
        yield hash_value([*_settings(entry, True), rule])


def _settings(entry: Entry, with_graph: bool) -> list[object]:
    verify = entry.verify or Verification()
    graph = entry.source.sha256 if entry.source and with_graph else None
    evaluation = [verify.evaluation.digest] if verify.evaluation else []
    return [graph, entry.precision, verify.samples, verify.atol, verify.rtol, *evaluation]


def _is_forward(entry: Entry) -> bool:
    return (entry.narrowed_from or entry.built_for).forward_compatible
