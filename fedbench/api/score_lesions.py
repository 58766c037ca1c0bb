"""PI-CAI scoring of anyone's predictions, from files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedbench import datasets
from fedbench.datasets.picai.marksheet import MARKSHEET
from fedbench.datasets.scans.named_files import CHANNELS, SCAN_NAMES, find_scans
from fedbench.datasets.scans.preprocessing import for_each
from fedbench.datasets.scans.studies import Studies
from fedbench.datasets.scans.volumes import Grid, read_volume, resample
from fedbench.importing.lesions.case_table import CaseTable, read_case_table
from fedbench.importing.lesions.classes import LesionClass
from fedbench.importing.lesions.files import (
    Alignment,
    check_alignment,
    check_pairs,
    find_volumes,
    read_case_list,
    read_pair,
)
from fedbench.metrics.lesion import CaseResult, Cohort, Extraction, Matching, find_lesions, read_metrics, score_cases
from fedbench.metrics.lesion.intervals import check_draws
from fedbench.metrics.lesion.matching import PICAI_RULES
from fedbench.report.lesion_scores import LesionScores
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.files import read_json
from fedbench.utils.outputs import check_output, output_folder

# One mistake often spoils every case, and then there is no use in reading them all.
MAX_FAULTS = 10


@dataclass(frozen=True)
class _Files:
    predictions: Mapping[str, Path]
    labels: Mapping[str, Path]
    extraction: Extraction | None
    matching: Matching
    align: Alignment | None
    lesion_class: LesionClass

    def read(self, case: str) -> tuple[np.ndarray, np.ndarray, Grid | None]:
        paths = self.predictions[case], self.labels[case]
        return read_pair(*paths, self.align, is_probability=bool(self.extraction), lesion_class=self.lesion_class)

    def score(self, cases: Sequence[str], jobs: int) -> Cohort:
        check_pairs(self.predictions, self.labels, cases)
        results: dict[str, CaseResult] = {}
        faults: list[str] = []

        def score_one(case: str) -> None:
            try:
                if len(faults) < MAX_FAULTS:
                    prediction, mask, _ = self.read(case)
                    results.update(score_cases([(case, prediction, mask)], self.extraction, self.matching).cases)
            except FedbenchError as error:
                faults.append(str(error))

        for_each(score_one, cases, "scoring", jobs)
        if faults:
            unread = len(cases) - len(results) - len(faults)
            raise FedbenchError(
                "\n".join(sorted(set(faults)) + [f"{unread:,} more cases were not read."] * bool(unread))
            )
        return Cohort(results)


def score_lesions(
    predictions: Path | str,
    labels: Path | str | Studies | None = None,
    *,
    extraction: Extraction | None = None,
    matching: Matching = PICAI_RULES,
    align: Alignment | None = None,
    cases: Path | str | Sequence[str] | None = None,
    case_table: Path | str | None = None,
    baseline: Path | str | None = None,
    prediction_extension: str | None = None,
    label_extension: str | None = None,
    draws: int = 1000,
    seed: int = 0,
    jobs: int = 1,
    out: Path | str | None = None,
    images: Path | str | None = None,
    overwrite: bool = False,
    synthetic: bool = False,
    lesion_class: int | None = None,
    lesion_labels: Sequence[int] | None = None,
) -> LesionScores:
    """Score a folder of predictions, or read a metrics JSON file, and with `out` write a report.

    `labels` is a folder of masks (by default that of the predictions), or a dataset or its name. A dataset also
    gives the centres and the images. Predictions are detection maps, or probability maps if `extraction` is given.
    `cases` limits the scoring to a list of names, or to those in a JSON file. `case_table` is a file, or a dataset's
    name, with the cases' centres, patients or weights. `baseline` is a second folder or metrics file to test against.
    `lesion_class` is the lesion's class in predictions of more than two, and `lesion_labels` are its labels in masks
    that also outline something else.
    """
    check_draws(draws, seed)
    check_alignment(align)
    if out is not None:
        check_output(Path(out), overwrite)
    predictions = Path(predictions)
    truth = _dataset_or_path(labels if labels is not None else predictions)
    table = _case_table(truth if case_table is None else _dataset_or_path(case_table), asked=case_table is not None)
    chosen = read_case_list(Path(cases)) if isinstance(cases, Path | str) else cases
    scans = {study.case: study.scans for study in truth.studies} if isinstance(truth, Studies) else {}
    if images is not None and not (scans := find_scans(Path(images))):
        raise FedbenchError(f"{images} holds no scans named {SCAN_NAMES}.")

    chosen_class = LesionClass(lesion_class, lesion_labels)

    def files_of(folder: Path) -> _Files:
        shared = isinstance(truth, Path) and truth.resolve() == folder.resolve()
        found = find_volumes(folder, "prediction", prediction_extension, shared=shared)
        if isinstance(truth, Studies):
            masks = {study.case: study.mask for study in truth.studies}
        else:
            masks = find_volumes(truth, "label", label_extension, shared=shared)
        return _Files(found, masks, extraction, matching, align, chosen_class)

    def cohort_of(source: Path) -> Cohort:
        if source.is_file():
            cohort = read_metrics(source)
            cohort = cohort if chosen is None else cohort.subset(chosen)
        else:
            files = files_of(source)
            names = sorted({*files.predictions, *files.labels} if chosen is None else set(chosen))
            _check_covered(table, names)
            cohort = files.score(names, jobs)
        _check_covered(table, list(cohort.cases))
        return cohort.weighted(table.weights) if table.weights else cohort

    cohort = cohort_of(predictions)
    settings: dict[str, Any] = {
        "extraction": extraction and asdict(extraction),
        "matching": asdict(matching),
        "align": align,
    }
    if lesion_class is not None:
        settings["lesion_class"] = int(lesion_class)
    if lesion_labels:
        settings["lesion_labels"] = list(map(int, lesion_labels))
    if predictions.is_file():
        if extraction or align or lesion_labels or matching != PICAI_RULES:
            raise FedbenchError(f"{predictions} holds finished records, so they cannot be extracted or matched again.")
        settings = read_json(predictions).get("settings") or {}
    synthetic = synthetic or table.synthetic or bool(settings.get("synthetic"))
    scores = LesionScores(cohort, table.centres, table.patients or None, settings, synthetic, draws, seed)
    if baseline is not None:
        scores = replace(scores, baseline=cohort_of(Path(baseline)))
    chosen_class.check_used()
    if lesion_labels and not cohort.count("hit") + cohort.count("miss"):
        raise FedbenchError(f"No mask has the label {listed(list(map(str, lesion_labels)))}. Check --lesion-label.")
    if out is not None:
        with output_folder(Path(out), overwrite) as folder:
            _write_report(folder, scores, None if predictions.is_file() else files_of(predictions), scans)
    return scores


def _dataset_or_path(given: Path | str | Studies) -> Path | Studies:
    if isinstance(given, Studies):
        return given
    return datasets.load(str(given)) if str(given) in datasets.MRI and not Path(given).exists() else Path(given)


def _case_table(source: Path | Studies, *, asked: bool) -> CaseTable:
    if isinstance(source, Studies):
        return CaseTable.of(source)
    if asked:
        return read_case_table(source)
    # Masks in a copy of the picai_labels repository have its marksheet two or three folders up.
    for folder in source.resolve().parents[:3]:
        if (folder / MARKSHEET).is_file() and "csPCa_lesion_delineations" in source.resolve().parts:
            return read_case_table(folder / MARKSHEET)
    return CaseTable()


def _check_covered(table: CaseTable, cases: Sequence[str]) -> None:
    known = table.centres or table.patients or table.weights
    if known and (absent := [case for case in cases if case not in known]):
        raise FedbenchError(f"The dataset or case table does not have {listed(absent)}.")


def _write_report(
    folder: Path, scores: LesionScores, files: _Files | None, scans: Mapping[str, tuple[Path, ...]]
) -> None:
    from fedbench.report.lesion_overlays import CaseView
    from fedbench.report.lesion_page import write_report

    if files is None:
        write_report(folder, scores)
        return

    def view(case: str) -> CaseView:
        prediction, mask, grid = files.read(case)
        findings = find_lesions(files.extraction(prediction) if files.extraction else prediction, mask, files.matching)
        backgrounds = {"prediction": prediction}
        if paths := scans.get(case):
            volumes = [read_volume(path) for path in paths]
            # An array has no grid of its own, and is taken to lie on the T2W's if it has that shape.
            if (grid := grid or volumes[0][1]).shape == mask.shape:
                backgrounds = {c.upper(): resample(*volume, grid) for c, volume in zip(CHANNELS, volumes, strict=True)}
        return CaseView(findings, backgrounds)

    write_report(folder, scores, view)
