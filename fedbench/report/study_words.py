"""The names that a study's report gives its outcome, its terms and its counts."""

from fedbench.benchmarks.own import outcome_name
from fedbench.columns import LABEL, Column
from fedbench.engine.benchmark import Benchmark
from fedbench.final.fit import Final
from fedbench.reading.report import counted

_BUILT_IN_OUTCOMES = {
    **dict.fromkeys(("prostate", "prostate-19", "prostate-synthetic"), "significant prostate cancer"),
    **dict.fromkeys(("heart", "heart-mixed"), "narrowing of a major vessel"),
    **dict.fromkeys(("spc", "spc-synthetic"), "a second primary cancer"),
    **dict.fromkeys(("stroke", "stroke-hospitals"), "death or dependence at six months"),
    "stroke-outcome": "the state at six months",
    **dict.fromkeys(("malaria", "metabric", "tcga-brca", "tcga-pancancer"), "death"),
    "warfarin": "the square root of the weekly dose",
    "brain-injury": "death within six months",
    "gusto": "death within 30 days",
    "immunotherapy": "response",
    "microbiome": "colorectal cancer",
    "brain-age": "age",
}


def outcome_columns(benchmark: Benchmark) -> list[Column]:
    """The outcome's columns, under the names that a reader knows them by."""
    name = outcome_name(benchmark) or _BUILT_IN_OUTCOMES.get(benchmark.name, "the outcome")
    return [Column(name, one.kind, one.levels) if one.name == LABEL else one for one in benchmark.outcome.columns]


def predicted(benchmark: Benchmark) -> str:
    """What the model predicts, as the object of a sentence."""
    names = [column.name for column in outcome_columns(benchmark)]
    if benchmark.outcome.name == "survival":
        return f"the hazard of {_BUILT_IN_OUTCOMES.get(benchmark.name, names[1])} over {names[0]}"
    return ", ".join(names)


def with_unit(final: Final, name: str) -> str:
    """A term's or a column's name, followed by the column's unit if it has one."""
    unit = next((column.unit for column in final.plan.columns if column.name == name), "")
    return f"{name} ({unit})" if unit else name


def fitted_to(final: Final) -> str:
    """Such as `540 rows of 90 patients`, or `90 patients` where each has one row."""
    patients = counted(final.patients, "patient")
    return patients if final.rows == final.patients else f"{counted(final.rows, 'row')} of {patients}"
