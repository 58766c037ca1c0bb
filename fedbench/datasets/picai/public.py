"""`picai`: the 1,500 studies of PI-CAI's public training and development set."""

import re
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedbench.datasets.archives import digest_members, is_unpacked, unpack
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import Remote, cache_folder, fetch, verify
from fedbench.datasets.picai.marksheet import EXPERT_MASKS, MARKSHEET, read_studies
from fedbench.datasets.scans.named_files import CHANNELS, find_scans
from fedbench.datasets.scans.studies import FOLDS, Studies, check_folds
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.files import read_json, write_json
from fedbench.utils.progress import log


class CentreCounts(NamedTuple):
    cases: int
    patients: int
    positive: int


CENTRES = {"RUMC": CentreCounts(800, 792, 236), "ZGT": CentreCounts(350, 346, 80), "PCNN": CentreCounts(350, 338, 109)}

POOCH25_MASKS = "csPCa_lesion_delineations/human_expert/Pooch25"
BOSMA22A_MASKS = "csPCa_lesion_delineations/AI/Bosma22a"
# The first folder covers 1,295 cases. The second is used for the other 205, which are all positive.
MASKS = {"expert": (EXPERT_MASKS, POOCH25_MASKS), "expert+ai": (EXPERT_MASKS, BOSMA22A_MASKS)}
# Those of the 205 in which the AI found nothing. Training on their empty masks would teach that they are negative.
EMPTY_AI_MASKS = (
    *("10094_1000094", "10104_1000104", "10397_1000403", "10508_1000517", "10555_1000567", "10577_1000590"),
    *("10636_1000652", "10658_1000674", "10660_1000676", "10811_1000827", "10882_1000898", "11054_1001075"),
    *("11143_1001166", "11157_1001180", "11243_1001266", "11296_1001319", "11350_1001373"),
)

CARD = Card(
    name="picai",
    title="PI-CAI: biparametric prostate MRI from three Dutch centres",
    summary="1,500 studies (T2W, ADC, high b-value) with masks of clinically significant cancer, in five folds.",
    source="Images: Zenodo record 6624726. Labels: DIAGNijmegen/picai_labels. Folds: DIAGNijmegen/picai_baseline.",
    terms=(
        "Images and labels: CC BY-NC 4.0 (https://creativecommons.org/licenses/by-nc/4.0/), so no commercial use. "
        "Credit Saha et al. 2024; for the masks also Pooch et al. 2025 and Bosma et al. 2022. Folds: Apache-2.0."
    ),
    silos={
        name: SiloCard(title, {"country": "Netherlands", "role in Moradi et al. 2025": role})
        for name, title, role in [
            ("RUMC", "Radboud University Medical Center", "client C1"),
            ("ZGT", "Ziekenhuisgroep Twente", "client C2"),
            ("PCNN", "Prostaat Centrum Noord-Nederland", "external test, as UMCG"),
        ]
    },
    notes=(
        "The folds are PI-CAI's own, and no patient is in two. Moradi et al.'s folds were not found in their release.",
        "Masks `expert` (the default) are all drawn by people. `expert+ai` has AI masks for 205 cases, as before July "
        f"2025, and leaves out the {len(EMPTY_AI_MASKS)} positive cases whose AI mask is empty.",
        "The masks of 10408_1000415 and 10459_1000467 lie on a coarser grid. All masks are aligned by position.",
        "The marksheet's PI-RADS column is not offered: its authors ask that it not be used to benchmark AI.",
    ),
)


def _label_path(member: str) -> str | None:
    path = member.partition("/")[2]
    folder, _, name = path.rpartition("/")
    is_mask = folder in (EXPERT_MASKS, POOCH25_MASKS, BOSMA22A_MASKS) and re.fullmatch(r"\d+_\d+\.nii\.gz", name)
    return path if is_mask or path in (MARKSHEET, "LICENSE") else None


def _scan_path(member: str) -> str | None:
    """The coronal and sagittal scans are not used."""
    match = re.fullmatch(rf"(?:.*/)?((\d+)_\d+_(?:{'|'.join(CHANNELS)})\.mha)", member)
    return f"{match[2]}/{match[1]}" if match else None


def _checksum_remedy(archive: Path) -> str:
    import pooch

    folder = shlex.quote(str(cache_folder() / "picai" / "unzipped" / archive.stem))
    return (
        "The expected checksum comes from a third party, the torch-em package, and fedbench's authors could not check "
        f"it. The file is kept as {archive}, and its md5 is {pooch.file_hash(str(archive), 'md5')}. Unless "
        "https://zenodo.org/api/records/6624726 lists that, delete it and download it again. If it does, run:\n"
        f"  python -m zipfile -e {shlex.quote(str(archive))} {folder}\n"
        f"  fedbench download picai --from {folder}"
    )


SPLITS = Remote(
    "picai",
    "splits.json",
    (
        "https://raw.githubusercontent.com/DIAGNijmegen/picai_baseline/2f31d8e7fec4c7ec26729edb1cb7057834bac116"
        "/src/picai_baseline/splits/picai/splits.json",
    ),
    "4e9cc197359481f0e1dd9246deab94d43deba651984dba2d709d41f25362b2b6",
)
LABELS = Remote(
    "picai",
    "picai_labels.zip",
    ("https://github.com/DIAGNijmegen/picai_labels/archive/ce4a4723d7c46d882a6cbaacb40ed6c4be86282f.zip",),
    "aa8c8d8412d193c4aad21b61a6019821af7feb45f88657cd739a14ab20536145",
    # GitHub does not keep an archive's bytes stable.
    digest=partial(digest_members, choose=_label_path),
)
IMAGES = tuple(
    Remote(
        "picai",
        f"picai_public_images_fold{fold}.zip",
        (f"https://zenodo.org/api/records/6624726/files/picai_public_images_fold{fold}.zip/content",),
        sha256,
        large=True,
        if_wrong=_checksum_remedy,
    )
    for fold, sha256 in enumerate(
        [
            "1c9683b436bedbe4384bb4a8133ebb4213349e5af2296ba62cd26fafa36366e0",
            "eb31d43a949e9245385cea5e66f4584197bbdb7df4ee99af6e47da980ddbb565",
            "5116355bc0cbf152122467405a0e9636c268e46a144f0f5de51abb48753e9d29",
            "070f172b5668e9a07900d9f07a48e0a313067e63280140ca0c43a6070487e765",
            "feabdbf8bb2d28c091dc41fcd66cbd4c2a898aaee05ca27401ccfc343ccec016",
        ]
    )
)
REMOTES = (SPLITS, LABELS, *IMAGES)


def labels_folder() -> Path:
    """The marksheet and all three sets of masks, laid out as in the picai_labels repository."""
    return unpack(partial(fetch, LABELS), cache_folder() / "picai" / "picai_labels", _label_path)


def load(masks: str = "expert", folds: Sequence[int] | None = None, images: Path | str | None = None) -> Studies:
    """The studies, or those in the validation part of `folds`.

    This fetches the labels but no images, which are large. They are taken from the folder `images`, or from where
    `download` put them.
    """
    if masks not in MASKS:
        raise unknown_name("set of masks", masks, MASKS)
    check_folds(folds or ())
    scans = find_scans(*([_existing(Path(images))] if images else _image_folders()))
    studies = read_studies(labels_folder(), fetch(SPLITS), MASKS[masks], scans)
    studies = tuple(study for study in studies if not folds or study.fold in folds)
    if masks == "expert+ai" and (empty := [study.case for study in studies if study.case in EMPTY_AI_MASKS]):
        log.warning("Left out, because they are positive and their AI masks are empty: %s.", ", ".join(empty))
        studies = tuple(study for study in studies if study.case not in empty)
    return Studies(CARD, studies, f"masks={masks} " + " ".join(remote.sha256 for remote in REMOTES))


def download(folds: Sequence[int] | None = None, source: Path | None = None, keep_archives: bool = False) -> None:
    """Get the images of `folds`, or of all five.

    `source` is a folder that already holds the archives, which are verified and unpacked, or the scans themselves,
    which are used where they lie. Nothing in it is changed.
    """
    check_folds(folds or ())
    wanted = {fold: IMAGES[fold] for fold in folds or range(FOLDS)}
    if source is not None:
        _adopt(_existing(source), wanted)
        return
    studies = load().studies
    for fold, remote in wanted.items():
        if not all(study.scans for study in studies if study.fold == fold):
            unpack(partial(fetch, remote), _fold_folder(fold), _scan_path)
            if not keep_archives:
                remote.cached.unlink(missing_ok=True)
    if absent := [study.case for study in load(folds=list(wanted)).studies if not study.scans]:
        log.warning("The archives lack %d studies of these folds, %s among them.", len(absent), absent[0])


def _adopt(source: Path, wanted: dict[int, Remote]) -> None:
    studies = load(images=source).studies
    if has_scans := any(study.scans for study in studies):
        earlier = [str(folder) for folder in _own_folders() if folder != source and folder.is_dir()]
        write_json(_pointer(), {"format": 1, "images": str(source), "earlier": earlier})
    present = {fold: remote for fold, remote in wanted.items() if (source / remote.name).is_file()}
    if not present and not has_scans:
        raise FedbenchError(
            f"{source} holds neither PI-CAI's scans, such as 10000/10000_1000000_t2w.mha, "
            f"nor its archives, such as {IMAGES[min(wanted)].name}."
        )
    studies = load().studies
    for fold, remote in present.items():
        if not all(study.scans for study in studies if study.fold == fold):
            unpack(partial(verify, remote, source / remote.name), _fold_folder(fold), _scan_path)


def _existing(folder: Path) -> Path:
    if not folder.expanduser().is_dir():
        raise FedbenchError(f"{folder} is not a folder.")
    return folder.expanduser().resolve()


def _fold_folder(fold: int) -> Path:
    return cache_folder() / "picai" / "images" / f"fold{fold}"


def _pointer() -> Path:
    return cache_folder() / "picai" / "own-images.json"


def _own_folders() -> list[Path]:
    """The folders that `--from` has named, the latest first."""
    stored = read_json(_pointer()) if _pointer().exists() else None
    return [Path(folder) for folder in (stored["images"], *stored.get("earlier", ()))] if stored else []


def _image_folders() -> list[Path]:
    for folder in (own := _own_folders()):
        if not folder.is_dir():
            log.warning("Images were in %s, which is gone. Name their folder with `download picai --from`.", folder)
    return own + [folder for fold in range(FOLDS) if is_unpacked(folder := _fold_folder(fold))]
