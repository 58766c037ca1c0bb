"""The findings in plain words."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from fedbench.advice.assessment import Assessment
from fedbench.advice.groups import contrasts
from fedbench.advice.rule import ALONE, ETTALA, FREE_RIDE, JOIN, MARGIN, NOH, PERSONALIZE, TITLES, Verdict
from fedbench.columns import LABEL

DISCLAIMER = "For research only. This is not a medical device, and must not guide the care of a patient."

MEANINGS = {
    FREE_RIDE: "Use the model of the other hospitals, and contribute nothing.",
    ETTALA: "Use the published formula of Ettala et al. 2022.",
    NOH: "Use Noh's published formula.",
    ALONE: "Fit a model to your own patients only.",
    JOIN: "Fit one model together with the other hospitals (GLORE).",
    PERSONALIZE: "Join, then adapt the shared model to your own patients (shrinkage).",
}
RULE = (
    "The rule is the same for every file. It uses the Brier score, the mean squared error of the predicted risks, "
    f"and its paired 95% intervals. An option is good enough if the intervals show it within {100 * MARGIN:g} points "
    "of every other. Failing that, it is ruled out if another is clearly better. Of the options that remain, the one "
    "that takes least effort is recommended, if it is good enough or the only one left. The table lists them in order "
    "of effort. In any other case, the data cannot tell. The intervals are not widened for multiple comparisons."
)


def listed(words: Sequence[str], joint: str = "and") -> str:
    return f" {joint} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def headline(verdict: Verdict) -> str:
    return f"Recommendation: {TITLES[verdict.choice]}" if verdict.decided else "The data cannot tell"


def answer(verdict: Verdict) -> str:
    return TITLES[verdict.choice] if verdict.decided else "cannot tell"


def reasons(assessment: Assessment) -> str:
    verdict, count = assessment.verdict(), f"{len(assessment.patients):,}"
    choice = TITLES[verdict.choice]
    if not verdict.decided:
        text = f"Your {count} patients do not settle the choice between {_titles(verdict.remaining)}."
        if set(verdict.remaining) <= {JOIN, PERSONALIZE}:
            text += " Either way, you should join."
        text += f" The best score on average comes from {choice}, so its model is given as a provisional one."
        text += " That is a guess, and with few patients it is often wrong."
    elif verdict.choice in verdict.good_enough:
        text = f"{MEANINGS[verdict.choice]} On your {count} patients, no option does meaningfully better than this."
    else:
        text = f"{MEANINGS[verdict.choice]} On your {count} patients, it is the only option that is not ruled out."
    if verdict.best != verdict.choice:
        text += f" The best score on average, at more effort, comes from {TITLES[verdict.best]}."
    if verdict.beaten_by:
        text += f" Ruled out, because another option predicts clearly better: {_titles(list(verdict.beaten_by))}."
    return text


def company(assessment: Assessment) -> str:
    """Whom the hospital was set beside."""
    kind = "synthetic" if assessment.benchmark.synthetic else "public"
    text = f"The other hospitals are {len(assessment.cohorts)} {kind} cohorts with {len(assessment.others):,} patients."
    if assessment.left_out:
        text += (
            f" Left out: {listed([assessment.names[silo] for silo in assessment.left_out])}. Your file has some of "
            "the same patients, and a model that has seen them would look too good."
        )
    return text


def turning_points(assessment: Assessment) -> str:
    """The sizes at which the answer changes, and at which training alone catches up."""
    answers = [(size, answer(assessment.verdict(size))) for size in assessment.sizes]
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
    """From where training alone stays ahead of `other`, if it does."""
    behind = np.array([assessment.difference(ALONE, other, "brier", size).estimate for size in assessment.sizes])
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
    expected, observed = expit(assessment.held_out_logits[FREE_RIDE]).mean(), assessment.patients[LABEL].mean()
    return (
        f"{text or 'Your patients do not stand out from all cohorts together.'} From their age, PSA, volume and "
        f"PI-RADS, the other hospitals' model expects significant cancer in {expected:.0%}. It was found in "
        f"{observed:.0%}."
    )


def _titles(options: Sequence[str]) -> str:
    return listed([TITLES[option] for option in options])
