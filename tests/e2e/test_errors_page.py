"""docs/errors.md quotes messages that the code still has."""

import ast
import re

from tests.support.toolchains import ROOT


def strings_in_source():
    """Every string literal but docstrings. The parser joins those that are split over lines."""
    for path in (ROOT / "farm").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


def test_every_quoted_message_is_in_the_source():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in re.findall("`(.*?)`", cell)]
    source = "\n".join(strings_in_source())
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
