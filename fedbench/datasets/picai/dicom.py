"""A prostate study's T2, ADC and high-b series, found among the DICOM files that a scanner exports.

Only pixels and geometry are taken. A study is named after its folder, and a series by its number and description.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.datasets.picai.images import MAX_VOXELS, Grid, itk
from fedbench.datasets.picai.studies import CHANNELS
from fedbench.errors import FedbenchError, listed, require, unknown_name

HIGH_B = 800
MAX_FILES = 500_000
_TITLES = {"t2w": "axial T2", "adc": "ADC", "hbv": f"diffusion with a b-value of {HIGH_B} or more"}
_ADC = re.compile(r"(?<!e)adc|apparent")
_NOT_ADC = re.compile(r"eadc|expon")
_DIFFUSION = re.compile(r"dwi|diff|ep2d|bval|trace|hbv")
_NOT_PLAIN_T2 = re.compile(r"t2 ?\*|star|map|(?<![a-z])(fs|fatsat|spair|spir|stir|loc|localizer|scout|survey)(?![a-z])")
# Where makers keep the b-value, if not in the standard's own tag: the group, the creator, and the element.
_PRIVATE_B = ((0x19, "SIEMENS MR HEADER", 0x0C), (0x43, "GEMS_PARM_01", 0x39), (0x2001, "Philips Imaging DD 001", 0x03))
_SAME_PLACE_MM = 0.05


@dataclass(frozen=True)
class _Slice:
    path: Path
    identity: str
    position: np.ndarray
    orientation: np.ndarray
    """The directions of a row and of a column."""
    layout: tuple[float, ...]
    """Rows, columns, and their spacings."""


@dataclass(frozen=True, eq=False)
class Series:
    """The slices of one series at one b-value."""

    case: str
    slices: Sequence[_Slice]
    number: str
    description: str
    image_type: str
    b_value: float | None

    def __str__(self) -> str:
        b_value = "" if self.b_value is None else f", b={self.b_value:g}"
        return f"series {self.number} ({self.description!r}{b_value})"

    @property
    def normal(self) -> np.ndarray:
        return np.cross(*self.slices[0].orientation)

    @property
    def channel(self) -> str | None:
        text = f"{self.description} {self.image_type}".lower()
        if len(self.slices) < 2 or abs(self.normal).argmax() != 2 or _NOT_ADC.search(text):
            return None
        if _ADC.search(text):
            return "adc"
        if self.b_value or _DIFFUSION.search(text):
            is_high = self.b_value >= HIGH_B if self.b_value is not None else re.search("bval|hbv", text)
            return "hbv" if is_high else None
        name = self.description.lower()
        return "t2w" if "t2" in name and not _NOT_PLAIN_T2.search(name) else None

    def read(self) -> tuple[np.ndarray, Grid]:
        """In the order of their positions. SimpleITK applies each slice's own rescale slope and intercept."""
        slices, gap = self._ordered()
        first, sitk = slices[0], itk()
        rows, columns, row_spacing, column_spacing = first.layout
        if rows * columns * len(slices) > MAX_VOXELS:
            raise FedbenchError(f"{self.case}: {self} has more than {MAX_VOXELS:,} voxels, the limit.")
        voxels = np.empty((len(slices), int(rows), int(columns)), np.float32)
        for position, one in enumerate(slices):
            try:
                voxels[position] = sitk.GetArrayFromImage(sitk.ReadImage(str(one.path), imageIO="GDCMImageIO"))
            except (RuntimeError, ValueError) as error:
                raise FedbenchError(f"{one.path} is damaged, or holds no grey image. Export it again.") from error
        direction = np.column_stack([*first.orientation, self.normal]).ravel().tolist()
        return voxels, Grid(
            voxels.shape, (column_spacing, row_spacing, gap), tuple(first.position.tolist()), tuple(direction)
        )

    def _ordered(self) -> tuple[list[_Slice], float]:
        slices, where = sorted(self.slices, key=lambda one: one.position @ self.normal), f"{self.case}: {self}"
        first, heights = slices[0], np.array([one.position @ self.normal for one in slices])
        if len(slices) < 2:
            raise FedbenchError(f"{where} has only one slice. Export the whole series.")
        if any(one.layout != first.layout or abs(one.orientation - first.orientation).max() > 0.01 for one in slices):
            raise FedbenchError(f"{where} has slices of different sizes or orientations. Export one stack alone.")
        gaps = np.diff(heights)
        if gaps.min() < _SAME_PLACE_MM:
            raise FedbenchError(
                f"{where} has several images in one place, such as echoes or directions. Export only the trace image."
            )
        if gaps.max() > 1.2 * gaps.min():
            after = int(gaps.argmax())
            raise FedbenchError(
                f"{where} has a missing slice: after {after + 1} of its slices, at {heights[after]:.1f} mm, comes a "
                f"gap of {gaps.max():.1f} mm, where they lie {gaps.min():.1f} mm apart. Export the series again."
            )
        drift = slices[-1].position - first.position - (heights[-1] - heights[0]) * self.normal
        if np.linalg.norm(drift) > max(first.layout[2:]):
            raise FedbenchError(f"{where} has slices that are shifted against each other. Export it without a tilt.")
        return slices, float(gaps.mean())


def find_studies(folder: Path, chosen: Mapping[str, str] | None = None) -> dict[str, tuple[Series, ...]]:
    """Each study's series for `CHANNELS`. `chosen` picks a channel's by its number, or by words of its description."""
    for channel in chosen or ():
        if channel not in CHANNELS:
            raise unknown_name("channel", channel, CHANNELS)
    studies: dict[str, dict[tuple, dict[str, _Slice]]] = defaultdict(lambda: defaultdict(dict))
    for path, header in _headers(folder):
        try:
            _add(studies, path, header)
        except (AttributeError, TypeError, ValueError) as error:
            raise FedbenchError(f"{path} lacks a slice's position or spacing. Export it with its geometry.") from error
    found: dict[str, tuple[Series, ...]] = {}
    for stacks in studies.values():
        home = Path(commonpath([one.path.parent for own in stacks.values() for one in own.values()])).relative_to(
            folder
        )
        case = "_".join(home.parts) if len(studies) > 1 else folder.resolve().name
        if not case or case in found:
            raise FedbenchError(f"{folder / home} holds several studies. Give each a folder of its own.")
        series = [Series(case, list(slices.values()), *key[1:]) for key, slices in stacks.items()]
        found[case] = tuple(_pick(case, channel, series, (chosen or {}).get(channel)) for channel in CHANNELS)
    return dict(sorted(found.items()))


def _headers(folder: Path) -> Iterator[tuple[Path, Any]]:
    """Of the MR images. Reports, viewers and the DICOMDIR are passed over."""
    pydicom = require("pydicom", "imaging")
    paths = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]
    if len(paths) > MAX_FILES:
        raise FedbenchError(f"{folder} has over {MAX_FILES:,} files, the limit. Give a part of it.")
    for path in filter(pydicom.misc.is_dicom, paths):
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True)
            kind = header.file_meta.get("MediaStorageSOPClassUID")
        except Exception as error:
            raise FedbenchError(f"{path} is a damaged DICOM file. Export it again.") from error
        if kind == pydicom.uid.EnhancedMRImageStorage:
            raise FedbenchError(f"{path} is enhanced DICOM, with a series in one file. Export classic DICOM instead.")
        if kind == pydicom.uid.MRImageStorage:
            yield path, header


def _add(studies: dict[str, dict[tuple, dict[str, _Slice]]], path: Path, header: Any) -> None:
    image_type = " ".join(np.atleast_1d(header.get("ImageType") or []).tolist())
    if "ImagePositionPatient" not in header and "ORIGINAL" not in image_type:
        return
    orientation = np.array(header.ImageOrientationPatient, float).reshape(2, 3)
    layout = tuple(map(float, (header.Rows, header.Columns, *header.PixelSpacing)))
    one = _Slice(path, header.SOPInstanceUID, np.array(header.ImagePositionPatient, float), orientation, layout)
    description = str(header.get("SeriesDescription") or header.get("ProtocolName") or "")
    key = (header.SeriesInstanceUID, str(header.get("SeriesNumber", "")), description, image_type, _b_value(header))
    # A copy of a file counts once.
    studies[header.StudyInstanceUID][key][one.identity] = one


def _b_value(header: Any) -> float | None:
    values = [header.get("DiffusionBValue")]
    for group, creator, element in _PRIVATE_B:
        if creator in header.private_creators(group) and element in (block := header.private_block(group, creator)):
            values.append(np.atleast_1d(block[element].value)[0])
    for name in ("SequenceName", "SeriesDescription"):
        # A description that lists several values does not say which this slice has.
        if len(named := re.findall(r"(?<![a-z])b[ =_-]?(\d+(?:[_,-]\d+)*)", str(header.get(name) or "").lower())) == 1:
            values.append(named[0] if named[0].isdecimal() else None)
    known = [value for value in values if value is not None and not isinstance(value, bytes)]
    # GE adds a thousand million as a flag.
    return float(known[0]) % 1e9 if known else None


def _pick(case: str, channel: str, series: Sequence[Series], chosen: str | None) -> Series:
    if chosen is None:
        fitting = [one for one in series if one.channel == channel]
    elif str(chosen).isdecimal():
        fitting = [one for one in series if one.number == str(chosen)]
    else:
        fitting = [one for one in series if chosen.lower() in one.description.lower()]
    if (
        channel == "hbv"
        and len(known := [one.b_value for one in fitting if one.b_value is not None]) == len(fitting) > 0
    ):
        fitting = [one for one in fitting if one.b_value == max(known)]
    if len(fitting) == 1:
        return fitting[0]
    remedy = f"Name one with --series {channel}=NUMBER, or with words of its description."
    names = sorted(map(str, fitting or series))
    if fitting:
        raise FedbenchError(f"{case} has several series that may be the {_TITLES[channel]}: {listed(names)}. {remedy}")
    wanted = _TITLES[channel] if chosen is None else repr(chosen)
    raise FedbenchError(f"{case} has no series of {wanted}. It has {listed(names, 30)}. {remedy}")
