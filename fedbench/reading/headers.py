"""Deciding which of a file's columns is which field."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fedbench.reading.cells import key_of, tidy
from fedbench.reading.layout import with_one_unit, without_unit
from fedbench.reading.mapping import FileMapping
from fedbench.reading.remedies import toml_key
from fedbench.reading.report import quoted
from fedbench.reading.schema import Field, Schema
from fedbench.utils.errors import FedbenchError, listed, unknown_name

_NUMBERING = re.compile(r"(?:lesion|target|l)?\d\d?|^(?:lesion|target|l)\d\d?")


class Match(NamedTuple):
    position: int
    factor: float


def check_mapping(schema: Schema, mapping: FileMapping) -> None:
    for name in (*mapping.columns, *mapping.units, *mapping.values):
        if name not in schema.fields:
            raise unknown_name(f"{schema.name} field in the mapping file", name, schema.fields)
    for name, unit in mapping.units.items():
        if isinstance(unit, str) and key_of(unit) not in schema.fields[name].factors:
            raise unknown_name(f"unit of {name}", unit, [*schema.fields[name].units, "or a factor without quotes"])


def needs_met(schema: Schema, mapping: FileMapping, headers: Sequence[str]) -> int:
    keys = {key_of(header) for header in headers if header}

    def has(name: str) -> bool:
        if name in mapping.columns:
            return any(_positions(wanted, headers) for wanted in mapping.columns[name])
        return any(map(schema.fields[name].match, keys))

    return sum(any(map(has, group)) for group in schema.needs)


def match_headers(source: str, schema: Schema, mapping: FileMapping, headers: Sequence[str]) -> dict[str, list[Match]]:
    """The columns of each field that the file has, and none for a field that the mapping says it lacks."""
    matches = {
        name: [_named(source, schema.fields[name], header, headers) for header in given]
        for name, given in mapping.columns.items()
    }
    claimed: dict[int, str] = {}
    for name, found in matches.items():
        for position, _ in found:
            if claimed.setdefault(position, name) != name:
                raise FedbenchError(
                    f"The mapping file gives {headers[position]!r} for both {claimed[position]} and {name}."
                )
    free = {position: key_of(header) for position, header in enumerate(headers) if position not in claimed}
    settled = schema.alternatives if any(map(matches.get, schema.alternatives)) else ()
    for name, field in schema.fields.items():
        if name in matches:
            if len(matches[name]) > 1 and field.several == "refuse":
                raise FedbenchError(f"The mapping file gives several columns for {name}, which takes one.")
        elif name not in settled and (found := _recognized(source, field, free, headers)):
            matches[name] = found
    _check_needs(source, schema, matches, headers)
    for name, unit in mapping.units.items():
        factor = schema.fields[name].factors[key_of(unit)] if isinstance(unit, str) else unit
        if name in matches:
            matches[name] = [Match(match.position, factor) for match in matches[name]]
    return {name: matches[name] for name in schema.fields if name in matches}


def _named(source: str, field: Field, wanted: str, headers: Sequence[str]) -> Match:
    positions = _positions(wanted, headers)
    if len(positions) != 1:
        numbered = " or ".join(f'"column {position + 1}"' for position in positions)
        remedy = f"Write {numbered} instead." if positions else f"Its columns are {quoted(headers)}."
        raise FedbenchError(
            f"The mapping file takes {field.name} from {wanted!r}, but {source} has "
            f"{len(positions) or 'no'} columns of that name. {remedy}"
        )
    position = positions[0]
    header = headers[position]
    if known := field.match(key_of(header)):
        return Match(position, known[1])
    last_part = re.split(r"[(\[_, ]", header.strip(" )]"))[-1]
    return Match(position, field.factors.get(key_of(last_part), 1.0))


def _positions(wanted: str, headers: Sequence[str]) -> list[int]:
    """The columns that a mapping file means, by their header or as `column 3`."""
    for same in (str, tidy, lambda header: key_of(with_one_unit(header))):
        if positions := [position for position, header in enumerate(headers) if same(header) == same(wanted)]:
            return positions
    if numbered := re.fullmatch(r"column ?([1-9]\d{0,5})", tidy(wanted)):
        return [int(numbered[1]) - 1] if int(numbered[1]) <= len(headers) else []
    return [position for position, header in enumerate(headers) if key_of(without_unit(header)) == key_of(wanted)]


def _recognized(source: str, field: Field, free: dict[int, str], headers: Sequence[str]) -> list[Match]:
    ranked = sorted((found[0], position, found[1]) for position, key in free.items() if (found := field.match(key)))
    matches = [Match(position, factor) for _, position, factor in ranked]
    if field.several == "first":
        return matches
    # A study's own columns may differ only in punctuation, as `CD4+` and `CD4-` do.
    exact = [match for match in matches if tidy(headers[match.position]) == tidy(field.name)]
    if len(exact) == 1 and not field.headers:
        return exact
    # `PI-RADS 2` beside `PI-RADS` may be a second lesion, and must not be passed over.
    rivals = [
        position
        for position, key in free.items()
        if field.match(key) or (field.several == "highest" and field.match(_NUMBERING.sub("", key)))
    ]
    if len(rivals) > 1:
        lesions = ", or list them all there to take the highest" if field.several == "highest" else ""
        described = listed([f"{quoted([headers[position]])} (column {position + 1})" for position in rivals])
        raise FedbenchError(
            f"{source} has several columns that may be {field.name}: {described}. "
            f'Choose one in a mapping file, as {toml_key(field.name)} = "column {rivals[0] + 1}" below '
            f"[columns]{lesions}."
        )
    return matches


def _check_needs(source: str, schema: Schema, matches: dict[str, list[Match]], headers: Sequence[str]) -> None:
    lacking = [group for group in schema.needs if not any(matches.get(name) for name in group)]
    if not lacking:
        return
    lines = [f"{source} has no column for {', '.join(group[0] for group in lacking)}."]
    for group in lacking:
        fields = [schema.fields[name] for name in group]
        usual = [header for field in fields for header in (field.headers or (field.name,))[:3]]
        units = f", in {', '.join(list(fields[0].units)[:4])}" if fields[0].lenient and fields[0].units else ""
        lines.append(f"Headers for {group[0]} are such as {quoted(usual)}{units}.")
    lines.append(f"The file has {quoted([header for header in headers if header])}.")
    lines.append("Add or rename the column, or name it in a mapping file,")
    raise FedbenchError(" ".join([*lines, f'as {toml_key(lacking[0][0])} = "..." below [columns].']))
