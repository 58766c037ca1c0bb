"""Lesion scoring side by side with picai_eval and Report-Guided-Annotation, in CPU time: python perf/lesions.py

It scores PI-CAI's Bosma22a delineations against the expert masks, and stops if the two tools ever disagree.
`--every 1` takes all 1,498 cases that share a grid, in about a quarter of an hour.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from picai_eval import Metrics
from picai_eval.eval import evaluate_case
from report_guided_annotation import extract_lesion_candidates
from scipy.ndimage import gaussian_filter

from fedbench import datasets
from fedbench.datasets.picai import read_volume
from fedbench.datasets.picai.public import BOSMA22A_MASKS, labels_folder
from fedbench.metrics.lesion import Cohort, Extraction, bootstrap, score_case

TARGETS = {"scoring": 10, "dynamic extraction": 5, "1,000 bootstrap draws": 50}
seconds: Counter = Counter()


def timed(job: str, tool: str, function: Callable[..., Any], *arguments: Any) -> Any:
    start = time.process_time()
    result = function(*arguments)
    seconds[job, tool] += time.process_time() - start
    return result


def score_masks(every: int) -> tuple[Cohort, Metrics, dict[str, list[str]]]:
    ours, records, confidences, centres = {}, {}, {}, {}
    for study in datasets.load("picai").studies[::every]:
        # Both tools get the types that picai_eval's own readers give.
        detections = read_volume(labels_folder() / BOSMA22A_MASKS / study.mask.name)[0].astype(np.float32)
        mask = read_volume(study.mask)[0].astype(np.int32)
        if detections.shape != mask.shape:
            continue
        case = study.case
        ours[case] = timed("scoring", "fedbench", score_case, detections, mask)
        records[case], confidences[case], *_ = timed("scoring", "official", evaluate_case, detections, mask)
        np.testing.assert_allclose(ours[case].records, records[case], atol=1e-8, err_msg=case)
        centres.setdefault(study.silo, []).append(case)
    return Cohort(ours), Metrics(records, case_pred=confidences), centres | {"all": list(ours)}


def probability_maps(folder: Path | None) -> list[np.ndarray]:
    if folder:
        return [read_volume(path)[0] for path in sorted(folder.iterdir())]
    print("No --softmax folder was given, so extraction is timed on synthetic maps.")
    fields = (gaussian_filter(np.random.default_rng(seed).normal(size=(19, 384, 384)), (1, 6, 6)) for seed in range(3))
    return [(1 / (1 + np.exp(14 - 3.5 * field / field.std()))).astype(np.float32) for field in fields]


def check_reference(cohort: Cohort, path: Path) -> None:
    expected = pd.read_csv(path, index_col="case")
    for name, case in cohort.cases.items():
        found = [case.count("hit") + case.count("miss"), case.count("hit"), case.count("false positive")]
        np.testing.assert_equal(found, expected.loc[name].tolist() if name in expected.index else [0, 0, 0], name)
    print(f"All {len(cohort.cases):,} cases match {path.name}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=15, metavar="N", help="score every Nth case (default: 15)")
    parser.add_argument("--softmax", type=Path, metavar="DIR", help="real probability maps to extract from")
    parser.add_argument("--reference", type=Path, metavar="CSV", help="case, lesions, hits, false_positives")
    arguments = parser.parse_args()

    # Loads the compiled kernels, which a process does once.
    bootstrap(Cohort({"warm-up": score_case(np.ones((1, 1, 3)) * [1, 0, 0], np.ones((1, 1, 3)))}), 1)
    cohort, official, centres = score_masks(arguments.every)
    for centre, cases in centres.items():
        part = cohort.subset(cases)
        expected = [official.calc_AP(cases), official.calc_auroc(cases)]
        np.testing.assert_allclose([part.ap, part.auroc], expected, atol=1e-9)
        print(f"{centre:5} {len(cases):5} cases  AP {part.ap:.6f}  AUROC {part.auroc:.6f}")
    if arguments.reference:
        check_reference(cohort, arguments.reference)
    timed("1,000 bootstrap draws", "fedbench", bootstrap, Cohort(cohort.cases), 1000)
    timed("1,000 bootstrap draws", "official", official.bootstrap_score_ci, 1000, 0)
    for volume in probability_maps(arguments.softmax):
        found = timed("dynamic extraction", "fedbench", Extraction("dynamic"), volume)
        expected = timed("dynamic extraction", "official", extract_lesion_candidates, volume, "dynamic")[0]
        np.testing.assert_array_equal(found, expected)

    ratios = {job: seconds[job, "official"] / seconds[job, "fedbench"] for job in TARGETS}
    for job, target in TARGETS.items():
        times = f"official {seconds[job, 'official']:7.2f} s  fedbench {seconds[job, 'fedbench']:6.3f} s"
        print(f"{job:22} {times}  {ratios[job]:4.0f} times less (target {target})")
    return int(any(ratios[job] < target for job, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
