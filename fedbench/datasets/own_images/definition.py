"""The TOML file of a user's image benchmark, and the studies that it names."""

import dataclasses
import itertools
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from fedbench import keys, schema
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.harmonize import read_table
from fedbench.datasets.own_images import fingerprints, raw
from fedbench.datasets.own_images.raw import DESCRIPTION, Description, RawStudy
from fedbench.datasets.picai import Studies
from fedbench.datasets.picai.studies import FOLDS, TEST_FOLD
from fedbench.errors import FedbenchError, listed, unknown_name
from fedbench.progress import progress_bar

FORMAT_VERSION = 1
MIN_PATIENTS, MAX_CASES, MAX_SITES = 10, 100_000, 100
_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")

Files = tuple[tuple[Path, ...], Path]
"""A case's images and its labels."""


@dataclass(frozen=True)
class Protocol:
    """All but the data. The training is 100 of nnU-Net's epochs, with its settings."""

    lesions: bool = False
    """Whether its one label is scored as lesions to detect, in the place of Dice and surface distance."""
    external: str | None = None
    """A site that only tests. Without one, each site holds a fifth of its patients out."""
    synthetic: bool = False
    seeds: int = 1
    configuration: str | None = None
    """`2d` or `3d_fullres`. By default it follows the images."""
    rounds: int = 20
    steps: int = 1250
    rate: float = 0.01
    momentum: float = 0.99


@dataclass(frozen=True)
class ImageDefinition:
    name: str
    images: Path
    sites: Path | None
    """A table of each case's site, and perhaps its patient."""
    protocol: Protocol

    def text(self) -> str:
        """Paths are written as they are."""
        paths = {key: path.as_posix() for key, path in (("images", self.images), ("sites", self.sites)) if path}
        stated = {key: value for key, value in vars(self.protocol).items() if value is not None}
        return tomli_w.dumps({"format_version": FORMAT_VERSION, **paths, **stated})


def holds_images(folder: Path) -> bool:
    return bool(datasets_in(folder))


def datasets_in(folder: Path) -> list[Path]:
    return (
        [folder]
        if (folder / DESCRIPTION).is_file()
        else [one.parent for one in sorted(folder.glob(f"[!.]*/{DESCRIPTION}"))]
    )


def defines_images(path: Path) -> bool:
    """A table's definition has no such key, and says for itself what is wrong with it."""
    try:
        return "images" in tomllib.loads(path.read_text("utf-8-sig", "replace"))
    except tomllib.TOMLDecodeError:
        return False


def read_definition(path: Path) -> ImageDefinition:
    found: dict[str, Any] = tomllib.loads(path.read_text("utf-8-sig", "replace"))
    if found.pop("format_version", None) != FORMAT_VERSION:
        raise FedbenchError(f"{path} needs format_version = {FORMAT_VERSION}. If a later fedbench wrote it, upgrade.")
    images, sites = (found.pop(key, None) for key in ("images", "sites"))
    for key in found.keys() - Protocol.__dataclass_fields__.keys():
        raise unknown_name(f"setting in {path}", key, Protocol.__dataclass_fields__)
    table = None if sites is None else path.resolve().parent / str(sites)
    return ImageDefinition(path.stem, path.resolve().parent / str(images), table, schema.parse(found, Protocol, path))


def layout(definition: ImageDefinition) -> tuple[Description, dict[str, dict[str, tuple[str, Files]]]]:
    """Each site's cases, each with its patient and its files. No image is opened."""
    if not (folders := datasets_in(definition.images)):
        raise FedbenchError(f"{definition.images} holds no {DESCRIPTION}, nor folders that have one.")
    first, *others = descriptions = [raw.read_description(folder) for folder in folders]
    for folder, other in zip(folders[1:], others, strict=True):
        if (other.meaning, other.file_ending) != (first.meaning, first.file_ending):
            raise FedbenchError(f"{folder} and {folders[0]} differ in their channels, labels or file ending.")
    listing = _read_sites(definition.sites) if definition.sites else None
    sites: dict[str, dict[str, tuple[str, Files]]] = defaultdict(dict)
    for folder, description in zip(folders, descriptions, strict=True):
        cases, own = raw.find_cases(folder, description), re.sub(r"^Dataset\d+_", "", folder.resolve().name)
        if listing is None and own in sites:
            raise FedbenchError(f"Two folders in {definition.images} name the site {own}. Rename one.")
        if listing is not None and (absent := [case for case in cases if case not in listing]):
            raise FedbenchError(f"{definition.sites} has no row for {listed(absent)}.")
        for case, files in cases.items():
            site, patient = listing[case] if listing else (own, case)
            if case in sites[site]:
                raise FedbenchError(f"{definition.sites} cannot tell apart two cases named {case}.")
            sites[site][case] = patient, files
    _check(sites, definition)
    return first, dict(sites)


def _check(sites: Mapping[str, Mapping[str, tuple[str, Files]]], definition: ImageDefinition) -> None:
    if len(sites) > MAX_SITES or sum(map(len, sites.values())) > MAX_CASES:
        raise FedbenchError(f"An image benchmark may have {MAX_SITES} sites and {MAX_CASES:,} cases.")
    for site, cases in sites.items():
        if not _SITE_NAME.fullmatch(site) or [other.lower() for other in sites].count(site.lower()) > 1:
            raise FedbenchError(f"{site!r} cannot name a site. Use up to 40 letters, digits, - and _, in one spelling.")
        if len({patient for patient, _ in cases.values()}) < MIN_PATIENTS:
            raise FedbenchError(
                f"Site {site} has fewer than {MIN_PATIENTS} patients, which five folds and a test need."
            )
    if (external := definition.protocol.external) is not None and (external not in sites or len(sites) < 2):
        raise FedbenchError(f"The external site must be one of two or more. These are {listed(list(sites))}.")


def _read_sites(path: Path) -> dict[str, tuple[str, str]]:
    table = read_table(path)
    headers = {name: table.headers_like(name) for name in ("case", "site", "patient")}
    if len(headers["case"]) != 1 or len(headers["site"]) != 1 or len(headers["patient"]) > 1:
        raise FedbenchError(f"{path} needs one column named case and one named site. It may have one named patient.")
    names = [*headers["case"], *headers["site"], *(headers["patient"] or headers["case"])]
    frame = table.frame(text=table.headers)[names]
    if (faulty := frame.isna().any(axis=1) | frame.iloc[:, 0].duplicated()).any():
        raise FedbenchError(f"{path}, row {faulty.idxmax()}, has an empty cell or repeats a case.")
    return {case: (site, patient) for case, site, patient in frame.itertuples(index=False)}


def load(definition: ImageDefinition) -> Studies:
    description, sites = layout(definition)
    return studies_of(definition.name, definition.protocol, description, sites)


def studies_of(
    name: str, protocol: Protocol, description: Description, sites: Mapping[str, Mapping[str, tuple[str, Files]]]
) -> Studies:
    """Reads each case once, to check it. All faulty ones are named together."""
    studies, hashes, faults = [], dict[str, Path](), []
    cases = [(site, case, *rest) for site, own in sites.items() for case, rest in own.items()]
    for site, case, patient, (scans, mask) in progress_bar("checking", len(cases), "case", iterable=cases):
        try:
            facts = fingerprints.facts_of(scans, mask, description)
        except FedbenchError as error:
            faults.append(str(error))
            continue
        if (twin := hashes.setdefault(facts.sha256, mask)) != mask:
            faults.append(f"{mask} is the same case as {twin}, which could then be trained and tested on.")
        parts = (f"{site}.{case}", f"{site}.{patient}", site, bool(facts.quantiles), 0, mask, scans)
        studies.append(RawStudy(*parts, description=description))
    if faults:
        raise FedbenchError("\n  ".join([f"{len(faults):,} of {len(cases):,} cases cannot be used:", *faults[:20]]))
    origin = keys.digest(list(hashes), repr(description.meaning))
    summary = (
        f"Channels: {', '.join(description.channel_names.values())}. Labels: {', '.join(description.classes[1:])}."
    )
    silos = {site: SiloCard(site) for site in sites}
    card = Card(name, name, summary, "Your own images.", "Your own.", silos, synthetic=protocol.synthetic)
    return Studies(card, (), origin).only(_dealt(studies, tested=protocol.external is None))


def _dealt(studies: list[RawStudy], tested: bool) -> Iterator[RawStudy]:
    """A site's patients are dealt out in turn, those with a label first. Every fifth is for the test."""
    for _, group in itertools.groupby(studies, lambda study: study.silo):
        own, folds = list(group), itertools.cycle(range(FOLDS))
        positive = {study.patient for study in own if study.positive}
        order = sorted({study.patient for study in own}, key=lambda one: (one not in positive, keys.digest(one)))
        dealt = {one: TEST_FOLD if tested and place % 5 == 2 else next(folds) for place, one in enumerate(order)}
        yield from (dataclasses.replace(study, fold=dealt[study.patient]) for study in own)


def fingerprint_of(studies: Studies, site: str) -> dict[str, Any]:
    """Of all that it may train on, so that the five folds share one plan."""
    own = (one for one in studies[site] if one.fold != TEST_FOLD and isinstance(one, RawStudy))
    return fingerprints.of_site(fingerprints.facts_of(one.scans, one.mask, one.description) for one in own)
