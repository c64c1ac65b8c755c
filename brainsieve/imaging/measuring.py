"""Areas, volumes and noise: the measurements that every method reports.

Masks are upright and indexed (slice, row, column); an affine maps those indices to RAS millimetres.
"""

import math
from typing import TypedDict

import cv2
import numpy as np

from brainsieve.imaging.volume import Array, Mask
from brainsieve.schema.findings import EDEMA, ENHANCING, NONENHANCING_CORE


def denoise(image: Array) -> Array:
    """Apply an edge-preserving bilateral filter to a uint8 `image` of shape (row, column)."""
    return cv2.bilateralFilter(np.ascontiguousarray(image), d=5, sigmaColor=25, sigmaSpace=2)


def measure_noise(image: Array) -> tuple[float | None, float]:
    """Return the PSNR in dB and the MSE of a uint8 `image` against `denoise(image)`.

    The PSNR is None if the MSE is 0.
    """
    mse = float(np.square(image.astype(np.float64) - denoise(image)).mean())
    return (10 * math.log10(255**2 / mse) if mse else None), mse


class Areas(TypedDict):
    tumor_area_px: int
    image_area_px: int
    tumor_area_mm2: float | None


class PartVolumes(TypedDict):
    core_volume_ml: float | None
    enhancing_volume_ml: float | None
    edema_volume_ml: float | None


def measure_areas(mask: Mask, key_slice: int, affine: Array | None) -> Areas:
    """Return the area fields of a `Finding`, measured on `mask[key_slice]`."""
    area = int(np.count_nonzero(mask[key_slice]))
    pixel_mm2 = None if affine is None else float(np.linalg.norm(np.cross(affine[:3, 1], affine[:3, 2])))
    return {
        "tumor_area_px": area,
        "image_area_px": mask[key_slice].size,
        "tumor_area_mm2": None if pixel_mm2 is None else area * pixel_mm2,
    }


def measure_part_volumes(parts: Array | None, affine: Array | None) -> PartVolumes:
    """Return the subregion volume fields of a `Finding`. `parts`: integer labels, (slice, row, column)."""
    if parts is None:
        return PartVolumes(core_volume_ml=None, enhancing_volume_ml=None, edema_volume_ml=None)
    counts = np.bincount(parts[parts > 0], minlength=ENHANCING + 1).tolist()
    voxel_counts = counts[NONENHANCING_CORE] + counts[ENHANCING], counts[ENHANCING], counts[EDEMA]
    core, enhancing, edema = (compute_volume_ml(count, parts.shape, affine) for count in voxel_counts)
    return PartVolumes(core_volume_ml=core, enhancing_volume_ml=enhancing, edema_volume_ml=edema)


def compute_volume_ml(voxel_count: int, shape: tuple[int, ...], affine: Array | None) -> float | None:
    """Return the volume of `voxel_count` voxels in ml. None without `affine`, or for a single slice."""
    return None if affine is None or shape[0] == 1 else convert_voxels_to_ml(voxel_count, affine)


def convert_voxels_to_ml(voxel_count: int, affine: Array) -> float:
    """Return the volume of `voxel_count` voxels of a grid whose (4, 4) `affine` maps indices to mm."""
    return voxel_count * abs(float(np.linalg.det(affine[:3, :3]))) / 1000
