"""The TOML file of a user's image benchmark, and the studies that it names."""

import contextlib
import dataclasses
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.scans.studies import TEST_FOLD, Studies
from fedbench.importing.images import doubts, fingerprints, folders, space, splits
from fedbench.importing.images.folders import Files
from fedbench.importing.images.raw import Description, RawStudy
from fedbench.reading.table import read_table
from fedbench.utils import keys, schema
from fedbench.utils.errors import FedbenchError, listed, require, unknown_name
from fedbench.utils.progress import progress_bar

FORMAT_VERSION = 1
MIN_PATIENTS, MAX_CASES, MAX_SITES = 10, 100_000, 100
_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_SETTLE = f'Add orientation = "{space.FOR_VOLUMES}" to the benchmark\'s TOML file, and all are turned to that.'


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
    orientation: str | None = None
    """To which every case is turned, such as `RAS`. Without it, all must be stored in one."""
    mirror: bool | None = None
    """Whether training and prediction flip the images. By default they do, unless a label names a side."""

    def __post_init__(self) -> None:
        if self.orientation is not None:
            space.check_orientation(self.orientation)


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


def new_definition(name: str, images: Path, sites: Path | None, protocol: Protocol) -> ImageDefinition:
    """Return a definition with the orientation and the mirroring that suit these images."""
    description, cases = layout(defined := ImageDefinition(name, images, sites, protocol))
    folders.require_every_site(images, folders.datasets_in(images))
    # Only a volume in a format that places it has an orientation that nnU-Net's own readers can follow.
    orientation = space.AS_SHOWN
    for _, (scans, _) in next(iter(cases.values())).values():
        # A faulty case is named later, with all the others.
        with contextlib.suppress(FedbenchError):
            first = description.read_case(scans).geometry
            orientation = space.FOR_VOLUMES if first.placed and not first.flat else space.AS_SHOWN
            break
    stated = dataclasses.replace(protocol, orientation=orientation, mirror=not description.names_a_side)
    return dataclasses.replace(defined, protocol=stated)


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
    require("nnunetv2", "nnunet")
    if not (datasets := folders.datasets_in(definition.images)):
        raise FedbenchError(f"{definition.images} is not laid out as a dataset of images. {folders.LAYOUTS}")
    first, *others = descriptions = list(map(folders.description_of, datasets))
    for folder, other in zip(datasets[1:], others, strict=True):
        if other.meaning != first.meaning:
            raise FedbenchError(f"{folder} and {datasets[0]} differ in their channels or labels.")
    listing = _read_sites(definition.sites) if definition.sites else None
    sites: dict[str, dict[str, tuple[str, Files]]] = defaultdict(dict)
    for folder, description in zip(datasets, descriptions, strict=True):
        cases, own = folders.find_cases(folder, description), re.sub(r"^Dataset\d+_", "", folder.resolve().name)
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
    return dataclasses.replace(first, orientation=definition.protocol.orientation), dict(sites)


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
    return studies_of(definition.name, definition.protocol, *layout(definition))


def studies_of(
    name: str, protocol: Protocol, description: Description, sites: Mapping[str, Mapping[str, tuple[str, Files]]]
) -> Studies:
    """Read each case once, to check it, and deal them into folds. All faulty ones are named together."""
    studies, known, hashes, faults = [], [], dict[str, Path](), []
    cases = [(site, case, *rest) for site, own in sites.items() for case, rest in own.items()]
    for site, case, patient, (scans, mask) in progress_bar("checking", len(cases), "case", iterable=cases):
        try:
            facts = fingerprints.facts_of(scans, mask, description)
        except FedbenchError as error:
            faults.append(str(error))
            continue
        if (twin := hashes.setdefault(facts.sha256, mask)) != mask:
            faults.append(f"{mask} is the same case as {twin}, which would count twice. Keep one.")
        parts = (f"{site}.{case}", f"{site}.{patient}", site, bool(facts.quantiles), 0, mask, scans)
        studies.append(RawStudy(*parts, description=description))
        known.append((facts.voxels, facts.geometry))
    if studies:
        usual = doubts.typical([geometry for _, geometry in known])
        for study, (_, geometry) in zip(studies, known, strict=True):
            if doubt := doubts.doubt_about(geometry, usual, "the other cases", _SETTLE):
                faults.append(f"{study.scans[0]} {doubt}")
    doubts.refuse(faults, len(cases))
    # The orientation decides what is trained on, and is no part of the files.
    origin = keys.digest(list(hashes), repr(description.meaning), *filter(None, [description.orientation]))
    summary = (
        f"Channels: {', '.join(description.channel_names.values())}. Labels: {', '.join(description.classes[1:])}."
    )
    silos = {site: SiloCard(site) for site in sites}
    card = Card(name, name, summary, "Your own images.", "Your own.", silos, synthetic=protocol.synthetic)
    dealt = splits.dealt(studies, [voxels for voxels, _ in known], protocol.external, protocol.lesions)
    return Studies(card, (), origin).only(dealt)


def fingerprint_of(studies: Studies, site: str) -> dict[str, Any]:
    """Return the fingerprint of all that the site may train on, so that the five folds share one plan."""
    own = (one for one in studies[site] if one.fold != TEST_FOLD and isinstance(one, RawStudy))
    return fingerprints.of_site(fingerprints.facts_of(one.scans, one.mask, one.description) for one in own)
