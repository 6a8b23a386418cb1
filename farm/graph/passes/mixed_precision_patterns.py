"""The user's `keep_fp32`: operator types and glob patterns of node names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
import onnx_ir as ir

from farm.graph.read_structure import read_structure
from farm.graph.walk import all_nodes
from farm.util.text import suggest

_Node = ir.Node | onnx.NodeProto


def matches(pattern: str, node: _Node) -> bool:
    return pattern in (node.op_type, node.name) or fnmatchcase(node.name or "", pattern)


def unmatched_message(pattern: str, nodes: Sequence[_Node]) -> str:
    known = {node.op_type for node in nodes} | {node.name for node in nodes if node.name}
    return f'keep_fp32: "{pattern}" matches no operator type or node name of the graph. ' + suggest(
        pattern, known
    )


def unmatched_patterns(graph: Path, patterns: Sequence[str]) -> dict[str, str]:
    """The patterns that match nothing, each with a message for the user. No weights are read."""
    nodes = list(all_nodes(read_structure(graph))) if patterns else []
    return {
        pattern: unmatched_message(pattern, nodes)
        for pattern in patterns
        if not any(matches(pattern, node) for node in nodes)
    }
