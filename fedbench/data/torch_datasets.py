"""Torch datasets as a benchmark's data. A silo's are opened only where they are needed, so a site needs no other's."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from fedbench.data.base import DataSource, RowIndex
from fedbench.data.class_numbers import Numbering, numberings_in, require_one_numbering
from fedbench.data.features import Encoder, Features
from fedbench.data.silo_samples import READ_AT_ONCE, SiloSamples
from fedbench.learners.networks.inputs import Inputs, Unstacked, tensors_in
from fedbench.learners.networks.samples import Collate, Part, Samples, collate_patches
from fedbench.learners.seeding import seeded
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import DatasetOutcome, fault_in
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils import limits
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.progress import progress_bar

_MOST_VALUES = 300

Patients = Mapping[str, Sequence[Any]] | Callable[[Any], Sequence[Any]]
"""Each item's patient: a list for every silo, or a function that gives a dataset's."""


@dataclass(frozen=True)
class Form:
    """What a machine without the datasets must know of them."""

    shape: tuple[int, ...]
    """The shape of one input."""
    floats: bool
    outputs: int
    """The classes, the labels, or 1."""
    event_first: bool = False
    """Whether survival targets are (event, time)."""
    class_numbers: dict[str, int] = field(default_factory=dict)
    """By the classes' names, as far as the first silo's datasets state them."""
    unsplit: bool = False
    """Whether a silo that trains has one dataset, which is split anew in each repeat."""

    several: tuple[tuple[str, tuple[int, ...], bool], ...] = ()
    """Each name, shape and `floats`, if an input is a dict of tensors. A tuple's names are empty."""
    texts: bool = False

    @staticmethod
    def of(x: Inputs, outputs: int, **fields: Any) -> "Form":
        """Return the form of datasets that gave this batch."""
        if isinstance(x, list):
            return Form((), False, outputs, texts=True, **fields)
        names = list(x) if isinstance(x, dict) else [""] * len(tensors_in(x))
        each = [
            (name, tuple(one.shape[1:]), one.is_floating_point())
            for name, one in zip(names, tensors_in(x), strict=True)
        ]
        return Form(*each[0][1:], outputs, several=() if isinstance(x, Tensor) else tuple(each), **fields)

    @property
    def each(self) -> tuple[tuple[str, tuple[int, ...], bool], ...]:
        return self.several or (("", self.shape, self.floats),)

    @property
    def example(self) -> Inputs:
        """Two inputs of zeros, with masks that hide nothing."""
        if self.texts:
            return Unstacked(["a", "a"])
        each = [
            torch.full((2, *shape), "mask" in name, dtype=torch.float32 if floats else torch.int64)
            for name, shape, floats in self.each
        ]
        if not self.several:
            return each[0]
        return {one[0]: own for one, own in zip(self.several, each, strict=True)} if self.several[0][0] else tuple(each)


class _Reading(NamedTuple):
    """What one pass over a silo's items found."""

    digest: str
    targets: list[tuple[str, Tensor]]
    """Batches of them, each with its set's name. Of masks, only the distinct values are kept."""
    inputs: list[str]
    """A digest of each set's inputs alone."""


@dataclass(frozen=True, eq=False)
class TorchDatasets(DataSource):
    """A dataset for each silo, or a pair of a training set and a test set, or a function that returns either."""

    kind = "datasets"

    given: Mapping[str, Any]
    collate: Collate = collate_patches
    patients: Patients | None = None
    form: Form = field(default_factory=lambda: Form((), True, 1))
    # Copies share these, so that nothing is read twice.
    _opened: dict[str, dict[str, Part]] = field(default_factory=dict, repr=False)
    _readings: dict[str, _Reading] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not self.given or not all(isinstance(name, str) and name and "+" not in name for name in self.given):
            raise FedbenchError("A federation needs one or more silos, each named by text without a +.")
        limits.check_sites(len(self.given))

    @property
    def silos(self) -> tuple[str, ...]:
        return tuple(self.given)

    def only(self, silo: str) -> "TorchDatasets":
        return replace(self, given={silo: self.given[silo]})

    def sizes(self) -> Mapping[str, int]:
        return {silo: len(self.samples(silo)) for silo in self.silos}

    def digest(self) -> str:
        found = [(silo, self._read(silo).digest) for silo in sorted(self.silos)]
        return hashlib.sha256(repr(found).encode()).hexdigest()

    def schema(self, encoder: Encoder | None, features: Features | None) -> Form:
        return self.form

    def index(self, silo: str, outcome: Outcome) -> RowIndex:
        parts, targets, outcome = self._parts(silo), self._row_targets(silo), cast(DatasetOutcome, outcome)
        tested = np.concatenate([np.full(len(part.dataset), role == "test set") for role, part in parts.items()])
        strata = np.zeros(len(tested), np.uint8) if targets is None else outcome.strata(targets)
        return RowIndex(strata, self._patients_of(silo), tested=None if "dataset" in parts else tested)

    def open(self, schema: Form, outcome: Outcome) -> Mapping[str, SiloSamples]:
        self._require_targets(cast(DatasetOutcome, outcome))
        return {silo: SiloSamples(self.samples(silo), self.index(silo, outcome)) for silo in self.silos}

    def samples(self, silo: str) -> Samples:
        """Return its training items and then its test items."""
        return Samples.of(list(self._parts(silo).values()))

    def first_batch(self) -> tuple[Inputs, Tensor]:
        """Return the first silo's first item, as a batch."""
        with seeded(0):
            x, y = self.samples(self.silos[0]).read(torch.arange(1))
        return x, cast(Tensor, y)

    def first_input(self) -> Inputs:
        """Return that batch's inputs, in the form that `Form.of` takes."""
        return self.first_batch()[0]

    def trains(self, silo: str) -> bool:
        return list(self._parts(silo)) != ["test set"]

    def is_split(self, silo: str) -> bool:
        return "dataset" not in self._parts(silo)

    def targets(self) -> Iterator[tuple[str, Tensor]]:
        return (batch for silo in self.silos for batch in self._read(silo).targets)

    def numberings(self) -> list[Numbering]:
        parts = (part for silo in self.silos for part in self._parts(silo).values())
        return [numbering for part in parts for numbering in numberings_in(part.dataset, part.called)]

    def _require_targets(self, outcome: DatasetOutcome) -> None:
        numberings = [*self.numberings(), ("The first silo", self.form.class_numbers)]
        named = {name for _, numbers in numberings for name in numbers if not name.isdecimal()}
        ours = {name: number for number, name in enumerate(getattr(outcome.base, "classes", ())) if name in named}
        require_one_numbering([*numberings, ("The outcome", ours)])
        for called, targets in self.targets():
            if outcome.base and (fault := fault_in(outcome.base, outcome.in_order(targets))):
                values = listed([f"{value:g}" for value in targets.double().unique().tolist()], 5)
                raise FedbenchError(
                    f"{called} has a target that is not {fault}, as the outcome {outcome.name} needs. A batch holds "
                    f"{values}. Recode them, or give federation another outcome= or your own loss=."
                )

    def _row_targets(self, silo: str) -> np.ndarray | None:
        """Return a target for each item, unless they are masks or an item has several."""
        batches = [batch for _, batch in self._read(silo).targets]
        if any(batch.ndim > 2 for batch in batches) or sum(map(len, batches)) != len(self.samples(silo)):
            return None
        return torch.cat(batches).numpy()

    def _patients_of(self, silo: str) -> np.ndarray | None:
        if self.patients is None:
            return None
        with blamed_on_user():
            if callable(self.patients):
                given = np.concatenate([np.asarray(self.patients(part.dataset)) for part in self._parts(silo).values()])
            else:
                given = np.asarray(self.patients.get(silo, ()))
        if given.shape != (size := len(self.samples(silo)),) or pd.isna(given).any():
            raise FedbenchError(f"patients= must name a patient for each of the {size:,} items of silo {silo!r}.")
        return pd.factorize(given)[0]

    def _read(self, silo: str) -> _Reading:
        if silo not in self._readings:
            digest, targets, inputs = hashlib.sha256(), [], []
            for number, (role, part) in enumerate(self._parts(silo).items()):
                digest.update(repr((number, len(part.dataset))).encode())
                own = hashlib.sha256()
                for x, y in self._batches(silo, role, part):
                    own.update(x)
                    digest.update(x + _bytes_of(y))
                    targets.append((part.called, y if y.ndim < 3 else _distinct(y)))
                inputs.append(own.hexdigest())
            if (patients := self._patients_of(silo)) is not None:
                digest.update(patients.astype("<i8").tobytes())
            self._readings[silo] = _Reading(digest.hexdigest(), targets, inputs)
        return self._readings[silo]

    def _batches(self, silo: str, role: str, part: Part) -> Iterator[tuple[bytes, Tensor]]:
        """Yield the bytes of a set's inputs, with their targets. A built-in set states a digest of its raw files."""
        if stated := getattr(part.dataset, "inputs_digest", None):
            yield stated.encode(), torch.as_tensor(part.dataset.targets)
            return
        rows = Samples.of([part])
        batches = torch.arange(len(rows)).split(READ_AT_ONCE)
        with seeded(0):
            for positions in progress_bar(f"reading {silo}", len(batches), "batch", iterable=batches):
                x, y = rows.read(positions)
                assert y is not None
                if role != "training set" and len(y) != len(positions):
                    raise FedbenchError(
                        f"{part.called} gives several patches for an item, and a patient must be scored once. "
                        "Sample patches only in a training set that is paired with a test set."
                    )
                self._require_inputs(part, positions, x, y)
                if positions[0] == 0 and not same_under_seeds(rows, positions, 0, 0):
                    raise FedbenchError(
                        f"{part.called} gives other values each time under one seed, so no run could be repeated. "
                        "Draw from torch's or NumPy's global generator, or from one that the dataset keeps, and do not "
                        "make a new one for each item."
                    )
                yield _bytes_of(x), y

    def _require_inputs(self, part: Part, positions: Tensor, x: Inputs, y: Tensor) -> None:
        """Refuse a batch that the model cannot read. A user's network says that itself."""

    def _parts(self, silo: str) -> dict[str, Part]:
        """Return its datasets by their roles."""
        if silo not in self._opened:
            given = self.given[silo]
            with blamed_on_user(), seeded(0):
                found = given() if callable(given) and not hasattr(given, "__getitem__") else given
            sets = {"dataset": found}
            if isinstance(found, tuple | list) and len(found) == 2:
                sets = {"test set": found[1]} if found[0] is None else {"training set": found[0], "test set": found[1]}
            self._opened[silo] = {
                role: self._part(dataset, f"The {role} of silo {silo!r}") for role, dataset in sets.items()
            }
        return self._opened[silo]

    def _part(self, dataset: Any, called: str) -> Part:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise FedbenchError(f"{called} must be a Dataset with a length and an index, not {type(dataset).__name__}.")
        if not len(dataset):
            raise FedbenchError(f"{called} is empty.")
        return Part(dataset, called, self.collate)


def same_under_seeds(rows: Samples, positions: Tensor, seed: int, again: int) -> bool:
    """Return whether these items are the same under both seeds."""

    def read(under: int) -> list[bytes]:
        with seeded(under):
            return [_bytes_of(side) for side in rows.read(positions) if side is not None]

    return read(seed) == read(again)


def _bytes_of(x: Inputs) -> bytes:
    if isinstance(x, Tensor):
        return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    if not isinstance(x, list):
        return b"".join(map(_bytes_of, tensors_in(x)))
    # An image of Pillow may hold positions in a palette.
    arrays = (np.asarray(one.convert("RGB") if getattr(one, "mode", None) == "P" else one) for one in x)
    return b"".join(repr((one.shape, one.dtype.str)).encode() + one.tobytes() for one in arrays)


def _distinct(masks: Tensor) -> Tensor:
    """Return the values as one small mask. Of very many, the least and the greatest are kept."""
    values = masks.double().unique()
    return torch.cat([values[:_MOST_VALUES], values[-1:]]).view(1, -1, 1)
