"""A formula's factors: a number, a category or a spline. A term is a product of one column of each of its factors."""

import ast
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from fedbench.columns import Column
from fedbench.final.formulas import splines
from fedbench.final.formulas.expressions import (
    Checker,
    ColumnEvaluator,
    called,
    is_number,
    level_of,
    literal,
    parsed,
    written,
)
from fedbench.utils.errors import FedbenchError

_USAGE = {
    "C": "C(stage), C(stage, Treatment('II')) or, for a number, C(score, levels=[1, 2, 3])",
    "rcs": "rcs(age, 4) or rcs(age, knots=[40, 55, 70])",
    "cr": "cr(age, df=4) or cr(age, knots=[50, 60], lower_bound=30, upper_bound=80)",
}
_ARGUMENTS = {
    "C": ("contrasts", "levels"),
    "rcs": ("knots",),
    "cr": ("df", "knots", "lower_bound", "upper_bound"),
}


@dataclass(frozen=True)
class Factor:
    name: str
    """As it stands in the name of a term."""
    code: str
    """The expression of the number, or of what has the levels or the knots."""
    kind: Literal["number", "levels", "rcs", "cr"] = "number"
    levels: tuple[str, ...] = ()
    codes: tuple[float, ...] = ()
    """The value of `code` for each level."""
    reference: int = 0
    knot_count: int = 0
    knots: tuple[float, ...] = ()
    """The knots that the formula states. Without them, they are learned."""

    @cached_property
    def node(self) -> ast.expr:
        return parsed(self.code)

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of the factor's columns, which a term's name has in square brackets.

        A number has one column, and no label.
        """
        return self.levels or tuple(map(str, range(1, self.knot_count + (self.kind == "cr"))))

    @property
    def sums_to_one(self) -> bool:
        """Whether its columns together repeat an intercept, so that the reference's may have to be left out."""
        return self.kind in ("levels", "cr")

    @np.errstate(all="ignore")
    def basis(self, evaluate: ColumnEvaluator) -> np.ndarray:
        """Return (rows, columns). They are NaN for a gap, and for a value that is none of the levels."""
        x = evaluate(self.node)
        if self.kind == "levels":
            matches = x[:, None] == self.codes
            return np.where(matches.any(1, keepdims=True), matches, np.nan)
        if self.kind == "number":
            return x[:, None]
        knots = self.knots or evaluate.learned[self.name]
        return (splines.cardinal if self.kind == "cr" else splines.restricted_cubic)(x, knots)


def factor_of(name: str, node: ast.expr, checker: Checker) -> Factor:
    """Return the factor that this expression stands for, unless it is off the list."""
    if (column := checker.column(node)) and column.levels:
        return Factor(name, written(node), "levels", column.levels, tuple(map(float, range(len(column.levels)))))
    if not isinstance(node, ast.Call) or (function := called(node)) not in _ARGUMENTS:
        checker.degree(node)
        return Factor(name, written(node))
    names = _ARGUMENTS[function]
    given = dict(zip(names, node.args[1:], strict=False)) | {str(one.arg): one.value for one in node.keywords}
    found = None
    if node.args and len(given) == len(node.args) - 1 + len(node.keywords) and given.keys() <= set(names):
        make = _category if function == "C" else _spline
        found = make(name, node, given, checker)
    if found is None:
        limits = "" if function == "C" else f", with {splines.FEWEST_KNOTS} to {splines.MOST_KNOTS} rising knots"
        raise FedbenchError(f"{name} is not understood. Write it like {_USAGE[function]}{limits}.")
    return found


def _category(name: str, node: ast.Call, given: dict[str, ast.expr], checker: Checker) -> Factor | None:
    column, chosen = checker.column(node.args[0]), literal(given["levels"]) if "levels" in given else None
    if column is None or not isinstance(chosen, list | tuple | None):
        return None
    if column.levels:
        codes = [level_of(column, one) for one in chosen or column.levels]
        levels = tuple(column.levels[at] for at in codes)
    elif chosen and all(map(is_number, chosen)):
        codes, levels = list(chosen), tuple(map(str, chosen))
    else:
        return None
    reference = 0
    if contrasts := given.get("contrasts"):
        if not isinstance(contrasts, ast.Call) or called(contrasts) not in ("Treatment", "contr.treatment"):
            return None
        for base in (*contrasts.args, *(one.value for one in contrasts.keywords)):
            reference = level_of(Column(column.name, "categorical", levels), literal(base))
    if len(set(codes)) < max(len(codes), 2):
        return None
    return Factor(name, written(node.args[0]), "levels", levels, tuple(map(float, codes)), reference)


def _spline(name: str, node: ast.Call, given: dict[str, ast.expr], checker: Checker) -> Factor | None:
    checker.plain_number(node.args[0])
    values = {key: literal(value) for key, value in given.items()}
    kind: Any = called(node)
    knots = values.get("knots")
    if kind == "cr" and values.keys() == {"df"}:
        knots = values["df"]
    elif kind == "cr":
        whole = isinstance(knots, list | tuple) and "df" not in values
        knots = [values.get("lower_bound"), *knots, values.get("upper_bound")] if whole and knots else None
    if isinstance(knots, list | tuple) and all(map(is_number, knots)) and all(a < b for a, b in pairwise(knots)):
        count, stated = len(knots), tuple(map(float, knots))
    elif isinstance(knots, int):
        count, stated = knots, ()
    else:
        return None
    if not splines.FEWEST_KNOTS <= count <= splines.MOST_KNOTS:
        return None
    return Factor(name, written(node.args[0]), kind, knot_count=count, knots=stated)
