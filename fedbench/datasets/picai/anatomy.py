"""A procedural prostate, and three scanners to image it with. Nothing here comes from a patient.

Points are in mm from the middle of the scan: x to the patient's left, y to the back, z to the head. A tissue is its
brightness on (T2W, ADC, HBV), with ADC in 10^-6 mm²/s.
"""

from dataclasses import dataclass

import numpy as np

from fedbench.datasets.scans.volumes import Grid

FIELD_OF_VIEW_MM = 80.0

PELVIS = (260, 1150, 35)
FAT = (620, 600, 15)
MUSCLE = (130, 1100, 25)
URINE = (900, 2700, 20)
RECTUM = (110, 500, 20)
CAPSULE = (250, 1000, 35)
PERIPHERAL_ZONE = (600, 1650, 60)
TRANSITION_ZONE = (430, 1380, 70)
LESION = (230, 780, 135)
# Each mimic matches a lesion on one or two channels, so that only the three together tell them apart.
MIMICS = (
    (230, 780, 55),  # a fibrous nodule
    (230, 1450, 65),  # a scar
    (560, 1600, 135),  # T2 shine-through
    (520, 800, 135),  # blood after a biopsy
    (230, 1400, 130),  # inflammation
)
TEXTURE = (0.13, 0.07, 0.10)


@dataclass(frozen=True)
class Scanner:
    pixel: float
    """The T2W's pixel, as a multiple of the preprocessed one."""
    diffusion_pixel: float
    slice_mm: float
    gain: tuple[float, float, float]
    gamma: tuple[float, float, float]
    """Contrast, which z-scoring does not undo."""
    noise: tuple[float, float, float]
    bias: float
    conspicuity: float = 1.0
    """The share of a lesion's or a mimic's contrast that the scan shows."""
    outline: float = 1.0
    """How wide the centre draws a lesion, as a multiple of its true radius."""


SCANNERS = {
    "RUMC": Scanner(1.0, 1.6, 3.6, (1.0, 1.0, 1.0), (1.0, 1.0, 1.0), (25, 70, 8), 0.15),
    "ZGT": Scanner(0.85, 1.8, 3.0, (0.7, 1.05, 2.5), (0.85, 0.95, 0.85), (32, 95, 10), 0.25),
    "PCNN": Scanner(0.9, 1.4, 3.3, (1.8, 0.95, 6.0), (1.15, 1.05, 1.1), (36, 85, 11), 0.20),
}


@dataclass(frozen=True, eq=False)
class Blob:
    """An ellipsoid of one tissue."""

    centre: np.ndarray
    radii: np.ndarray
    tissue: np.ndarray
    opacity: float = 1.0

    def distance(self, axes: list[np.ndarray]) -> np.ndarray:
        """Return the distance from the centre on the (z, y, x) lattice of the x, y and z `axes`: below 1 inside."""
        x, y, z = (
            (((axis - middle) / radius) ** 2).astype(np.float32)
            for axis, middle, radius in zip(axes, self.centre, self.radii, strict=True)
        )
        return np.sqrt(z[:, None, None] + y[:, None] + x)


def draw_anatomy(
    random: np.random.Generator, positive: bool, conspicuity: float = 1.0
) -> tuple[list[Blob], list[Blob]]:
    """The benign structures in the order in which they are painted, and the lesions."""

    def blob(centre: object, radii: object, tissue: tuple[int, int, int], opacity: float = 1.0) -> Blob:
        return Blob(np.asarray(centre), np.asarray(radii), np.multiply(tissue, random.normal(1, 0.07, 3)), opacity)

    middle = random.normal(0, (2.0, 2.0, 1.5))
    gland = np.multiply((24, 19, 18), random.uniform(0.9, 1.15) * random.uniform(0.95, 1.05, 3))
    benign = [
        blob(middle, (gland[0] + 9, gland[1] + 14, 200), FAT),
        *(blob(middle + np.array([side * (gland[0] + 15), 0, 0]), (8, 30, 200), MUSCLE) for side in (-1, 1)),
        blob(middle + np.array([0, -gland[1] - 8, gland[2] + 4]), (22, 15, 14), URINE),
        blob(middle + np.array([0, gland[1] + 11, 0]), (random.uniform(9, 14), 9, 200), RECTUM),
        blob(middle, gland + 1.5, CAPSULE),
        blob(middle, gland, PERIPHERAL_ZONE),
        blob(middle - gland * (0, 0.25, 0), gland * random.uniform(0.55, 0.72), TRANSITION_ZONE),
    ]

    def spot(tissue: tuple[int, int, int], others: list[Blob]) -> list[Blob]:
        """A spot in the gland that is clear of `others`, or none if there seems to be no room."""
        radii = random.uniform(5, 8) * random.uniform(0.85, 1.15, 3)
        for _ in range(20):
            towards = random.normal(size=3)
            centre = middle + towards / np.linalg.norm(towards) * random.uniform(0.4, 1) * (gland - 0.8 * radii)
            if all(np.linalg.norm((centre - other.centre) / (radii + other.radii)) > 1.15 for other in others):
                return [blob(centre, radii, tissue, conspicuity * random.uniform(0.65, 1))]
        return []

    lesions: list[Blob] = []
    mimics: list[Blob] = []
    for _ in range(1 + (random.random() < 0.15) if positive else 0):
        lesions += spot(LESION, lesions)
    # Lesions take the place of mimics, so that the number of spots does not give a case away.
    for _ in range(random.integers(3, 6) - len(lesions)):
        mimics += spot(MIMICS[random.integers(len(MIMICS))], lesions + mimics)
    return benign + mimics, lesions


def scan_study(
    random: np.random.Generator, scanner: Scanner, positive: bool, pixel_mm: float
) -> tuple[list[tuple[np.ndarray, Grid]], np.ndarray]:
    """T2W, ADC and HBV on their own oblique grids, and the mask, with ISUP grades, on the T2W's."""
    from scipy.ndimage import gaussian_filter

    benign, lesions = draw_anatomy(random, positive, scanner.conspicuity)
    tilt = random.uniform(0, 0.35)
    direction = np.array([[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)], [0, -np.sin(tilt), np.cos(tilt)]])
    table_position = random.uniform(-40, 40, 3)
    slices = round(random.uniform(48, 57) / scanner.slice_mm)

    def lattice(pixel: float, offset: np.ndarray) -> tuple[list[np.ndarray], Grid]:
        spacing = (pixel * pixel_mm, pixel * pixel_mm, scanner.slice_mm)
        across = round(1.12 * FIELD_OF_VIEW_MM / spacing[0])
        sizes = (across, across, slices)
        axes = [
            (np.arange(n) - (n - 1) / 2) * step + shift for n, step, shift in zip(sizes, spacing, offset, strict=True)
        ]
        origin = table_position + direction @ [axis[0] for axis in axes]
        return axes, Grid(sizes[::-1], spacing, tuple(origin.tolist()), tuple(direction.ravel().tolist()))

    t2w = lattice(scanner.pixel, np.zeros(3))
    diffusion = lattice(scanner.diffusion_pixel, random.uniform(-3, 3, 3) * (1, 1, 0))
    scans = []
    for channel, (axes, grid) in enumerate([t2w, diffusion, diffusion]):
        signal = np.full(grid.shape, PELVIS[channel], np.float32)
        for part in (*benign, *lesions):
            # The edge fades over about 2 mm.
            cover = np.clip((1 - part.distance(axes)) * float(part.radii.min() / 2) + 0.5, 0, 1)
            signal += cover * part.opacity * (float(part.tissue[channel]) - signal)
        grain, real, imaginary = random.standard_normal((3, *grid.shape), np.float32)
        grain = gaussian_filter(grain, 1.8 / np.array(grid.spacing[::-1]))
        signal = signal * np.exp(TEXTURE[channel] * grain / grain.std())
        signal = TRANSITION_ZONE[channel] * (signal / TRANSITION_ZONE[channel]) ** scanner.gamma[channel]
        # ADC is a ratio of two scans, in which the coil's bias cancels.
        slope_x, slope_y = random.normal(0, scanner.bias * (channel != 1), 2) / (FIELD_OF_VIEW_MM / 2)
        signal = signal * np.exp(slope_x * axes[0] + slope_y * axes[1][:, None])
        magnitude = np.hypot(signal + scanner.noise[channel] * real, scanner.noise[channel] * imaginary)
        scans.append((np.rint(magnitude * scanner.gain[channel]).astype(np.uint16), grid))

    mask = np.zeros(t2w[1].shape, np.uint8)
    for lesion in lesions:
        mask[lesion.distance(t2w[0]) <= scanner.outline] = random.integers(2, 6)
    return scans, mask
