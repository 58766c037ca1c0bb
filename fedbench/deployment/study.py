"""A study: what the server and the hospitals agree to run. Each has its own copy, and none is sent over the network."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, cast

from fedbench import keys, schema
from fedbench.channels import MASKED
from fedbench.core import Budget, privacy_of
from fedbench.deployment import identity
from fedbench.engine.benchmark import Benchmark, Scored
from fedbench.engine.methods import Method, resolve
from fedbench.engine.options import Options
from fedbench.engine.samples.benchmark import SampleBenchmark
from fedbench.engine.scores import OPTIONAL_METRICS
from fedbench.engine.sources import Source
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.errors import FedbenchError
from fedbench.files import write_json
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.node import Hospital
from fedbench.runtimes.wire import digest_of_facts
from fedbench.version import __version__

FORMAT_VERSION = 1
STUDY, STATE = "study.json", "state"
MAX_SILOS = 100
_NOISE = "the noise"
_SILO_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")


class Track(Protocol):
    """A module that runs one kind of benchmark across processes."""

    PATIENCE: float

    def silos(self, benchmark: Any) -> Sequence[str]: ...

    def schema(self, benchmark: Any, silos: Sequence[str]) -> Mapping[str, Any]:
        """The form of the data, in JSON. It holds nothing about any patient."""

    def write_data(self, benchmark: Any, silo: str, folder: Path) -> None: ...

    def open_hospital(self, study: "Study", silo: str, folder: Path) -> Hospital: ...

    def conduct(self, study: "Study", position: int, hub: Hub) -> Scored:
        """Run one of the study's methods."""


def track_of(benchmark: Benchmark) -> Track:
    kinds = {"tables": TabularBenchmark, "samples": SampleBenchmark, "images": Benchmark}
    name = next(name for name, kind in kinds.items() if isinstance(benchmark, kind))
    return cast(Track, importlib.import_module(f"{__package__}.{name}"))


@dataclass(frozen=True)
class FinalTerms:
    penalty: float | None = None


@dataclass(frozen=True, eq=False)
class Study:
    benchmark: Benchmark
    methods: tuple[Method, ...]
    silos: tuple[str, ...]
    schema: Mapping[str, Any]
    options: Options
    address: Mapping[str, Any] | None = None
    """Of a Flower deployment's SuperLink."""
    simulated: bool = True
    """Whether one machine plays all parts, as opposed to a deployment."""
    directory: str = dataclasses.field(default_factory=lambda: str(Path.cwd()))
    """Where it was planned. A user's file may name its data from there."""
    final: FinalTerms | None = None
    """Set if the study fits one model on all rows, instead of comparing methods on splits."""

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
        if not 0 < self.patience <= 7 * 24 * 3600:
            raise FedbenchError(f"patience must be above 0 seconds and at most a week, not {self.patience:g}.")
        if self.options.quorum is not None and (self.masked or self.final):
            why = "A masked sum needs every silo" if self.masked else "A final model is fitted on every silo"
            raise FedbenchError(f"{why}, so there can be no quorum. Give a lost silo time with --patience.")

    @staticmethod
    def plan(
        benchmark: Benchmark, methods: Sequence[Method], options: Options, silos: Sequence[str] | None = None
    ) -> "Study":
        """Refuses what another process could not rebuild from names, settings and source files."""
        benchmark = benchmark.labelled()
        identity.require_rebuildable(benchmark)
        for method in methods:
            identity.require_portable(method, benchmark)
        track = track_of(benchmark)
        names = tuple(track.silos(benchmark) if silos is None else silos)
        return Study(benchmark, tuple(methods), names, track.schema(benchmark, names), options)

    @property
    def track(self) -> Track:
        return track_of(self.benchmark)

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
        return self.track.PATIENCE if self.options.patience is None else self.options.patience

    @cached_property
    def terms(self) -> dict[str, str]:
        """What must be the same at the server and at every hospital."""
        benchmark, options = self.benchmark, self.options
        methods = [method.terms for method in self.methods]
        protocol = (keys.stated(benchmark.budget), options.seed, list(options.repeats), self.silos)
        return {
            "fedbench": __version__,
            "the benchmark": f"{benchmark.name} {benchmark.version}",
            "the method": digest_of_facts({"methods": methods}),
            "the schema": digest_of_facts({"columns": self.schema, "model": identity.described(benchmark)}),
            "the budget, seed, repeats or list of silos": digest_of_facts({"protocol": protocol}),
            **({_NOISE: "secret"} if self.secret else {}),
            **({"the final fit": digest_of_facts(vars(self.final))} if self.final else {}),
        }

    def admit(self, silo: str, facts: Mapping[str, Any]) -> None:
        if facts["silo"] != silo:
            raise FedbenchError(f"Its node opened the folder of silo {facts['silo']!r}, and was refused.")
        if self.secret and _NOISE not in facts["terms"]:
            raise FedbenchError(
                f"Silo {silo!r} joined with noise that follows from the seed, so what it has sent is not private. "
                "Upgrade fedbench there, and begin a new study with `fedbench deploy`."
            )
        for term, ours in self.terms.items():
            if (theirs := facts["terms"].get(term)) != ours:
                raise FedbenchError(
                    f"It has another version of {term} ({theirs}, where the server has {ours}), and was refused. "
                    "Give it the site folder that was written with this server's, and the same fedbench."
                )

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        methods = []
        for method in self.methods:
            name = method.name if method.source is None else f"{method.name}.py"
            if method.source is not None:
                (folder / name).write_bytes(method.source)
            methods.append({"method": name, "settings": dict(method.settings)})
        options = {key: getattr(self.options, key) for key in _StoredOptions.__dataclass_fields__}
        content = {
            "format_version": FORMAT_VERSION,
            "benchmark": identity.described(self.benchmark),
            "benchmark_version": self.benchmark.version,
            "metrics": self.benchmark.metrics,
            "data": "synthetic" if self.benchmark.synthetic else "real",
            "methods": methods,
            "silos": self.silos,
            "address": self.address,
            "simulated": self.simulated,
            "budget": vars(self.benchmark.budget),
            "options": options | {"repeats": [int(repeat) for repeat in self.options.repeats]},
            "schema": self.schema,
        }
        if self.final:
            content["final"] = vars(self.final)
        if self.benchmark.sources:
            content |= {"origins": identity.write_sources(self.benchmark, folder), "directory": self.directory}
        write_json(folder / STUDY, content)

    @staticmethod
    def read(folder: Path) -> "Study":
        """This executes the user's files in `folder`."""
        path = folder / STUDY
        if not path.is_file():
            raise FedbenchError(f"{folder} has no {STUDY}. Name the server's or a site's folder of `fedbench deploy`.")
        found = schema.read(path, _StudyFile, "a study", FORMAT_VERSION)
        methods = tuple(
            resolve(folder / one.method if one.method.endswith(".py") else one.method, one.settings, found.budget)[0]
            for one in found.methods
        )
        sources = identity.read_sources(found.origins, folder.resolve())
        with _inside(found.directory):
            benchmark = dataclasses.replace(_protocol(found, sources, path), budget=found.budget)
        parts = (found.silos, found.schema, Options(**vars(found.options)), found.address, found.simulated)
        return Study(benchmark, methods, *parts, found.directory, found.final)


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
    free_riders: int = MAX_SILOS
    curves: bool = False


@dataclass(frozen=True)
class _StudyFile:
    """A default is what a study of the first release means by leaving the field out."""

    benchmark: identity.Description
    methods: list[_MethodEntry]
    silos: tuple[str, ...]
    address: dict[str, Any] | None
    budget: Budget
    options: _StoredOptions
    schema: dict[str, Any]
    benchmark_version: int = 1
    metrics: tuple[str, ...] | None = None
    simulated: bool = False
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    directory: str = ""
    final: FinalTerms | None = None


def _protocol(found: _StudyFile, sources: Mapping[str, Source], path: Path) -> Benchmark:
    """A study keeps the version and the metrics that it began with."""
    version = found.benchmark_version
    benchmark = identity.rebuilt(found.benchmark, sources)
    if benchmark.version != version:
        raise FedbenchError(f"{path} follows version {version} of {benchmark.name}. Use the fedbench that wrote it.")
    return benchmark.with_metrics(found.metrics or [name for name in benchmark.metrics if name not in OPTIONAL_METRICS])
