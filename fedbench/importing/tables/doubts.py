"""What cannot be read in only one way, gathered so that one refusal lists it all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from fedbench.reading.remedies import Remedy, Unsettled, as_entry, as_option, toml_key, toml_line
from fedbench.utils.errors import DataUnavailable, FedbenchError

LISTS = ("missing", "keep", "positive", "negative")
"""The settings that take several values."""
_MOST_LISTED = 40


@dataclass
class Doubts:
    remedy: Remedy = as_option
    found: list[str] = field(default_factory=list)

    def add(self, doubt: str) -> None:
        if doubt not in self.found:
            self.found.append(doubt)

    def extend(self, doubts: Iterable[str]) -> None:
        for doubt in doubts:
            self.add(doubt)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A refusal in the block becomes a doubt, and the work goes on after the block."""
        try:
            yield
        except DataUnavailable:
            raise
        except FedbenchError as error:
            self.add(error.with_remedy(self.remedy) if isinstance(error, Unsettled) else str(error))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The block ends in one refusal, if it raised one or left any doubt."""
        with self.noting():
            yield
        if self.found:
            self._refuse()

    def _refuse(self) -> NoReturn:
        if len(self.found) == 1:
            raise FedbenchError(self.found[0])
        lines = ["- " + doubt.replace("\n", "\n  ") for doubt in self.found[:_MOST_LISTED]]
        rest = [f"- and {len(self.found) - len(lines):,} more."] * (len(self.found) > len(lines))
        raise FedbenchError("\n".join([f"There are {len(self.found):,} doubts to settle.", *lines, *rest]))


def in_file(definition: str | None, name: str, value: str) -> str:
    """Return a remedy in the file `definition`. Without one, it is in the mapping file of a hospital's own table."""
    if name in ("ignore", "start"):
        return f"have the benchmark defined again, and there {as_option(name, value)}"
    if name == "levels" and definition:
        return f"add it to the levels or classes of {value!r} in {definition}"
    if name == "levels":
        return f"say which of these it is below [values.{toml_key(value)}] in a mapping file"
    if name == "patient" and not definition:
        return (
            f"write `{'patient = []' if value == 'none' else toml_line(name, value)}` below [columns] in a mapping file"
        )
    if name in LISTS:
        text, file = toml_line(name, value).removeprefix(f"{name} = "), definition or "the top part of a mapping file"
        return f"have `{name} = [{text}]` in {file}, beside any values that the list has"
    return as_entry(name, value, definition or "a mapping file")
