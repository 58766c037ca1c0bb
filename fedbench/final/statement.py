"""The sentences in which a report says what was fitted, and what to doubt."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from fedbench.final.counts import Counts
from fedbench.final.formula import CLOSE_ENOUGH
from fedbench.final.inference import Inference
from fedbench.final.method_estimates import MethodEstimates
from fedbench.final.performance import output_names
from fedbench.final.plan import DROP, INDICATOR, FinalPlan, has_intercept
from fedbench.strategies.shared_slopes import SharedSlopes
from fedbench.utils.errors import listed

LEFT_OUT_BY_A_STEP = (
    "Each site left itself out by one Newton step from the pooled fit, which gives nearly the other sites' model, with "
    "their average intercept or baseline hazard."
)
FITTED_AGAIN = "One step was too long to trust at {}, so the other sites were fitted again, if they were enough."
NOT_VALIDATED = "One step was too long to trust at {}, which the validation therefore lacks."
_STRATA = "Each site has a baseline hazard of its own."
_INDICATORS = "An unknown number counts as the mean, plus its column's term for unknown. That can leave confounding."
_JOINTLY = "from a normal model of all columns and the outcome with means for each site"
_COMPATIBLY = (
    "compatibly with this model (Bartlett et al. 2015): values from a normal model of the columns, with means for each "
    "site, were accepted by the outcome's likelihood, and the terms were computed from them"
)
_EXACT = "The outcome is an exact function of the columns, so there are no intervals. Leave out what defines it."
# Where imputed values make up more of a variance than this, the estimate rests mostly on the imputation model.
_MOSTLY_IMPUTED = 0.8


def _penalty(plan: FinalPlan) -> Iterator[str]:
    if plan.used_penalty:
        yield f"The slopes have a ridge penalty of {plan.used_penalty:g}, so they are shrunk."


def _errors(counts: Counts) -> str:
    if counts.patients == counts.rows:
        return "Each row is taken to be a patient."
    return f"The {counts.rows:,.0f} rows are of {counts.patients:,.0f} patients, so errors are clustered by patient."


def _named(plan: FinalPlan, counts: Counts, terms: Sequence[str], marked: np.ndarray) -> list[str]:
    """Return the terms that (outputs, 1 + terms) `marked` has for some output, but for levels that nobody has."""
    empty = {name for name, rows in zip(plan.counted.names, counts.ones + counts.not_flags, strict=True) if not rows}
    return [term for term, is_so in zip(terms, np.any(marked, axis=0)[1:], strict=True) if is_so and term not in empty]


def of(found: Inference | MethodEstimates) -> Iterator[str]:
    """Yield the sentences that say what was fitted."""
    return _of_regression(found) if isinstance(found, Inference) else _of_method(found)


def cautions(found: Inference | MethodEstimates) -> Iterator[str]:
    """Yield what a reader must know before using the coefficients."""
    return _regression_cautions(found) if isinstance(found, Inference) else _method_cautions(found)


def _of_regression(found: Inference) -> Iterator[str]:
    fit, plan, counts = found.fit, found.fit.coding.plan, found.fit.coding.counts
    if not has_intercept(plan.outcome):
        yield _STRATA
    else:
        yield "Each site has an intercept of its own, and the one shown is their average, weighted by rows."
    yield f"The likelihood was maximized in {fit.optimum.steps} of Newton's steps."
    yield from _penalty(plan)
    if plan.incomplete != DROP and counts.dropped[0]:
        yield f"Rows with a gap in {listed([one.name for one in plan.needed])} were left out."
    if plan.incomplete == DROP:
        yield "Rows with a gap were left out."
    elif counts.incomplete and plan.incomplete == INDICATOR:
        yield _INDICATORS
    elif counts.incomplete:
        yield f"There are gaps in {counts.incomplete:,.0f} of the rows."
        if fit.imputed.tables > 1:
            yield (
                f"They were imputed {fit.imputed.tables} times, as missing at random, "
                f"{_COMPATIBLY if plan.imputes_compatibly else _JOINTLY}. The fits were pooled by Rubin's rules."
            )
        yield "Any gaps that only a few patients share were filled once, from their own site's rows."
    yield _errors(counts)
    if found.overdispersion:
        yield f"The counts vary {found.overdispersion:.2g} times as much as Poisson's would, so the errors are robust."
    if (fit.screen.hidden if fit.information.meat.size else fit.cells.in_hessian(fit.screen.hidden)).any():
        yield (
            f"Some pairs of terms meet in fewer than {fit.coding.rules.min_count} patients. In the standard errors, "
            "those patients have a mean weight in the place of their own."
        )


def _regression_cautions(found: Inference) -> Iterator[str]:
    fit, coding = found.fit, found.fit.coding
    plan, least, named = coding.plan, coding.rules.min_count, (coding.plan, coding.counts, found.terms)
    if not fit.optimum.converged:
        yield f"The fit has not converged in {fit.optimum.steps} steps, so it has no intervals. Give a --penalty."
    if found.is_exact:
        yield _EXACT
    if infinite := _named(*named, found.infinite):
        yield (
            f"There is no finite estimate for {listed(infinite, 8)}: such a term separates the outcomes. Merge or drop "
            "it, or give a --penalty."
        )
    varied = dict(zip(plan.counted.names, coding.counts.varied[0], strict=True))
    isolating = [name for name, kept in zip(coding.names, fit.screen.kept, strict=True) if not kept]
    usable = coding.outputs[:, None] & (coding.outputs[0] or not coding.baseline.any())
    absent = [term for term in _named(*named, np.isnan(found.coefficients) & usable) if term not in infinite]
    if rare := [term for term in absent if 0 < varied[term] < least or term in isolating]:
        yield (
            f"The model leaves out {listed(rare, 8)}: such a term sets fewer than {least} patients apart, and its sums "
            "would be their records. They count as having the commonest value."
        )
    if others := [term for term in absent if term not in rare]:
        yield (
            f"The data does not determine {listed(others, 8)}: such a term repeats others, or varies too little within "
            "the sites."
        )
    if exposed := list(
        compress(coding.names, (coding.sums.exposed[coding.at] > 0) & (coding.discrete | coding.sparse))
    ):
        yield (
            f"Outside one site, {listed(exposed, 8)} sets fewer than {least} patients apart. That site could have "
            "worked out their records, so they count as having their own site's usual value."
        )
    names = output_names(plan.outcome)
    if few := [name for name, enough in zip(names, coding.outputs, strict=True) if not enough]:
        yield f"Fewer than {least} patients have or lack {listed(few, 8)}, so there are no estimates that involve it."
    shares = found.errors.missing_information
    if shares is not None and (imputed := _named(*named, shares > _MOSTLY_IMPUTED)):
        yield (
            f"Imputed values make up over {_MOSTLY_IMPUTED:.0%} of the variance of {listed(imputed, 8)}. A column that "
            "few patients have widens the intervals of others too, so consider a model without it."
        )


def _of_method(found: MethodEstimates) -> Iterator[str]:
    plan, strategy = found.plan, found.plan.method.strategy
    if not has_intercept(plan.outcome):
        yield _STRATA
    elif isinstance(strategy, SharedSlopes):
        yield (
            f"Each site has an intercept of its own. A penalty with pull = {strategy.pull:g} draws it toward the "
            "shared one, as a normal prior of that precision would, so the slopes keep some of the sites' differences."
        )
    else:
        yield "The shared model has one intercept for all sites, so differences between the sites can confound it."
    yield from _penalty(plan)
    if found.counts.incomplete:
        yield _INDICATORS
    if found.clustered or found.counts.patients == found.counts.rows:
        yield _errors(found.counts)


def _method_cautions(found: MethodEstimates) -> Iterator[str]:
    plan, counts, errors = found.plan, found.counts, found.errors
    if loose := _named(plan, counts, found.terms, np.isnan(found.coefficients)):
        yield (
            f"The data does not determine {listed(loose, 8)}: such a term is constant, repeats others, or separates "
            "the outcomes. Merge or drop it, or give a --penalty."
        )
    if errors.distance > CLOSE_ENOUGH:
        yield (
            f"{plan.name} has not converged: its estimates lie {errors.distance:.2g} standard errors from the exact "
            "fit, so they get no interval or p-value. Leave out --method for the exact fit."
        )
    elif counts.patients < counts.rows and not found.clustered:
        yield "Patients have several rows, so there are no intervals. Leave out --method for clustered errors."
    elif plan.outcome.in_units and np.isnan(errors.se).all():
        yield _EXACT
    if changed := found.changed_by_site_terms:
        yield (
            f"An intercept for each site would change the conclusion on {listed(changed, 8)}, so the sites confound "
            "it. Leave out --method to fit that model."
        )
