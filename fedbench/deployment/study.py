"""A study: what the server and the hospitals agree to run. Each has its own copy, and none is sent over the network."""

import contextlib
import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fedbench.benchmarks import identity
from fedbench.channels import MASKED
from fedbench.columns import Column
from fedbench.core import Budget, privacy_of
from fedbench.data.scans import Scans
from fedbench.data.tables import Tables
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method, resolve
from fedbench.engine.options import Options
from fedbench.final.network_model import frozen_digest
from fedbench.final.plan import FinalTerms
from fedbench.imaging.design import Folds
from fedbench.migrations.studies import from_format_1
from fedbench.runtimes.refusal import Refusal
from fedbench.runtimes.transport import LONGEST_WAIT
from fedbench.runtimes.wire import digest_of_facts
from fedbench.utils import keys, schema
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.files import read_json, sha256_of, write_json

FORMAT_VERSION = 2
STUDY, STATE = "study.json", "state"
MAX_SILOS = 100
BY_PATIENT = "by patient"
"""In the schema of scans whose definition says which cases belong to one patient."""
_AS_THEY_ARE = ("id", "silos", "address", "simulated", "with_rows", "schema")
"""The fields that a study's file holds unchanged."""
_SILO_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")


@dataclass(frozen=True, eq=False)
class DeployedStudy:
    benchmark: Benchmark
    methods: tuple[Method, ...]
    silos: tuple[str, ...]
    schema: Mapping[str, Any]
    options: Options
    address: Mapping[str, Any] | None = None
    """The address of a Flower deployment's SuperLink."""
    simulated: bool = True
    """Whether one machine plays all parts, as opposed to a deployment."""
    directory: str = dataclasses.field(default_factory=lambda: str(Path.cwd()))
    """Where it was planned. A user's file may name its data from there."""
    final: FinalTerms | None = None
    """Set if the study fits one model on all rows, instead of comparing methods on splits."""
    id: str = ""
    """Random for each deployment, and empty for a simulation."""
    with_rows: bool = True
    """Whether a site's folder comes with its rows of the dataset."""
    outdated: bool = False
    """Whether fedbench 0.1.0 wrote it. It can be read, and not run."""

    def __post_init__(self) -> None:
        for silo in self.silos:
            if not _SILO_NAME.fullmatch(silo) or silo.lower() == "server":
                raise FedbenchError(
                    f"{silo!r} cannot name a silo. Use up to 40 letters, digits, - and _, but not 'server'."
                )
        if len(set(map(str.lower, self.silos))) != len(self.silos) or not 0 < len(self.silos) <= MAX_SILOS:
            raise FedbenchError(f"A study needs from 1 to {MAX_SILOS} silos, each named once.")
        if len({method.name for method in self.methods}) != len(self.methods) or not self.methods:
            raise FedbenchError("A study needs one or more methods, each named once.")
        if self.options.quorum is not None and not 0 < self.options.quorum <= len(self.silos):
            raise FedbenchError(f"quorum must be from 1 to the {len(self.silos)} silos, not {self.options.quorum}.")
        if not 0 < self.patience <= LONGEST_WAIT:
            raise FedbenchError(f"patience must be above 0 seconds and at most a week, not {self.patience:g}.")
        if self.options.quorum is not None and (self.masked or self.final):
            why = "A masked sum needs every silo" if self.masked else "A final model is fitted on every silo"
            raise FedbenchError(f"{why}, so there can be no quorum. Give a lost silo time with --patience.")

    @staticmethod
    def plan(
        benchmark: Benchmark, methods: Sequence[Method], options: Options, silos: Sequence[str] | None = None
    ) -> "DeployedStudy":
        """Refuses what another process could not rebuild from names, settings and source files."""
        benchmark = benchmark.with_synthetic_flag()
        if benchmark.budget.stress or (isinstance(benchmark.data, Tables) and "metric" in vars(benchmark.outcome)):
            raise FedbenchError("A stress, and your own metric on tables, work only in process. Leave them out.")
        identity.require_rebuildable(benchmark)
        for method in methods:
            identity.require_portable(method, benchmark)
        names = tuple(silos_of(benchmark) if silos is None else silos)
        return DeployedStudy(benchmark, tuple(methods), names, _schema_of(benchmark, names), options)

    @property
    def kind(self) -> str:
        """The kind of data: "tables", "datasets" or "scans"."""
        return self.benchmark.data.kind

    def columns_of(self, silo: str) -> tuple[Column, ...]:
        if silo not in self.schema:
            raise FedbenchError(f"The study has no silo {silo!r}. A site's folder must keep its silo's name.")
        return schema.parse(self.schema[silo], tuple[Column, ...], "The study's schema")

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """Every silo's columns, in the order in which a machine with all the tables lays them out."""
        return tuple(dict.fromkeys(column for silo in sorted(self.silos) for column in self.columns_of(silo)))

    @property
    def private(self) -> bool:
        return any(privacy_of(method.strategy) for method in self.methods)

    @property
    def masked(self) -> bool:
        return self.benchmark.budget.channel == MASKED

    @property
    def secret(self) -> bool:
        """Whether each site draws its own noise, and holds all that it sends to one epsilon."""
        return self.private and not self.simulated

    def in_its_directory(self) -> AbstractContextManager[None]:
        return _inside(self.directory if self.benchmark.sources else None)

    @property
    def patience(self) -> float:
        usual = 900.0 if self.kind == "tables" else 6 * 3600.0
        return usual if self.options.patience is None else self.options.patience

    def state_in(self, site: Path) -> Path:
        """Return the folder of a site's saved replies. An earlier study may have left its own beside it."""
        return site / STATE / self.id

    def with_data(self, synthetic: bool) -> "DeployedStudy":
        """Return this study, marked as its sites say that their data is."""
        return dataclasses.replace(self, benchmark=identity.with_data(self.benchmark, synthetic))

    @cached_property
    def terms(self) -> dict[str, str]:
        """What must be the same at the server and at every hospital. fedbench's version is checked with each answer."""
        benchmark, options = self.benchmark, self.options
        protocol = (keys.stated(benchmark.budget), options.seed, list(options.repeats), self.silos)
        model = identity.described(benchmark) | {"synthetic": None}
        return {
            "the benchmark": f"{benchmark.name} {benchmark.version}",
            "the method": digest_of_facts({"methods": [method.terms for method in self.methods]}),
            "the schema": digest_of_facts({"columns": self.schema, "model": model}),
            "the budget, seed, repeats or list of silos": digest_of_facts({"protocol": protocol}),
            "the final fit": digest_of_facts(keys.stated(self.final)) if self.final else "",
            "the network's frozen weights": self._frozen_weights() if self.kind == "datasets" else "",
            "the deployment": self.id,
        }

    def _frozen_weights(self) -> str:
        """Return a digest of the network's frozen weights. They are never sent, so all must build the same."""
        with self.in_its_directory():
            return frozen_digest(self.benchmark)

    def require_current(self, folder: Path) -> None:
        if self.outdated:
            methods = [word for one in self.methods for word in ("--method", _file_or_name(one))]
            what = ["--train"] if self.final else methods
            again = shlex.join([self.benchmark.name, *what, "--silos", *self.silos])
            raise Refusal(
                f"{folder} holds a study of fedbench 0.1.0, whose rules let the server learn about single patients. It "
                "does not go on, and nothing in the folder has been changed. Begin a new study, as with `fedbench "
                f"deploy {again}` and its other options, and send each site its new folder. A site that unpacks it "
                "over the old one keeps its table, log and ledger, and gives --data again.",
                "Its folder holds a study of fedbench 0.1.0. It needs a new one from `fedbench deploy`.",
            )

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        benchmark, origins = self.benchmark, identity.write_sources(self.benchmark, folder)
        files = {f"{method.name}.py": method.source for method in self.methods if method.source is not None}
        for name, source in files.items():
            (folder / name).write_bytes(source)
        options = {key: getattr(self.options, key) for key in _StoredOptions.__dataclass_fields__}
        content = {
            "format_version": FORMAT_VERSION,
            "benchmark": identity.described(benchmark),
            "benchmark_version": benchmark.version,
            "metrics": benchmark.metrics,
            "data": "synthetic" if benchmark.synthetic else "real",
            "methods": [{"method": _file_or_name(one), "settings": dict(one.settings)} for one in self.methods],
            "files": {name: sha256_of(folder / name) for name in (*files, *map(identity.copy_of, origins))},
            "budget": vars(benchmark.budget),
            "options": options | {"repeats": list(self.options.repeats)},
            **{key: getattr(self, key) for key in _AS_THEY_ARE},
            "final": self.final and vars(self.final),
            **({"origins": origins, "directory": self.directory} if origins else {}),
        }
        write_json(folder / STUDY, content)

    @staticmethod
    def read(folder: Path) -> "DeployedStudy":
        """This executes the user's files in `folder`, if they are those that the study was written with."""
        path = folder / STUDY
        if not path.is_file():
            raise FedbenchError(f"{folder} has no {STUDY}. Name the server's or a site's folder of `fedbench deploy`.")
        found = _stored(path)
        for name, sha256 in found.files.items():
            if not (folder / name).is_file() or sha256_of(folder / name) != sha256:
                raise Refusal(
                    f"{folder / name} is not the file that the study was written with, so none of it was run. Put "
                    "that file back, or begin a new study with `fedbench deploy`.",
                    "A file of its method or model has changed, so it has run none of it.",
                )
        methods = tuple(
            resolve(folder / one.method if one.method.endswith(".py") else one.method, one.settings, found.budget)[0]
            for one in found.methods
        )
        with _inside(found.directory):
            benchmark = identity.rebuilt(found.benchmark, identity.read_sources(found.origins, folder.resolve()))
        if benchmark.version != found.benchmark_version and not found.outdated:
            raise FedbenchError(
                f"{path} follows version {found.benchmark_version} of {benchmark.name}. Use the fedbench that wrote it."
            )
        benchmark = dataclasses.replace(benchmark.with_budget(found.budget), metrics=found.metrics or benchmark.metrics)
        kept = {key: getattr(found, key) for key in (*_AS_THEY_ARE, "directory", "final", "outdated")}
        study = DeployedStudy(benchmark, methods, options=Options(**vars(found.options)), **kept)
        if study.kind != "tables":
            return study
        declared = dataclasses.replace(benchmark.tables, declared=study.columns)
        return dataclasses.replace(study, benchmark=dataclasses.replace(benchmark, data=declared))


def silos_of(benchmark: Benchmark) -> Sequence[str]:
    """Return all silos that train or test."""
    return benchmark.design.centres if isinstance(benchmark.design, Folds) else benchmark.silos


def _schema_of(benchmark: Benchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    """Return the form of the silos' data, in JSON. It holds nothing about any patient."""
    data, design = benchmark.data, benchmark.design
    if isinstance(data, Tables):
        # A hospital that is not in the dataset is asked for the columns that all of the dataset's have.
        return {silo: list(map(vars, data.dataset.columns.get(silo, data.dataset.common_columns))) for silo in silos}
    if not (isinstance(data, Scans) and isinstance(design, Folds)):
        if strangers := [silo for silo in silos if silo not in benchmark.silos]:
            raise unknown_name(f"silo of {benchmark.name}", strangers[0], benchmark.silos)
        return {}
    if silos != design.centres:
        raise FedbenchError(f"{benchmark.name} has just the silos {', '.join(design.centres)}. Leave out --silos.")
    if design.seeds > 1:
        raise FedbenchError(f"{benchmark.name} trains with {design.seeds} seeds, and a deployment with one.")
    if data.grid:
        return {"shape": list(data.grid.shape), "spacing": list(data.grid.spacing)}
    return {BY_PATIENT: True} if any(one.patient != one.case for one in data.studies.studies) else {}


def _file_or_name(method: Method) -> str:
    return method.name if method.source is None else f"{method.name}.py"


def _inside(directory: str | None) -> AbstractContextManager[None]:
    return contextlib.chdir(directory) if directory and Path(directory).is_dir() else contextlib.nullcontext()


@dataclass(frozen=True)
class _MethodEntry:
    method: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class _StoredOptions:
    repeats: list[int]
    seed: int
    runtime: str
    chunk: int | None
    quorum: int | None
    patience: float | None
    free_riders: int
    curves: bool


@dataclass(frozen=True)
class _StudyFile:
    benchmark: identity.BenchmarkDescription
    methods: list[_MethodEntry]
    silos: tuple[str, ...]
    address: dict[str, Any] | None
    budget: Budget
    options: _StoredOptions
    schema: dict[str, Any]
    benchmark_version: int
    simulated: bool
    metrics: tuple[str, ...] = ()
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""
    with_rows: bool = True
    outdated: bool = False
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    """The SHA-256 of each file that is executed."""
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    directory: str = ""
    final: FinalTerms | None = None


def _stored(path: Path) -> _StudyFile:
    found = read_json(path)
    if isinstance(found, dict) and found.get("format_version") == 1:
        return schema.parse(from_format_1(found), _StudyFile, path)
    return schema.read(path, _StudyFile, "a study", FORMAT_VERSION)
