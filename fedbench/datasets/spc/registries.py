"""`spc`: the user's own exports from the Taiwan Cancer Registry and SEER."""

import os
from dataclasses import replace
from pathlib import Path

from fedbench.columns import LABEL
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import cache_folder
from fedbench.datasets.spc.columns import COLUMNS
from fedbench.datasets.spc.seer import FIRST_YEAR, read_seer
from fedbench.datasets.spc.taiwan import read_taiwan
from fedbench.datasets.tabular import TabularDataset
from fedbench.reading.mapping import MappingSource
from fedbench.reading.report import Report
from fedbench.reading.sources import SUFFIXES
from fedbench.utils.errors import DataUnavailable, FedbenchError
from fedbench.utils.progress import log

CARD = Card(
    name="spc",
    title="Second primary cancer after lung cancer",
    summary="Your own Taiwan and SEER registry exports, with 12 columns in common and 9 and 3 of their own.",
    source="A hospital's Taiwan Cancer Registry file, and a SEER*Stat case listing, as in Lin and Tseng's LF2L study.",
    terms="Your SEER data use agreement and your hospital's approval apply. Neither file may be passed on.",
    silos={"taiwan": SiloCard("Taiwan Cancer Registry"), "seer": SiloCard("SEER")},
    notes=(
        "A patient counts if the first primary is a lung cancer, and is positive if another primary followed.",
        "The readers follow the registries' documented codes. They have not been tried on a real export.",
    ),
)
REMOTES = ()
_STEPS = """Put these in {folder}, or set FEDBENCH_SPC to a folder that has them:
  1. A SEER*Stat case listing of lung cancers, exported as labels: its .dic file and its .txt or .gz file.
     Ask for access at https://seer.cancer.gov/data/access.html; download/spc.md lists the variables.
  2. Your Taiwan Cancer Registry file, with a name that begins with "taiwan", such as taiwan.csv or taiwan.xlsx.
  3. If its headers are the hospital's own, a mapping file named taiwan.toml.
To work without them, use spc-synthetic."""


def load(
    folder: str | Path | None = None,
    *,
    seer: str | Path | None = None,
    taiwan: str | Path | None = None,
    seer_mapping: MappingSource = None,
    taiwan_mapping: MappingSource = None,
    first_primaries_only: bool = True,
    min_survival: int = 0,
    first_year: int = FIRST_YEAR,
) -> TabularDataset:
    """Harmonize both exports. The card that comes back counts every exclusion.

    Files that are not named are looked for in `folder`, or else in FEDBENCH_SPC, or else in the cache's `spc` folder.
    Mappings default to `seer.toml` and `taiwan.toml` beside the exports. `min_survival` is in months.
    `first_primaries_only` and `first_year` apply to SEER.
    """
    folder = Path(folder or os.environ.get("FEDBENCH_SPC") or cache_folder() / "spc").expanduser()
    seer = Path(seer or _find(folder, "SEER dictionary", "", (".dic",)))
    taiwan = Path(taiwan or _find(folder, "Taiwan registry file", "taiwan", SUFFIXES))
    results = {
        "taiwan": read_taiwan(taiwan, taiwan_mapping or _mapping_beside(taiwan, "taiwan"), min_survival=min_survival),
        "seer": read_seer(
            seer,
            seer_mapping or _mapping_beside(seer, "seer"),
            first_primaries_only=first_primaries_only,
            min_survival=min_survival,
            first_year=first_year,
        ),
    }
    frames, columns, silos = {}, {}, {}
    for silo, (frame, report) in results.items():
        columns[silo] = tuple(column for column in COLUMNS[silo] if frame[column.name].notna().any())
        frames[silo] = frame[[*(column.name for column in columns[silo]), LABEL]].reset_index(drop=True)
        notes = _account(report, [column.name for column in COLUMNS[silo] if column not in columns[silo]])
        silos[silo] = replace(CARD.silos[silo], notes=notes)
        log.info("%s", "\n  ".join([f"{report.source}:", *notes, *report.notes]))
    card = replace(CARD, silos=silos)
    if any("synthetic" in path.name.lower() for path in (seer, taiwan)):
        card = replace(card, title=f"{card.title} (synthetic exports)", synthetic=True)
    return TabularDataset(card, frames, columns)


def _find(folder: Path, what: str, start: str, suffixes: tuple[str, ...]) -> Path:
    found = sorted(
        file for file in folder.glob("[!.]*") if file.name.lower().startswith(start) and file.suffix.lower() in suffixes
    )
    if not found:
        raise DataUnavailable(f"spc needs your own exports, and found no {what}.\n{_STEPS.format(folder=folder)}")
    if len(found) > 1:
        raise FedbenchError(f"{folder} has more than one {what}: {', '.join(file.name for file in found)}. Keep one.")
    return found[0]


def _mapping_beside(export: Path, silo: str) -> Path | None:
    files = export.parent.glob("*")
    return max((file for file in files if file.name.lower() == f"{silo}.toml" and file.is_file()), default=None)


def _account(report: Report, lacking: list[str]) -> tuple[str, ...]:
    notes = [f"{report.patients:,} of {report.rows_read:,} rows were kept."]
    notes += [f"Excluded {count:,} ({reason})." for reason, count in report.counts().items()]
    notes += [f"Changed {count:,} ({reason})." for reason, count in report.counts("changed").items()]
    if lacking:
        notes.append(f"The file has no values for {', '.join(lacking)}, so this silo goes without them.")
    return tuple(notes)
