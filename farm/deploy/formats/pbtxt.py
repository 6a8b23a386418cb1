"""Protobuf's text format, read and written with no schema, since a device has no protobuf."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

# By field, its values: messages, or scalars as they were written. A comment is a key that starts with "#".
Message = dict[str, list[Any]]

_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_TOKEN = re.compile(rf"#[^\r\n]*|(?:{_STRING})(?:\s*(?:{_STRING}))*|[\w.+-]+|\S")
_SCALAR = re.compile(r"""[\w.+-]|["'].""")
_CLOSING = {"{": "}", "<": ">"}
_MAX_DEPTH = 32


def quoted(text: str) -> str:
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def strings(message: Message, *path: str) -> list[str]:
    """The texts in the field at `path`."""
    bodies = ("".join(part[1:-1] for part in re.findall(_STRING, str(v))) for v in _values(message, path))
    raw = (body.encode(errors="surrogateescape").decode("unicode_escape", "replace") for body in bodies)
    return [text.encode("latin-1", "replace").decode(errors="replace") for text in raw]


def messages(message: Message, *path: str) -> list[Message]:
    """The messages in the field at `path`."""
    return [value for value in _values(message, path) if isinstance(value, dict)]


def _values(message: Message, path: tuple[str, ...]) -> list[Any]:
    parents = messages(message, *path[:-1]) if path[1:] else [message]
    return [value for parent in parents for value in parent.get(path[-1], ())]


def render(message: Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    for name, values in message.items():
        if name.startswith("#"):
            yield from values
        elif not any(isinstance(value, dict) for value in values):
            single = len(values) == 1 and name != "dims"
            yield f"{name}: {values[0]}" if single else f"{name}: [{', '.join(values)}]"
        else:
            for value in values:
                yield from (f"{name} {{", *(f"  {line}" for line in _lines(value)), "}")


def parse(text: str) -> Message:
    """Raises a ValueError that begins with the number of the line."""
    return _Parser(text).message("", 0)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = deque(_TOKEN.finditer(text))
        self._comments: Message = {}

    def message(self, closing: str, depth: int) -> Message:
        found: Message = {}
        while True:
            ends = self._skip(closing)
            found |= self._comments
            self._comments = {}
            if ends:
                return found
            if not self._peek().isidentifier() or depth > _MAX_DEPTH:
                raise self._unexpected()
            values = found.setdefault(self._take(), [])
            self._skip(":")
            if not self._skip("["):
                self._add(values, depth)
            else:
                while not self._skip("]"):
                    self._add(values, depth)
                    self._skip(",")
            self._skip(",", ";")

    def _add(self, values: list[Any], depth: int) -> None:
        nested = self._peek() in _CLOSING
        if not (nested or _SCALAR.match(self._peek())) or (values and isinstance(values[0], dict) != nested):
            raise self._unexpected()
        values.append(self.message(_CLOSING[self._take()], depth + 1) if nested else self._take())

    def _peek(self) -> str:
        """The next token, or "" at the end. Comments before it are set aside for the message."""
        while self._tokens and self._tokens[0][0].startswith("#"):
            comment = self._tokens.popleft()
            self._comments[f"#{comment.start()}"] = [comment[0]]
        return self._tokens[0][0] if self._tokens else ""

    def _take(self) -> str:
        return self._tokens.popleft()[0] if self._tokens else ""

    def _skip(self, *tokens: str) -> bool:
        if found := self._peek() in tokens:
            self._take()
        return found

    def _unexpected(self) -> ValueError:
        position = self._tokens[0].start() if self._tokens else len(self._text.rstrip())
        line = self._text.count("\n", 0, position) + 1
        return ValueError(f"{line}: did not expect {repr(self._peek()[:40]) if self._tokens else 'the end'}")
