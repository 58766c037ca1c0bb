"""Parsing a formula's text into its terms. formulaic expands the operators, and evaluates nothing."""

import ast
import itertools
import math
import re
from collections.abc import Sequence

from fedbench.columns import Column
from fedbench.final.formulas.expressions import Checker, called, columns_in, parsed, written
from fedbench.final.formulas.factors import Factor, factor_of
from fedbench.final.formulas.model_formula import ModelFormula, Product
from fedbench.utils.errors import FedbenchError

MOST_CHARACTERS, MOST_TERMS, MOST_FACTORS = 4000, 500, 3
_MOST_DEPTH = 40
_INSIDE = re.compile(r"`[^`]*`|\"[^\"]*\"|'[^']*'|\{[^{}]*\}|[\w.]+\([^()]*\)")
_TOO_MANY = f"The formula has more than {MOST_TERMS} terms, or an interaction of more than {MOST_FACTORS}. Shorten it."


def read_formula(text: str, columns: Sequence[Column]) -> ModelFormula:
    """Return the formula of this right-hand side, for a table with these columns."""
    checker = Checker({column.name: column for column in columns})
    expanded, offsets = [], []
    for factors in _expanded(text, columns):
        if len(factors) > MOST_FACTORS:
            raise FedbenchError(_TOO_MANY)
        if len(factors) == 1 and called(factors[0][1]) == "offset":
            offsets.append(offset_of(factors[0][1], checker))
        else:
            expanded.append(tuple(checked_factor(*one, checker) for one in factors))
    if not expanded:
        raise FedbenchError('The formula has no term with a coefficient. Name some columns, as in "age + sex".')
    margins = {frozenset(), *map(frozenset, expanded)}
    products = [_product(factors, margins) for factors in expanded]
    return assembled(" ".join(text.split()), columns, products, offsets)


def assembled(
    text: str, columns: Sequence[Column], products: Sequence[Product], offsets: Sequence[Product]
) -> ModelFormula:
    if sum(len(one.terms) for one in products) > MOST_TERMS:
        raise FedbenchError(_TOO_MANY)
    read = {name for one in (*products, *offsets) for name in one.columns}
    return ModelFormula(text, tuple(one for one in columns if one.name in read), tuple(products), tuple(offsets))


def checked_factor(name: str, node: ast.expr, checker: Checker) -> Factor:
    level = [node]
    for _ in range(_MOST_DEPTH):
        level = [part for one in level for part in ast.iter_child_nodes(one) if isinstance(part, ast.expr)]
    if level:
        raise FedbenchError(f"A term of the formula is nested more than {_MOST_DEPTH} deep. Shorten it.")
    factor = factor_of(name, node, checker)
    if not columns_in(factor.node):
        raise FedbenchError(f"{name} reads no column, so it is no term. Leave it out.")
    return factor


def offset_of(node: ast.expr, checker: Checker) -> Product:
    match node:
        case ast.Call(_, [argument], []) if (
            factor := checked_factor(written(node), argument, checker)
        ).kind == "number":
            return Product((factor,), {factor.name: (0,)})
    raise FedbenchError(f"{written(node)} is not understood. Write it like offset(log(years)).")


def _expanded(text: str, columns: Sequence[Column]) -> list[list[tuple[str, ast.expr]]]:
    """Return each product's factors, as their names and expressions."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    _require_modest(text, len(columns))
    try:
        terms = Formula(text, _context={"__formulaic_variables_available__": [column.name for column in columns]})
    except (FormulaicError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = (str(error).splitlines() or ["it is nested too deeply"])[0].rstrip(".")
        raise FedbenchError(f'The formula cannot be read: {cause}. Write it like "log(crp) + age * sex".') from error
    products = [[(one.expr, one.eval_method.value) for one in term.factors] for term in terms]
    if [("1", "literal")] not in products:
        raise FedbenchError("Each site has an intercept of its own, which a formula cannot remove. Leave out 0 or -1.")
    products.remove([("1", "literal")])
    return [[(code, parsed(f"`{code}`" if how == "lookup" else code)) for code, how in one] for one in products]


def _require_modest(text: str, columns: int) -> None:
    """Refuse what is no right-hand side, or would take formulaic long to expand."""
    if not isinstance(text, str) or len(text) > MOST_CHARACTERS:
        raise FedbenchError(f"A formula is a text of at most {MOST_CHARACTERS:,} characters.")
    while (outer := _INSIDE.sub("x", text)) != text:
        text = outer
    if "~" in text or "|" in text:
        raise FedbenchError(
            "The benchmark has the outcome, and each site an intercept. Give only the terms, with no ~ or |."
        )
    # The longest product bounds the expansion: each of its sums in brackets multiplies the terms.
    text = re.sub(r"(?<![\w.])\.(?![\w.])", f"({'+'.join('x' * columns)})", text).replace("^", "**")
    text = re.sub(r"\*\*\s*(\d+)", r"@\1", text)
    while True:
        inner = re.search(r"\(([^()]*)\)", text)
        size = sum(map(_product_size, re.split(r"[+-]", inner[1] if inner else text)))
        if size > 10 * MOST_TERMS:
            raise FedbenchError(_TOO_MANY)
        if not inner:
            return
        text = f"{text[: inner.start()]}#{size}{text[inner.end() :]}"


def _product_size(product: str) -> int:
    """Return a bound on the terms of a product, in which `#N` stands for a sum of N terms and `@N` for a power."""
    size = 1
    for sign, factor in re.findall(r"(^|[*:/]|%in%)([^*:/%]*)", product):
        terms = int(found[1]) if (found := re.search(r"#(\d+)", factor)) else 1
        power = math.prod(int(digits[:3]) for digits in re.findall(r"@(\d+)", factor))
        terms = max(terms, 2 * (power > 1)) ** min(power, 20)
        size = size * terms + (size + terms) * (sign in ("*", "/", "%in%"))
    return size


def _product(factors: Sequence[Factor], margins: set[frozenset[Factor]]) -> Product:
    """A factor leaves out its reference's column if the model has the product of the other factors."""
    reduced = [one.sums_to_one and frozenset(factors) - {one} in margins for one in factors]
    if sum(one.sums_to_one for one in factors) - sum(reduced) > 1:
        names = [one.name for one in factors]
        raise FedbenchError(f"{':'.join(names)} lacks the terms that it builds on. Write {' * '.join(names)}.")
    choices = [
        [
            (at, _column_name(one, at, drops))
            for at in range(len(one.labels) or 1)
            if not (drops and at == one.reference)
        ]
        for one, drops in zip(factors, reduced, strict=True)
    ]
    if math.prod(map(len, choices)) > MOST_TERMS:
        raise FedbenchError(_TOO_MANY)
    if not all(choices):
        raise FedbenchError(f"{factors[choices.index([])].name} has only one level, so it is no term. Leave it out.")
    # As in formulaic, the first factor's columns vary fastest.
    each = (chosen[::-1] for chosen in itertools.product(*choices[::-1]))
    return Product(tuple(factors), {":".join(name for _, name in one): tuple(at for at, _ in one) for one in each})


def _column_name(factor: Factor, position: int, against_reference: bool) -> str:
    if not factor.labels:
        return factor.name
    return f"{factor.name}[{'T.' * (against_reference and factor.kind == 'levels')}{factor.labels[position]}]"
