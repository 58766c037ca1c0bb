"""Running one method on every benchmark of a suite."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench.api.result import Result
from fedbench.benchmarks.suites import Suite
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report import would_rank
from fedbench.report.notebook import fragment
from fedbench.report.suite_tables import explanation, suite_text, text_tables
from fedbench.report.tables import by_benchmark
from fedbench.running.suite_folder import write_record
from fedbench.utils import plugins
from fedbench.utils.errors import DataUnavailable, FedbenchError
from fedbench.utils.outputs import output_folder
from fedbench.utils.progress import log


class SuiteResult(Result):
    """Several benchmarks' results, with the same members as one's."""

    def __init__(self, suite: Suite, results: Mapping[str, Result], missing: Mapping[str, str]) -> None:
        self.suite, self.results, self.missing = suite, dict(results), dict(missing)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def scores(self) -> pd.DataFrame:
        return by_benchmark({name: result.scores for name, result in self.results.items()})

    @property
    def manifest(self) -> dict[str, Any]:
        return {name: result.manifest for name, result in self.results.items()}

    @property
    def standings(self) -> pd.DataFrame:
        return self._suite.by_board()

    @property
    def curves(self) -> pd.DataFrame | None:
        return self._joined("curves")

    @property
    def predictions(self) -> pd.DataFrame | None:
        return self._joined("predictions")

    @property
    def subgroups(self) -> pd.DataFrame | None:
        return self._joined("subgroups")

    def _joined(self, table: str) -> pd.DataFrame | None:
        found = {name: own for name, result in self.results.items() if (own := getattr(result, table)) is not None}
        return by_benchmark(found) if found else None

    def save(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write each benchmark's run into a folder of its name, and `report.html` beside them."""
        from fedbench.report.page import Links
        from fedbench.report.suite_page import write_suite_page

        with output_folder(Path(out), overwrite) as folder:
            for name, result in self.results.items():
                result.save(folder / name)
            write_record(folder, self.suite, self.missing)
            links = Links({name: f"{name}/report.html" for name in self.results})
            write_suite_page(folder / "report.html", self._suite, [links, *self._notes()])

    def __repr__(self) -> str:
        return "\n".join([suite_text(self._suite), *self._notes()])

    def _repr_html_(self) -> str:
        board = self._suite
        return fragment(explanation(board), *(table for table, _ in text_tables(board).values()), *self._notes())

    def _notes(self) -> list[str]:
        return [*self._warnings(), *would_rank.on_the_suite(self._suite)]

    def _warnings(self) -> list[str]:
        own = [f"{name}: {text}" for name, result in self.results.items() for text in result._warnings()]
        return [*(f"{name} was not run. {reason}" for name, reason in self.missing.items()), *own]

    @cached_property
    def _suite(self) -> SuiteBoard:
        ran = {name: result._benchmark for name, result in self.results.items()}
        differences = {name: one.data.differences(one.outcome) or {} for name, one in ran.items()}
        return SuiteBoard(self.suite, {name: result._board() for name, result in self.results.items()}, differences)


def run_suite(
    planned: Callable[[str], tuple[Benchmark, Method, Options]], performed: Callable[..., Result], suite: Suite
) -> SuiteResult:
    """A benchmark whose data or encoder cannot be had, or that the method or model does not suit, is passed over."""
    results: dict[str, Result] = {}
    errors: dict[str, FedbenchError] = {}
    for number, name in enumerate(suite.boards, 1):
        log.info("Benchmark %d of %d: %s", number, len(suite.boards), name)
        try:
            benchmark, method, options = _suited(name, planned)
        except FedbenchError as error:
            errors[name] = error
            continue
        try:
            results[name] = performed(benchmark, method, options)
        except DataUnavailable as error:
            errors[name] = error
            log.warning("%s is passed over. The report says why, and what to do.", name)
    if not results:
        first = next(iter(errors.values()))
        kind = DataUnavailable if isinstance(first, DataUnavailable) else FedbenchError
        raise kind(f"No benchmark of the suite could be run. {first}") from first
    return SuiteResult(suite, results, {name: " ".join(str(error).split()) for name, error in errors.items()})


def _suited(
    name: str, planned: Callable[[str], tuple[Benchmark, Method, Options]]
) -> tuple[Benchmark, Method, Options]:
    if plugins.overrides(name):
        raise FedbenchError("A benchmark of your own has its name. Rename yours to run the whole suite.")
    benchmark, method, options = planned(name)
    if reason := benchmark.unsuited(method):
        raise FedbenchError(reason)
    return benchmark, method, options
