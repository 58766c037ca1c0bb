"""A dataset's card, or a method's source, workings and settings, as text."""

import dataclasses
import inspect
import textwrap
from pathlib import Path

from fedbench import strategies
from fedbench.benchmarks import suites
from fedbench.datasets.base import Card, Dataset
from fedbench.datasets.deep.collection import Collection
from fedbench.datasets.deep.examples import examples
from fedbench.datasets.tabular import TabularDataset
from fedbench.importing import catalog
from fedbench.report.summary_figures import rounded
from fedbench.report.tables import render
from fedbench.utils.errors import DataUnavailable, FedbenchError, unknown_name
from fedbench.utils.progress import log

_WIDTH = 110


def info(name: str, *, silo: str | None = None, plot: str | Path | None = None, overwrite: bool = False) -> str:
    """Describe a dataset, one of its silos, a suite or a method. `plot` names a file for the columns or examples."""
    if name in strategies.summaries() and silo is None and plot is None:
        return _method_text(name)
    if (suite := suites.named(name)) and silo is None and plot is None:
        return _suite_text(suite)
    if name not in catalog.names():
        methods = strategies.summaries() if silo is None and plot is None else ()
        raise unknown_name("dataset or method" if methods else "dataset", name, [*catalog.names(), *methods])
    try:
        dataset = catalog.load(name)
        card = dataset.card
    except DataUnavailable as error:
        if plot is not None:
            raise
        dataset, card = None, catalog.card(name)
        log.warning("The silos' sizes are not shown. %s", error)
    if silo is not None:
        if silo not in card.silos:
            raise unknown_name(f"silo of {name}", silo, card.silos)
        card = dataclasses.replace(card, silos={silo: card.silos[silo]})
    if plot is not None:
        _plot(dataset, card, Path(plot), overwrite)
    return _card_text(card, dataset)


def _plot(dataset: Dataset | None, card: Card, path: Path, overwrite: bool) -> None:
    from fedbench.report.dataset_plot import draw_silos
    from fedbench.report.example_plot import draw_examples

    if not isinstance(dataset, TabularDataset | Collection):
        raise FedbenchError(f"--plot draws the columns of a table, and {card.name} holds images.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise FedbenchError(f"The plot's file must end in .png, .svg or .pdf. {path} does not.")
    if path.exists() and not overwrite:
        raise FedbenchError(f"{path} already exists. Name a new file, or pass --overwrite to replace it.")
    if isinstance(dataset, Collection):
        draw_examples(path, dataset, list(card.silos))
    else:
        draw_silos(path, dataset.select(*card.silos))


def _wrapped(text: str, first: str = "") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * len(first), break_long_words=False)


def _card_text(card: Card, dataset: Dataset | None) -> str:
    lines = [f"{card.name}: {card.title}", _wrapped(card.summary), ""]
    lines += [_wrapped(card.source, "Source: "), _wrapped(card.terms, "Terms:  "), ""]
    if dataset is not None:
        lines.append(render(rounded(dataset.summary().loc[list(card.silos)]).reset_index()))
    for name, silo in card.silos.items():
        if silo.facts or silo.notes or isinstance(dataset, Collection):
            facts = "; ".join(f"{key}: {value}" for key, value in silo.facts.items())
            lines += [f"{name}: {silo.title}", *([_wrapped(facts, "  ")] if facts else [])]
            lines += [_wrapped(note, "  - ") for note in silo.notes]
    if isinstance(dataset, Collection):
        shown = examples(dataset, list(card.silos))
        lines += ["", "Examples, of which --plot FILE draws more:"]
        lines += [_wrapped(f"{silo}: {example}", "  - ") for silo, example in shown.items()]
    if card.notes:
        lines += ["", "Notes:", *(_wrapped(note, "  - ") for note in card.notes)]
    return "\n".join(lines)


def _suite_text(suite: suites.Suite) -> str:
    groups = {"To develop on: ": suite.development, "Held back:     ": suite.held_back}
    lines = [_wrapped(", ".join(boards), label) for label, boards in groups.items()]
    title = f"{suite.name}: {len(suite.boards)} benchmarks of real {suite.data.lower()}, ranked together"
    return "\n".join([title, *lines, f"To run a method on all: fedbench run {suite.name} --method NAME"])


def _method_text(name: str) -> str:
    method = strategies.built_in(name)
    # A dataclass with no docstring gets its signature as one.
    own = "" if (method.__doc__ or "").startswith(f"{method.__name__}(") else method.__doc__
    account = [" ".join(text.split()) for text in (inspect.getdoc(inspect.getmodule(method)), own) if text]
    settings = ", ".join(f"{field.name}={field.default}" for field in dataclasses.fields(method))
    tuned = "; ".join(", ".join(f"{key}={value}" for key, value in one.items()) for one in method.candidates)
    facts = {"Needs:      ": ", ".join(sorted(method.needs)), "Settings:   ": settings, "Tuned over: ": tuned}
    lines = [f"{name}: {strategies.summaries()[name]}", *map(_wrapped, account)]
    return "\n".join([*lines, *(_wrapped(text, label) for label, text in facts.items() if text)])
