"""A scikit-learn estimator's predictions, as the outputs that each outcome scores."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from fedbench.outcomes.base import Outcome
from fedbench.utils.errors import FedbenchError

# Trees predict risks of exactly 0 and 1, whose logits are infinite.
_LEAST_RISK = 1e-15


def check_suited(estimator: Any, outcome: Outcome) -> None:
    if outcome.name not in ("binary", "classes", "labels", "number"):
        raise FedbenchError(
            f"scikit-learn has no estimator for a {outcome.name} outcome. Take the rows and splits from to_frame, and "
            "fit them with a package that has."
        )
    suits, kind, example = (
        (is_regressor, "regressor", "Ridge")
        if outcome.name == "number"
        else (is_classifier, "classifier", "LogisticRegression")
    )
    if not (isinstance(estimator, BaseEstimator) and suits(estimator)):
        raise FedbenchError(f"{estimator!r} is not a scikit-learn {kind}. Pass one such as {example}().")


def can_score(estimator: Any, outcome: Outcome, metric: str) -> bool:
    """Return whether the estimator's outputs suit the metric.

    Without risks, two classes still have a ranking, and more have only the predicted class.
    """
    if outcome.name == "number" or hasattr(estimator, "predict_proba"):
        return True
    if outcome.name == "classes":
        return metric in ("accuracy", "balanced_accuracy") or metric.startswith("recall_")
    return metric in ("auc", "ap", "accuracy", "prevalence") or metric.startswith("auc_")


def outputs_of(
    estimator: Any, outcome: Outcome, inputs: pd.DataFrame, targets: np.ndarray, tested: pd.DataFrame
) -> np.ndarray:
    """Fit on `inputs` and `targets`, and return the (rows, *outcome.shape) outputs for `tested`."""
    if outcome.name == "number":
        outputs = np.ravel(estimator.fit(inputs, targets).predict(tested)).astype(float)
    elif outcome.name == "classes":
        outputs = _class_logits(estimator, outcome, inputs, targets, tested)
    elif outcome.name == "labels":
        each = [_logits(clone(estimator), inputs[~np.isnan(own)], own[~np.isnan(own)], tested) for own in targets.T]
        outputs = np.stack(each, 1)
    else:
        outputs = _logits(estimator, inputs, targets, tested)
    if not np.isfinite(outputs).all():
        raise FedbenchError(f"{type(estimator).__name__} predicted NaN or infinity. Try scaling its inputs.")
    return outputs


def _logits(classifier: Any, inputs: pd.DataFrame, labels: np.ndarray, tested: pd.DataFrame) -> np.ndarray:
    if (positives := int(labels.sum())) in (0, len(labels)):
        # Many classifiers refuse one class. This is the answer of fedbench's own logistic regression.
        return np.full(len(tested), logit((positives + 0.5) / (len(labels) + 1)))
    classifier.fit(inputs, labels.astype(int))
    if hasattr(classifier, "predict_proba"):
        return logit(classifier.predict_proba(tested)[:, 1].astype(float).clip(_LEAST_RISK, 1 - _LEAST_RISK))
    if hasattr(classifier, "decision_function"):
        return classifier.decision_function(tested).astype(float)
    return classifier.predict(tested) - 0.5


def _class_logits(
    classifier: Any, outcome: Outcome, inputs: pd.DataFrame, codes: np.ndarray, tested: pd.DataFrame
) -> np.ndarray:
    present = np.unique(codes).astype(int)
    if len(present) == 1:
        return outcome.base_rate(codes[None]).repeat(len(tested), 0)
    classifier.fit(inputs, codes.astype(int))
    # A class that the training rows lack gets half a patient, as in the base rate.
    chances = np.full((len(tested), outcome.outputs), 0.5 / len(codes))
    if hasattr(classifier, "predict_proba"):
        chances[:, present] = classifier.predict_proba(tested)
    else:
        chances[np.arange(len(tested)), classifier.predict(tested)] = 1.0
    return np.log(chances.clip(_LEAST_RISK))
