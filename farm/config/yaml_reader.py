"""The reader of job and device files: YAML or JSON as plain data, with a line for every value.

Scalars stay text, so that `version: 10.10` keeps its zero; the typed configs convert them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from farm.errors import BadInput
from farm.util.text import not_utf8, read_bytes

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000

Location = tuple[str | int, ...]
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "map", "seq")}
# What word processors and web pages put in place of spaces and quotes.
_PASTED = str.maketrans({"\xa0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", "\x1a": ""})
# A message about such a value does not repeat it, since it may be a password.
_QUOTE = "If it is text, put it in quotes."
_CURLY_QUOTES = ("\u201c\u201d", "\u2018\u2019")


@dataclass
class YamlNode:
    """A scalar, list or mapping with its line. `size` and `depth` count what aliases expand to."""

    line: int
    text: str | None = None
    children: dict[str, "YamlNode"] | list["YamlNode"] | None = None
    key_lines: dict[str, int] = field(default_factory=dict)
    size: int = 1
    depth: int = 1

    def data(self) -> Any:
        if isinstance(self.children, dict):
            return {key: child.data() for key, child in self.children.items()}
        return self.text if self.children is None else [child.data() for child in self.children]

    def line_of(self, location: Location) -> int:
        """The line of a value, or of the nearest thing around it that the file has."""
        node, line = self, self.line
        for step in location:
            if isinstance(node.children, dict) and isinstance(step, str) and step in node.children:
                node, line = node.children[step], node.key_lines[step]
            elif isinstance(node.children, list) and isinstance(step, int) and step < len(node.children):
                node = node.children[step]
                line = node.line
        return line


class _Decoder(yaml.reader.Reader):
    """PyYAML's decoding alone, so that pasted characters can be mended before the parser refuses them."""

    def check_printable(self, data: str) -> None:
        pass


def read_document(path: Path, *, limit: int = MAX_BYTES, or_json: bool = False) -> YamlNode:
    """The one document in a file. `or_json` allows tabs and // comments, which YAML forbids."""
    data = read_bytes(path, limit=limit)
    try:
        text = _Decoder(data).prefix(len(data) + 1).removesuffix("\0")
    except yaml.reader.ReaderError:
        raise not_utf8(path) from None
    if "\0" in text:
        raise not_utf8(path)
    text = re.sub(r"\r\n?", "\n", text).translate(_PASTED)
    if not text.strip() and not or_json:
        raise BadInput(f"{path}: is empty, as after a copy that failed. Restore it, or remove it.")
    if or_json:
        text = re.sub(r"(?m)^ *//.*", "", text.replace("\t", " "))
    invalid = "is neither JSON nor YAML" if or_json else "is not valid YAML"
    try:
        return _Reader(path, yaml.parse(text, Loader=_Loader)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        advice = _advice("".join(text.split("\n")[line : line + 1]), str(error.problem))
        raise BadInput(f"{path}:{line + 1}: {invalid}: {error.problem}.{advice}") from error
    except yaml.reader.ReaderError as error:
        raise BadInput(f"{path}: {invalid}: {str(error).splitlines()[0]}. Remove them.") from error


def _advice(line: str, problem: str) -> str:
    if "\t" in line:
        return "\nIndent with spaces, not tabs."
    if line.lstrip().startswith("```"):
        return "\nRemove the lines with ```, which are Markdown."
    if re.search(r"[\s\[,]\*[*./]", line):
        return "\nPut a pattern that begins with * in quotes."
    if "escape" in problem or "hexdecimal" in problem:
        return "\nWrite a Windows path with forward slashes, or in single quotes."
    return ""


class _Reader:
    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str, YamlNode] = {}

    def _refuse(self, line: int, cause: str) -> BadInput:
        return BadInput(f"{self._path}:{line}: {cause}")

    def document(self) -> YamlNode:
        root = YamlNode(1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 1)
                if node.children is None and node.text is None:
                    continue
                if root.children is not None:
                    raise self._refuse(node.line, "a second YAML document begins. Put it in its own file.")
                root = node
        return root

    def _node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(line, f'the word after "*" names no anchor that ends above it. {_QUOTE}')
            node = self._anchors[event.anchor]
            self._check_depth(line, depth + node.depth - 1)
            return node
        self._check_depth(line, depth)
        if event.tag and event.tag not in _PLAIN_TAGS:
            raise self._refuse(line, f'"!" begins a YAML tag, which means nothing here. {_QUOTE}')
        if isinstance(event, yaml.ScalarEvent):
            node = YamlNode(line, _text(event))
        else:
            node = self._collection(YamlNode(line), isinstance(event, yaml.MappingStartEvent), depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_depth(self, line: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._refuse(line, f"is nested deeper than the limit of {MAX_DEPTH} levels.")

    def _collection(self, node: YamlNode, mapping: bool, depth: int) -> YamlNode:
        items = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            items.append(self._node(event, depth + 1))
            node.size += items[-1].size
            if node.size > MAX_VALUES:
                raise self._refuse(
                    node.line, f"holds more than the limit of {MAX_VALUES:,} values, with aliases expanded."
                )
        node.children = self._pairs(node, items) if mapping else items
        # What "<<" merged in lies at this level, however long the chain of merges.
        values = list(node.children.values()) if isinstance(node.children, dict) else items
        node.size = 1 + sum(value.size for value in values)
        node.depth = 1 + max((value.depth for value in values), default=0)
        return node

    def _pairs(self, node: YamlNode, items: list[YamlNode]) -> dict[str, YamlNode]:
        pairs: dict[str, YamlNode] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if key.text is None:
                raise self._refuse(key.line, "a key must be a name.")
            if key.text in pairs:
                first = node.key_lines[key.text]
                raise self._refuse(key.line, f'"{key.text}" is given twice, first on line {first}. Keep one.')
            pairs[key.text], node.key_lines[key.text] = value, key.line
        if merged := pairs.pop("<<", None):
            for base in merged.children if isinstance(merged.children, list) else [merged]:
                if not isinstance(base.children, dict):
                    raise self._refuse(node.key_lines["<<"], '"<<" needs a mapping to merge.')
                pairs, node.key_lines = base.children | pairs, base.key_lines | node.key_lines
        return pairs


def _text(event: Any) -> str | None:
    text: str = event.value
    if event.style:
        return text
    if len(text) > 1 and text[0] + text[-1] in _CURLY_QUOTES:
        return text[1:-1]
    return None if text in _NULLS else text
