"""The terms of the default fit that set a few patients apart together, found before any two terms are crossed.

Where two terms differ in one patient, their crossed counts and products differ by that patient's record.
"""

import numpy as np

from fedbench.final.cells import Cells, SiteCells
from fedbench.final.coding import Coding
from fedbench.final.counts import Counts, SiteRows, Sums
from fedbench.final.plan import FinalPlan
from fedbench.final.relations import relations_in
from fedbench.final.steps import Sites, summed_step
from fedbench.small_cells import patients_in_both


@summed_step(
    "counts, each only up to the minimum, by which the server drops the terms that set a few patients apart",
    "patients in only one of two cells",
    "patients whom each term sets apart, with earlier terms",
    "1 for a term that follows from earlier ones in nearly all patients",
    "1 for a term of which this site has too few patients to tell",
)
def differences(rows: SiteRows, *pooled: np.ndarray) -> tuple[np.ndarray, ...]:
    counts, sums = Counts(*pooled[: len(Counts._fields)]), Sums(*pooled[len(Counts._fields) :])
    coding, used = Coding(rows.plan, rows.rules, counts, sums), rows.likelihood.used
    cells = SiteCells(Cells(coding), rows, np.ones(len(coding.at), bool))
    patients, members = None if rows.patients is None else rows.patients[used], cells.members[used]
    both = patients_in_both(members, members, patients)
    in_one = np.minimum(both.diagonal()[:, None] + both.diagonal() - 2 * both, rows.rules.min_count)
    return in_one, *_related(cells.x[used], patients, rows)


@summed_step(
    "marks by which the server finds the terms whose pooled sums would give another site's patients away",
    "1 for a term in which too few patients vary at all the other sites together",
)
def outweighing(rows: SiteRows, varied: np.ndarray) -> tuple[np.ndarray]:
    own = rows.varied[0]
    return (rows.rules.is_small(varied - own) & (own > 0) & (not rows.exact),)


def exposed_entries(sites: Sites, plan: FinalPlan, counts: Counts) -> np.ndarray:
    """Return the entries whose pooled sums, less one site's own, are those of a few patients.

    Every site of the default fit gets the pooled sums. In one process nothing is sent, so no entry is exposed.
    """
    if not plan.is_default or sites.rules.min_count == 1:
        return np.zeros(len(counts.known), bool)
    return sites.total(outweighing, counts.varied[0])[0] > 0


def _related(x: np.ndarray, patients: np.ndarray | None, rows: SiteRows) -> np.ndarray:
    """Return the last three parts of `differences`, from the complete rows of as many terms as leave half of them."""
    gaps, complete, terms = np.isnan(x), np.ones(len(x), bool), np.zeros(x.shape[1], bool)
    for term in np.argsort(gaps.sum(0), kind="stable"):
        if 2 * (complete & ~gaps[:, term]).sum() >= len(x):
            complete, terms[term] = complete & ~gaps[:, term], True
    relations = relations_in(x[complete][:, terms], None if patients is None else patients[complete], rows.rules)
    figures = np.array([np.minimum((~gaps).sum(0), rows.rules.min_count), 0 * terms, 0 * terms], float)
    figures[:, terms] = relations.apart, np.isin(range(terms.sum()), list(relations.found)), relations.untold
    return figures


def admitted_terms(sites: Sites, cells: Cells) -> np.ndarray:
    """Return the terms that may be crossed. Of those that set a few patients apart together, the last one may not."""
    coding, rules = cells.coding, cells.coding.rules
    if rules.min_count == 1:
        return np.ones(len(coding.at), bool)
    in_one, apart, related, untold = sites.total(differences, *coding.counts, *coding.sums)
    # A relation that holds wherever it can be checked may still be broken at a small site.
    kept = ~((related > 0) & (apart < rules.min_count) & (apart + untold > 0))
    is_discrete = np.concatenate([coding.discrete[cells.terms], np.ones(len(cells.rests), bool)])
    twins = rules.is_small(in_one) & np.outer(is_discrete, is_discrete)
    for cell, term in enumerate(cells.terms):
        present = np.concatenate([kept[cells.terms], np.isin(cells.rests, coding.variable[kept])])
        kept[term] &= not (twins[cell] & present & (cells.variable < cells.variable[cell])).any()
    return kept
