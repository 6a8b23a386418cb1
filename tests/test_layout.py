"""The source says what each thing is, and gives each name one meaning."""

import ast
from collections import Counter

from tests.support.toolchains import ROOT

MODULES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "farm").rglob("*.py")}
CLASSES = [node for module in MODULES.values() for node in module.body if isinstance(node, ast.ClassDef)]


def test_every_module_and_public_class_says_what_it_is():
    assert [path for path, module in MODULES.items() if not ast.get_docstring(module)] == []
    public = [node for node in CLASSES if not node.name.startswith("_")]
    # One that begins with a name in backticks only glosses a field.
    assert [node.name for node in public if (ast.get_docstring(node) or "`").startswith("`")] == []


def test_no_two_classes_share_a_name():
    assert [name for name, count in Counter(node.name for node in CLASSES).items() if count > 1] == []


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs" / "architecture.md").read_text()
    packages = {path.parts[1].removesuffix(".py") for path in MODULES} - {"__init__", "__main__"}
    assert [name for name in sorted(packages) if f"`{name}`" not in page] == []
