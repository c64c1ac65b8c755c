"""Whole heads registered to the atlas, and random slices through them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from brainsieve.anatomy.locating import BRAIN_CENTRE_MNI, STANDARD_PLANE_AXES_MNI
from brainsieve.anatomy.network import INPUT_SIZE_PX
from brainsieve.demo.canvas import Canvas
from brainsieve.demo.heads import SEQUENCES, make_head
from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.volume import Array, Volume
from brainsieve.training.anatomy.atlas import Atlas
from brainsieve.training.cases import Case
from brainsieve.training.network.bank import FIRST_SYNTHETIC_SEED
from brainsieve.training.network.samples import SYNTHETIC

_MIN_MUTUAL_INFORMATION = 0.17  # registrations below it were often wrong
_PIXEL_MM = 1.5
# Per standard plane: the range of slice offsets from the brain's centre.
_SLICE_OFFSET_RANGES_MM = ((-60, 60), (-76, 76), (-66, 62))


@dataclass(frozen=True, eq=False)
class Head:
    """A registered head.

    `voxels`: float32, (slice, row, column), with tissue at 1.
    `mni_to_grid`: (4, 4), MNI mm to `grid_sample` coordinates from -1 to 1.
    """

    voxels: Tensor
    mni_to_grid: Tensor
    source: str
    sequence: str
    thick: bool


def register_case_heads(case: Case, register: Callable[[Volume], tuple[Array, float]]) -> Iterator[Head]:
    """Yield a head per sequence. Those on one grid share the registration of the most template-like one."""
    registration_by_grid: dict[bytes, tuple[Array, float]] = {}
    for volume in sorted(case.volumes(), key=lambda volume: SEQUENCES.index(volume.series.sequence)):
        assert volume.affine is not None
        grid = volume.affine.tobytes() + bytes(repr(volume.voxels.shape), "ascii")
        mni_to_ras, information = registration_by_grid[grid] = registration_by_grid.get(grid) or register(
            volume
        )
        if information >= _MIN_MUTUAL_INFORMATION:
            yield _build_head(volume, mni_to_ras, case.source)


def build_template_head(atlas: Atlas) -> Head:
    return _build_head(atlas.volume, np.eye(4), "template")


def generate_synthetic_heads(count: int) -> Iterator[Head]:
    """Yield `count` demo heads, whose canvas coordinates are mapped linearly to MNI."""
    kinds = list(product((None, "glioma", "meningioma"), SEQUENCES))
    for number in range(count):
        (tumor, sequence), seed = kinds[number % len(kinds)], FIRST_SYNTHETIC_SEED + number
        shape = ((24, 160, 160), (20, 96, 96), (60, 128, 128), (16, 64, 64), (40, 160, 160))[number % 5]
        volume, _ = make_head(seed, sequence=sequence, tumor=tumor, shape=shape)  # type: ignore[arg-type]
        canvas = Canvas(shape, np.random.default_rng(seed))
        mni = np.stack(np.broadcast_arrays(1.05 * canvas.x, 1.03 * canvas.y - 15, 1.12 * canvas.z + 3, 1), -1)
        indices = np.stack([*np.indices(shape), np.ones(shape)], -1)
        to_index = np.linalg.lstsq(mni.reshape(-1, 4)[::7], indices.reshape(-1, 4)[::7])[0].T
        yield _build_head(volume, canvas.affine @ to_index, SYNTHETIC)


def compute_sampling_probabilities(heads: Sequence[Head]) -> Array:
    """Return a probability per head. Large groups are down-weighted, and thin-slice heads up-weighted."""
    sizes = Counter((head.source, head.sequence) for head in heads)
    weights = np.array(
        [
            sizes[head.source, head.sequence] ** -0.5
            * (0.5 if head.source == SYNTHETIC else 1 if head.thick else 2)
            for head in heads
        ]
    )
    return weights / weights.sum()


def sample_slice(
    head: Head, rng: np.random.Generator, *, neck: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a random slice, its MNI coordinates in mm, and its in-volume mask: (1, 3 and 1, row, column).

    Most slices are near a standard plane, since inference reslices a volume in those for its second pass.
    """
    plane = rng.choice(3, p=(0.22, 0.22, 0.56) if head.thick else (0.31, 0.29, 0.4))
    axes, offset_range_mm = STANDARD_PLANE_AXES_MNI[plane], _SLICE_OFFSET_RANGES_MM[plane]
    if neck:
        axes, offset_range_mm = STANDARD_PLANE_AXES_MNI[2], (-125, -85)
    is_straight = rng.random() < 0.6
    spin = rng.uniform(-180, 180) if rng.random() < 0.05 else rng.normal(0, 6 if is_straight else 26)
    tilt = rng.normal(0, (9, 4) if is_straight else (20, 15))
    rotation = Rotation.from_euler("zxy", [spin, *tilt], degrees=True).as_matrix()
    right, down, normal = rotation.T @ axes[::-1]
    width = rng.uniform(135, 190) if rng.random() < 0.06 else rng.uniform(190, 245 if is_straight else 310)
    aspect = np.exp(rng.normal(0, 0.03 if is_straight else 0.06))
    centre = (
        BRAIN_CENTRE_MNI + normal * rng.uniform(*offset_range_mm) + rng.normal(0, 5 if is_straight else 10, 3)
    )
    if abs(normal[2]) < 0.7:
        centre[2] -= rng.uniform(0, 0.45) * max(0, width - 170)  # the rest of a wide field of view is neck
    steps = torch.from_numpy(np.stack([right * aspect * rng.choice([-1, 1]), down / aspect]) * width / 2)
    axis = (torch.arange(INPUT_SIZE_PX) * 2 + 1) / INPUT_SIZE_PX - 1
    points_mni = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1) @ steps.float()
    points_mni += torch.from_numpy(centre).float()
    grid = points_mni @ head.mni_to_grid[:3, :3].T + head.mni_to_grid[:3, 3]
    image = F.grid_sample(head.voxels[None, None], grid[None, None], align_corners=False)[0, :, 0]
    in_volume = grid.abs().amax(-1) < 1
    if rng.random() < 0.2:  # truncate the field of view along one volume axis
        in_volume &= grid[..., rng.choice([2, 2, 2, 1, 0])] * rng.choice([-1, 1]) < rng.uniform(0, 0.8)
    return image * in_volume, points_mni.permute(2, 0, 1), in_volume[None]


def build_mni_to_grid(mni_to_voxel: Array, shape: Sequence[int]) -> Tensor:
    """Convert `mni_to_voxel`, (4, 4), for an array of `shape` to an affine to `grid_sample` coordinates."""
    scaled = np.eye(4)
    scaled[:3, :3], scaled[:3, 3] = np.diag(2 / np.array(shape)), 1 / np.array(shape) - 1
    return torch.from_numpy((scaled @ mni_to_voxel)[[2, 1, 0, 3]]).float()


def _build_head(volume: Volume, mni_to_ras: Array, source: str) -> Head:
    crop = HeadCrop.from_volume(volume.upright())
    upright, spacing = crop.volume, crop.volume.spacing
    assert upright.affine is not None and spacing is not None
    shape = upright.voxels.shape
    size = np.rint(np.minimum(spacing[1:] / _PIXEL_MM, 1) * shape[1:]).astype(int)[::-1]
    planes = [
        cv2.resize(plane.astype(np.float32), size, interpolation=cv2.INTER_AREA) for plane in upright.voxels
    ]
    voxels = ((np.stack(planes) - crop.black) / (crop.grey - crop.black)).clip(0, 3.2)
    grid = build_mni_to_grid(np.linalg.inv(upright.affine) @ mni_to_ras, shape)
    return Head(torch.from_numpy(voxels), grid, source, volume.series.sequence, spacing[0] > 3.5)
