"""Small networks with the structure of real exports, and seeded weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
MAX_POSITIONS = 512


class Network:
    """Builds a graph a node at a time: `net.Relu("x")` adds one and returns the name of its result.

    Arrays among a node's inputs become initializers, and Python floats fp32 scalars.
    """

    def __init__(self, prefix=""):
        self.nodes, self.initializers, self.prefix = [], [], prefix
        self.rng = np.random.default_rng(0)

    def __getattr__(self, op_type):
        def add(*inputs, out=None, name=None, **attributes):
            names = [value if isinstance(value, str) else self.weight(value) for value in inputs]
            name = name or f"{self.prefix}/{op_type}_{len(self.nodes)}"
            out = out or f"{name}_output"
            outputs = [out] if isinstance(out, str) else out
            self.nodes.append(helper.make_node(op_type, names, outputs, name, **attributes))
            return out

        return add

    def weight(self, value):
        name = f"{self.prefix}weight_{len(self.initializers)}"
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def random(self, *shape, scale=1.0, mean=0.0):
        return (self.rng.standard_normal(shape) * scale + mean).astype(np.float32)

    def graph(self, inputs, outputs):
        """Inputs and outputs map a name to its type and shape."""
        declared = [
            [helper.make_tensor_value_info(name, *kind) for name, kind in side.items()]
            for side in (inputs, outputs)
        ]
        return helper.make_graph(self.nodes, self.prefix or "network", *declared, self.initializers)

    def save(self, path, inputs, outputs, *, opset=17, ir_version=9, functions=(), **options):
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(
            self.graph(inputs, outputs), opset_imports=opsets, ir_version=ir_version, functions=functions
        )
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path, **options)
        return Path(path)


def ints(*values):
    return np.array(values, np.int64)


def bert_like(path, layers=2, hidden=64, heads=4, vocab=1000):
    """An encoder as PyTorch exports it before opset 17, for sequences of up to 512. Output: `hidden`."""
    net = Network()

    def dense(x, rows, columns):
        return net.Add(
            net.MatMul(x, net.random(rows, columns, scale=rows**-0.5)), net.random(columns, scale=0.1)
        )

    def layer_norm(x):
        centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-12))
        scaled = net.Mul(net.Div(centred, deviation), net.random(hidden, scale=0.1, mean=1.0))
        return net.Add(scaled, net.random(hidden, scale=0.1))

    def split_heads(x, perm):
        return net.Transpose(
            net.Reshape(dense(x, hidden, hidden), ints(0, 0, heads, hidden // heads)), perm=perm
        )

    length = net.Gather(net.Shape("input_ids"), ints(1))
    positions = net.Slice(np.arange(MAX_POSITIONS, dtype=np.int64)[None], ints(0), length, ints(1))
    x = net.Add(
        net.Gather(net.random(vocab, hidden), "input_ids"),
        net.Gather(net.random(2, hidden), "token_type_ids"),
    )
    x = layer_norm(net.Add(x, net.Gather(net.random(MAX_POSITIONS, hidden), positions)))
    visible = net.Cast(net.Unsqueeze("attention_mask", ints(1, 2)), to=FLOAT)
    mask = net.Mul(net.Sub(1.0, visible), float(np.finfo(np.float32).min))
    for _ in range(layers):
        scores = net.MatMul(split_heads(x, [0, 2, 1, 3]), split_heads(x, [0, 2, 3, 1]))
        attention = net.Softmax(net.Add(net.Div(scores, (hidden // heads) ** 0.5), mask), axis=-1)
        context = net.Transpose(net.MatMul(attention, split_heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = layer_norm(net.Add(dense(net.Reshape(context, ints(0, 0, hidden)), hidden, hidden), x))
        wide = dense(x, hidden, 4 * hidden)
        gelu = net.Mul(net.Mul(wide, net.Add(net.Erf(net.Div(wide, 2**0.5)), 1.0)), 0.5)
        x = layer_norm(net.Add(dense(gelu, 4 * hidden, hidden), x))
    net.Identity(x, out="hidden")
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (INT64, ["batch", "sequence"]))
    return net.save(path, inputs, {"hidden": (FLOAT, ["batch", "sequence", hidden])}, opset=14)


def resnet_like(path):
    """A stem, three residual blocks and a classifier. Output: `logits`."""
    net = Network()

    def conv(x, before, after, size=3, stride=1):
        kernel = net.random(after, before, size, size, scale=(before * size * size) ** -0.5)
        x = net.Conv(x, kernel, kernel_shape=[size] * 2, pads=[size // 2] * 4, strides=[stride] * 2)
        scale, bias, mean, variance = (net.random(after, scale=0.1, mean=m) for m in (1.0, 0.0, 0.0, 1.0))
        return net.BatchNormalization(x, scale, bias, mean, variance)

    x = net.MaxPool(net.Relu(conv("images", 3, 16, 7, 2)), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for before, after, stride in ((16, 16, 1), (16, 32, 2), (32, 64, 2)):
        shortcut = x if stride == 1 else conv(x, before, after, 1, stride)
        x = net.Relu(net.Add(conv(net.Relu(conv(x, before, after, 3, stride)), after, after), shortcut))
    pooled = net.Flatten(net.GlobalAveragePool(x))
    net.Gemm(pooled, net.random(10, 64, scale=0.125), net.random(10, scale=0.1), transB=1, out="logits")
    return net.save(path, {"images": (FLOAT, ["batch", 3, 64, 64])}, {"logits": (FLOAT, ["batch", 10])})


def guarded_attention(path, axis=-1, filler=0.0):
    """As PyTorch exports it for a mask of booleans, under which a whole row may be hidden. Output: `y`."""
    net = Network()
    queries, keys, values = (net.MatMul("x", net.random(32, 32, scale=0.1)) for _ in range(3))
    scores = net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2]))
    shares = net.Softmax(net.Add(scores, net.Where("visible", 0.0, -np.inf)), axis=axis)
    net.MatMul(net.Where(net.IsNaN(shares), filler, shares), values, out="y")
    heads, mask = (FLOAT, ["batch", 4, 64, 32]), (TensorProto.BOOL, ["batch", 1, 64, 64])
    return net.save(path, {"x": heads, "visible": mask}, {"y": heads})


def overflowing(path):
    """Every weight fits in fp16, but the second product reaches millions. Output: `y`.

    The Relu nodes keep TensorRT from folding the products into one that would not overflow.
    """
    net = Network()
    x = net.Relu(net.MatMul("x", net.random(64, 64, scale=100.0)))
    x = net.Relu(net.MatMul(x, net.random(64, 64, scale=1000.0)))
    net.MatMul(x, net.random(64, 64, scale=1e-3), out="y")
    return net.save(path, {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, ["n", 64])})


def behind_links(path, root):
    """Move a model's folder into the layout of the hub's cache, and return the graph's new path."""
    snapshot, blobs = root / "models--a--b/snapshots/main", root / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for index, file in enumerate(sorted(path.parent.iterdir())):
        file.rename(blobs / str(index))
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    return snapshot / path.name
