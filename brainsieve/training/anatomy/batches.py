"""Samples augmented batches: head slices with MNI coordinates, then 2D images of each kind without."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.anatomy.network import IMAGE_KINDS, INPUT_SIZE_PX, OUTPUT_SIZE_CELLS, SEQUENCES
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.training.anatomy import heads
from brainsieve.training.anatomy.atlas import Atlas
from brainsieve.training.anatomy.pictures import Pool
from brainsieve.training.network import augmentation
from brainsieve.training.network.tensor_ops import (
    apply_where,
    build_grid,
    draw_bernoulli,
    draw_optional,
    draw_smooth_noise,
    draw_uniform,
)

HEAD_SLICES_PER_BATCH = 34
_POOL_IMAGES_PER_BATCH = 9
_MAX_NECK_Z_MM = -88
_BRAIN_MARGIN_MM = 12  # coordinates are supervised up to this far outside the brain


@dataclass(frozen=True, eq=False)
class Batch:
    """One training batch. The last three fields cover only the first `HEAD_SLICES_PER_BATCH` images.

    `images`: float32 0-255, (image, 1, row, column).
    `kinds`, `sequences`: class indices, (image,). -1 where unknown.
    `points_mni`: (image, 3, cell row, cell column). MNI (|x|, y, z) in mm.
    `near_brain`, `brain`: (image, 1, cell row, cell column). Fractions of each cell.
    """

    images: Tensor
    kinds: Tensor
    sequences: Tensor
    points_mni: Tensor
    near_brain: Tensor
    brain: Tensor


class Batches:
    def __init__(self, whole_heads: Sequence[heads.Head], pools: Sequence[Pool], atlas: Atlas) -> None:
        self._heads, self._probabilities, self._pools = (
            whole_heads,
            heads.compute_sampling_probabilities(whole_heads),
            pools,
        )
        self._outside = torch.from_numpy(atlas.outside_mm)[None, None]
        self._mni_to_grid = heads.build_mni_to_grid(np.linalg.inv(atlas.affine), atlas.outside_mm.shape)

    def draw(self, rng: np.random.Generator) -> Batch:
        sampled_heads = [
            self._heads[index]
            for index in rng.choice(len(self._heads), HEAD_SLICES_PER_BATCH, p=self._probabilities).tolist()
        ]
        head_slices = (
            heads.sample_slice(head, rng, neck=position < 2) for position, head in enumerate(sampled_heads)
        )
        image, points_mni, in_volume = map(torch.stack, zip(*head_slices, strict=True))
        points = points_mni.permute(0, 2, 3, 1) @ self._mni_to_grid[:3, :3].T + self._mni_to_grid[:3, 3]
        outside_mm = F.grid_sample(self._outside, points[None], padding_mode="border", align_corners=False)
        outside_mm = outside_mm[0, 0, :, None] + 99 * ~in_volume
        sequences = torch.tensor([_get_sequence_index(head.sequence) for head in sampled_heads])
        image, changed, fat = _simulate_protocols(image, outside_mm, sequences)

        def average_cells(plane: Tensor) -> Tensor:
            return F.avg_pool2d(plane.float(), INPUT_SIZE_PX // OUTPUT_SIZE_CELLS)

        brain, near_brain = (
            average_cells((outside_mm < 1) & ~fat),
            average_cells((outside_mm < _BRAIN_MARGIN_MM) & ~fat),
        )
        brain_fraction = brain.mean((1, 2, 3))
        is_neck = (brain_fraction < 0.004) & (points_mni[:, 2].mean((1, 2)) < _MAX_NECK_Z_MM) | fat.flatten()
        kinds = torch.where(brain_fraction > 0.04, 0, torch.where(is_neck, IMAGE_KINDS.index("other"), -1))
        points_mni = average_cells(points_mni)
        points_mni[:, 0].abs_()

        pools = [
            self._pools[index]
            for index in rng.choice(len(self._pools), _POOL_IMAGES_PER_BATCH, replace=False).tolist()
        ]
        pool_samples = [(kind, *images[rng.integers(len(images))]) for kind, images in pools]
        pool_images = (
            torch.from_numpy(np.stack([pool_image for _, pool_image, _ in pool_samples]))[:, None]
            / TISSUE_GREY_LEVEL
        )
        images = torch.cat(
            [image, augmentation.transform_geometry(pool_images, torch.zeros(()), INPUT_SIZE_PX)]
        )
        rescan_indices = torch.from_numpy(rng.permutation(len(images))[: len(images) * 6 // 10])
        images *= draw_uniform(images, -0.15, 0.15).exp()
        images[rescan_indices] = augmentation.simulate_acquisition(images[rescan_indices])
        return Batch(
            (_add_artefacts(images, rng) * TISSUE_GREY_LEVEL).clamp(0, 255),
            torch.cat([kinds, torch.tensor([IMAGE_KINDS.index(kind) for kind, _, _ in pool_samples])]),
            torch.cat(
                [
                    torch.where(changed.flatten() | (brain_fraction < 0.08), -1, sequences),
                    torch.tensor([_get_sequence_index(sequence) for _, _, sequence in pool_samples]),
                ]
            ),
            points_mni,
            near_brain,
            brain,
        )


def _get_sequence_index(sequence: str) -> int:
    return SEQUENCES.index(sequence) if sequence in SEQUENCES else -1


def _simulate_protocols(
    image: Tensor, outside_mm: Tensor, sequences: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Simulate contrasts, skulls and masses that the data lacks.

    Return the images, and per image whether its contrast changed and whether it shows only fat.
    """
    flair, t2 = ((sequences == SEQUENCES.index(name))[:, None, None, None] for name in ("flair", "t2"))
    brain, depth = outside_mm < 1, (6 - outside_mm).clamp_min(0)
    scalp = (outside_mm > 7) & (outside_mm < 25)
    is_stripped = (image * scalp).sum((2, 3), keepdim=True) < 0.06 * scalp.sum((2, 3), keepdim=True)
    original = image
    as_t2 = ~t2 & draw_bernoulli(image, 0.1) & (depth.amax((2, 3), keepdim=True) > 0)
    image = apply_where(augmentation.simulate_t2, as_t2, image, torch.zeros_like(image), depth, flair)
    remapped = image + draw_uniform(image, -0.6, 0.6) * (
        image * draw_uniform(image, 2, 6)
    ).sin() * image.clamp(0, 1)
    image = torch.where(draw_bernoulli(image, 0.1), remapped.abs(), image)
    changed = (image != original).any(2, keepdim=True).any(3, keepdim=True)
    mass = (
        ((draw_smooth_noise(image, 5) - draw_uniform(image, 1.1, 1.8)) * 6).clamp(0, 1)
        * brain
        * draw_bernoulli(image, 0.12)
    )
    image = torch.lerp(image, draw_uniform(image, 0.3, 2.4) * (1 + 0.2 * draw_smooth_noise(image, 14)), mass)
    image = apply_where(
        augmentation.add_skull,
        is_stripped & draw_bernoulli(image, 0.55),
        image,
        (brain | (image > 0.25)).float(),
    )
    suppressed = torch.where(outside_mm > 4, image.clamp_max(draw_uniform(image, 0.4, 0.9)), image)
    image = torch.where(draw_bernoulli(image, 0.1), suppressed, image)
    image = torch.where(draw_bernoulli(image, 0.12), image * (outside_mm < draw_uniform(image, 1, 5)), image)
    fat = draw_bernoulli(image, 0.025) & ~is_stripped
    image = torch.where(fat, image * ((outside_mm > 7) + 0.04) / 1.5, image)
    return image, changed, fat


def _add_artefacts(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Add strong bias fields, cropped fields of view and burned-in text."""
    x, y = build_grid(images).split(1, 1)
    images = (
        images * (draw_optional(images, 0.12, -1, 1) * x + draw_optional(images, 0.12, -0.9, 0.9) * y).exp()
    )
    images = images * (x.abs() < 1.01 - draw_optional(images, 0.08, 0, 0.3))
    for index in np.flatnonzero(rng.random(len(images)) < 0.06):
        text_mask = np.zeros((INPUT_SIZE_PX, INPUT_SIZE_PX), np.uint8)
        for _ in range(rng.integers(1, 5)):
            text = "".join(map(chr, rng.integers(48, 91, rng.integers(4, 26))))
            corner = (int(rng.integers(INPUT_SIZE_PX // 2)), int(rng.uniform(-22, 26)) % INPUT_SIZE_PX)
            cv2.putText(text_mask, text, corner, cv2.FONT_HERSHEY_SIMPLEX, rng.uniform(0.15, 0.3), 255)
        images[index] += torch.from_numpy(text_mask) / TISSUE_GREY_LEVEL
    return images
