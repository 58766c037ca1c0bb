"""A formula once it is checked against a table's columns: its terms, and their values in any such table."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedbench.columns import Column, as_numbers
from fedbench.final.entries import NamedLevels
from fedbench.final.formulas.expressions import CENTRED, ColumnEvaluator, called, code_of, columns_in, within, written
from fedbench.final.formulas.factors import Factor

INTERCEPT, LINEAR_PREDICTOR = "intercept", "linear predictor"
ANY_OTHER = "any other"
"""The reference level of an interaction of categories: the patients in none of its terms."""


@dataclass(frozen=True)
class Product:
    """The terms that come from one product of factors."""

    factors: tuple[Factor, ...]
    terms: dict[str, tuple[int, ...]]
    """The column of each factor, by the term's name."""

    @property
    def name(self) -> str:
        return ":".join(one.name for one in self.factors)

    @property
    def columns(self) -> list[str]:
        """The table's columns that it reads."""
        return list(dict.fromkeys(name for one in self.factors for name in columns_in(one.node)))

    @property
    def has_levels(self) -> bool:
        """Whether its terms are indicators that exclude each other."""
        return all(one.kind == "levels" for one in self.factors)

    @property
    def variables(self) -> tuple[Column, ...]:
        if not self.has_levels:
            return tuple(map(Column, self.terms))
        if len(self.factors) > 1:
            levels, first = (ANY_OTHER, *self.terms), f"{self.name}[{ANY_OTHER}]"
        else:
            own = self.factors[0]
            levels = (own.levels[own.reference], *(own.levels[at] for (at,) in self.terms.values()))
            first = f"{own.name}[T.{levels[0]}]"
        return (NamedLevels(self.name, "categorical", levels, names=(first, *self.terms)),)

    def multiplied(self, bases: Sequence[np.ndarray]) -> np.ndarray:
        """Return (rows, terms) from the (rows, columns) of each factor."""
        positions = np.array(list(self.terms.values()), int).reshape(-1, len(bases)).T
        return np.prod([basis[:, at] for basis, at in zip(bases, positions, strict=True)], 0)

    @np.errstate(all="ignore")
    def values(self, evaluate: ColumnEvaluator) -> np.ndarray:
        """Return (rows, terms), with NaN where a column that it reads has a gap, and infinity for no finite value."""
        values = self.multiplied([one.basis(evaluate) for one in self.factors])
        values[~np.isfinite(values).all(1)] = np.inf
        values[np.isnan([evaluate.values[name] for name in self.columns]).any(0)] = np.nan
        return values


class Estimated(NamedTuple):
    """A spline whose knots, or a centring whose mean, come from the pooled data."""

    name: str
    argument: ast.expr
    knot_count: int
    """0 for a centring, which learns a mean and a standard deviation."""


@dataclass(frozen=True)
class ModelFormula:
    text: str
    columns: tuple[Column, ...]
    """The table's columns that it reads."""
    products: tuple[Product, ...]
    offsets: tuple[Product, ...] = ()
    published: dict[str, float] | None = None
    """A given model's intercept and the coefficient of each term. The only variable is then their sum."""
    learned: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """By the name of each of `to_learn`: its knots, or its mean and standard deviation."""

    @cached_property
    def variables(self) -> tuple[Column, ...]:
        """What a regression takes: each numeric term, and each category with its terms as its levels."""
        if self.published is not None:
            return (Column(LINEAR_PREDICTOR),)
        return tuple(variable for one in self.products for variable in one.variables)

    @cached_property
    def sources(self) -> np.ndarray:
        """(variables, columns): the columns that each variable is computed from."""
        if self.published is not None:
            return np.ones((1, len(self.columns)), bool)
        names = [column.name for column in self.columns]
        return np.array([np.isin(names, one.columns) for one in self.products for _ in one.variables])

    @cached_property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for one in (*self.products, *self.offsets) for factor in one.factors))

    @cached_property
    def to_learn(self) -> list[Estimated]:
        found = {
            one.name: Estimated(one.name, one.node, one.knot_count)
            for one in self.factors
            if one.knot_count > len(one.knots)
        }
        for node in (node for one in self.factors for node in within(one.node)):
            if isinstance(node, ast.Call) and called(node) in CENTRED:
                found[written(node)] = Estimated(written(node), node.args[0], 0)
        return list(found.values())

    def with_learned(self, numbers: Sequence[float]) -> "ModelFormula":
        """Return the formula with what each of `to_learn` needs, which `numbers` has in a row."""
        each = iter(numbers)
        return replace(self, learned={one.name: tuple(islice(each, one.knot_count or 2)) for one in self.to_learn})

    @property
    def stand_ins(self) -> tuple[float, ...]:
        """Numbers for `with_learned` under which each term has a value, before the real ones are known."""
        return tuple(float(at) for one in self.to_learn for at in range(one.knot_count or 2))

    def evaluator(self, frame: pd.DataFrame) -> ColumnEvaluator:
        columns = {column.name: column for column in self.columns}
        return ColumnEvaluator(
            columns, dict(zip(columns, as_numbers(frame, self.columns).T, strict=True)), self.learned
        )

    def terms(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the design matrix without its intercept, marked as in `Product.values`."""
        evaluate = self.evaluator(frame)
        values = np.concatenate([one.values(evaluate) for one in self.products], 1)
        return pd.DataFrame(values, frame.index, [name for one in self.products for name in one.terms])

    @np.errstate(all="ignore")
    def numbers(self, frame: pd.DataFrame) -> np.ndarray:
        """Return (rows, variables), with a level as its position. They are marked as in `Product.values`."""
        if self.published is not None:
            terms = self.terms(frame)
            summed = terms.to_numpy() @ [self.published[name] for name in terms] + self.published[INTERCEPT]
            return np.where(np.isinf(terms).any(axis=1), np.inf, summed)[:, None]
        evaluate, parts = self.evaluator(frame), []
        for product in self.products:
            values = product.values(evaluate)
            parts.append(values @ np.arange(1, 1 + values.shape[1])[:, None] if product.has_levels else values)
        return np.concatenate(parts, 1)

    def summed_offsets(self, frame: pd.DataFrame) -> np.ndarray:
        evaluate = self.evaluator(frame)
        return sum((one.values(evaluate)[:, 0] for one in self.offsets), np.zeros(len(frame)))

    @cached_property
    def needed(self) -> tuple[Column, ...]:
        """The columns whose gaps are never filled: an offset's, and all of a published model's."""
        names = {name for one in self.offsets for name in one.columns}
        return tuple(one for one in self.columns if self.published is not None or one.name in names)

    def faults(self, frame: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the rows in which a factor has no value though its columns have, with the cause. It needs no knots."""
        evaluate = self.with_learned(self.stand_ins).evaluator(frame)
        for factor in self.factors:
            known = ~np.isnan([evaluate.values[name] for name in columns_in(factor.node)]).any(0)
            values = factor.basis(evaluate)[:, 0] if factor.kind == "levels" else evaluate(factor.node)
            if (rows := known & ~np.isfinite(values)).any():
                cause = (
                    "a value that is none of its levels"
                    if factor.levels
                    else "a logarithm of 0 or less, a root below 0, or a division by 0"
                )
                yield f"{factor.name} meets {cause}", rows

    @property
    def offset(self) -> str:
        """The sum of the offsets' expressions, or "" if there is none."""
        return " + ".join(one.factors[0].code for one in self.offsets)

    @property
    def definitions(self) -> list[str]:
        """Sentences from which a reader can compute the splines and the centred terms."""
        lines = []
        for product in (one for one in self.products if len(one.factors) == 1):
            (factor,), (name, (at,)) = product.factors, next(iter(product.terms.items()))
            if factor.name.casefold() not in name.casefold():
                lines.append(f"{name} is {factor.name}{f'[{factor.labels[at]}]' if factor.labels else ''}.")
        for one in self.factors:
            if one.knot_count:
                knots = ", ".join(f"{knot:.10g}" for knot in one.knots or self.learned[one.name])
                lines.append(f"{one.name} has the knots {knots}. " + _BASES[one.kind].format(x=one.code))
        for name, argument, knot_count in self.to_learn:
            if not knot_count:
                (mean, spread), x = self.learned[name], written(argument)
                centred = f"{x} {'+' if mean < 0 else '-'} {abs(mean):.10g}"
                lines.append(
                    f"{name} is " + (f"({centred}) / {spread:.10g}." if name.startswith("scale") else f"{centred}.")
                )
        return lines


def main_effects(columns: Sequence[Column]) -> ModelFormula:
    """Return the formula that has each column as it is."""
    products = []
    for column in columns:
        codes = tuple(map(float, range(len(column.levels))))
        factor = Factor(column.name, code_of(column.name), "levels" if codes else "number", column.levels, codes)
        terms = {level: (at,) for at, level in enumerate(column.levels) if at} if codes else {column.name: (0,)}
        products.append(Product((factor,), dict(terms)))
    return ModelFormula(".", tuple(columns), tuple(products))


_BASES = {
    "rcs": "Its term [1] is {x}. With c(t) = max({x} - t, 0)³ and the last two knots u and v, the term after it for "
    "each other knot t is c(t) - (c(u) (v - t) - c(v) (u - t)) / (v - u).",
    "cr": "Its term [j] is the natural cubic spline in {x} that is 1 at the j-th knot and 0 at the others.",
}
