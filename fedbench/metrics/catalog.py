"""The metrics of table benchmarks, by the names that they have in `scores.parquet`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedbench.errors import unknown_name
from fedbench.metrics import calibration, clinical, ranking

NEED_BOTH_CLASSES = frozenset({"auc", "ap", "calibration_slope", "calibration_intercept"})
_ONE_CLASS = "the scored patients are all of one class"


@dataclass(frozen=True)
class Metric:
    compute: Callable[[np.ndarray, np.ndarray], np.ndarray]
    undefined_when: str = ""


_PLAIN = {
    "auc": Metric(ranking.auc, _ONE_CLASS),
    "ap": Metric(ranking.average_precision, _ONE_CLASS),
    "brier": Metric(calibration.brier),
    "log_loss": Metric(calibration.log_loss),
    "calibration_intercept": Metric(calibration.calibration_intercept, _ONE_CLASS),
    "calibration_slope": Metric(calibration.calibration_slope, "the two classes' predictions do not overlap"),
    "accuracy": Metric(clinical.accuracy),
    "prevalence": Metric(clinical.prevalence),
}
_AT_THRESHOLD = {
    "net_benefit": (clinical.net_benefit, ""),
    "avoided": (clinical.avoided, ""),
    "missed": (clinical.missed, "no scored patient is positive"),
}


def metric(name: str) -> Metric:
    """A metric by name. `net_benefit_10`, `avoided_10` and `missed_10` act at a risk of 10%, and so for 1 to 99."""
    if name in _PLAIN:
        return _PLAIN[name]
    family, _, percent = name.rpartition("_")
    if family in _AT_THRESHOLD and percent.isdecimal() and 0 < int(percent) < 100:
        function, undefined_when = _AT_THRESHOLD[family]
        return Metric(partial(function, threshold=int(percent) / 100), undefined_when)
    raise unknown_name("metric", name, [*_PLAIN, *(f"{family}_PERCENT" for family in _AT_THRESHOLD)])


def metric_title(name: str) -> str:
    family, _, percent = name.rpartition("_")
    title = f"{family} at {percent}%" if percent.isdecimal() else name
    return {"auc": "AUC", "auroc": "AUROC", "ap": "AP", "brier": "Brier"}.get(title, title.replace("_", " "))


def thresholds_in(names: tuple[str, ...], family: str) -> list[int]:
    """The percentages at which `names` hold a metric of this family."""
    return [int(name.removeprefix(f"{family}_")) for name in names if name.startswith(f"{family}_")]
