"""A final model's figures as tables. All follow from the sums that the sites sent."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri, stdtr, stdtrit, xlogy

from fedbench.final.baseline import written
from fedbench.final.column_profile import ColumnProfile
from fedbench.final.fit import Final
from fedbench.final.formula import class_contrasts
from fedbench.final.performance import Performance, discrimination_of, output_names
from fedbench.final.plan import against_the_first, has_intercept
from fedbench.metrics import sample_size
from fedbench.metrics.meta_analysis import random_effects
from fedbench.report.study_words import judged_model, outcome_columns, spline_terms

ROWS = SITE, SUMMARY, NEW_SITE = "site", "summary", "new site"
OBSERVED_OVER_EXPECTED = "observed_over_expected"
WITH_EVENTS = ("binary", "classes", "labels", "survival")
RATIOS = dict.fromkeys(WITH_EVENTS, "odds_ratio") | {"survival": "hazard_ratio", "counts": "rate_ratio"}
_NOT_PROPORTIONAL = (
    "Hazards are not proportional (p < 0.01), so some hazard ratios are averages over time. Check the calibration by "
    "the time that matters to you, which `--at` chooses."
)
_Z = ndtri(0.975)


def _by_term(final: Final, **figures: np.ndarray) -> pd.DataFrame:
    """Figures of shape (outputs, 1 + terms) as rows. The first class has none, and a Cox model has no intercept."""
    outcome, terms = final.plan.benchmark.outcome, ["intercept", *final.terms]
    names, classes = output_names(outcome), against_the_first(outcome)
    table = pd.DataFrame({"output": np.repeat(names, len(terms)), "term": terms * len(names)})
    table = table.assign(**{name: values.ravel() for name, values in figures.items()})
    pairs = zip(final.plan.columns, final.fitted.profiles, strict=True)
    never = [f"{column.name} unknown" for column, profile in pairs if profile.known == profile.patients]
    never = [name for name in never if name not in {column.name for column in final.plan.columns}]
    shown = ~table["term"].isin(never) & ~(classes & (table["output"] == names[0]))
    table = table[shown].iloc[int(not has_intercept(outcome)) :].reset_index(drop=True)
    return table if outcome.shape else table.drop(columns="output")


def coefficients(final: Final) -> pd.DataFrame:
    """A row for each term, with its 95% Wald interval. What the fit gave no figure or no error for is blank."""
    assert final.coefficients is not None and final.errors
    table = _by_term(final, estimate=final.coefficients, se=final.errors.se, freedom=final.errors.freedom)
    table["se"], freedom = table["se"].where(table["estimate"].notna()), table.pop("freedom")
    reach = stdtrit(freedom, 0.975) * table["se"]
    table = table.assign(low=table["estimate"] - reach, high=table["estimate"] + reach)
    table["p"] = 2 * stdtr(freedom, -(table["estimate"] / table["se"]).abs())
    if ratio := RATIOS.get(final.plan.benchmark.outcome.name):
        for name, source in ((ratio, "estimate"), (f"{ratio}_low", "low"), (f"{ratio}_high", "high")):
            with np.errstate(over="ignore"):
                table[name] = np.exp(table[source]).mask(table["term"].isin({"intercept", *spline_terms(final)}))
    if (lost := final.errors.missing_information) is not None:
        table["missing_information"] = _by_term(final, estimate=final.coefficients, lost=lost)["lost"]
    return table


def site_coefficients(final: Final, by_site: Mapping[str, np.ndarray]) -> pd.DataFrame | None:
    """Each site's own linear model, if there are any. `by_site` has those of a method, in the method's terms."""
    if (shared := final.coefficients) is None:
        return None
    own, outcome = {site: final.rebased(one) for site, one in by_site.items()}, final.plan.benchmark.outcome
    own = {site: class_contrasts(outcome) @ one for site, one in own.items()}
    for site, intercepts in final.fitted.by_site.items() if final.plan.is_default and has_intercept(outcome) else ():
        own[site] = np.column_stack([class_contrasts(outcome) @ np.asarray(intercepts), shared[:, 1:]])
    tables = {site: _by_term(final, estimate=np.where(np.isnan(shared), np.nan, one)) for site, one in own.items()}
    return pd.concat(tables, names=["site"]).reset_index("site").reset_index(drop=True) if tables else None


def judged(final: Final) -> Mapping[str, list[Performance]]:
    return final.left_out or final.apparent


def calibrated(final: Final) -> Mapping[str, list[Performance]]:
    """Return the figures that have calibration groups."""
    return final.left_out if judged_model(final) == "left out" else final.apparent


def measures(final: Final) -> dict[str, str]:
    """Each one's name in the tables, by its field in `Performance`."""
    outcome = final.plan.benchmark.outcome
    names = {"discrimination": discrimination_of(outcome), "slope": "calibration_slope"}
    return names | {"intercept": "calibration_intercept"} if has_intercept(outcome) else names


def validation(final: Final) -> pd.DataFrame:
    """For each measure: a row for each site, the random-effects summary, and the range expected at a new site."""
    outcome, sites = final.plan.benchmark.outcome, judged(final)
    rows = []
    for position, output in enumerate(output_names(outcome)):
        own = [performances[position] for performances in sites.values()]
        for field, measure in measures(final).items():
            estimates, errors = (np.array([getattr(one, name) for one in own]) for name in (field, f"{field}_se"))
            common = {"output": output, "measure": measure}
            rows += [common | row for row in pooled_rows(list(sites), estimates, errors, measure)]
    table = pd.DataFrame(rows).assign(
        model="published" if final.published else "left out" if final.left_out else "apparent"
    )
    return table if outcome.shape else table.drop(columns="output")


@np.errstate(all="ignore")
def pooled_rows(
    sites: list[str], estimates: np.ndarray, errors: np.ndarray, measure: str
) -> Iterator[dict[str, object]]:
    """Yield `ROWS`. A figure between 0 and 1 is pooled as its logit, and a ratio as its log (Snell et al. 2018)."""
    centres, spreads = estimates, errors
    back: Callable[..., np.ndarray] = np.asarray
    if measure in ("auc", "c_index"):
        centres, spreads, back = logit(estimates), errors / (estimates * (1 - estimates)), expit
    elif measure in ("r2", "d2"):
        back = partial(np.minimum, 1.0)
    elif measure == OBSERVED_OVER_EXPECTED:
        centres, spreads, back = np.log(estimates), errors / estimates, np.exp
    for site, estimate, error, centre, spread in zip(sites, estimates, errors, centres, spreads, strict=True):
        low, high = back([centre - _Z * spread, centre + _Z * spread])
        yield {"of": SITE, "site": site, "estimate": estimate, "se": error, "low": low, "high": high}
    found = random_effects(centres, spreads)
    estimate, low, high, new_low, new_high = back(
        [found.estimate, found.low, found.high, found.new_low, found.new_high]
    )
    spread = {"tau2": found.tau2, "i2": found.i2, "sites": found.sites}
    yield {"of": SUMMARY, "site": "", "estimate": estimate, "low": low, "high": high, **spread}
    yield {"of": NEW_SITE, "site": "", "estimate": estimate, "low": new_low, "high": new_high}


def patients(final: Final) -> pd.DataFrame:
    """A row for each site and column, or level. A mean is that of the known values, and a level's is its share.

    What a site withheld is blank.
    """
    columns, rows = (*final.plan.columns, *outcome_columns(final.plan.benchmark)), []
    for site, profiles in final.profiles.items():
        for column, one in zip(columns, profiles, strict=True):
            counts = {"patients": final.site_patients[site], "rows": one.patients, "missing": one.patients - one.known}
            for level, mean in zip(column.levels or ("",), one.means, strict=True):
                figures = {"level": level, "mean": mean if one.known else math.nan}
                figures["sd"] = math.nan if level else standard_deviation(one)
                rows.append({"site": site, "column": column.name} | counts | figures)
    return pd.DataFrame(rows).astype({"missing": "Int64"})


def standard_deviation(profile: ColumnProfile) -> float:
    """Return the sample standard deviation.

    A site that withholds its count of known values, and not their variance, lacks only a few.
    """
    known = profile.patients if math.isnan(profile.known) else profile.known
    return math.sqrt(profile.variance * known / (known - 1)) if known > 1 else math.nan


def enough_patients(final: Final) -> pd.DataFrame:
    """Riley's criteria, for the R² that this model reached, corrected for optimism. They count patients, not rows."""
    outcome, rows = final.plan.benchmark.outcome, []
    terms = len(final.plan.terms) if final.coefficients is None else _estimated_terms(final)
    for output, (count, events, loss, null) in zip(output_names(outcome), final.totals, strict=True):
        if final.published or not np.isfinite([count, loss]).all():
            continue
        if outcome.name == "number":
            variance = final.pooled[-1].variance * count / max(count - 1, 1)
            r2 = max(1 - 2 * loss / max(count - terms - 1, 1) / variance, 0) if variance else 0
            needs = sample_size.for_number(terms, r2)
        elif outcome.name not in WITH_EVENTS or not events > 0 or (outcome.name != "survival" and events == count):
            continue
        elif outcome.name == "survival":
            r2 = sample_size.adjusted_r2(2 * (null - loss), count, terms)
            needs = sample_size.for_survival(terms, r2, events / count)
        else:
            null = -xlogy(events, events / count) - xlogy(count - events, 1 - events / count)
            r2 = sample_size.adjusted_r2(2 * (null - loss), count, terms)
            needs = sample_size.for_binary(terms, r2, events / count)
        common = {"output": output, "terms": terms, "r2": r2, "patients": min(int(count), final.patients)}
        rows += [common | {"criterion": criterion, "needed": needed} for criterion, needed in needs.items()]
    return pd.DataFrame(rows, columns=["output", "terms", "r2", "patients", "criterion", "needed"])


def _estimated_terms(final: Final) -> int:
    """The slopes of one output that have an estimate."""
    table = coefficients(final)
    return max(table["term"][(table["term"] != "intercept") & table["estimate"].notna()].nunique(), 1)


def _past_the_follow_up(final: Final) -> Iterator[str]:
    if (table := final.summaries.table).end < table.horizon:
        yield (
            f"No patient was followed to the time {written(float(table.horizon))}, so there is no calibration or "
            f"decision curve. Give `--at` a time up to {written(table.end)}."
        )
    elif len(table.times) and not table.events.any():
        yield "Every site with events withholds their number, so there is no shared baseline hazard, and no curve."


def cautions(final: Final) -> list[str]:
    """What a reader must know before using the figures."""
    needs = enough_patients(final)
    unmet = " or that ".join(needs["criterion"][needs["needed"] > needs["patients"]].unique())
    return [
        *final.cautions,
        *_past_the_follow_up(final),
        *[_NOT_PROPORTIONAL] * bool(final.summaries.trends and final.summaries.trends.p[-1] < 0.01),
        *([f"By Riley's criteria, there are too few patients to expect that {unmet}."] if unmet else []),
    ]
