"""What each number in a reply is, for the built-in steps, surveys and methods."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fedbench.columns import Column
from fedbench.core import Learner, Strategy
from fedbench.deployment.sent_log import ReplyLabels, ReplyPart
from fedbench.learners.encoded import EncodingLearner
from fedbench.learners.linear import Linear
from fedbench.learners.rescaled import Rescaled
from fedbench.learners.standardized import StandardizedLinear
from fedbench.runtimes import link

_TRAINED = "the model's weights, after training on this site's patients"
_STEPS = {
    link.SURVEY: ("sums over the training patients, from which all sites set up the model", "sums and counts"),
    link.VALIDATE: ("scores of the shared model on held-out patients", "scores"),
    link.PREVIEW: ("scores of this round's model on test patients", "scores"),
    link.FINISH: ("scores of the last model on held-out patients", "scores", "how often this site trained"),
}
_GAMM = (
    "per patient: the shared coefficients' score, this site's squared deviations, and the information's diagonal",
    "the mean loss",
)
_GAMM_WHOLE = (*_GAMM, "the information above its diagonal, per patient")
_CALIBRATION = ("the mean loss at each temperature and intercepts that are tried", "its gradient", "its Hessian")
# By the class that defines the step. Any other built-in step returns trained weights.
_METHODS = {
    "Glore.local": ("the mean loss", "its gradient", "its Hessian"),
    "SharedSlopes.local": ("the mean loss at this site's own intercept", "its gradient", "its Hessian"),
    "OneShot.local": ("the model fitted to this site's patients",),
    "Scaffold.local": (_TRAINED, "the mean gradient in that training"),
    "Scaffold.sampled": (_TRAINED, "the change in the mean gradient"),
    "FedNova.local": ("the change in the model's weights, per step", "the number of steps"),
    "QFfl.local": ("the change in the model's weights, scaled by the loss", "the size of that change"),
    "Ifca.local": ("which cluster's model suits this site", _TRAINED),
    "Ifca.in_its_row": (f"{_TRAINED}, in its cluster's row", "which cluster's model suits this site"),
    "FedProto.local": ("each class's summed features and then its count, per row",),
    "FedRod.first": (_TRAINED, "each class's share of this site's patients"),
    "FedPool.first": (_TRAINED, "each class's share of this site's patients, and its square"),
    "FedPool.judged": (_TRAINED, "what held-out patients say of the shared and the own network's worth"),
    "Fed3R.moments": ("mean products of the features with themselves, and with each class",),
    "Fed3R.scored": _CALIBRATION,
    "Fed3R.derivatives": _CALIBRATION,
    "Boosting.begin": ("summed gradients and curvatures, for each leaf, column and bin",),
    "Boosting.deepen": ("summed gradients and curvatures, for each leaf, column and bin",),
    "FedGamm.describe": ("each scaled column's three moments, its share of known values, and whether it may bend",),
    "FedGamm.local": _GAMM,
    "FedGamm.local_and_matrix": _GAMM_WHOLE,
    "FedGamm.local_and_angles": (*_GAMM_WHOLE, "three moments of each column's bounded scores, and its share known"),
    "FedGamm.local_and_shares": (*_GAMM_WHOLE, "the share of patients below each knot, and with a known value"),
}


def of_step(
    call: Mapping[str, Any], parts: Sequence[Tensor], strategy: Strategy, metrics: Sequence[str]
) -> ReplyLabels:
    """Return the words for a reply of any kind of model."""
    step = call["step"]
    if step in _STEPS:
        meaning, *names = _STEPS[step]
        named = [ReplyPart(name, metrics if name == "scores" else ()) for name in names]
    elif (function := getattr(strategy, step, None)) and function.__module__.startswith("fedbench."):
        meaning = "a round of training"
        named = list(map(ReplyPart, _METHODS.get(function.__qualname__, (_TRAINED,))))
    else:
        summary = (inspect.getdoc(function) or "").partition("\n")[0] if function else ""
        meaning, named = f"the step {step!r}" + f" ({summary})" * bool(summary), []
    others = [ReplyPart(f"value {number + 1} that it returns") for number in range(len(named), len(parts))]
    return ReplyLabels(meaning, [*named, *others][: len(parts)])


def of_table(
    call: Mapping[str, Any],
    parts: Sequence[Tensor],
    strategy: Strategy,
    learner: Learner,
    inputs: Sequence[Column],
    metrics: Sequence[str],
) -> ReplyLabels:
    """Return `of_step`, with the names of the model's `inputs` for the numbers that belong to one."""
    meaning, named = of_step(call, parts, strategy, metrics)
    inner, names = learner.inner if isinstance(learner, Rescaled) else learner, [one.name for one in inputs]
    if call["step"] == link.SURVEY:
        first = not call["tensors"]
        found = _survey(inner, inputs, first) or named[0]
        if inner is not learner and found.columns:
            flat = [f"{row}, {column}" for row in found.rows for column in found.columns] or found.columns
            outcome = ["rows", "the outcome's sum", *flat] if first else [*flat, "the outcome's summed squares"]
            found = ReplyPart(found.name, outcome)
        return ReplyLabels(meaning, [found])
    if not isinstance(inner, Linear) or not link.is_methods(call["step"]):
        return ReplyLabels(meaning, named)
    terms, outputs = ["intercept", *names], inner.outcome.outputs
    terms = [f"{term} for output {number + 1}" for number in range(outputs) for term in terms] if outputs > 1 else terms
    axes = {len(names): names, len(terms): terms}
    for position, part in enumerate(parts):
        if part.ndim and (columns := axes.get(part.shape[-1])):
            square = part.shape == (len(columns),) * 2
            named = [
                *named[:position],
                ReplyPart(named[position].name, columns, columns * square),
                *named[position + 1 :],
            ]
    return ReplyLabels(meaning, named)


def _survey(learner: Learner, inputs: Sequence[Column], first: bool) -> ReplyPart | None:
    names = [one.name for one in inputs]
    terms = ["1", *names]
    if isinstance(learner, StandardizedLinear):
        if first:
            return ReplyPart("each column", names, ("known values", "their sum", "the sum of their sizes"))
        return ReplyPart("summed products of the centred and scaled columns", terms, terms)
    if isinstance(learner, Linear):
        return ReplyPart("summed products of the columns", terms, terms)
    if not isinstance(learner, EncodingLearner):
        return None
    if not first:
        return ReplyPart("summed squares of the centred and scaled columns", names)
    most = max(len(one.levels) for one in inputs)
    flat = ["whether it takes only common columns", "events"]
    for column in inputs:
        levels = [f"with {level!r}" for level in column.levels] + ["unused"] * (most - len(column.levels))
        flat += [f"{column.name}, {what}" for what in ("whether recorded", "known", "sum", "squares", *levels)]
    return ReplyPart("sums and counts", flat)
