"""Lesion detection, scored as in the PI-CAI challenge. Volumes are (z, y, x) arrays, and sizes count voxels.

results = {case: score_case(Extraction("dynamic")(probabilities), mask) for case, probabilities, mask in cases}
cohort = Cohort(results)
cohort.score, bootstrap(cohort).score
"""

from fedbench.metrics.lesion.cohort import Cohort, Curve, score_cases
from fedbench.metrics.lesion.extraction import Extraction
from fedbench.metrics.lesion.intervals import Difference, Intervals, bootstrap, compare
from fedbench.metrics.lesion.matching import CaseResult, Finding, Matching, Record, find_lesions, score_case
from fedbench.metrics.lesion.metrics_file import read_metrics, write_metrics

__all__ = [
    "CaseResult",
    "Cohort",
    "Curve",
    "Difference",
    "Extraction",
    "Finding",
    "Intervals",
    "Matching",
    "Record",
    "bootstrap",
    "compare",
    "find_lesions",
    "read_metrics",
    "score_case",
    "score_cases",
    "write_metrics",
]
