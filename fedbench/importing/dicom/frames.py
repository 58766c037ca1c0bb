"""The frames of a DICOM file: where each lies, what it shows, and its pixels.

A classic file holds one frame, and an enhanced file many. Makers' private tags are read as pydicom's dictionary and
dcm2niix's notes on each maker describe them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedbench.datasets.scans.volumes import itk
from fedbench.utils.errors import FedbenchError, require

# MR Image, Enhanced MR Image and Legacy Converted Enhanced MR Image.
_MR_CLASSES = ("1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1", "1.2.840.10008.5.1.4.1.1.4.4")
# A file without a preamble starts with a tag of group 2 or 8, in either byte order.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_FAT_OPTIONS = re.compile(r"S?FS|WE|IR|DIX\w*|(FS[AILPS]?|IDEAL|FLEX)_GEMS")
_DIXON_TYPES = {"WATER", "FAT", "IN_PHASE", "OUT_PHASE", "OPP_PHASE", "DIXON", "W", "F", "IP", "OP"}
_FAT_WORDS = re.compile(r"dixon|(?<![a-z])(fs|fat|fatsat|water|ideal|spair|spir|stir|tirm?)(?![a-z])")
_NO_FAT_WORDS = re.compile(r"(?<![a-z])(no|non|without|w/?o)[ _-]?(fs|fat)")


class _Private(NamedTuple):
    maker: str
    creator: str
    group: int
    element: int
    binary: str | None = None
    """The NumPy type of a value that is not text."""


_GE_B = _Private("GE", "GEMS_PARM_01", 0x0043, 0x39)
_PRIVATE_B = (
    _Private("SIEMENS", "SIEMENS MR HEADER", 0x0019, 0x0C),
    _Private("PHILIPS", "PHILIPS IMAGING DD 001", 0x2001, 0x03, "<f4"),
)
_PHILIPS_DIRECTION = _Private("PHILIPS", "PHILIPS IMAGING DD 001", 0x2001, 0x04)


@dataclass(frozen=True)
class Contrast:
    """What a frame shows. The frames of one series that agree in this make one volume."""

    series_uid: str
    number: str
    description: str
    image_type: tuple[str, ...]
    b_value: float | None
    is_trace: bool
    is_fat_suppressed: bool
    """Also true of inversion recovery and of every Dixon image."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice."""

    path: Path
    index: int | None
    """The frame's place in an enhanced file."""
    instance_uid: str
    contrast: Contrast
    reference: str
    """The UID of its frame of reference, or empty. Only positions that share one can be compared."""
    position: np.ndarray
    orientation: np.ndarray
    """The directions of a row and of a column."""
    layout: tuple[float, ...]
    """Rows, columns, and their spacings."""
    step: float
    """The distance between slices that the header states, or 0."""
    rescale: tuple[float, float]
    """Slope and intercept."""


def read_header(path: Path) -> Any:
    """The header of an MR image, or None for any other file, such as a report, a viewer or the DICOMDIR."""
    with path.open("rb") as file:
        start = file.read(132)
    if not (has_preamble := start[128:] == b"DICM") and not start.startswith(_FIRST_GROUPS):
        return None
    pydicom = require("pydicom", "imaging")
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
        is_whole = "StudyInstanceUID" in header and "SeriesInstanceUID" in header
    except Exception:  # pydicom has no error of its own for damage.
        kind, is_whole = None, False
    if (kind in _MR_CLASSES and not is_whole) or (has_preamble and not kind):
        raise FedbenchError(f"{path} is a damaged DICOM file. Export it again.")
    return header if kind in _MR_CLASSES else None


def frames_of(path: Path, header: Any) -> list[Frame]:
    """The file's frames, without derived pictures that have no position, such as a protocol's page."""
    try:
        return [
            _frame(path, index, tags, header)
            for index, tags in _tags_by_frame(header)
            if "ImagePositionPatient" in tags or "ORIGINAL" in _image_type(tags)
        ]
    except (AttributeError, TypeError, ValueError) as error:
        raise FedbenchError(f"{path} lacks a slice's position or spacing. Export it with its geometry.") from error


def read_pixels(path: Path, frames: Sequence[Frame]) -> np.ndarray:
    """The pixels of some frames of one file, each with its own rescale slope and intercept applied."""
    try:
        if frames[0].index is None:
            pixels = itk().GetArrayFromImage(itk().ReadImage(str(path), imageIO="GDCMImageIO"))
        else:
            # SimpleITK would apply the first frame's scale to all.
            stored = _stored_frames(path, [frame.index for frame in frames])
            pixels = np.stack([one * f.rescale[0] + f.rescale[1] for one, f in zip(stored, frames, strict=True)])
        return pixels.reshape(len(frames), *map(int, frames[0].layout[:2]))
    except (AttributeError, RuntimeError, ValueError) as error:
        raise FedbenchError(f"{path} is damaged, or holds no grey image. Export it again.") from error


def _stored_frames(path: Path, indices: Sequence[int | None]) -> list[np.ndarray]:
    pydicom = require("pydicom", "imaging")
    dataset = pydicom.dcmread(path, force=True)
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise FedbenchError(f"{path} is compressed as {syntax.name}. To read it, run: pip install python-gdcm")
    return list(pydicom.pixels.iter_pixels(dataset, indices=indices))


def _tags_by_frame(header: Any) -> Iterator[tuple[int | None, Any]]:
    """Each frame's tags in one flat dataset, as a classic file has them."""
    if "PerFrameFunctionalGroupsSequence" not in header:
        yield None, header
        return

    def elements(groups: Any) -> dict:
        # Philips keeps a second position, half a voxel away, in a private group.
        public = (groups[tag] for tag in groups.keys() if not tag.is_private)  # noqa: SIM118
        return {one.tag: one for group in public if group.VR == "SQ" for item in group.value[:1] for one in item}

    shared = {one.tag: one for one in header}
    for groups in header.get("SharedFunctionalGroupsSequence") or ():
        shared |= elements(groups)
    for index, groups in enumerate(header.PerFrameFunctionalGroupsSequence):
        yield index, require("pydicom", "imaging").Dataset(shared | elements(groups))


def _frame(path: Path, index: int | None, tags: Any, header: Any) -> Frame:
    description = str(tags.get("SeriesDescription") or tags.get("ProtocolName") or "")
    is_trace = tags.get("DiffusionDirectionality") == "ISOTROPIC" or _private(tags, _PHILIPS_DIRECTION) == "I"
    series = (str(header.SeriesInstanceUID), str(tags.get("SeriesNumber", "")), description, _image_type(tags))
    row_spacing, column_spacing = tags.PixelSpacing
    return Frame(
        path,
        index,
        str(header.get("SOPInstanceUID")),
        Contrast(*series, _b_value(tags), is_trace, _is_fat_suppressed(tags, description)),
        str(tags.get("FrameOfReferenceUID") or ""),
        np.array(tags.ImagePositionPatient, float).reshape(3),
        np.array(tags.ImageOrientationPatient, float).reshape(2, 3),
        tuple(map(float, (tags.Rows, tags.Columns, row_spacing, column_spacing))),
        max(abs(float(tags.get(name) or 0)) for name in ("SpacingBetweenSlices", "SliceThickness")),
        (float(tags.get("RescaleSlope") or 1), float(tags.get("RescaleIntercept") or 0)),
    )


def _words(tags: Any, name: str) -> tuple[str, ...]:
    return tuple(str(word).upper() for word in np.atleast_1d(tags.get(name) or []))


def _image_type(tags: Any) -> tuple[str, ...]:
    return _words(tags, "FrameType") or _words(tags, "ImageType")


def _is_fat_suppressed(tags: Any, description: str) -> bool:
    names = f"{description} {tags.get('SequenceName', '')} {tags.get('PulseSequenceName', '')}".lower()
    return bool(
        any(map(_FAT_OPTIONS.fullmatch, _words(tags, "ScanOptions") + _words(tags, "ScanningSequence")))
        or "FAT" in str(tags.get("SpectrallySelectedSuppression"))
        or tags.get("InversionRecovery") == "YES"
        or _DIXON_TYPES.intersection(_image_type(tags))
        or _FAT_WORDS.search(_NO_FAT_WORDS.sub("", names))
    )


def _b_value(tags: Any) -> float | None:
    values = [tags.get("DiffusionBValue"), *(_private(tags, place) for place in _PRIVATE_B)]
    # GE's tag is a spare one, which sequences other than echo-planar ones may use for something else.
    if "EP" in (_words(tags, "ScanningSequence") or ("EP",)):
        values.append(_private(tags, _GE_B))
    # Canon writes `b=1500(0.445,0.000,0.895)` as a comment.
    values += re.findall(r"^b=(\d+)", str(tags.get("ImageComments")))
    for name in ("SequenceName", "SeriesDescription"):
        # A description that lists several values does not say which this slice has.
        if len(named := re.findall(r"(?<![a-z])b[ =_-]?(\d+(?:[_,-]\d+)*)", str(tags.get(name) or "").lower())) == 1:
            values += filter(str.isdecimal, named)
    for value in values:
        if re.fullmatch(r"\d+(\.\d*)?", str(value)):
            # GE adds a thousand million as a flag, and Siemens may write 995 or 1005 for 1000.
            return round(float(value) % 1e9, -1)
    return None


def _private(tags: Any, place: _Private) -> Any:
    """The first value of a private tag, or None. Archives and anonymizers often leave it as raw bytes."""
    creators = {
        _text(one.value).upper(): one.tag.element for one in tags[place.group << 16 | 0x10 : place.group << 16 | 0x100]
    }
    is_makers = not creators and str(tags.get("Manufacturer")).upper().startswith(place.maker)
    block = 0x10 if is_makers else creators.get(place.creator)
    if block is None or (found := tags.get((place.group, block << 8 | place.element))) is None or found.is_empty:
        return None
    if not isinstance(found.value, bytes):
        return np.atleast_1d(found.value)[0]
    return np.frombuffer(found.value, place.binary)[0] if place.binary else _text(found.value).split("\\")[0]


def _text(value: Any) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip(" \0")
