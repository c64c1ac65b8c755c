"""Network input: the head centred in a square crop, with brain tissue at a fixed grey level.

Training and scanning both use it. It normalises field of view, pixel size, bit depth and intensity scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from brainsieve.imaging.intensities import repair_intensities
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, Mask, Volume

TISSUE_GREY_LEVEL = 80  # uint8 level of median tissue; lesions three times as bright are not clipped
SLICE_STEP_MM = 4.2
_AIR_THRESHOLD_FRACTION = 0.4  # of the intensity range from background to tissue
_CROP_MARGIN_FACTOR = 1.06
_COARSE_GRID_SIZE = 64


@dataclass(frozen=True, eq=False)
class HeadCrop:
    """The bounding square of the head in an upright volume. Pairs are (row, column), in source pixels.

    `volume`: the source after `repair_intensities`. `repairs` has a note for each repair.
    `centre`, `side`: float, shape (2,). The square's centre and side length.
    `black`, `grey`: the intensities of background and of median tissue in `volume`.
    `tissue`: float, shape (slice,). The fraction of each slice that the head fills.
    `signal`: bool, shape (slice, row, column), subsampled every `step` pixels. True where not blank.
    `outline`: int, shape (count, 2). Pixels of the head.
    `turn`: the square's rotation from its row axis towards its column axis, in radians.
    `slice_limits`: the lowest and highest slice index that may be analysed.
    """

    volume: Volume
    centre: Array
    side: Array
    black: float
    grey: float
    tissue: Array
    signal: Mask
    step: Array
    repairs: list[str]
    outline: Array
    turn: float = 0.0
    slice_limits: tuple[float, float] = (0, np.inf)

    @classmethod
    def from_volume(cls, volume: Volume) -> HeadCrop:
        """Repair the intensities of an upright `volume`, and find the head's bounding square."""
        volume, repairs = repair_intensities(volume)
        shape = np.array(volume.voxels.shape[1:])
        step = np.maximum(shape // _COARSE_GRID_SIZE, 1)
        coarse = volume.voxels[:, step[0] // 2 :: step[0], step[1] // 2 :: step[1]].astype(np.float32)
        sample = coarse[:: max(1, len(coarse) // 24)]
        black = float(np.percentile(sample, 2))
        grey = _compute_median_above(sample, max(float(sample.mean()), black))
        grey = _compute_median_above(sample, black + _AIR_THRESHOLD_FRACTION * (grey - black))
        head_mask = coarse > black + _AIR_THRESHOLD_FRACTION * (grey - black)
        head_pixels = _find_head_pixels(head_mask) * step + step // 2
        centre, side = _fit_bounding_square(head_pixels, step, _get_pixel_spacing(volume), 0)
        return cls(
            volume=volume,
            centre=centre,
            side=side,
            black=black,
            grey=grey,
            tissue=head_mask.mean(axis=(1, 2)),
            signal=coarse > black + 0.04 * (grey - black),
            step=step,
            repairs=repairs,
            outline=head_pixels,
        )

    def rotate_in_plane(self, angle_radians: float) -> HeadCrop:
        centre, side = _fit_bounding_square(
            self.outline, self.step, _get_pixel_spacing(self.volume), angle_radians
        )
        return replace(self, centre=centre, side=side, turn=angle_radians)

    def find_tissue_slices(self, min_fraction: float = 0.02) -> Array:
        """Return the indices of slices with at least `min_fraction` of the largest tissue area."""
        return np.flatnonzero(self.tissue >= min_fraction * self.tissue.max())

    def select_slices(self) -> Array:
        """Return the indices of the slices to analyse: those with tissue, about `SLICE_STEP_MM` apart."""
        occupied = self.find_tissue_slices()
        spacing = self.volume.spacing
        step = 1 if spacing is None else max(1, int(SLICE_STEP_MM / spacing[0]))
        indices = np.arange(occupied[0], occupied[-1] + 1, step)
        return indices[indices == indices.clip(*self.slice_limits)]

    def images(self, slices: Sequence[int] | Array, size: int) -> Array:
        """Return the normalised crops of `slices`: uint8, shape (len(slices), size, size)."""
        gain = TISSUE_GREY_LEVEL / (self.grey - self.black)
        squares = np.empty((len(slices), size, size), np.uint8)
        for square, index in zip(squares, slices, strict=True):
            plane = np.subtract(self.volume.voxels[index], self.black, dtype=np.float32)
            square[:] = (self.resample_slice(plane, size) * gain + 0.5).clip(0, 255)
        return squares

    def sample_volume(self, size: int) -> ScoreMap:
        """Return the `images` of `select_slices`, with their affine to the volume's voxel indices."""
        slices = self.select_slices()
        return ScoreMap(self.images(slices, size), self.to_voxels(size, slices))

    def resample_slice(self, plane: Array, size: int) -> Array:
        """Resample a float32 `plane`, shaped (row, column) like the source, to the (size, size) crop."""
        shape = np.array(plane.shape)
        # Bilinear sampling aliases at large downsampling factors, so average by area first.
        downsample_factor = np.maximum(self.side / size + 0.4, 1).astype(int)
        if downsample_factor.max() > 1:
            plane = cv2.resize(
                plane, np.maximum(shape // downsample_factor, 1)[::-1], interpolation=cv2.INTER_AREA
            )
        steps, offset = self._compute_crop_to_pixel(size)
        resize_ratio = np.array(plane.shape) / shape
        matrix = np.column_stack(
            [(steps * resize_ratio[:, None])[:, ::-1], (offset + 0.5) * resize_ratio - 0.5]
        )[::-1].copy()
        return cv2.warpAffine(plane, matrix, (size, size), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)

    def to_voxels(self, size: int, slices: Array | None = None) -> Array:
        """Return the (4, 4) affine from crop indices (image, row, column) to the volume's voxel indices.

        `slices`: the evenly spaced slice indices that were cropped. None means all slices.
        """
        steps, offset = self._compute_crop_to_pixel(size)
        first, step = (0, 1) if slices is None else (slices[0], np.diff(slices[:2]).sum() or 1)
        affine = np.diag([step, 1, 1, 1.0])
        affine[1:3, 1:3], affine[:3, 3] = steps, (first, *offset)
        return affine

    def _compute_crop_to_pixel(self, size: int) -> tuple[Array, Array]:
        steps = self.side[:, None] / size * _build_rotation_matrix(self.turn)
        return steps, self.centre - steps.sum(axis=1) * (size - 1) / 2


def _compute_median_above(values: Array, threshold: float) -> float:
    above = values[values > threshold]
    return float(np.median(above)) if above.size else threshold + 1


def _get_pixel_spacing(volume: Volume) -> Array:
    return np.ones(2) if volume.spacing is None else volume.spacing[1:]


def _build_rotation_matrix(angle_radians: float) -> Array:
    return np.array(
        [[np.cos(angle_radians), -np.sin(angle_radians)], [np.sin(angle_radians), np.cos(angle_radians)]]
    )


def _fit_bounding_square(
    head_pixels: Array, step: Array, pixel_spacing: Array, angle_radians: float
) -> tuple[Array, Array]:
    """Return the square's centre and side length, each (row, column) in source pixels."""
    rotated_mm = head_pixels * pixel_spacing @ _build_rotation_matrix(angle_radians)
    low, high = rotated_mm.min(axis=0), rotated_mm.max(axis=0)
    return _build_rotation_matrix(angle_radians) @ (low + high) / 2 / pixel_spacing, _CROP_MARGIN_FACTOR * (
        high - low + step * pixel_spacing
    ).max() / pixel_spacing


def _find_head_pixels(head_mask: Array) -> Array:
    """Return the head's (row, column) pixels, shape (count, 2), without shoulders, captions or noise."""
    slice_counts = head_mask.sum(axis=0)
    projection = (slice_counts > 0.15 * slice_counts.max()).astype(np.uint8)
    projection = cv2.morphologyEx(projection, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    count, labels, stats, _ = cv2.connectedComponentsWithStats(projection)
    if count < 2:
        return np.argwhere(labels == 0)
    areas = stats[:, cv2.CC_STAT_AREA]
    return np.argwhere((labels > 0) & (areas >= 0.12 * areas[1:].max())[labels])
