"""Pastes tumours into healthy slices, so that the scanner a slice came from says nothing of its label."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.training.network.tensor_ops import (
    blur_images,
    build_grid,
    compute_masked_mean,
    draw_bernoulli,
    draw_smooth_noise,
    draw_uniform,
    rotate_points,
    sample_images,
)
from brainsieve.training.network.tumor_appearance import remove_enhancement

_SITE_GRID_SIZE = 64  # a site is chosen among this many rows and columns


@dataclass(frozen=True, eq=False)
class PasteOptions:
    """How to paste each tumour. `site` has shape (batch, 2, 1, 1), and the flags (batch, 1, 1, 1).

    The centre is `site`, an (x, y) in [-1, 1]. If that is NaN, it is a random point at the brain's edge if
    `is_on_dura`, and otherwise within the brain. `is_small` scales the tumour to about 5 to 16 mm.
    `is_unenhanced` maps a donor after contrast to the host's sequence. `is_water_bright` marks FLAIR and T2.
    """

    site: Tensor
    is_on_dura: Tensor
    is_small: Tensor
    is_unenhanced: Tensor
    is_water_bright: Tensor


def paste_tumors(
    image: Tensor, depth: Tensor, donor: Tensor, donor_mask: Tensor, options: PasteOptions
) -> tuple[Tensor, Tensor]:
    """Blend each donor's tumour into an image, with mass effect and oedema. Returns images and masks."""
    points, size = build_grid(image), image.shape[-1]
    area = donor_mask.sum((2, 3), keepdim=True).clamp_min(1)
    origin = (donor_mask * points).sum((2, 3), keepdim=True) / area
    donor_radius = (area / math.pi).sqrt()
    has_site = ~options.site[:, :1].isnan()
    max_radius = torch.where(has_site, draw_uniform(image, 11, 25), 0.55 * depth.amax((2, 3), keepdim=True))
    radius = torch.minimum(donor_radius * draw_uniform(image, -0.7, 0.35).exp(), max_radius)
    radius = torch.maximum(radius, 7 + 3 * options.is_water_bright)  # a smaller bright spot is a plaque
    radius = torch.where(
        options.is_unenhanced & ~options.is_water_bright, radius.clamp_min(15), radius
    )  # or it would not show
    is_nodule = options.is_unenhanced & options.is_water_bright & ~options.is_on_dura & ~has_site
    radius = torch.where(is_nodule, draw_uniform(image, 5, 18), radius)
    radius = torch.where(options.is_small, draw_uniform(image, 3.2, 10), radius)

    offsets = points - torch.where(has_site, options.site, _draw_centre(depth, radius, options))
    source = origin + rotate_points(offsets * donor_radius / radius, draw_uniform(image, 0, 2 * math.pi))
    tumor, mask = sample_images(torch.cat([donor, donor_mask], 1), source).split(1, 1)
    inside = (depth / 2).clamp(0, 1)
    mask = mask * torch.where(has_site, 1, inside)

    distance = offsets.square().sum(1, keepdim=True).sqrt() * size / 2 / radius
    displacement = draw_uniform(image, 0.1, 0.7) * (-distance.square() / 3).exp() * (depth / 12).clamp(0, 1)
    host = sample_images(image, points - offsets * displacement)
    level = compute_masked_mean(image, depth > 0)
    tumor = (1 + (tumor - 1) * draw_uniform(image, 0.7, 1.4)).clamp_min(0.1)
    tumor = torch.where(
        options.is_unenhanced, remove_enhancement(tumor, mask, options.is_water_bright), tumor
    ) * level.clamp(0.8, 1.3)

    has_oedema = is_nodule | (
        draw_bernoulli(image, 0.45) & ~has_site & (options.is_unenhanced | ~options.is_water_bright)
    )
    oedema = _draw_oedema(host, depth, (distance - 1) * radius, options) * has_oedema
    water = (1 + 0.15 * draw_smooth_noise(host, 12)) * (0.7 + 0.3 * (2 - distance).clamp(0, 1))
    oedematous = host + water * torch.where(
        options.is_water_bright, draw_uniform(host, 0.45, 1.1), host * draw_uniform(host, -0.35, -0.1)
    )
    host = torch.lerp(host, oedematous, oedema)
    is_sharp = options.is_on_dura | has_site | options.is_unenhanced
    blend = torch.where(is_sharp, F.avg_pool2d(mask, 3, 1, 1), (blur_images(mask, 2) * 1.4).clamp(0, 1))
    # Masks on FLAIR and T2 include the oedema.
    return torch.lerp(host, tumor, blend), torch.maximum(mask, (oedema > 0.4) * options.is_water_bright)


def _draw_centre(depth: Tensor, radius: Tensor, options: PasteOptions) -> Tensor:
    """A random (x, y) at the depth that suits each tumour."""
    target_depth = radius * torch.where(
        options.is_on_dura, draw_uniform(depth, 0.45, 0.95), draw_uniform(depth, 0.9, 2.0)
    )
    target_depth = torch.where(
        (options.is_small | options.is_unenhanced) & ~options.is_on_dura,
        radius + draw_uniform(depth, 3, 30),
        target_depth,
    )
    stride = depth.shape[-1] // _SITE_GRID_SIZE
    coarse = depth[..., ::stride, ::stride]
    cost = (coarse - target_depth).abs() + 3 * torch.rand_like(coarse) + 1000 * (coarse == 0)
    candidates = build_grid(depth)[0, :, ::stride, ::stride].flatten(1)
    return candidates[:, cost.flatten(1).argmin(1)].T[..., None, None]


def _draw_oedema(host: Tensor, depth: Tensor, distance_px: Tensor, options: PasteOptions) -> Tensor:
    """Fingers of oedema, under the cortex, by `distance_px` from the tumour's edge."""
    reach = torch.where(options.is_small, draw_uniform(host, 2, 10), draw_uniform(host, 5, 24))
    fingers = 1 + 0.45 * draw_smooth_noise(host, 9) + 0.35 * draw_smooth_noise(host, 26)
    is_tissue = ((host - 0.55) * 4).clamp(0, 1) * ((1.6 - host) * 3).clamp(0, 1)
    near = ((reach * fingers.clamp_max(1.7) - distance_px) / draw_uniform(host, 3, 8)).clamp(0, 1)
    return near * ((depth - 4 - 3 * draw_smooth_noise(host, 30)) / 4).clamp(0, 1) * (depth > 0) * is_tissue
