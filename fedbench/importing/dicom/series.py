"""The frames under a folder, gathered into studies and series, and a series as a volume."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path

import numpy as np

from fedbench.datasets.scans.named_files import visible_files
from fedbench.datasets.scans.volumes import MAX_VOXELS, Grid
from fedbench.importing.dicom.frames import Contrast, Frame, frames_of, read_header, read_pixels
from fedbench.utils.errors import FedbenchError

MAX_FILES = 500_000
_SAME_PLACE_MM = 0.05


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """The slices of one series at one b-value."""

    contrast: Contrast
    frames: Sequence[Frame]

    def __str__(self) -> str:
        b_value = "" if self.contrast.b_value is None else f", b={self.contrast.b_value:g}"
        return f"series {self.contrast.number} ({self.contrast.description!r}{b_value})"

    @property
    def normal(self) -> np.ndarray:
        return np.cross(*self.frames[0].orientation)

    @property
    def is_axial(self) -> bool:
        return len(self.frames) > 1 and abs(self.normal).argmax() == 2

    @property
    def repeats_a_place(self) -> bool:
        heights = np.sort([one.position @ self.normal for one in self.frames])
        return bool((np.diff(heights) < _SAME_PLACE_MM).any())

    def lies_within(self, other: "DicomSeries") -> bool:
        """Whether `other` has a slice of the same size in the place of each of these."""
        own, others = (np.array([one.position for one in series.frames]) for series in (self, other))
        nearest = np.linalg.norm(own[:, None] - others, axis=-1).min(axis=1)
        return self.frames[0].layout == other.frames[0].layout and nearest.max() < _SAME_PLACE_MM

    def read(self) -> tuple[np.ndarray, Grid]:
        """The voxels, with the slices in the order of their positions, and their grid."""
        frames, gap = self.ordered()
        first = frames[0]
        rows, columns, row_spacing, column_spacing = first.layout
        voxels = np.empty((len(frames), int(rows), int(columns)), np.float32)
        for path in dict.fromkeys(one.path for one in frames):
            places = [place for place, one in enumerate(frames) if one.path == path]
            voxels[places] = read_pixels(path, [frames[place] for place in places])
        direction = np.column_stack([*first.orientation, self.normal]).ravel().tolist()
        return voxels, Grid(
            voxels.shape, (column_spacing, row_spacing, gap), tuple(first.position.tolist()), tuple(direction)
        )

    def ordered(self) -> tuple[list[Frame], float]:
        """The slices by position, and the distance between them. A stack that is no even grid is refused."""
        frames = sorted(self.frames, key=lambda one: one.position @ self.normal)
        first, heights = frames[0], np.array([one.position @ self.normal for one in frames])
        if len(frames) < 2:
            raise FedbenchError(f"{self} has only one slice. Export the whole series.")
        if first.layout[0] * first.layout[1] * len(frames) > MAX_VOXELS:
            raise FedbenchError(f"{self} has more than {MAX_VOXELS:,} voxels, the limit.")
        if any(one.layout != first.layout or abs(one.orientation - first.orientation).max() > 0.01 for one in frames):
            raise FedbenchError(f"{self} has slices of different sizes or orientations. Export one stack alone.")
        if self.repeats_a_place:
            raise FedbenchError(
                f"{self} has several images in one place, such as echoes or directions. Export only the trace image."
            )
        gaps = np.diff(heights)
        # With every second slice missing, the gaps are even, and only the header tells.
        usual = first.step if 0 < first.step < gaps.min() / 1.9 else gaps.min()
        if gaps.max() > 1.2 * usual:
            after = int(gaps.argmax())
            raise FedbenchError(
                f"{self} has a missing slice: after {after + 1} of its slices, at {heights[after]:.1f} mm, comes a "
                f"gap of {gaps.max():.1f} mm, where they lie {usual:.1f} mm apart. Export the series again."
            )
        drift = frames[-1].position - first.position - (heights[-1] - heights[0]) * self.normal
        if np.linalg.norm(drift) > max(first.layout[2:]):
            raise FedbenchError(f"{self} has slices that are shifted against each other. Export it without a tilt.")
        return frames, float(gaps.mean())


@dataclass
class Exam:
    """The MR files of one study."""

    folder: Path
    stacks: dict[Contrast, dict[tuple, Frame]] = field(default_factory=dict)
    unplaced: dict[str, str] = field(default_factory=dict)
    """By series UID, a message about a file without geometry. It matters only if that series is needed."""
    faults: list[str] = field(default_factory=list)
    """Messages about what spoils the whole study."""

    @property
    def series(self) -> list[DicomSeries]:
        return [DicomSeries(contrast, list(frames.values())) for contrast, frames in self.stacks.items()]

    def add(self, frame: Frame) -> None:
        # A copy of a file counts once. Some anonymizers give every file the same UID.
        self.stacks.setdefault(frame.contrast, {})[frame.instance_uid, frame.index, *frame.position] = frame


def find_exams(folder: Path) -> dict[str, Exam]:
    """The studies under `folder`, each named after the folder that holds all its files."""
    by_uid, damaged = _read_files(folder)
    exams = list(by_uid.values())
    for path, message in damaged.items():
        if not (around := [exam for exam in exams if path.is_relative_to(exam.folder)]):
            exams += (around := [Exam(path.parent)])
        max(around, key=lambda exam: len(exam.folder.parts)).faults.append(message)
    named: dict[str, Exam] = {}
    names = ["_".join(exam.folder.relative_to(folder).parts) * (len(exams) > 1) for exam in exams]
    names = [name or folder.resolve().name for name in names]
    counts = Counter(names)
    for name, exam in zip(names, exams, strict=True):
        if counts[name] > 1:
            exam.faults.append(f"{exam.folder} holds several studies. Give each a folder with a name of its own.")
        named[name] = exam
    return named


def _read_files(folder: Path) -> tuple[dict[str, Exam], dict[Path, str]]:
    """The studies by their UIDs, and a message for each file that does not say to which it belongs."""
    paths = [path for path in visible_files(folder) if path.is_file()]
    if len(paths) > MAX_FILES:
        raise FedbenchError(f"{folder} has over {MAX_FILES:,} files, the limit. Give a part of it.")
    exams: dict[str, Exam] = {}
    damaged: dict[Path, str] = {}
    for path in paths:
        try:
            if (header := read_header(path)) is None:
                continue
        except FedbenchError as error:
            damaged[path] = str(error)
            continue
        exam = exams.setdefault(header.StudyInstanceUID, Exam(path.parent))
        exam.folder = Path(commonpath([exam.folder, path.parent]))
        try:
            for frame in frames_of(path, header):
                exam.add(frame)
        except FedbenchError as error:
            exam.unplaced[header.SeriesInstanceUID] = str(error)
    return exams, damaged
