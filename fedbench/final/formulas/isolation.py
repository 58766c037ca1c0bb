"""The ways in which a formula could set a few patients apart: cells that it cuts out, and curves that it bends.

The default fit protects the cells of levels, and of yes-or-no terms. A formula adds cut-offs, and numbers that count
only within a cell. Their sums must wait until the pooled counts of those cells are known to be large enough. Several
functions of one column can also combine into a spike at one patient, whose leverage among them is then about 1.
"""

import ast
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from fedbench.final.formulas.expressions import (
    ColumnEvaluator,
    called,
    column_name,
    columns_in,
    cut_off,
    parsed,
    within,
    written,
)
from fedbench.final.formulas.factors import Factor
from fedbench.final.formulas.model_formula import ModelFormula, Product
from fedbench.utils.errors import FedbenchError

MOST_CUT_OFFS, MOST_CUTS = 10, 6
Test = tuple[Callable[[Any, Any], Any], float]
"""An operator, and the value that it compares with."""
CODES = (0.0, 1.0, 2.0)
"""A numeric column with no other values is taken to code a category."""


class Cut(NamedTuple):
    """The classes into which a formula sorts the values of one column, or of one ratio."""

    code: str
    points: tuple[float, ...]
    classes: tuple[int, ...]
    """The classes of the values below the first point, at it, between it and the next, and so on. -1 is in no cell."""

    @staticmethod
    def of(code: str, tests: Collection[Test]) -> "Cut":
        """Return the classes that these tests tell apart."""
        points = sorted({point for _, point in tests})
        positions = range(2 * len(points) + 1)
        answers = [tuple(compare(at, 2 * points.index(point) + 1) for compare, point in tests) for at in positions]
        return Cut(code, tuple(points), tuple(map(list(dict.fromkeys(answers)).index, answers)))

    @staticmethod
    def at_knots(spline: Factor) -> "Cut":
        """Beyond its outer knots a spline is a straight line, so few patients may lie there."""
        between = [at // 2 for at in range(2 * len(spline.knots) - 2)]
        return Cut(spline.code, spline.knots, (-1, *between, -1, -1))

    @property
    def size(self) -> int:
        return max(self.classes) + 1

    def of_rows(self, evaluate: ColumnEvaluator) -> np.ndarray:
        x = evaluate(parsed(self.code))
        positions = np.searchsorted(self.points, x, "left") + np.searchsorted(self.points, x, "right")
        return np.where(np.isnan(x), -1, np.array(self.classes)[positions])


class Partition(NamedTuple):
    """The cells that some cuts make, among the patients who have these columns."""

    name: str
    cuts: tuple[Cut, ...]
    columns: tuple[str, ...] = ()
    multiple: int = 1
    """A cell needs the minimum count this many times, as each further function of a number tells more of its values."""

    @property
    def size(self) -> int:
        return math.prod(cut.size for cut in self.cuts)

    def cells(self, evaluate: ColumnEvaluator) -> np.ndarray:
        """Return each row's cell, or -1 if it is in none."""
        gaps = np.isnan(list(evaluate.values.values()))
        known: np.ndarray = gaps[np.isin(list(evaluate.values), self.columns)].sum(0) == 0
        cells: np.ndarray = np.zeros(len(known), int)
        for cut in self.cuts:
            cells = cells * cut.size + (classes := cut.of_rows(evaluate))
            known &= classes >= 0
        return np.where(known, cells, -1)


class Family(NamedTuple):
    """The terms that are functions of the same measured columns, with their parts."""

    name: str
    products: list[Product]
    columns: tuple[str, ...]

    @property
    def width(self) -> int:
        return 1 + sum(len(one.terms) for one in self.products)

    def values(self, evaluate: ColumnEvaluator) -> np.ndarray:
        """Return (rows, width), where the first is 1."""
        return np.insert(np.concatenate([one.values(evaluate) for one in self.products], 1), 0, 1.0, 1)


def _number(node: ast.expr) -> Factor:
    return Factor(written(node), written(node))


def _alone(factor: Factor, positions: Sequence[int] = (0,)) -> Product:
    return Product((factor,), {f"{factor.name}[{at}]": (at,) for at in positions})


@dataclass(frozen=True, eq=False)
class Isolation:
    """What the server and every site derive alike from a formula."""

    formula: ModelFormula
    coded: frozenset[str]
    """The numeric columns that hold only `CODES`."""

    @property
    def _products(self) -> tuple[Product, ...]:
        return (*self.formula.products, *self.formula.offsets)

    def _measured(self, factor: Factor) -> frozenset[str]:
        """Return the columns whose measured values a factor carries, and not just their side of a cut-off."""
        nodes = list(within(factor.node)) if factor.kind != "levels" else []
        compared = {id(part) for one in nodes if isinstance(one, ast.Compare) for part in within(one)}
        return (
            frozenset(column_name(x) for x in nodes if isinstance(x, ast.Name) and id(x) not in compared) - self.coded
        )

    def _measured_in(self, product: Product) -> frozenset[str]:
        return frozenset().union(*map(self._measured, product.factors))

    def _tests(self, product: Product) -> Iterator[tuple[str, Test]]:
        """Yield each comparison, level and code in a product, with the expression that it is a test of."""
        columns = {column.name: column for column in self.formula.columns}
        for factor, used in zip(product.factors, zip(*product.terms.values(), strict=True), strict=True):
            if factor.kind == "levels":
                yield from ((factor.code, (operator.eq, factor.codes[at])) for at in used)
                continue
            for node in within(factor.node):
                if isinstance(node, ast.Compare):
                    yield written(node.left), cut_off(node, columns)
                elif isinstance(node, ast.Name) and column_name(node) in self.coded:
                    yield from ((written(node), (operator.eq, code)) for code in CODES[1:])

    @cached_property
    def _cuts(self) -> list[tuple[Cut, ...]]:
        """The cuts of each product. A column is cut alike in all, so no two cells differ by a few patients."""
        each, tests = [list(self._tests(one)) for one in self._products], defaultdict(set)
        for code, test in chain(*each):
            tests[code].add(test)
        for code in {written(node.left) for one in self._products for node in _comparisons(one)}:
            if len({point for _, point in tests[code]}) > MOST_CUT_OFFS:
                raise FedbenchError(
                    f"The formula cuts {code} at more than {MOST_CUT_OFFS} values. Take rcs({code}, 5)."
                )
        cuts = {code: Cut.of(code, own) for code, own in tests.items()}
        return [tuple(cuts[code] for code in dict(own)) for own in each]

    def _is_indicator(self, product: Product) -> bool:
        """Return whether the fit sees these terms as cells, and protects their crossings by itself."""
        simple = all(one.kind == "levels" or _is_plain_test(one.node) for one in product.factors)
        return simple and not self._measured_in(product) and product not in self.formula.offsets

    def _required(self) -> Iterator[Partition]:
        functions = defaultdict(set)
        for product in self._products:
            for positions in product.terms.values():
                parts = zip(product.factors, positions, strict=True)
                functions[self._measured_in(product)].add(frozenset(x for x in parts if self._measured(x[0])))
        for spline in (one for one in self.formula.factors if one.knots):
            yield Partition(f"{spline.name}, between two knots,", (Cut.at_knots(spline),))
        each = [(one, cuts, not self._is_indicator(one)) for one, cuts in zip(self._products, self._cuts, strict=True)]
        for product, cuts, exposed in each:
            is_column = len(product.factors) == 1 and isinstance(product.factors[0].node, ast.Name)
            if (exposed and not is_column) or _comparisons(product) or (self.formula.published and cuts):
                yield Partition(product.name, cuts, tuple(product.columns), len(functions[self._measured_in(product)]))
        for (first, own, exposed), (second, others, also) in combinations(each, 2):
            if own and others and (exposed or also):
                both = tuple(dict.fromkeys((*own, *others)))
                yield Partition(f"{first.name} with {second.name}", both, (*first.columns, *second.columns))

    @cached_property
    def stages(self) -> list[list[Partition]]:
        """The partitions in which no cell may be small, by their number of cuts.

        A count of 1 within a cell of 1 would be that patient's value. So a stage is counted only once every cell of
        the stages before it, which have each part of its cuts, is known to be large.
        """
        found: dict[Hashable, Partition] = {}
        for one in self._required():
            if len(one.cuts) > MOST_CUTS:
                raise FedbenchError(f"{one.name} crosses over {MOST_CUTS} categories. Take fewer interactions.")
            parts = (
                Partition(one.name, part) for size in range(1, len(one.cuts)) for part in combinations(one.cuts, size)
            )
            for own in (*parts, one):
                found.setdefault((frozenset(own.cuts), frozenset(own.columns), own.multiple), own)
        stages = [[one for one in found.values() if max(len(one.cuts), 1) == size] for size in range(1, MOST_CUTS + 1)]
        return [stage for stage in stages if stage]

    @cached_property
    def families(self) -> list[Family]:
        """The families in which no patient may have a leverage near 1. A column by itself is none."""
        grouped = defaultdict(list)
        for product in self._products:
            grouped[self._measured_in(product)].append(product)
            # A term that is a sum could hide a spike in its last digits.
            for node in (node for factor in product.factors for node in within(factor.node)):
                if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    sides = [_number(side) for side in (node.left, node.right) if columns_in(side)]
                    for side in sides if len(sides) == 2 else ():
                        grouped[self._measured(side)].append(_alone(side))
        families = []
        for measured, products in grouped.items():
            factors = {factor for one in products for factor in one.factors}
            is_column = len(factors) == 1 and all(not one.labels and isinstance(one.node, ast.Name) for one in factors)
            if measured and not is_column:
                gates = [
                    _alone(factor, sorted(set(used)))
                    for one in products
                    for factor, used in zip(one.factors, zip(*one.terms.values(), strict=True), strict=True)
                    if not self._measured(factor)
                ]
                name = " + ".join(dict.fromkeys(one.name for one in products))
                columns = tuple(dict.fromkeys(column for one in products for column in one.columns))
                families.append(Family(name, [*products, *gates], columns))
        return families


def _comparisons(product: Product) -> list[ast.Compare]:
    return [node for one in product.factors for node in within(one.node) if isinstance(node, ast.Compare)]


def _is_plain_test(node: ast.expr) -> bool:
    """Return whether the node is a column or a comparison, and no more."""
    return isinstance(
        node.args[0] if isinstance(node, ast.Call) and called(node) == "I" else node, ast.Compare | ast.Name
    )
