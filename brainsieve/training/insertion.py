"""Inserts a real lesion into a whole head, in 3D, at a site typical of its kind.

Public whole-head data has no meningioma, pituitary tumour, schwannoma or metastasis, and no small lesions.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from brainsieve.anatomy import regions
from brainsieve.anatomy.locating import BRAIN_CENTRE_MNI
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL, HeadCrop
from brainsieve.imaging.volume import Array, Mask, Volume, transform_points
from brainsieve.ingest import Study
from brainsieve.pipeline.preprocessing import preprocess_series

Kind = Literal["meningioma", "pituitary", "schwannoma", "metastasis"]

# The tumour types whose post-contrast lesions are used to simulate each kind.
DONOR_TYPES: dict[Kind, tuple[str, ...]] = {
    "meningioma": ("meningioma",),
    "pituitary": ("pituitary",),
    "schwannoma": ("meningioma", "pituitary"),
    "metastasis": ("glioma", "meningioma"),
}
_SELLA_FLOOR_MNI, _AUDITORY_CANAL_MNI = (0, 3, -38), (30, -28, -43)  # in MNI millimetres
# Control points (x, y, z, radius) in MNI millimetres: the superior sagittal, straight and transverse sinuses.
_SINUS_COURSES = (
    (
        (0, 62, 34, 1.5),
        (0, 30, 64, 3),
        (0, -10, 78, 4),
        (0, -55, 75, 4.5),
        (0, -88, 46, 4.5),
        (0, -100, 12, 5),
        (0, -95, -18, 7),
    ),
    ((0, -45, 6, 2.5), (0, -70, -4, 2.5), (0, -93, -18, 4)),
    (
        (2, -95, -18, 6),
        (30, -91, -24, 4.5),
        (51, -70, -27, 4.5),
        (58, -46, -32, 4.5),
        (47, -42, -54, 4),
        (35, -35, -62, 4),
    ),
)
_MIN_SCALP_FRACTION = 0.1  # of tissue outside the brain; a skull-stripped head has less


@dataclass(frozen=True, eq=False)
class Donor:
    """A lesion in a cropped slice: uint8 `image` and bool `mask`, both (row, column)."""

    image: Array
    mask: Mask

    @property
    def enhances(self) -> bool:
        return bool(self.mask.sum() > 150 and self.image[self.mask].mean() > 1.3 * TISSUE_GREY_LEVEL)


@dataclass(frozen=True, eq=False)
class Host:
    """A whole head. `to_atlas` maps the indices of its crop's volume to MNI millimetres."""

    crop: HeadCrop
    to_atlas: Array

    @cached_property
    def white_matter(self) -> float:
        """The approximate T1 intensity of white matter, to which a lesion's intensity is scaled."""
        points_voxel = transform_points(regions.sample_brain_points()[0], np.linalg.inv(self.to_atlas))
        return float(np.percentile(map_coordinates(self.crop.volume.voxels, points_voxel.T, order=0), 70))

    @classmethod
    def from_volume(cls, volume: Volume) -> Host | None:
        """Register `volume` to the atlas. Return None if the brain cannot be located."""
        for screened in preprocess_series(Study.of([volume]), brain_only=True):
            upright, pose = screened.crop.volume, screened.space.pose
            if pose is not None and upright.affine is not None and upright.doubt is None:
                return cls(screened.crop, pose.to_atlas @ upright.affine)
        return None

    @cached_property
    def has_scalp(self) -> bool:
        crop = self.crop
        tissue = np.argwhere(crop.volume.voxels[:, ::8, ::8] > (crop.black + crop.grey) / 2) * (1, 8, 8)
        return bool(
            1 - regions.is_near_brain(transform_points(tissue, self.to_atlas)).mean() > _MIN_SCALP_FRACTION
        )

    @property
    def kinds(self) -> list[Kind]:
        """The lesion kinds that fit: a stripped brain has no meninges, sella or cisterns."""
        return list(DONOR_TYPES) if self.has_scalp else ["metastasis"]

    def enhance_venous_sinuses(self, rng: np.random.Generator) -> Host:
        """The head with hyperintense dural sinuses, as after contrast or with inflow on gradient echo."""
        volume, black = self.crop.volume, self.crop.black
        assert volume.spacing is not None
        shares, shape = np.zeros(volume.voxels.shape, np.float32), volume.voxels.shape
        scale, offset_mm = rng.uniform(1, 1.05), rng.normal(0, 1.5, 3)
        for course in _SINUS_COURSES:
            for side in (1, -1) if any(x for x, *_ in course) else (1,):
                points = make_interp_spline(np.linspace(0, 1, len(course)), course, 2)(np.linspace(0, 1, 160))
                points_mni = (
                    BRAIN_CENTRE_MNI + scale * (points[:, :3] * (side, 1, 1) - BRAIN_CENTRE_MNI) + offset_mm
                )
                centres = transform_points(points_mni, np.linalg.inv(self.to_atlas))
                for centre, radius_mm in zip(centres, points[:, 3] * rng.uniform(0.6, 1.35), strict=True):
                    low = np.floor(centre - radius_mm / volume.spacing - 1).astype(int).clip(0, shape)
                    high = np.ceil(centre + radius_mm / volume.spacing + 2).astype(int).clip(low, shape)
                    offsets = np.moveaxis(np.indices(high - low), 0, -1) + low - centre
                    inside = (radius_mm - np.linalg.norm(offsets * volume.spacing, axis=-1)) / 2 + 0.5
                    box = shares[*map(slice, low, high, strict=True)]
                    np.maximum(box, inside.clip(0, 1), out=box)
        signal = black + (self.white_matter - black) * rng.uniform(1.2, 2.3) * rng.normal(1, 0.06, shape)
        voxels = (volume.voxels + shares * (signal - volume.voxels)).astype(np.float32)
        return replace(self, crop=replace(self.crop, volume=replace(volume, voxels=voxels)))

    def insert(
        self, donor: Donor, kind: Kind, diameter_mm: float, rng: np.random.Generator
    ) -> tuple[Volume, Array]:
        """Return the upright volume with the lesion, and its float32 occupancy (0-1) of each voxel."""
        volume, radius = self.crop.volume, diameter_mm / 2
        assert volume.affine is not None and volume.spacing is not None
        centre = np.linalg.solve(self.to_atlas, [*_sample_centre_mni(kind, radius, rng), 1])[:3]
        extent_voxels, shape = 1.8 * radius / volume.spacing + 1, volume.voxels.shape
        low = np.floor(centre - extent_voxels).astype(int).clip(0, shape)
        size = np.ceil(centre + extent_voxels).astype(int).clip(low, shape) - low
        # Samples per voxel along each axis, which simulates partial volume in thick slices.
        supersampling = np.ceil(volume.spacing).astype(int)
        offsets = (
            (np.indices(size * supersampling).reshape(3, -1).T + 0.5) / supersampling - 0.5 + low - centre
        )
        rotation = Rotation.random(rng=rng).as_matrix()
        inside, intensity = _sample_lesion(donor, offsets @ volume.affine[:3, :3].T @ rotation / radius)
        box_occupancy, signal = (
            values.reshape(np.column_stack([size, supersampling]).ravel().tolist()).mean(axis=(1, 3, 5))
            for values in (inside, inside * intensity)
        )
        box, black = tuple(map(slice, low, low + size, strict=True)), self.crop.black
        voxels, occupancy = volume.voxels.astype(np.float32), np.zeros(shape, np.float32)
        voxels[box] = (
            (1 - box_occupancy) * voxels[box] + box_occupancy * black + signal * (self.white_matter - black)
        )
        occupancy[box] = box_occupancy
        return replace(volume, voxels=voxels), occupancy


def _sample_lesion(donor: Donor, points: Array) -> tuple[Array, Array]:
    """Return the occupancy and the intensity (tissue is 1) at `points`, shape (count, 3), in lesion radii.

    The donor slice is the equatorial section, and is scaled down towards the poles as in a sphere.
    """
    pixels = np.argwhere(donor.mask)
    width = np.sqrt(np.maximum(1 - points[:, :1] ** 2, 1e-6))
    source_pixels = (pixels.mean(axis=0) + points[:, 1:] / width * np.sqrt(len(pixels) / np.pi)).T
    inside, intensity = (
        map_coordinates(plane, source_pixels, np.float32, order=1) for plane in (donor.mask, donor.image)
    )
    return inside * (np.abs(points[:, 0]) < 1), intensity / TISSUE_GREY_LEVEL


def _sample_centre_mni(kind: Kind, radius: float, rng: np.random.Generator) -> Array:
    """Sample the centre in MNI mm, shape (3,), of a lesion of `kind` and `radius` mm."""
    side = np.array([rng.choice([-1, 1]), 1, 1])
    if kind == "pituitary":
        return np.add(_SELLA_FLOOR_MNI, (0, 0, radius)) + rng.normal(0, 1, 3)
    if kind == "schwannoma":
        return side * (np.subtract(_AUDITORY_CANAL_MNI, (0.8 * radius, 0, 0)) + rng.normal(0, 1.5, 3))
    if kind == "meningioma" and rng.random() < 0.25:  # on the falx
        return side * (0.7 * radius, rng.uniform(-60, 35), rng.uniform(38, 52))
    direction = rng.normal(size=3)
    if kind == "meningioma":
        direction[2] = abs(direction[2]) - 0.3
    ray = BRAIN_CENTRE_MNI + np.arange(110)[:, None] * direction / np.linalg.norm(direction)
    depth = 0.75 * radius - 1 if kind == "meningioma" else radius + rng.uniform(5, 20)
    return ray[max(0, int(np.flatnonzero(regions.is_in_brain(ray)).max()) - round(depth))]
