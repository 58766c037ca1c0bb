"""Making a run from detection maps that were computed elsewhere."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

from fedbench import benchmarks
from fedbench.datasets.scans.studies import Study
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Scored
from fedbench.engine.methods import NAME_PATTERN, RESERVED_NAMES
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.imaging.detections import write_detections
from fedbench.imaging.protocol import Predictions, ScanEvaluator
from fedbench.imaging.scoring import LESIONS
from fedbench.importing.lesions.classes import LesionClass
from fedbench.importing.lesions.files import Alignment, check_alignment, find_volumes, read_pair
from fedbench.metrics.intervals import Interval
from fedbench.metrics.lesion import Extraction, score_case
from fedbench.running.perform import run_of
from fedbench.running.run import Run
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log, progress_bar


def import_maps(
    benchmark: str | Benchmark,
    maps: str | Path,
    name: str,
    out: str | Path,
    *,
    extraction: Extraction | None = None,
    align: Alignment | None = None,
    overwrite: bool = False,
    lesion_class: int | None = None,
) -> dict[str, Interval]:
    """Write a run for `submit` from a map of each study at the external centre, and return its figures by metric.

    The files are those that `score_lesions` takes: detection maps, or probability maps if `extraction` is given.
    `lesion_class` is the lesion's class in maps of more than two.
    How they were made is not checked, so the run claims no rounds and no bytes.
    """
    evaluator = ScanEvaluator(found := benchmarks.get(benchmark))
    if evaluator.design.seeds > 1 or evaluator.scorer is not LESIONS:
        raise FedbenchError(f"Only lesions from one training can be imported, and {found.name} takes more than that.")
    taken = [*RESERVED_NAMES, *(series.method for series in evaluator.reference_series)]
    if not NAME_PATTERN.fullmatch(name) or name in taken:
        raise FedbenchError(f"--name takes lower-case letters, digits and hyphens, other than {', '.join(taken)}.")
    check_alignment(align)
    check_output(Path(out), overwrite)
    files, studies = find_volumes(Path(maps), "prediction"), evaluator.studies[evaluator.external]
    if absent := [study.case for study in studies if study.case not in files]:
        raise FedbenchError(
            f"{maps} must cover all {len(studies)} studies of {evaluator.external}. It lacks {listed(absent)}."
        )
    if others := sorted(files.keys() - {study.case for study in studies}):
        log.warning("Left out, because they are not studies of %s: %s.", evaluator.external, listed(others))

    chosen_class = LesionClass(lesion_class)

    def read(study: Study) -> tuple[str, np.ndarray]:
        prediction, mask, _ = read_pair(
            files[study.case], study.mask, align, is_probability=bool(extraction), lesion_class=chosen_class
        )
        detections = extraction(prediction) if extraction else prediction
        # Refuses a probability map at the first case, before it has swollen the file.
        score_case(detections, mask, case=study.case)
        return study.case, np.reshape(detections, mask.shape)

    options, series = Options(range(found.repeats), found.seed), Series(name, "federated")
    with output_folder(Path(out), overwrite) as folder, tempfile.TemporaryDirectory() as scratch:
        volumes = progress_bar("reading", len(studies), "case", iterable=map(read, studies))
        write_detections(Predictions(series).file_in(Path(scratch)), volumes, synthetic=found.synthetic)
        chosen_class.check_used()
        scores = evaluator.rescore(Path(scratch), name, options)
        details = {"imported": "Detection maps made elsewhere. Their training, budget and cost are not known."}
        run = run_of(
            found, None, options, Scored(scores, details=details), found.patients(), evaluator.fingerprint(options)
        )
        manifest = dataclasses.replace(run.manifest, method=name, built_in=False, runtime="imported")
        Run(manifest, scores, predictions=Path(scratch)).write(folder)
    return {metric: found.uncertainty.interval(scores.of(series, metric)[:, 0]) for metric in found.metrics}
