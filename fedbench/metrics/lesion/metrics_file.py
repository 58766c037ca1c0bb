"""picai_eval's metrics JSON. Each tool reads what the other writes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedbench.metrics.lesion.cohort import Cohort
from fedbench.metrics.lesion.matching import CaseResult, Record
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json, write_json

FORMAT_KEY = "fedbench_lesion_format"
FORMAT = 1


def strict(value: Any) -> Any:
    """`value` with null in place of each NaN, which JSON cannot hold."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def write_metrics(path: Path | str, cohort: Cohort, settings: Mapping[str, Any] | None = None) -> None:
    """Write picai_eval's keys, and with them the score, the reasons for any null, and `settings`."""
    cases = cohort.cases.items()
    content = {
        FORMAT_KEY: FORMAT,
        "auroc": cohort.auroc,
        "AP": cohort.ap,
        "score": cohort.score,
        "undefined": cohort.undefined,
        "num_cases": len(cases),
        "num_lesions": cohort.lesions,
        "settings": settings or {},
        "lesion_results": {name: case.records for name, case in cases},
        "lesion_weight": {name: case.weights for name, case in cases},
        "case_pred": {name: case.confidence for name, case in cases},
        "case_target": {name: int(case.positive) for name, case in cases},
        "case_weight": {name: case.weight for name, case in cases},
    }
    write_json(Path(path), strict(content))


def read_metrics(path: Path | str) -> Cohort:
    """Read the records of a minimal, standard or full metrics file. Its stored figures are computed anew."""
    content = read_json(Path(path))
    keys = ("lesion_results", "lesion_weight", "case_pred", "case_target", "case_weight")
    for key in keys:
        if not isinstance(content, dict) or not isinstance(content.get(key), dict):
            raise FedbenchError(f"{path} is not a picai_eval metrics file: it has no {key!r} by case.")
    if str(content.get(FORMAT_KEY, FORMAT)) != str(FORMAT):
        raise FedbenchError(f"{path} has format {content[FORMAT_KEY]}, and this fedbench reads {FORMAT}. Upgrade it.")
    cases = {}
    for name in sorted({name for key in keys for name in content[key]}):
        if absent := [key for key in keys if name not in content[key]]:
            raise FedbenchError(f"{path}: case {name} has no {absent[0]!r}.")
        try:
            cases[name] = _case(*(content[key][name] for key in keys))
        except (TypeError, ValueError, FedbenchError) as error:
            raise FedbenchError(f"{path}: case {name} cannot be read: {error}") from error
    return Cohort(cases)


def _case(rows: list, row_weights: list, confidence: Any, target: Any, weight: Any) -> CaseResult:
    records = tuple(Record(_flag(is_lesion), _number(score), _number(overlap)) for is_lesion, score, overlap in rows)
    if any(record.confidence < 0 for record in records):
        raise ValueError("a confidence is negative")
    weights = tuple(map(_number, row_weights))
    own_weights = None if weights == (_number(weight),) * len(records) else weights
    return CaseResult(records, _number(confidence), bool(_flag(target)), _number(weight), own_weights)


def _number(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(f"{value} is not a finite number")
    return float(value)


def _flag(value: Any) -> int:
    if float(value) not in (0, 1):
        raise ValueError(f"{value} is neither 0 nor 1")
    return int(float(value))
