"""The findings in plain words."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from fedbench.advice.assessment import Assessment
from fedbench.advice.groups import contrasts
from fedbench.advice.rule import (
    ALONE,
    BORROW,
    ETTALA,
    FREE_RIDE,
    JOIN,
    LIKELY,
    MARGIN,
    NEGLIGIBLE,
    NOH,
    PERSONALIZE,
    TITLES,
    UNLIKELY,
    Recommendation,
)
from fedbench.columns import LABEL
from fedbench.report.numbers import fixed

DISCLAIMER = "For research only. This is not a medical device, and must not guide the care of a patient."

MEANINGS = {
    FREE_RIDE: "Use the model of the other hospitals, and contribute nothing.",
    ETTALA: "Use the published formula of Ettala et al. 2022.",
    NOH: "Use Noh's published formula.",
    ALONE: "Fit a model to your own patients only.",
    BORROW: "Adapt the others' published model to your own patients. You send nothing, and need no agreement.",
    JOIN: "Fit one model together with the other hospitals (GLORE).",
    PERSONALIZE: "Join, then adapt the shared model to your own patients (shrinkage).",
}
RULE = (
    "The rule is the same for every file: it recommends the option with the least expected loss. At most hospitals "
    "personalizing does best, so it starts from there, and moves as far as your held-out patients give it reason to. "
    f"A loss within {MARGIN:.0%} of the best is a small one. An option is good enough if that has a chance of "
    f"{LIKELY:.0%} or more, and ruled out if it has under {UNLIKELY:.0%}. The table is in order of effort."
)
_LOSSES = {
    "brier": ("the Brier score × 100, which is the mean squared error of the predicted risks", "points"),
    "mse": ("the mean squared error (MSE) of the predictions", "squared units"),
    "partial_loss": ("the negative log of Cox's partial likelihood", "nats"),
}
"""Each one's meaning and unit."""


def listed(words: Sequence[str], joint: str = "and") -> str:
    return f" {joint} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def headline(verdict: Recommendation) -> str:
    return f"Recommendation: {TITLES[verdict.choice]}"


def measure(assessment: Assessment, position: int = 0) -> str:
    metric = assessment.outcome.metric(assessment.metrics[position])
    return metric.title + (" × 100" if metric.factor > 1 else "")


def chance(probability: float) -> str:
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def decimals(assessment: Assessment, name: str) -> int:
    """Those of a metric throughout the page. One in the outcome's units gets four significant digits."""
    scale = assessment.outcome.metric(name).scale
    if scale == "units" and (typical := assessment.mean(PERSONALIZE, name)) > 0:
        return max(3 - math.floor(math.log10(typical)), 0)
    return 3 if scale == "plain" else 2


def score(assessment: Assessment, name: str, value: float, *, signed: bool = False) -> str:
    """A value of a metric as both the opening and the tables print it."""
    return fixed(assessment.outcome.metric(name).factor * value, decimals(assessment, name), signed=signed)


def answer(verdict: Recommendation) -> str:
    """What to do, and which other options would do as well."""
    easiest, others = verdict.equals[0], verdict.equals[1:]
    if not others:
        return MEANINGS[verdict.choice]
    how = "." if easiest == verdict.choice else f": you would {MEANINGS[easiest][0].lower()}{MEANINGS[easiest][1:]}"
    return (
        f"{MEANINGS[verdict.choice]} These options are as good as equal, as their expected losses lie within "
        f"{NEGLIGIBLE:.0%} of each other: {_titles(verdict.equals)}. Of them, {TITLES[easiest]} takes the least "
        f"effort{how}"
    )


def reasons(assessment: Assessment) -> list[str]:
    """How much is at stake, and how sure the answer is."""
    verdict, loss = assessment.verdict(), assessment.metrics[0]
    own, sure = assessment.mean(verdict.choice, loss), verdict.close[verdict.choice]
    meaning, unit = _LOSSES[loss]

    def more(excess: float) -> str:
        share = f" ({excess / own:.1%})" if own > 0 else ""
        return f"{score(assessment, loss, excess, signed=True).removeprefix('+')} {unit}{share}"

    others = (one for one in (FREE_RIDE, ALONE, PERSONALIZE) if one != verdict.choice)
    stakes = [f"{more(verdict.expected[one])} for {TITLES[one]}" for one in others]
    word = "fairly sure" if sure >= LIKELY else "likely right" if sure >= 0.7 else "not sure"
    return [
        f"What is at stake: the loss is {meaning}, so lower is better. For {TITLES[verdict.choice]} it is "
        f"{score(assessment, loss, own)} {unit}. Expect it to be higher by {listed(stakes)}.",
        f"The recommendation is {word}. On your {len(assessment.patients):,} patients, the chance is {chance(sure)} "
        f"that no option is more than {MARGIN:.0%} better. Against whichever is truly best, expect to lose "
        f"{more(verdict.regret)}.",
    ]


def company(assessment: Assessment) -> str:
    """Whom the hospital was set beside."""
    kind = "synthetic" if assessment.benchmark.synthetic else "public" if assessment.is_prostate else "real"
    text = f"The other hospitals are {len(assessment.cohorts)} {kind} cohorts with {len(assessment.others):,} patients."
    if assessment.left_out:
        text += (
            f" Left out: {listed([assessment.names[silo] for silo in assessment.left_out])}. Your file has some of "
            "the same patients, and a model that has seen them would look too good."
        )
    return text


def turning_points(assessment: Assessment) -> str:
    """The sizes at which the answer changes, and at which training alone catches up."""
    answers = [(size, TITLES[assessment.verdict(size).choice]) for size in assessment.sizes]
    changes = [
        f"from “{before}” to “{after}” between {smaller:,} and {larger:,} training patients"
        for (smaller, before), (larger, after) in itertools.pairwise(answers)
        if before != after
    ]
    first, last = assessment.sizes[0], assessment.sizes[-1]
    text = f"The answer is “{answers[0][1]}” at every size from {first} to {last:,} training patients."
    if changes:
        text = f"The answer changes {listed(changes)}."
    crossings = {other: _crossing(assessment, other) for other in (FREE_RIDE, JOIN, PERSONALIZE)}
    if passed := [f"{TITLES[other]} {where}" for other, where in crossings.items() if where]:
        text += f" On average, training alone overtakes {listed(passed)}."
    if ahead := [other for other, where in crossings.items() if not where]:
        text += f" With {last:,} patients, training alone is still behind {_titles(ahead)}."
    return f"{text} The curve is not extrapolated."


def _crossing(assessment: Assessment, other: str) -> str | None:
    """Return the size from which training alone stays ahead of `other`, if it does."""
    metric = assessment.metrics[0]
    behind = np.array([assessment.difference(ALONE, other, metric, size).estimate for size in assessment.sizes])
    if behind[-1] >= 0:
        return None
    if (behind < 0).all():
        return f"with fewer than {assessment.sizes[0]} patients"
    at = np.flatnonzero(behind >= 0)[-1]
    size = np.exp(np.interp(0, -behind[at : at + 2], np.log(assessment.sizes[at : at + 2])))
    return f"at about {float(f'{size:.2g}'):,.0f} patients"


def differences(assessment: Assessment) -> str:
    found = contrasts(assessment)
    text = f"Against all cohorts together, your patients {listed(found)}." if found else ""
    text = text or "Your patients do not stand out from all cohorts together."
    if assessment.outcome.name != "binary":
        return text
    expected, observed = expit(assessment.held_out_outputs[FREE_RIDE]).mean(), assessment.patients[LABEL].mean()
    event = "significant cancer" if assessment.is_prostate else "the outcome"
    return (
        f"{text} The other hospitals' model expects {event} in {expected:.0%} of them. It was found in {observed:.0%}."
    )


def _titles(options: Sequence[str]) -> str:
    return listed([TITLES[option] for option in options])
