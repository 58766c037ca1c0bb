"""What the names on a board stand for: its divisions, its silos' codes, and its methods."""

import re
from collections.abc import Iterable

from fedbench import datasets, strategies
from fedbench.datasets.base import Card
from fedbench.engine.evaluation import CALCULATOR
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import ADAPTERS, OPEN, STANDARD, Row, model_name
from fedbench.utils import plugins

DIVISION_TITLES = {
    STANDARD: "The benchmark's own columns and model",
    OPEN: "Open features and models",
    ADAPTERS: "Adapters",
}


def card_of(board: Board) -> Card | None:
    """Return the card of a built-in dataset, which takes no data to read, or None."""
    name = board.benchmark.name
    outside = {*plugins.own_definitions(), *plugins.registered("datasets")}
    is_built_in = name in datasets.names() and name not in outside and not board.is_of_a_federation
    return datasets.card(name) if is_built_in else None


def silo_titles(board: Board) -> dict[str, str]:
    """Return the titles of the silos whose code does not say it all."""
    titles = {}
    for silo, own in {**card.silos, **card.joined}.items() if (card := card_of(board)) else ():
        country = own.facts.get("country", "")
        title = f"{own.title}, {country}" if country and country not in own.title else own.title
        title = country if own.title in country else title
        if re.sub("[ _]", "-", title.lower()) != silo.lower().replace("_", "-"):
            titles[silo] = title
    return titles


def silo_names(board: Board, silos: Iterable[str]) -> list[str]:
    """Each code with its title, as in `kr (South Korea)`."""
    titles = silo_titles(board)
    return [f"{silo} ({titles[silo]})" if silo in titles else silo for silo in silos]


def meaning_of(row: Row) -> str:
    """What a row's method does, and on which model."""
    manifest = row.entry.run.manifest
    known = manifest.built_in and strategies.summaries().get(manifest.method)
    text = f"{known}." if known else "A submitted method."
    if cited := manifest.details.get(CALCULATOR):
        text = f"A published formula, shown without a rank: {cited}"
    if settings := ", ".join(f"{key}={value}" for key, value in manifest.settings.items()):
        text += f" Here it is run with {settings}."
    return text + (f" The model is {model_name(manifest.model)}." if manifest.model else "")
