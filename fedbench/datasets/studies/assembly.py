"""Splitting a study's one table into a dataset with a table for each site."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from fedbench.columns import LABEL, Column
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.tabular import TabularDataset
from fedbench.utils.errors import FedbenchError, listed

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome

LEAST_KNOWN = 0.05
OWN_COLUMNS = f"A site has a column if it is known for {LEAST_KNOWN:.0%} of its patients. Other gaps stay unknown."

Feature = tuple[Column, pd.Series]


def number(name: str, values: pd.Series, unit: str = "") -> Feature:
    numbers = values.to_numpy(float, na_value=np.nan)
    # R's NA is a signalling NaN, at which NumPy's functions warn.
    return Column(name, unit=unit), pd.Series(np.where(np.isnan(numbers), np.nan, numbers), values.index)


def coded(
    name: str,
    values: pd.Series,
    codes: Mapping[Any, str | None] | Iterable[str],
    kind: Literal["ordinal", "categorical"] = "categorical",
) -> Feature:
    """Return a categorical feature.

    `codes` gives each value its level, or None for unknown. A list names levels that are spelled as they are.
    """
    meanings = codes if isinstance(codes, Mapping) else {level: level for level in codes}
    if strays := sorted(map(str, set(values.dropna()) - set(meanings))):
        raise FedbenchError(f"The column {name} has values with no known meaning: {listed(strays)}.")
    levels = tuple(level for level in dict.fromkeys(meanings.values()) if level is not None)
    found = pd.Categorical(values.astype(object).map(meanings), levels, ordered=kind == "ordinal")
    return Column(name, kind, levels), pd.Series(found, values.index)


def yes_or_no(name: str, values: pd.Series, no: Any = 0, yes: Any = 1) -> Feature:
    return coded(name, values, {no: "no", yes: "yes", "": None})


def slug(title: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))


def titled(titles: Iterable[str]) -> dict[str, SiloCard]:
    return {slug(title): SiloCard(title) for title in titles}


def by_site(
    card: Card, sites: pd.Series, features: Iterable[Feature], targets: pd.DataFrame, outcome: "Outcome | None" = None
) -> TabularDataset:
    """Return a dataset of the patients whose site is one of the card's, in the file's order."""
    pairs = list(features)
    kept = sites.isin(list(card.silos))
    table = pd.DataFrame({column.name: values for column, values in pairs})[kept]
    declared = [dataclasses.replace(one, may_be_unknown=bool(table[one.name].isna().any())) for one, _ in pairs]
    frames, columns = {}, {}
    for silo in card.silos:
        own = table[sites[kept] == silo]
        columns[silo] = tuple(column for column in declared if own[column.name].notna().mean() >= LEAST_KNOWN)
        frames[silo] = own[[column.name for column in columns[silo]]].join(targets).reset_index(drop=True)
    return TabularDataset(card, frames, columns, outcome=outcome)


def binary(positive: pd.Series) -> pd.DataFrame:
    return positive.astype("int64").to_frame(LABEL)


def survival(time: pd.Series, event: pd.Series) -> pd.DataFrame:
    return pd.DataFrame({"time": time.astype(float), "event": event.astype("int64")})
