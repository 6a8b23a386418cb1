"""Sizes that follow from others, like "past + 1" or "2*batch". The text is parsed and never run."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from farm.errors import BadInput

Sizes = tuple[int, int, int]

_LONGEST = 200
_LARGEST = 2**31 - 1
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
# As SymPy prints them, which PyTorch's exporter and ONNX Runtime's shape inference use.
_FUNCTIONS: dict[tuple[str, int], Callable[..., Any]] = {
    ("floor", 1): math.floor,
    ("ceil", 1): math.ceil,
    ("ceiling", 1): math.ceil,
    ("min", 2): min,
    ("max", 2): max,
    ("mod", 2): operator.mod,
}
_Term = Callable[[Mapping[str, int]], Fraction]


@dataclass(frozen=True)
class Formula:
    """Arithmetic on the sizes of the dimensions in `names`."""

    text: str
    names: tuple[str, ...]
    _term: _Term = field(compare=False, repr=False)

    def sizes(self, ranges: Mapping[str, Sizes]) -> Sizes:
        """Its value at min, at opt and at max."""
        least, best, most = (self._at({name: ranges[name][i] for name in self.names}) for i in range(3))
        return least, best, most

    def _at(self, sizes: Mapping[str, int]) -> int:
        try:
            value = self._term(sizes)
            if value.denominator == 1 and 0 <= value <= _LARGEST:
                return int(value)
            cause = f"is {str(value)[:30]}, which is no size"
        except ZeroDivisionError:
            cause = "divides by zero"
        where = " and ".join(f"{name} = {size}" for name, size in sizes.items())
        raise BadInput(f'with {where}, "{self.text}" {cause}.')


def parse_formula(text: str) -> Formula | None:
    """None unless `text` is arithmetic on whole numbers and at least one name."""
    if len(text) > _LONGEST:
        return None
    names: list[str] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            term = _term(ast.parse(text.strip(), mode="eval").body, names)
    except (SyntaxError, ValueError, MemoryError):  # the last is the parser's word for deep nesting
        return None
    return Formula(text, tuple(dict.fromkeys(names)), term) if names else None


def _term(node: ast.expr, names: list[str]) -> _Term:
    match node:
        case ast.Constant(value=int(number)):
            return lambda sizes: Fraction(number)
        case ast.Name(id=name):
            names.append(name)
            return lambda sizes: Fraction(sizes[name])
        case ast.UnaryOp(op=ast.USub()):
            function, operands = operator.sub, [ast.Constant(0), node.operand]
        case ast.BinOp(left=ast.Name(), op=ast.Pow(), right=ast.Constant(value=2 | 3)):
            function, operands = operator.pow, [node.left, node.right]
        case ast.BinOp() if type(node.op) in _OPERATORS:
            function, operands = _OPERATORS[type(node.op)], [node.left, node.right]
        case ast.Call(func=ast.Name(id=name), keywords=[]) if (name.lower(), len(node.args)) in _FUNCTIONS:
            function, operands = _FUNCTIONS[name.lower(), len(node.args)], node.args
        case _:
            raise ValueError
    terms = [_term(operand, names) for operand in operands]
    return lambda sizes: Fraction(function(*(term(sizes) for term in terms)))
