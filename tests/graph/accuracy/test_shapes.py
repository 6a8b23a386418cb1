import subprocess
import sys

from farm.graph.accuracy.memory import analysis_memory, reference_memory
from farm.graph.accuracy.shapes import analysed_profiles, doubled, one_row, small_shapes
from farm.graph.info import GraphInfo, GraphTensor, Rewrites, Source, SourceFile
from farm.records import Range
from tests.graph.accuracy.support import profile_of

TEXT = GraphInfo((GraphTensor("ids", "int64", ("batch", "sequence")),), ())
CACHE = GraphInfo(tuple(GraphTensor(name, "int64", ("batch", name)) for name in ("new", "past", "total")), ())


def test_only_an_analysis_that_rounds_nothing_serves_every_opt():
    profiles = [[profile_of(TEXT, sequence=(1, length, 256))] for length in (64, 65)]
    for rewrites, is_shared in ((Rewrites(), True), (Rewrites("fp16"), False)):
        first, second = (analysed_profiles(TEXT, rewrites, each) for each in profiles)
        assert (first == second) == is_shared


def test_lengths_double_on_one_row_and_then_the_batch_does():
    profile = profile_of(TEXT, batch=(4, 4, 6), sequence=(1, 50, 256))
    start = one_row(TEXT, profile, small_shapes(TEXT, profile))
    assert start == {"ids": [1, 16]}
    assert [each["ids"] for each in doubled(TEXT, profile, start, "opt", batch=False)] == [[1, 32], [1, 50]]
    assert [each["ids"][0] for each in doubled(TEXT, profile, start, "max", batch=True)] == [2, 4, 6]


def test_a_dimension_that_is_the_sum_of_two_stays_so():
    profile = profile_of(CACHE, new=(1, 1, 9), past=(0, 64, 255), total=(1, 65, 264))
    start = small_shapes(CACHE, profile)
    assert start == {"new": [1, 9], "past": [1, 16], "total": [1, 25]}
    steps = list(doubled(CACHE, profile, start, "max", batch=False))
    assert all(each["new"][1] + each["past"][1] == each["total"][1] for each in steps)
    assert steps[-1]["total"] == [1, 264]


def test_a_shape_tensor_is_no_batch():
    info = GraphInfo((GraphTensor("size", "int64", (2,), shape_tensor=True),), ())
    profile = {"size": Range(min=(1, 32), opt=(9, 50), max=(99, 64))}
    assert one_row(info, profile, small_shapes(info, profile)) == {"size": [16, 32]}


def test_a_decoders_reference_is_given_room_for_its_logits_and_its_cache():
    ids, cache = ("batch", "new"), ("batch", 180, "past", 64)
    info = GraphInfo(
        (GraphTensor("ids", "int64", ids), GraphTensor("cache", "float32", cache)),
        (
            GraphTensor("logits", "float32", (*ids, 49152)),
            GraphTensor("more", "float32", (*cache[:2], "sum", 64)),
        ),
    )
    source = Source("m.onnx", None, "", (SourceFile("m.onnx", "", 622 << 20),), info)

    def mebibytes(**ranges):
        return reference_memory(source, [profile_of(info, **ranges)]) >> 20

    # SmolLM2-135M has these sizes, and its reference was measured at 3,855 MiB.
    assert 3855 < mebibytes(batch=(1, 1, 4), new=(1, 128, 512), past=(0, 128, 7680)) < 2 * 3855
    assert mebibytes(batch=(1, 1, 1), new=(1, 1, 1), past=(0, 8, 16)) < (analysis_memory(source) >> 20) + 32


def test_planning_loads_no_numerical_library():
    modules = ", ".join(f"farm.graph.accuracy.{name}" for name in ("shapes", "findings", "memory"))
    script = f"import sys, {modules}; assert not {{'numpy', 'onnx'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
