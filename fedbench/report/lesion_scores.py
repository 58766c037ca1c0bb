"""The scores of one set of predictions, overall and by centre, as numbers and as text."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from fedbench.metrics.lesion import Cohort, Difference, bootstrap, compare
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.report.tables import render

TITLES = {"auroc": "AUROC", "ap": "AP", "score": "score"}
COUNTS = ("cases", "lesions", "hits", "false_positives")
FROC_RATES = (0.1, 0.5, 1.0)


@dataclass(frozen=True, repr=False)
class LesionScores:
    cohort: Cohort
    centres: Mapping[str, str] = field(default_factory=dict)
    """Each case's centre, if that is known."""
    patients: Mapping[str, str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    synthetic: bool = False
    draws: int = 1000
    seed: int = 0
    baseline: Cohort | None = None

    def __repr__(self) -> str:
        tables = [render(self.table())] + ([render(self.comparison_table())] if self.baseline else [])
        return "\n".join([*tables, *self.notes()])

    @cached_property
    def by_centre(self) -> dict[str, Cohort]:
        members: dict[str, list[str]] = {}
        for case in self.cohort.cases if self.centres else ():
            members.setdefault(self.centres[case], []).append(case)
        return {centre: self.cohort.subset(members[centre]) for centre in sorted(members)}

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The scores of these predictions minus the baseline's, on all cases."""
        if self.baseline is None:
            return {}
        return compare(self.cohort, self.baseline, self.draws, seed=self.seed, patients=self.patients)

    @cached_property
    def _rows(self) -> list[tuple[str, dict[str, Any]]]:
        return [(name, self._figures(cohort)) for name, cohort in [*self.by_centre.items(), ("all", self.cohort)]]

    def _figures(self, cohort: Cohort) -> dict[str, Any]:
        intervals = bootstrap(cohort, self.draws, seed=self.seed, patients=self.patients)
        counts = (len(cohort.cases), cohort.lesions, cohort.count("hit"), cohort.count("false positive"))
        return {
            **{metric: getattr(cohort, metric) for metric in TITLES},
            **{f"{metric}_95_ci": getattr(intervals, metric) for metric in TITLES},
            **dict(zip(COUNTS, counts, strict=True)),
            "sensitivity_at_false_positives_per_case": {str(rate): cohort.sensitivity_at(rate) for rate in FROC_RATES},
            "undefined": cohort.undefined,
            "undefined_draws": intervals.undefined_draws,
        }

    def as_dict(self) -> dict[str, Any]:
        """Everything but the cases' records, fit for strict JSON: what is undefined is None."""
        *centres, (_, overall) = self._rows
        differences = {metric: asdict(difference) for metric, difference in self.differences.items()}
        about = {"synthetic": self.synthetic, "settings": {**self.settings, "draws": self.draws, "seed": self.seed}}
        return strict(
            {"format": 1, **overall, "centres": dict(centres), "minus_baseline": differences or None, **about}
        )

    def table(self) -> pd.DataFrame:
        """A row for each centre and one for all, as text."""
        return pd.DataFrame(
            {
                "centre (synthetic)" if self.synthetic else "centre": name,
                **{count.replace("_", " "): row[count] for count in COUNTS},
                **{title: _estimate(row[metric], *row[f"{metric}_95_ci"]) for metric, title in TITLES.items()},
            }
            for name, row in self._rows
        )

    def comparison_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "metric (synthetic)" if self.synthetic else "metric": TITLES[metric],
                "baseline": _number(getattr(self.baseline, metric)),
                "difference": _estimate(difference.value, difference.low, difference.high),
                "p": _number(difference.p_value),
            }
            for metric, difference in self.differences.items()
        )

    def notes(self) -> list[str]:
        notes = [f"In brackets: 95% intervals from {self.draws:,} bootstrap draws of patients."]
        if extraction := self.settings.get("extraction"):
            notes.append(f"Candidates were extracted with threshold {extraction['mode']}.")
        if any(case.weight != 1 for case in self.cohort.cases.values()):
            notes.append("AUROC and AP are weighted by case. The counts and FROC are not.")
        for name, row in self._rows:
            if undefined := row["undefined"]:
                *others, last = (TITLES[metric] for metric in undefined)
                notes.append(f"{name}: {', '.join(others)} and {last} are undefined, because {undefined['score']}.")
            elif row["undefined_draws"]:
                notes.append(f"{name}: the draws that held one class only, {row['undefined_draws']:,}, were left out.")
        return notes


def _number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.4f}"


def _estimate(value: float, low: float, high: float) -> str:
    return _number(value) if math.isnan(low) else f"{value:.4f} [{low:.3f}, {high:.3f}]"
