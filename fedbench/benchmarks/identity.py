"""A benchmark in JSON, from which another machine builds the same one without its data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from fedbench import benchmarks
from fedbench.benchmarks import own, own_images
from fedbench.benchmarks.federation import of_file
from fedbench.data.torch_datasets import Form, TorchDatasets
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.models.choice import ModelChoice
from fedbench.user_code.own_classes import class_in, outcome_in
from fedbench.user_code.sources import Source
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError

_FILES = ("benchmark", "model", "outcome", "design")


@dataclasses.dataclass(frozen=True)
class BenchmarkDescription:
    name: str
    synthetic: bool
    recipe: own.Recipe | None
    model: tuple[str, str] | None = None
    """The model's kind and name."""
    device: str | None = None
    form: Form | None = None
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)
    """The hashes of the user's files."""
    images: own_images.ImageRecipe | None = None
    design: tuple[str, dict[str, Any]] | None = None
    """The class and the fields of the user's own."""
    encoder: str | None = None
    """The one that was chosen with the model."""


def described(benchmark: Benchmark) -> dict[str, Any]:
    """A built-in benchmark is known by its name. A user's own is known by its recipe, or by its file."""
    definition, choice = benchmark.definition, benchmark.chosen_model
    recipe = dataclasses.asdict(definition) if isinstance(definition, own.Recipe) else None
    added = {
        "model": choice and (choice.kind, choice.name),
        "device": benchmark.device,
        "form": isinstance(benchmark.data, TorchDatasets) and _stated(benchmark.data.form),
        "encoder": choice and choice.encoder,
        "images": isinstance(definition, own_images.ImageRecipe) and dataclasses.asdict(definition),
        "design": "design" in benchmark.sources and _design_of(benchmark),
        "hashes": {key: source.sha256 for key, source in benchmark.sources.items()},
    }
    plain = {"name": benchmark.name, "synthetic": benchmark.synthetic, "recipe": recipe}
    return plain | {key: value for key, value in added.items() if value}


def _stated(form: Form) -> dict[str, Any]:
    """Return its fields, less `several` and `texts` where they are empty, since a stored study's terms hash this."""
    return {name: value for name, value in vars(form).items() if value or name not in ("several", "texts")}


def _design_of(benchmark: Benchmark) -> tuple[str, dict[str, Any]]:
    return type(benchmark.design).__name__, dataclasses.asdict(benchmark.design)


def write_sources(benchmark: Benchmark, folder: Path) -> dict[str, str]:
    """Copy the user's files into `folder`, and return where the user has each."""
    for key, source in benchmark.sources.items():
        (folder / copy_of(key)).write_bytes(source.text)
    return {key: str(Path(source.path).resolve()) for key, source in benchmark.sources.items()}


def read_sources(origins: Mapping[str, str], folder: Path) -> dict[str, Source]:
    """Return the study's copies of the user's files.

    On the machine that wrote the study, a file keeps its place, and so the data and the modules beside it.
    """
    copies = {key: Source.read(folder / copy_of(key)) for key in _FILES if key in origins}
    return {key: Source(one.text, origins[key]) if Path(origins[key]).exists() else one for key, one in copies.items()}


def read_copies(description: BenchmarkDescription, folder: Path) -> dict[str, Source]:
    return {key: Source.read(folder / copy_of(key)) for key in _FILES if key in description.hashes}


def copy_of(key: str) -> str:
    """Return the name of a source's copy in a study's folder. No method's file can have it."""
    return f"study_{key}.py"


def rebuilt(description: BenchmarkDescription, sources: Mapping[str, Source]) -> Benchmark:
    name, recipe = description.name, description.recipe
    found: Benchmark
    if "benchmark" in sources:
        found = dataclasses.replace(of_file(sources["benchmark"], description.form), name=name)
    elif description.images:
        found = own_images.of_recipe(name, description.images, _no_data)
    elif recipe:
        outcome = outcome_in(sources["outcome"], recipe.outcome or {}) if "outcome" in sources else None
        found = own.of_recipe(name, recipe, _no_data, outcome)
    else:
        found = benchmarks.get(name)
    if description.design:
        kind, fields = class_in(sources["design"], description.design[0]), description.design[1]
        found = dataclasses.replace(found, design=schema.parse(fields, kind, "The design"))
    if description.model:
        found = found.with_model(ModelChoice(*description.model, sources.get("model"), encoder=description.encoder))
    found = found.on_device(description.device) if description.device else found
    return with_data(found, description.synthetic)


def with_data(benchmark: Benchmark, synthetic: bool) -> Benchmark:
    """Return the benchmark, marked as its sites' data is. It may have been defined on other data."""
    if synthetic:
        return benchmark.marked_synthetic()
    return dataclasses.replace(benchmark, synthetic=False, title=benchmark.title.removesuffix(" (synthetic)"))


def require_rebuildable(benchmark: Benchmark) -> None:
    choice, known = benchmark.chosen_model, benchmark.definition or benchmark.name in benchmarks.summaries()
    if not known or (choice and choice.key is None):
        raise FedbenchError(
            "Other processes cannot find a network or a federation that is a Python object. Give a .py file."
        )
    twin = rebuilt(schema.parse(described(benchmark), BenchmarkDescription, benchmark.name), benchmark.sources)
    if _protocol(twin) != _protocol(benchmark):
        raise FedbenchError(
            f"Other processes could not rebuild {benchmark.name}. Its data and budget may be changed in Python. Its "
            "own design or outcome must be a class in a .py file that you import, and its own model must be a file."
        )


def _protocol(benchmark: Benchmark) -> list[object]:
    """Return the parts that bear on a method's scores, and are not sent beside the description."""
    data = [getattr(benchmark.data, key, None) for key in ("kind", "features", "rescale", "grid")]
    # A user's file makes new objects each time, and its hash stands for them.
    files, model = benchmark.sources.keys(), benchmark.model
    outcome = None if files & {"benchmark", "outcome"} else benchmark.outcome
    learner = None if files & {"benchmark", "model"} else (model.learner, model.encoder)
    return [benchmark.version, *data, _design_of(benchmark), outcome, learner]


def require_portable(method: Method, benchmark: Benchmark) -> None:
    if reason := benchmark.unsuited(method):
        raise FedbenchError(reason)
    if method.sha256 is None:
        raise FedbenchError(
            f"Other processes cannot find {method.name}, and no code is sent to them. Save it as a .py file, and give "
            "that as the method."
        )
    if odd := [key for key, value in method.settings.items() if not isinstance(value, bool | int | float | str | None)]:
        raise FedbenchError(f"Across processes, settings must be numbers, text or None. These are not: {odd}.")


def _no_data() -> NoReturn:
    raise FedbenchError("A study's description holds no data.")
