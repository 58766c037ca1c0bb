"""`fedbench.federation`: a benchmark of the data that a user holds in Python, and of the file that calls it."""

import contextvars
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch

from fedbench import outcomes
from fedbench.benchmarks import own
from fedbench.benchmarks.studies import TEST_SHARE
from fedbench.core import Budget, Learner
from fedbench.data.encoded import EncodedDatasets
from fedbench.data.torch_datasets import Form, Patients, TorchDatasets
from fedbench.datasets.tabular import TabularDataset
from fedbench.designs.base import Design
from fedbench.designs.fixed_test import DRAWS, FixedTest
from fedbench.designs.repeated import RepeatedSplits
from fedbench.encoders.base import PretrainedEncoder
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import NAME_PATTERN
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.on_samples import network_for
from fedbench.learners.networks.samples import Collate, collate_patches
from fedbench.models.choice import LEARNER, ModelChoice, ModelLike, slug
from fedbench.models.head import HEAD
from fedbench.models.lora import LORA
from fedbench.models.network import NETWORK
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import DatasetOutcome
from fedbench.outcomes.own_metrics import with_own_metrics
from fedbench.references.trained import SameModel
from fedbench.user_code.sources import Source
from fedbench.utils.errors import FedbenchError, listed, unknown_name
from fedbench.utils.scalars import number, whole

OUTCOMES = ("binary", "classes", "labels", "number", "survival", "segmentation")
MAX_SEEDS, SPLITS = 100, 5
_MOST_UNUSED = 40
_UNNAMED = "federation"
# While a benchmark's file is executed: the form that its data is known to have, and the benchmarks that it has made.
_loading = contextvars.ContextVar[tuple[Form | None, list[Benchmark]]]("loading")


def federation(
    silos: Mapping[str, Any],
    *,
    model: ModelLike | None = None,
    encoder: str | Path | PretrainedEncoder | None = None,
    outcome: str | Outcome | None = None,
    loss: Any = None,
    metric: Any = None,
    better: Literal["higher", "lower"] = "higher",
    collate: Collate | None = None,
    budget: Budget | None = None,
    seeds: int = 3,
    patients: Patients | None = None,
    validation: float = 0.25,
    name: str = _UNNAMED,
    synthetic: bool = False,
    learner: Callable[[int, Outcome], Learner] | None = None,
    design: Design | None = None,
) -> Benchmark:
    """Return a benchmark of your own data. `silos` maps each name to its data, or to a function that gives it.

    A silo's data is a training and a test `Dataset`, or `(None, test)` if it only tests. Where each silo has one
    `Dataset`, five repeats split it 70 to 30. `patients` gives each item's patient, whose items stay on one side.
    `validation` is the share of the training items on which settings are chosen. `design` replaces the splits.

    `model` makes the network, from `(inputs, outputs)` or from nothing. `outcome` is one of `OUTCOMES`: binary by
    default, and none with a `loss`. `loss(outputs, targets)` and `metric(targets, outputs)` are your own; `metric` may
    be a dict of them, and the first ranks, with `better` as its direction. `seeds` is how often each arm is trained.

    `collate` makes a batch of inputs and targets from a list of items. `budget` replaces 20 rounds of 16 steps.
    `name` is the leaderboard's, by default the file's. `synthetic` marks the data as generated.

    `encoder` is a pretrained encoder of the items' images or texts: an ID on the Hugging Face hub, a folder, an
    `ImageEncoder` or a `TextEncoder`. `model` is then `head` by default, `lora`, or a network on the encodings.

    `silos` may instead be a `TabularDataset`, which gets the protocol of `new_benchmark`. It takes `design`,
    `metric`, and `model` or a `learner`: a function of the number of columns and the outcome, whose result may have
    `offers`.
    """
    known, made = _loading.get((None, []))
    named = metric if isinstance(metric, Mapping) else {} if metric is None else {_name_of(metric): metric}
    metrics = {key: _made(one) for key, one in named.items()}
    if better not in ("higher", "lower"):
        raise unknown_name("direction", str(better), ("higher", "lower"))
    if isinstance(silos, TabularDataset):
        if any(one is not None for one in (outcome, loss, collate, budget, patients, encoder)):
            raise FedbenchError(
                "A TabularDataset has its own outcome, and takes only model=, learner=, metric= or design=."
            )
        found = own.of_dataset(silos.card.name, silos)
        found = found if design is None else replace(found, design=design, resumable=False)
        if metrics:
            scored = with_own_metrics(found.outcome, metrics, better)
            found = replace(
                found, outcome=scored, metrics=tuple({**metrics, **dict.fromkeys(found.metrics)}), resumable=False
            )
        asked = ModelChoice(LEARNER, "own", given=learner) if learner else model and ModelChoice.of(model)
        made.append(found.with_model(asked) if asked else found)
        return made[-1]
    model = HEAD if model is None and encoder is not None else model
    if not isinstance(silos, Mapping) or model is None or learner is not None:
        raise FedbenchError(
            "federation takes {silo: (training set, test set)} with model= or encoder=, or a TabularDataset."
        )
    if not 0 < (seeds := whole("seeds", seeds)) <= MAX_SEEDS:
        raise FedbenchError(f"seeds must be from 1 to {MAX_SEEDS}.")
    if not 0 < number("validation", validation) < 1:
        raise FedbenchError(f"validation is a share between 0 and 1, not {validation}.")
    if not NAME_PATTERN.fullmatch(name):
        raise FedbenchError(f"{name!r} cannot name a benchmark. Use lower-case letters, digits and hyphens.")
    if (choice := ModelChoice.of(model)).kind not in (NETWORK, HEAD, LORA):
        raise FedbenchError(f"The model {choice.name} is for tables. Datasets take a function that makes a network.")
    data = TorchDatasets(silos, collate or collate_patches, patients)
    data = cast(TorchDatasets, choice.data_for(data if encoder is None else EncodedDatasets.of(data, encoder, known)))
    kind = "binary" if outcome is None and loss is None else outcome
    if not isinstance(kind, Outcome | None) and kind not in OUTCOMES:
        raise unknown_name("outcome", str(kind), OUTCOMES)
    form = known or _form_of(data, kind, choice.architecture() if encoder is None else None)
    data = replace(data, form=form)
    scored_by = DatasetOutcome(
        _base(kind, form),
        _made(loss),
        metrics,
        better,
        event_first=form.event_first,
    )
    spec = choice.spec_for(data.kind, scored_by, None)
    if budget is None and choice.kind == NETWORK:
        budget = default_budget(
            network_for(choice.architecture(), data.schema(None, None).example, form.outputs).trainable
        )
    usual = RepeatedSplits(TEST_SHARE, False, validation) if form.unsplit else FixedTest(seeds, validation)
    made.append(
        Benchmark(
            name=name,
            # The version of masks is that of their Dice, in which a label that is predicted but absent counts.
            version=2 if isinstance(scored_by.base, outcomes.Masks) else 1,
            title=f"{name} (synthetic)" if synthetic else name,
            outcome=scored_by,
            metrics=tuple(scored_by.metrics),
            data=data,
            design=design or usual,
            model=replace(spec, budget=budget or spec.budget),
            references=(SameModel(),),
            repeats=SPLITS if form.unsplit else seeds + DRAWS,
            synthetic=synthetic,
            verified_repeats=1,
            resumable=False,
        )
    )
    return made[-1]


def default_budget(weights: int) -> Budget:
    """Adam, at the rates that are usual for a network of this size."""
    rate = 0.01 if weights < 20_000 else 0.003 if weights < 1_000_000 else 0.001
    return Budget(rounds=20, steps=16, rate=rate, batch_size=32, server_rate=10 * rate, trials=1)


def of_file(source: Source, form: Form | None = None) -> Benchmark:
    """The benchmark that a file makes with `federation`. With its `form`, no dataset is opened for that."""
    made: list[Benchmark] = []
    token = _loading.set((form, made))
    try:
        source.execute()
    finally:
        _loading.reset(token)
    if len(made) != 1:
        raise FedbenchError(
            f"{source.path} must call fedbench.federation once, and outside "
            f"`if __name__ == '__main__'`. It made {len(made)} benchmarks."
        )
    found = made[0]
    name = slug(Path(source.path).stem) if found.name == _UNNAMED else found.name
    title = found.title.replace(found.name, name)
    # Tables are rebuilt from their recipe, so no site needs the file that loads them.
    return found if found.definition else replace(found, name=name, title=title, definition=source, resumable=True)


def _form_of(data: TorchDatasets, kind: str | Outcome | None, architecture: Architecture | None) -> Form:
    first = data.only(data.silos[0])
    y = data.first_batch()[1]
    trainer = next((silo for silo in data.silos if data.trains(silo)), data.silos[0])
    outputs = kind.outputs if isinstance(kind, Outcome) else 1
    stated = {name: number for _, own in first.numberings() for name, number in own.items()}
    form = Form.of(data.first_input(), outputs, class_numbers=stated, unsplit=not data.is_split(trainer))
    if kind in ("labels", None):
        return replace(form, outputs=y[0].numel())
    if getattr(kind, "name", kind) == "survival" and y.shape[1:] == (2,):
        targets = torch.cat([batch for _, batch in first.targets()])
        return replace(form, event_first=((targets == 0) | (targets == 1)).all(0).tolist() == [True, False])
    return replace(form, outputs=_classes_in(data, architecture, form)) if kind in ("classes", "segmentation") else form


def _classes_in(data: TorchDatasets, architecture: Architecture | None, form: Form) -> int:
    batches = (targets.double().nan_to_num(0.0, 0.0, 0.0).unique() for _, targets in data.targets())
    values = torch.cat(list(batches)).unique().tolist()
    # A network of a fixed size may know classes that no silo has.
    fixed = architecture and not architecture.takes_sizes and network_for(architecture, form.example, 0)
    known = math.prod(fixed.output_shape[1:2]) if fixed else 0
    if values[-1] >= max(known, 2 * len(values) + _MOST_UNUSED):
        raise FedbenchError(
            f"The targets hold {listed([f'{value:g}' for value in values])}, and classes are numbered 0, 1, 2 and so "
            "on. Recode them in the dataset: for a mask of 0 and 255, give `mask > 0`."
        )
    return max(int(values[-1]) + 1, known, 2)


def _base(kind: str | Outcome | None, form: Form) -> Outcome | None:
    if not isinstance(kind, str):
        return kind
    title = "Masks" if kind == "segmentation" else kind.title()
    numbered = kind in ("classes", "labels", "segmentation")
    return getattr(outcomes, title)(*([tuple(map(str, range(min(form.outputs, 1000))))] if numbered else []))


def _made(given: Any) -> Any:
    if not (given is None or callable(given)):
        raise FedbenchError(f"A loss or a metric must be a function, a module or its class, not {given!r}.")
    return given() if isinstance(given, type) else given


def _name_of(metric: Any) -> str:
    name = getattr(metric, "__name__", type(metric).__name__)
    return name if name.isidentifier() else "metric"
