"""Graphs that go wrong as real ones do, and short ways to analyse them."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from farm.graph.accuracy.analysis import analyze_graph
from farm.graph.accuracy.cases import Case, points
from farm.graph.accuracy.compare import compare, tolerance_for
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.reference import read_reference, write_reference
from farm.graph.accuracy.samples import read_samples
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import Rewrites, Source, SourceFile
from farm.graph.inspect import inspect_graph
from farm.graph.rewrite_cache import rewritten
from farm.records import Range
from farm.util.hashing import hash_file
from tests.support.networks import FLOAT, INT64, Network, ints

FP16, MEASURED = Rewrites("fp16"), Rewrites("fp16", measured=True)


def source_of(path):
    info, digest = inspect_graph(path), hash_file(path)
    files = [
        SourceFile(name, digest, (path.parent / name).stat().st_size)
        for name in (path.name, *info.data_files)
    ]
    return Source(str(path), None, digest, tuple(files), info)


def profile_of(info, **dims):
    """A dimension that `dims` lacks runs from 1 to 4."""

    def sizes(tensor, point):
        return tuple(s if isinstance(s, int) else dims.get(s, (1, 2, 4))[point] for s in tensor.shape)

    return {t.name: Range(min=sizes(t, 0), opt=sizes(t, 1), max=sizes(t, 2)) for t in info.inputs}


def saved(path, arrays):
    if arrays is None:
        return None
    np.savez(file := path.with_name("samples.npz"), **arrays)
    return file


def analyze(path, rewrites=FP16, samples=None, **dims):
    source = source_of(path)
    profiles = [profile_of(source.info, **dims)]
    given = read_samples(source.info, profiles, saved(path, samples))
    return analyze_graph(path, source, rewrites, profiles, samples=given)


def reference(path, samples=None, **dims):
    source, file = source_of(path), path.parent.parent / "reference.npz"
    profiles = [profile_of(source.info, **dims)]
    write_reference(path, source, profiles, file, read_samples(source.info, profiles, saved(path, samples)))
    return read_reference(file)


def cases_of(path, *profiles, inputs=None, outputs=None, seed=0):
    """The samples, and made-up inputs at each min, opt and max."""
    info = inspect_graph(path)
    samples = read_samples(info, profiles, inputs, outputs)
    maker = InputMaker(info, input_domains(path), samples[0].inputs if samples else None)
    return samples + [Case(name, n, maker.ordinary(sizes, seed), None) for name, n, sizes in points(profiles)]


def verdict(actual, expected, precision="fp16", *, atol=None, rtol=None, **leeway):
    return compare(
        actual, Case("", 0, {}, expected, **leeway), precision, tolerance_for(precision, atol, rtol)
    )


def evaluate(path, inputs):
    """The output of ONNX's own evaluator, which rounds after every node and shares nothing with ours."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(path)).run(None, inputs)[0]


def fp16_error(path, inputs, kept=()):
    """The largest error of the fp16 graph, as a share of the largest output."""
    want, got = evaluate(path, inputs), evaluate(rewritten(path, hash_file(path), MEASURED, kept), inputs)
    return float(np.nan_to_num(np.abs(got - want).max() / np.abs(want).max(), nan=np.inf))


def rows(net, path, width=64, dtype=FLOAT, **options):
    return net.save(path, {"x": (dtype, ["batch", 64])}, {"y": (dtype, ["batch", width])}, **options)


def special_token(path, token, length=8, **options):
    """One embedding among 5,000 overflows the layer after it."""
    net = Network()
    table = net.random(5000, 16)
    table[token] *= 3000
    embedded = net.Gather(table, "ids")
    up = net.Relu(net.MatMul(embedded, net.random(16, 64, scale=2), name="up"))
    summed = net.Add(embedded, net.MatMul(up, net.random(64, 16, scale=2), name="down"))
    normed = net.LayerNormalization(summed, np.ones(16, np.float32))
    net.MatMul(normed, net.random(16, 128, scale=0.2), name="head", out="y")
    return net.save(
        path, {"ids": (INT64, ["batch", length])}, {"y": (FLOAT, ["batch", length, 128])}, **options
    )


def log_mel(path):
    """The power of quiet sound is below fp16's smallest number."""
    net = Network()
    phase = np.arange(33)[:, None] * np.arange(64) * 2 * np.pi / 64
    dft = (np.concatenate([np.cos(phase), np.sin(phase)]) * np.hanning(64))[:, None].astype(np.float32)
    bank = np.maximum(0, 1 - np.abs(np.arange(33)[:, None] - np.arange(4, 32, 4)) / 4).astype(np.float32)
    spectrum = net.Reshape(net.Conv("x", dft, strides=[32], name="dft"), ints(1, 2, 33, 15))
    power = net.Transpose(net.ReduceSumSquare(spectrum, axes=[1], keepdims=0), perm=[0, 2, 1])
    net.Log(net.Max(net.MatMul(power, bank / 16, name="mel"), 1e-10), out="y")
    return net.save(path, {"x": (FLOAT, [1, 1, 512])}, {"y": (FLOAT, [1, 15, 7])})
