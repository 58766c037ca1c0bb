"""Biparametric prostate MRI from three centres: PI-CAI's public studies, and phantoms in the same layout.

studies = fedbench.datasets.load("picai-phantom")
prepared = preprocess(studies)
for study in studies.select("RUMC", fold=0, part="train"):
    volume = prepared[study.case]
"""

from fedbench.datasets.scans.named_files import CHANNELS, find_scans
from fedbench.datasets.scans.preprocessing import Prepared, Volume, preprocess, preprocess_study
from fedbench.datasets.scans.studies import Preprocessing, Studies, Study
from fedbench.datasets.scans.volumes import Grid, read_volume, write_volume

__all__ = [
    "CHANNELS",
    "Grid",
    "Prepared",
    "Preprocessing",
    "Studies",
    "Study",
    "Volume",
    "find_scans",
    "preprocess",
    "preprocess_study",
    "read_volume",
    "write_volume",
]
