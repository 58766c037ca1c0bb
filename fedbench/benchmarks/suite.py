"""The suite: the table benchmarks on which methods are ranked together."""

from fedbench.utils import plugins

NAME = "suite"
DEVELOPMENT = ("prostate", "heart-mixed", "stroke", "warfarin", "metabric")
"""Develop a method on these alone. Its results on the others are then a fair test."""
HELD_BACK = (
    *("malaria", "brain-injury", "gusto", "tcga-pancancer"),
    *("immunotherapy", "lymph-nodes", "microbiome", "brain-age"),
)
BOARDS = (*DEVELOPMENT, *HELD_BACK)
SUMMARY = f"One method on {len(BOARDS)} of the real tables below, ranked together"


def is_named(benchmark: object) -> bool:
    return benchmark == NAME and not plugins.overrides(NAME)
