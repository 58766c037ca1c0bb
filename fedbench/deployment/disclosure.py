"""A site's own rules on what may leave it. They lie in its folder, and the server has no say in them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbench.columns import Column
from fedbench.deployment.study import DeployedStudy
from fedbench.runtimes.refusal import Refusal
from fedbench.small_cells import Rules
from fedbench.utils import schema
from fedbench.utils.errors import listed
from fedbench.utils.files import write_json
from fedbench.utils.progress import log

RULES = "disclosure.json"
RULES_FACT = "disclosure"
FORMAT_VERSION = 1


def write_rules(rules: Rules, folder: Path) -> None:
    content = {"min_count": int(rules.min_count), "max_terms": float(rules.max_terms)}
    write_json(folder / RULES, {"format_version": FORMAT_VERSION, **content})


def rules_in(folder: Path, study: DeployedStudy) -> Rules | None:
    """Return a site's rules. Without a file, a deployed site has the defaults, unless its data is public."""
    if (folder / RULES).exists():
        return schema.read(folder / RULES, Rules, "a site's disclosure rules", FORMAT_VERSION)
    public = study.benchmark.definition is None and study.benchmark.name != "spc"
    return None if study.simulated or public else Rules()


class Refused(Refusal):
    """A study that a site's rules forbid. The server hears only that."""

    def __init__(self, text: str) -> None:
        super().__init__(text, "Its disclosure rules refuse this study. `fedbench site`, run there, says why.")


def without_isolated(values: np.ndarray, columns: Sequence[Column], rules: Rules) -> np.ndarray:
    """Return the (rows, columns) values, with no row that several columns together set apart.

    If `total` is `left` + `right` in all rows but one, the sums over those three give that row's record. It gets
    another row's values in them. The census sees to single columns and to pairs of levels, from pooled counts.
    """
    terms, owners = _terms(values, columns, rules)
    # In a small table, most rows stand apart at this site, and not among all sites' rows.
    if rules.min_count == 1 or not 0 < len(owners) < rules.max_terms * len(values):
        return values
    left, sizes, right = np.linalg.svd((terms - terms.mean(0)) / terms.std(0), full_matrices=False)
    kept, values = sizes > 1e-10 * sizes[0], values.copy()
    leverage = np.square(left[:, kept]).sum(1) + 1 / len(values)
    for row in np.flatnonzero(leverage > 1 - 1e-9):
        combination = np.abs((left[row, kept] / sizes[kept]) @ right[kept])
        used = combination > 1e-3 * combination.max()
        if len(places := np.unique(owners[used])) > 2 or not np.isin(terms[:, used], (0, 1)).all():
            values[row, places] = values[leverage.argmin(), places]
            names = listed([columns[place].name for place in places])
            log.warning("Together, %s set one patient apart, who is trained on with typical values in them.", names)
    return values


def _terms(values: np.ndarray, columns: Sequence[Column], rules: Rules) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, terms) of a linear model that have no small cell at this site, and each one's column."""
    found = []
    for place, (column, own) in enumerate(zip(columns, values.T, strict=True)):
        levels = [own == code for code in range(len(column.levels))] or [np.nan_to_num(own)]
        for term in (*levels, np.isnan(own)):
            if len(term) - np.unique(term, return_counts=True)[1].max(initial=0) >= rules.min_count:
                found.append((term, place))
    return np.array([term for term, _ in found], float).T, np.array([place for _, place in found], int)
