"""The arithmetic inside a formula's terms. Python's parser reads it, and this module alone computes it.

Nothing is executed. The list is short on purpose: `exp`, `abs`, high powers and a pole of the author's choosing could
each make a term that is about 0 for all patients but one.
"""

import ast
import keyword
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedbench.columns import Column
from fedbench.utils.errors import FedbenchError, unknown_name

ALLOWED = "log, log2, log10, log1p, sqrt, center, scale, I, C, rcs, cr and offset"
OF_POSITIVES = {"log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p, "sqrt": np.sqrt}
CENTRED = ("center", "scale")
WHOLE_FACTORS = ("C", "rcs", "cr", "offset")
MOST_DEGREE = 3
_ARITHMETIC: dict[type, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply},
    **{ast.Div: np.divide, ast.Pow: np.power},
}
_COMPARISONS: dict[type, Any] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt},
    **{ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_QUOTED = "_quoted_"
_ENCODED = re.compile(_QUOTED + "((?:[0-9a-f]{2})*)")
_BACKTICKS = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")


def parsed(code: str) -> ast.expr:
    """Return the syntax tree of an expression, in which backticks may quote a column's name."""
    plain = _BACKTICKS.sub(lambda found: found[1] or code_of(found[2]), code)
    try:
        return ast.parse(plain.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FedbenchError(f"{code!r} is no expression. Put backticks around a column's name with spaces.") from error


def code_of(name: str) -> str:
    """Return the expression for a column with any name."""
    return _QUOTED + name.encode().hex()


def _name(hexadecimal: str) -> str:
    return bytes.fromhex(hexadecimal).decode(errors="replace")


def _quoted(name: str) -> str:
    return name if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def written(node: ast.expr) -> str:
    """Return an expression in one spelling, with backticks only where they are needed."""
    return _ENCODED.sub(lambda found: _quoted(_name(found[1])), ast.unparse(node))


def column_name(node: ast.Name) -> str:
    return _ENCODED.sub(lambda found: _name(found[1]), node.id)


def called(node: ast.expr) -> str | None:
    """Return the name of the function, if the node is a call. NumPy's prefix is allowed for its functions."""
    if not isinstance(node, ast.Call):
        return None
    name = written(node.func)
    return name.removeprefix("np.") if name.removeprefix("np.") in OF_POSITIVES else name


def within(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the node, and every expression that its value is computed from."""
    yield node
    parts = node.args[:1] if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    for part in parts:
        if isinstance(part, ast.expr):
            yield from within(part)


def columns_in(node: ast.expr) -> list[str]:
    return list(dict.fromkeys(column_name(one) for one in within(node) if isinstance(one, ast.Name)))


def literal(node: ast.expr) -> Any:
    """Return a number, a text or a list that is written out."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError) as error:
        raise FedbenchError(f"{written(node)} must be written out, as a number, a quoted level or a list.") from error


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15


def level_of(column: Column, value: object) -> int:
    """Return the position of a level, which may be written as a number."""
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if text not in column.levels:
        raise unknown_name(f"level of {column.name}", text, column.levels)
    return column.levels.index(text)


@dataclass(frozen=True)
class Checker:
    """Refuses an expression that is off the list, or that names a column which the table lacks."""

    columns: Mapping[str, Column]

    def column(self, node: ast.expr) -> Column | None:
        """Return the column, if the node is no more than its name."""
        if not isinstance(node, ast.Name):
            return None
        if column_name(node) not in self.columns:
            raise unknown_name("column", column_name(node), self.columns)
        return self.columns[column_name(node)]

    def degree(self, node: ast.expr) -> float:
        """Return the degree of a number as a polynomial, in which a logarithm or a quotient counts as a factor."""
        if (found := self._degree(node)) > MOST_DEGREE:
            raise _fault(
                node, f"has a power above {MOST_DEGREE}, which the most extreme patient would decide. Take rcs()"
            )
        return found

    def _degree(self, node: ast.expr) -> float:
        match node:
            case ast.Constant(value) if is_number(value):
                return 0
            case ast.Name() if column := self.column(node):
                if column.levels:
                    raise _fault(
                        node,
                        f"has levels, and is no number. Compare it, as in I({written(node)} == {column.levels[0]!r})",
                    )
                return 1
            case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
                return self.degree(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return max(self.degree(left), self.degree(right))
            case ast.BinOp(left, ast.Mult(), right):
                return self.degree(left) + self.degree(right)
            case ast.BinOp(left, ast.Div(), right):
                return self.degree(left) + self._positive(right, node, sums=False)
            case ast.BinOp(left, ast.Pow(), right) if is_number(power := literal(right)):
                whole = power == int(power) > 0
                return abs(power) * (self.degree(left) if whole else self._positive(left, node, sums=power > 0))
            case ast.Compare(_, [op], _) if type(op) in _COMPARISONS:
                self._comparison(node)
                return 0
            case ast.Call(_, arguments, keywords):
                return self._call(node, arguments, keywords)
        raise _fault(
            node, "is not allowed in a formula. It takes columns, numbers, + - * / **, and one comparison at a time"
        )

    def _call(self, node: ast.expr, arguments: Sequence[ast.expr], keywords: Sequence[ast.keyword]) -> float:
        if (name := called(node)) in WHOLE_FACTORS:
            raise _fault(node, "cannot stand inside another function. Write it as a term of its own")
        if name not in (*OF_POSITIVES, *CENTRED, "I"):
            raise FedbenchError(f"A formula cannot call {name}. It may call {ALLOWED}.")
        if len(arguments) != 1 or keywords:
            raise _fault(node, "must have one argument, and no other")
        if name in CENTRED:
            self.plain_number(arguments[0])
        if name in OF_POSITIVES:
            return min(self._positive(arguments[0], node, sums=True), 1)
        return self.degree(arguments[0])

    def plain_number(self, node: ast.expr) -> None:
        """Refuse what cannot be centred or given knots."""
        self.degree(node)
        if any(called(one) in CENTRED for one in within(node)):
            raise _fault(node, "is centred inside a spline or another centring, which changes nothing. Leave that out")

    def _positive(self, node: ast.expr, whole: ast.expr, sums: bool) -> float:
        """Return the degree of a divisor or a logarithm's argument, whose zero the formula's author must not place."""
        degree = self.degree(node)
        for one in within(node):
            shifts = isinstance(one, ast.BinOp) and isinstance(one.op, ast.Sub if sums else ast.Add | ast.Sub)
            negative = isinstance(one, ast.UnaryOp) and not any(
                isinstance(power, ast.BinOp) and isinstance(power.op, ast.Pow) and power.right is one
                for power in within(node)
            )
            if shifts or negative or isinstance(one, ast.Compare) or called(one) not in (None, "sqrt", "I"):
                allowed = "multiply, divide or add" if sums else "multiply or divide"
                raise _fault(
                    whole,
                    f"could single out the patient for whom {written(node)} is nearest 0. There, "
                    f"only {allowed} columns and positive numbers",
                )
        return degree

    def _comparison(self, node: ast.Compare) -> None:
        """Refuse all but a cut-off in a column or a ratio, since the patients on its sides will be counted."""
        left, right = node.left, node.comparators[0]
        parts = [left.left, left.right] if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Div) else [left]
        if not all(map(self.column, parts)) or columns_in(right):
            raise _fault(node, "must compare a column, or the ratio of two, with a number or a quoted level")
        if (column := self.column(left)) and column.levels:
            level_of(column, literal(right))
            if column.kind != "ordinal" and not isinstance(node.ops[0], ast.Eq | ast.NotEq):
                raise _fault(left, "has levels without an order. Compare it with == or !=")
            return
        self.degree(left)
        if not is_number(literal(right)):
            raise _fault(left, "is a number. Compare it with one")


def cut_off(node: ast.Compare, columns: Mapping[str, Column]) -> tuple[Any, float]:
    """Return a comparison's operator, and its number or the position of its level."""
    column, value = (
        columns[column_name(node.left)] if isinstance(node.left, ast.Name) else None,
        literal(node.comparators[0]),
    )
    return _COMPARISONS[type(node.ops[0])], level_of(column, value) if column and column.levels else value


def _fault(node: ast.expr, why: str) -> FedbenchError:
    return FedbenchError(f"{written(node)} {why}.")


@dataclass(frozen=True)
class ColumnEvaluator:
    """Computes checked expressions in one table. A gap gives NaN, and so may a value that has no logarithm."""

    columns: Mapping[str, Column]
    values: Mapping[str, np.ndarray]
    """As `as_numbers` gives them."""
    learned: Mapping[str, Sequence[float]]
    """The mean and the standard deviation behind each `center` and `scale`."""

    @np.errstate(all="ignore")
    def __call__(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return np.float64(literal(node))
            case ast.Name():
                return self.values[column_name(node)]
            case ast.UnaryOp(op, operand):
                return -self(operand) if isinstance(op, ast.USub) else self(operand)
            case ast.BinOp(left, op, right):
                return _ARITHMETIC[type(op)](self(left), self(right))
            case ast.Compare(left):
                x, (compare, value) = self(left), cut_off(node, self.columns)
                return np.where(np.isnan(x), np.nan, compare(x, value))
        assert isinstance(node, ast.Call)
        name, x = called(node), self(node.args[0])
        if name in CENTRED:
            mean, spread = self.learned[written(node)]
            return (x - mean) / (spread if name == "scale" else 1.0)
        return OF_POSITIVES[name](x) if name in OF_POSITIVES else x
