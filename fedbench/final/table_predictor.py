"""A saved table model, opened: its outputs for patients, shared or as one site has it."""

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.benchmarks import identity
from fedbench.core import Predictor
from fedbench.core.own_model import ALONE_PATIENTS, ALONE_SURVEY, OwnModel, PredictsOwn
from fedbench.data.indicators import Indicators
from fedbench.data.tables import checked
from fedbench.engine.methods import resolve
from fedbench.final.plan import FinalPlan
from fedbench.final.plausible import typical
from fedbench.final.table_model import METHOD, MODEL, SURVEY, damaged, key_of, read_model, read_weights
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import Setup
from fedbench.runtimes.site import global_predictor
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import one_thread
from fedbench.utils.errors import FedbenchError, listed, unknown_name
from fedbench.utils.progress import log

_ROWS_AT_ONCE = 10_000


class TableModel:
    """Opening one executes the method's or the network's file, if it came from one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.file = folder, read_model(folder)
        file = self.file
        try:
            benchmark = identity.rebuilt(file.benchmark, identity.read_copies(file.benchmark, folder))
            if benchmark.chosen_model and file.all_buffers:
                benchmark = benchmark.with_model(dataclasses.replace(benchmark.chosen_model, all_buffers=True))
            tables = dataclasses.replace(benchmark.tables, declared=file.columns)
            benchmark = dataclasses.replace(benchmark, data=tables).with_budget(file.budget)
            method = resolve(folder / METHOD if file.method == METHOD else file.method, file.settings, file.budget)[0]
            incomplete = file.regression.incomplete if file.regression else None
            self.plan = FinalPlan(benchmark, method, file.penalty, incomplete)
        except FedbenchError as error:
            raise FedbenchError(f"{folder / MODEL} is damaged, or needs what is not installed here. {error}") from error
        if not (file.regression or self._is_consistent()):
            raise damaged(folder / MODEL, "its columns, terms, sites and coefficients do not agree")

    def _is_consistent(self) -> bool:
        """Whether a method's model has the parts that it names. Files of format 1 have no checksum."""
        file = self.file
        widths = [len(profile.means) for profile in file.profiles]
        if self.plan.terms != file.terms or widths != [max(len(column.levels), 1) for column in file.columns]:
            return False
        if file.patients < 1 or any(one.variance < 0 or not 0 <= one.known <= one.patients for one in file.profiles):
            return False
        saved = [None, *(site for site, has_own in file.sites.items() if has_own)]
        if file.coefficients is None:
            return bool(file.weights_sha256) and all(key_of(one) in self._tensors or self._parts(one) for one in saved)
        shape = [1 + len(file.terms)] * self.plan.outcome.outputs
        return all(list(map(len, file.coefficients.get(key_of(site), ()))) == shape for site in saved)

    def require_predictions(self, site: str | None) -> None:
        """Refuse a model, or a site's version of it, that can predict for nobody."""
        sites, name = self.file.sites, self.plan.method.name
        if self.file.separated:
            raise FedbenchError(
                f"This model predicts for nobody: {listed(self.file.separated)} separated the training patients' "
                "outcomes, so there is no finite coefficient. Train it again with --penalty 1."
            )
        if site is None:
            return
        if not sites:
            raise FedbenchError(
                "Each site keeps its own version, in `model` in its folder, and this is the server's. Name that "
                "folder, or leave out --site."
            )
        if site not in sites:
            raise unknown_name("site", site, sites)
        if not sites[site]:
            cause = "has too few patients of each outcome for an intercept of its own"
            cause = cause if self.file.regression else f"has no saved version of this {name} model"
            raise FedbenchError(f"The site {site!r} {cause}. Leave out --site for the shared model.")

    def outputs(self, frame: pd.DataFrame, site: str | None = None) -> np.ndarray:
        """(patients, *outcome.shape), such as logits. A log hazard ratio is against the average training patient."""
        self.require_predictions(site)
        if regression := self.file.regression:
            return regression.outputs(self.plan, frame, None if site is None else self.file.intercepts[site])
        found = self._of_method(frame, site)
        if self.plan.outcome.name != "survival":
            return found
        patients, shares = self._average_patient()
        return found - shares @ self._of_method(patients, site)

    def _average_patient(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Made-up patients, and shares by which their outputs add up to that of the average patient.

        The first has each column's mean or commonest level. Each other differs from him in one column's level. A
        formula is centred on all training patients, so for it a column's gaps count as one more level.
        """
        base: dict[str, object] = {}
        changes: list[tuple[str, object, float]] = []
        for column, profile in zip(self.file.columns, self.file.profiles, strict=True):
            base[column.name] = typical(column, profile) if profile.known else np.nan
            gaps = 1 - profile.known / profile.patients if self.file.coefficients and profile.known else 0.0
            shares = zip((*column.levels, np.nan), (*profile.means[: len(column.levels)], 0.0), strict=True)
            changes += [(column.name, level, share * (1 - gaps)) for level, share in shares if share]
            changes += [(column.name, np.nan, gaps)] if gaps else []
        others = [share for _, _, share in changes]
        patients = pd.DataFrame([base, *(base | {name: value} for name, value, _ in changes)])
        return patients, np.array([1 - sum(others), *others])

    def _of_method(self, frame: pd.DataFrame, site: str | None) -> np.ndarray:
        plan, file = self.plan, self.file
        if file.coefficients is None:
            return self._applied(self._predictor(site), frame)
        table = np.array(plan.schema.encode(frame))
        means = {column.name: profile.means[0] for column, profile in zip(plan.columns, file.profiles, strict=True)}
        for number, flag in plan.features.flags if isinstance(plan.features, Indicators) else ():
            table[table[:, flag] == 1, number] = means[plan.terms[number]]
        coefficients = np.array(file.coefficients[key_of(site)])
        return (coefficients[:, 0] + table @ coefficients[:, 1:].T).reshape(len(table), *plan.outcome.shape)

    def _applied(self, predict: Predictor, frame: pd.DataFrame) -> np.ndarray:
        table = torch.from_numpy(np.array(self.plan.schema.encode(frame), order="C"))
        with one_thread(), blamed_on_user():
            parts = torch.arange(len(table), dtype=torch.int32).split(_ROWS_AT_ONCE)
            found = [checked(predict, TableRows(table, rows), self.plan.outcome) for rows in parts]
        return torch.cat(found).double().numpy()

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return read_weights(self._folder, self.file)

    def _parts(self, site: str | None) -> dict[str, Tensor]:
        prefix = key_of(site, "")
        return {key.removeprefix(prefix): part for key, part in self._tensors.items() if key.startswith(prefix)}

    def _saved(self, site: str | None) -> Predictor:
        learner, strategy, parts = self.plan.learner, self.plan.method.strategy, self._parts(site)
        with one_thread(), blamed_on_user():
            model = Setup(self.file.patients, self._tensors.get(SURVEY)).model(learner, strategy)
            if not parts:
                return global_predictor(strategy, model, self._tensors[key_of(site)])
            size = parts.get(ALONE_PATIENTS)
            alone = None if size is None else learner.model(strategy, parts.get(ALONE_SURVEY), int(size))
        return OwnModel(cast(PredictsOwn, strategy), model, parts, alone)

    def _predictor(self, site: str | None) -> Predictor:
        """One that reads each row alone.

        FedBN's shared model normalizes by the rows that it is given, so the sites' own models stand in for it.
        """
        if self._reads_rows_alone(predict := self._saved(site)):
            return predict
        own = {name: self._saved(name) for name, has_own in self.file.sites.items() if has_own and site is None}
        if not own or not all(map(self._reads_rows_alone, own.values())):
            raise FedbenchError(
                "This model's output for a patient depends on the other rows, as it does where a network normalizes "
                "by their statistics, so it predicts for nobody. For fedbn, take `model` in a site's folder, or train "
                "it again in one process. Otherwise train a network whose normalization keeps running statistics."
            )
        log.info("The shared model depends on the other rows, so the own models of %s are averaged.", listed([*own]))

        def blended(rows: TableRows) -> Tensor:
            each = torch.stack([one(rows) for one in own.values()])
            return self.plan.outcome.blend(each, torch.full_like(each, 1 / len(each)))

        return blended

    def _reads_rows_alone(self, predict: Predictor) -> bool:
        """Whether a made-up patient gets the same output beside his twin as beside other patients."""
        patients = self._average_patient()[0]
        pairs = zip(self.file.columns, self.file.profiles, strict=True)
        moved = {one.name: patients[one.name] + profile.variance**0.5 for one, profile in pairs if not one.levels}
        among_others = self._applied(predict, pd.concat([patients[:1], patients.assign(**moved)]))[0]
        return np.allclose(among_others, self._applied(predict, patients.iloc[[0, 0]])[0], 1e-4, 1e-4, equal_nan=True)
