"""Score lesion predictions as the PI-CAI challenge does.

Prints AUROC by case, AP by lesion and their mean, with 95 percent intervals, for each centre and for all.
"""

import argparse
import json
from pathlib import Path

from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("predictions", metavar="PREDICTIONS", help="a folder of .mha, .nii.gz, .npy or .npz files, or a metrics JSON")
    add("labels", metavar="LABELS", nargs="?", help="a folder of masks, picai or picai-phantom (default: PREDICTIONS)")
    add("--json", action="store_true", help="print JSON")
    add("--out", type=Path, metavar="DIR", help="a new folder for curves, overlays, a page and the metrics JSON")
    add("--overwrite", action="store_true", help="replace an earlier --out folder")
    add("--images", metavar="DIR", help="the scans to draw overlays on")
    add("--baseline", metavar="PREDICTIONS", help="other predictions to test these against")
    add("--draws", type=int, default=1000, metavar="N", help="the bootstrap's draws (default: 1000)")
    add("--seed", type=int, default=0, metavar="N", help="the bootstrap's seed (default: 0)")
    add("--jobs", type=int, default=1, metavar="N", help="cases read at once; -1 for every core")
    add("--synthetic", action="store_true", help="label the output as made from generated data")

    add = parser.add_argument_group("cases and files").add_argument
    add("--cases", metavar="JSON", help="score only the cases in this list")
    add("--case-table", metavar="FILE", help="columns case and centre, patient or weight; a marksheet; or picai")
    add("--align", choices=("position", "index"), help="how to treat a prediction on another grid (default: refuse)")
    add("--prediction-extension", metavar="EXT", help="read only these predictions, such as .npz")
    add("--label-extension", metavar="EXT", help="read only these masks")
    add("--lesion-class", type=int, metavar="N", help="the lesion's class in predictions of more than two")
    text = "a lesion's label in masks that also outline the gland; may be repeated"
    add("--lesion-label", dest="lesion_labels", type=int, action="append", metavar="N", help=text)

    add = parser.add_argument_group("probability maps").add_argument
    add("--extract", type=_mode, metavar="MODE", help="dynamic, dynamic-fast, dynamic-v2, or a threshold such as 0.5")
    add("--min-voxels", type=int, metavar="N", help="a candidate must have more voxels (default: 10)")
    add("--max-candidates", type=int, metavar="N", help="for dynamic and dynamic-v2 (default: 5)")
    add("--factor", type=float, metavar="X", help="a dynamic threshold is the peak divided by this (default: 2.5)")

    add = parser.add_argument_group("matching").add_argument
    add("--min-overlap", type=float, default=0.1, metavar="X", help="the least overlap of a hit (default: 0.1)")
    add("--overlap", type=str.lower, choices=("iou", "dsc"), default="iou", help="its measure (default: iou)")
    text = "how a case's confidence follows from its candidates' (default: max)"
    add("--case-confidence", choices=("max", "bayesian"), default="max", help=text)
    add("--count-extra-candidates", action="store_true", help="a second candidate on a lesion is a false positive")


def _mode(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text.lower()


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.score_lesions import score_lesions
    from fedbench.metrics.lesion import Extraction, Matching

    given = vars(arguments)
    tuning = {name: given[name] for name in ("min_voxels", "max_candidates", "factor") if given[name] is not None}
    if tuning and arguments.extract is None:
        raise FedbenchError(f"--{next(iter(tuning)).replace('_', '-')} applies only with --extract.")
    passed_on = (
        *("align", "cases", "case_table", "baseline", "prediction_extension", "label_extension", "lesion_class"),
        *("lesion_labels", "draws", "seed", "jobs", "out", "images", "overwrite", "synthetic"),
    )
    scores = score_lesions(
        arguments.predictions,
        arguments.labels,
        extraction=None if arguments.extract is None else Extraction(arguments.extract, **tuning),
        matching=Matching(
            arguments.min_overlap, arguments.overlap, arguments.case_confidence, not arguments.count_extra_candidates
        ),
        **{name: given[name] for name in passed_on},
    )
    print(json.dumps(scores.as_dict(), indent=2, allow_nan=False) if arguments.json else scores)
    if arguments.out:
        log.info("Open %s", arguments.out / "report.html")
