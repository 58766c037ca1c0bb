"""A site's log of all that it sent, in words that its data officer can read.

Each answer has a line with the time, the fit and the step. Below it, each part of the reply has a line that names its
numbers. A masked reply is shown as it was before its masks, since the masked bytes would tell the reader nothing.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fedbench.runtimes import link

SENT = "sent.log"
MOST_SHOWN = 500
"""The values of a larger tensor are not written out."""
_FACTS = {
    "silo": "this site's name",
    "data": "whether its data is real",
    "terms": "the study that it joined",
    "hashes": "hashes of its data and splits",
    "patients": "its number of rows, or of patients with images",
    "training": "how many of those it trains on",
    "tuning": "how many it trains on in tuning",
    "held out": "how many it holds out in tuning",
    "disclosure": "its disclosure rules",
    "allows": "what those rules allow, and what they changed",
    "fingerprint": "for nnU-Net's plan: mean shapes and spacings of groups of cases, and quantiles of labelled voxels",
}


class ReplyPart(NamedTuple):
    """The words for one tensor of a reply."""

    name: str
    columns: Sequence[str] = ()
    """The names along its last axis, or of all its numbers in order."""
    rows: Sequence[str] = ()


class ReplyLabels(NamedTuple):
    meaning: str
    parts: Sequence[ReplyPart]


Labeller = Callable[[Mapping[str, Any], Sequence[Tensor]], ReplyLabels]
"""The words for a reply, from the call and the reply's parts before any masks."""


def append(
    folder: Path,
    request: Mapping[str, Any],
    answer: Mapping[str, Any],
    unmasked: Sequence[link.Reply | None],
    labeller: Labeller,
    methods: Sequence[str],
) -> None:
    """Add an answer to the log, which is on disk before the answer leaves."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    with (folder / SENT).open("a", encoding="utf-8") as file:
        for heading, *details in _entries(request, answer, unmasked, labeller, methods):
            file.writelines([f"{time} {heading}\n", *(f"    {line}\n" for line in details)])
        file.flush()
        os.fsync(file.fileno())


def _entries(
    request: Mapping[str, Any],
    answer: Mapping[str, Any],
    unmasked: Sequence[link.Reply | None],
    labeller: Labeller,
    methods: Sequence[str],
) -> Iterator[list[str]]:
    if "error" in answer:
        yield [f"an error: {answer['error']!r}"]
    elif "facts" in answer:
        facts = answer["facts"].items()
        yield ["a greeting, not masked", *(f"{_FACTS.get(key, key)}: {json.dumps(value)}" for key, value in facts)]
    elif "replies" not in answer:
        yield ["a farewell"]
    for call, sent, own in zip(request.get("calls", ()), answer.get("replies", ()), unmasked, strict=False):
        parts = link.parts_of(link.as_reply(sent) if own is None else own)
        meaning, names = labeller(call, parts)
        how = "not masked" if own is None else "masked, so that the server reads only the sum over all sites"
        lines = [line for name, part in zip(names, parts, strict=True) for line in _lines(ReplyPart(*name), part)]
        yield [f"exchange {request['number']}{_fit(call['federation'], methods)}: {meaning}; {how}", *lines]


def _fit(federation: Mapping[str, Any], methods: Sequence[str]) -> str:
    """Return the words for a federation. Its description comes from the server, so none of its text is copied."""
    numbered = {key: value for key, value in federation.items() if type(value) is int}
    words = [methods[numbered.pop("method")]] if "method" in numbered else []
    if not federation.get("tuning"):
        numbered.pop("candidate", None)
    called = {"repeat": "repeat", "fold": "fold", "candidate": "tuning candidate"}
    words += [f"{word} {numbered[key] + 1}" for key, word in called.items() if key in numbered]
    words += [f"without {federation['without']!r:.42}"] if federation.get("without") else []
    return f" ({', '.join(words)})" if words else ""


def _lines(name: ReplyPart, part: Tensor) -> Iterator[str]:
    if part.numel() > MOST_SHOWN:
        ends = [f"from {names[0]} to {names[-1]}" for names in (name.columns, name.rows) if names]
        yield ", ".join([f"{name.name}: {' x '.join(map(str, part.shape))} numbers", *ends])
        return
    width = len(name.columns) if name.columns and part.numel() % len(name.columns) == 0 else 0
    rows = part.reshape(-1, width).tolist() if width else [part.flatten().tolist()]
    for number, row in enumerate(rows):
        shown = list(map(_number, row))
        pairs = [f"{column}: {value}" for column, value in zip(name.columns, shown, strict=True)] if width else shown
        called = name.rows[number] if len(name.rows) == len(rows) else f"row {number + 1}" * (len(rows) > 1)
        yield f"{', '.join(filter(None, [name.name, called]))}: {('; ' if width else ' ').join(pairs) or 'nothing'}"


def _number(value: float) -> str:
    return "withheld or undefined" if math.isnan(value) else f"{value:.6g}"
