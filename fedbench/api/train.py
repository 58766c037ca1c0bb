"""Training a model to keep: a table's final model, or an imaging benchmark's, piece by piece."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench.api.final import chosen, terms_of, train_final
from fedbench.api.run import default_method_for, with_model, with_traffic
from fedbench.api.train_scans import train_scans
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import MethodLike
from fedbench.final.formulas.published import Published
from fedbench.models.choice import ModelLike
from fedbench.utils.errors import FedbenchError


def train(
    benchmark: str | Benchmark,
    method: MethodLike | None = None,
    *,
    arm: str = "federated",
    folds: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    network: str | None = None,
    schedule: str | None = None,
    seed: int | None = None,
    jobs: int = 1,
    ray_address: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    model: ModelLike | None = None,
    encoder: str | Path | None = None,
    device: str | None = None,
    penalty: float | None = None,
    channel: str | None = None,
    free_riders: int | None = None,
    incomplete: str | None = None,
    formula: str | None = None,
    published: Published | None = None,
    at: float | None = None,
    min_count: int | None = None,
) -> pd.DataFrame:
    """Train a model to keep, and save it in `out` for `predict`.

    On tables, it is fitted on all rows, and `out` also gets the study's report. The result is a linear model's
    coefficients, or else the validation. With no `method`, it is the exact regression with an intercept for each site
    and errors clustered by patient. `incomplete` says what that does with gaps: `impute`, which is the default, `drop`
    or `indicator`. `penalty` is a ridge penalty. `formula` is its right-hand side, such as `log(crp) + rcs(age, 4) +
    treated * sex`. `published` is a given model, as a file of `term, estimate` or as a mapping. Only its recalibration
    is fitted, and the result is its validation. For survival, `at` is the time at which the report judges calibration.
    `free_riders` is the most sites that are left out in turn to validate it. `min_count` is the fewest patients behind
    a term, a site's figure or a step of a survival curve, 3 by default. `model`, `encoder`, `device` and `channel` are
    `run`'s.

    On torch datasets, it is the network of `run`'s first repeat, and the result is each silo's scores of it. A head
    is also kept as `head.safetensors`, and adapters in `peft`'s format.

    On images, an arm's folds are trained into the cache, where `run` and `reproduce` find them, and the result says
    how far each arm is. `network` is `paper`, `small`, `planned` or `monai`. `out` gets
    each arm's model in nnU-Net's format. For `federated` or `references` on the benchmark's own network and schedule,
    it is also a run for `submit`.
    """
    standard = with_model(benchmark, model, None, encoder)
    standard = standard.with_budget(with_traffic(standard.budget, None, channel))
    terms = terms_of(penalty, incomplete, formula, published, at)
    standard, method, terms = chosen(standard, method, model, terms, settings)
    # Only now, since the default fit of a table replaces the model.
    standard = with_model(standard, None, device)
    folder = None if out is None else Path(out)
    if standard.data.kind == "scans":
        _refuse("images", min_count=min_count, penalty=penalty)
        given = (arm, folds, network, schedule, seed, jobs, ray_address, free_riders, folder, overwrite)
        return train_scans(standard, method, settings, *given)
    own = {"arm": None if arm == "federated" else arm, "fold": folds, "network": network, "schedule": schedule}
    _refuse(standard.data.kind, **own, ray=ray_address)
    if standard.data.kind != "tables":
        _refuse(standard.data.kind, penalty=penalty, free_riders=free_riders, min_count=min_count)
    method = default_method_for(method, standard)
    return train_final(standard, method, settings or {}, terms, seed, free_riders, folder, overwrite, min_count)


def _refuse(kind: str, **given: object) -> None:
    if names := [f"--{name.replace('_', '-')}" for name, value in given.items() if value is not None]:
        raise FedbenchError(f"{', '.join(names)} does not apply to {kind}. Leave it out.")
