"""Simulates infarcts, atrophy and white matter disease. Images are as in `augmentation`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.training.network.tensor_ops import (
    blur_images,
    build_grid,
    compute_masked_mean,
    draw_bernoulli,
    draw_optional,
    draw_smooth_noise,
    draw_uniform,
    sample_images,
)


def add_infarct(
    image: Tensor, depth: Tensor, donor: Tensor, donor_infarct: Tensor, is_flair: Tensor, is_t2: Tensor
) -> tuple[Tensor, Tensor]:
    """Transfer each donor's infarct to the same position in an image. Returns the images and the masks.

    A donor is a stripped FLAIR slice. An acute infarct keeps the donor's texture. A chronic one may instead
    fill an arterial territory.
    """
    points, brain = build_grid(image), (depth / 2).clamp(0, 1)
    centre, spread = _measure_extent(brain)
    donor_centre, donor_spread = _measure_extent((donor > 0.2).float())
    flip = 1 - 2 * draw_bernoulli(image, 0.5).float()
    brain_points = (points - centre) * torch.cat([flip, torch.ones_like(flip)], 1) / spread
    source = donor_centre + brain_points * donor_spread + 0.02 * draw_smooth_noise(image, 8, 2)
    texture, mask = sample_images(torch.cat([donor, donor_infarct], 1), source).split(1, 1)

    water = (texture - 1).relu() * (blur_images(mask, 2) * 1.5).clamp(0, 1) * brain
    acute = image * (1 + water * draw_uniform(image, 0.7, 1.3) * torch.where(is_flair, 1, -0.35))

    territory = torch.where(draw_bernoulli(image, 0.45), _draw_territory(brain_points, depth), mask)
    chronic, chronic_mask = _simulate_encephalomalacia(image, depth, territory, is_flair, is_t2)
    is_chronic = draw_bernoulli(image, 0.65) | is_t2  # an acute one on T2 resembles peritumoral oedema
    return torch.where(is_chronic, chronic, acute), torch.where(is_chronic, chronic_mask, mask * brain)


def _draw_territory(brain_points: Tensor, depth: Tensor) -> Tensor:
    """A cortical wedge of one hemisphere: of the middle cerebral artery mostly, or the anterior or posterior.

    `brain_points` are (x, y) from the brain's centre, in standard deviations of the brain mask.
    """
    x, y = (brain_points + 0.12 * draw_smooth_noise(depth, 9, 2)).split(1, 1)
    direction = draw_uniform(depth, -0.75, 0.85) + draw_optional(depth, 0.25, -0.8, 0.8)
    half_width = draw_uniform(depth, 0.14, 0.7)
    offset = (torch.atan2(y, x) - direction).abs() / half_width
    max_depth = draw_uniform(depth, 18, 52) * (1 - 0.6 * offset**2)
    return ((offset < 1) & (depth < max_depth) & (depth > 0) & (brain_points[:, :1] > 0.08)).float()


def _simulate_encephalomalacia(
    image: Tensor, depth: Tensor, territory: Tensor, is_flair: Tensor, is_t2: Tensor
) -> tuple[Tensor, Tensor]:
    """A cavity with residual gyri inside a gliotic rim. The adjacent ventricle and sulci dilate."""
    points, brain = build_grid(image), (depth / 2).clamp(0, 1)
    centre, spread = _measure_extent(territory)
    offsets = points - centre
    proximity = (-(offsets / (spread + 0.15)).square().sum(1, keepdim=True) / 2).exp()
    traction = draw_uniform(image, 0.1, 0.5) * proximity * (depth / 14).clamp(0, 1)
    retracted = sample_images(image, points + offsets * traction)
    dilated = add_atrophy(add_atrophy(retracted, depth, is_t2), depth, is_t2)
    retracted = torch.lerp(retracted, dilated, (draw_uniform(image, 0, 6) * proximity).clamp(0, 1))

    irregularity = 0.3 * draw_smooth_noise(image, 14) + 0.3 * draw_smooth_noise(image, 36)
    damage = blur_images(territory, 8) * (1.2 + irregularity) * brain
    gliosis = ((damage - draw_uniform(image, 0.1, 0.3)) * 3).clamp(0, 1) * (depth / 8).clamp(0, 1)
    gliotic = torch.where(
        is_flair | is_t2,
        torch.maximum(retracted, draw_uniform(image, 1.3, 2) * (1 + 0.3 * irregularity)),
        draw_uniform(image, 0.55, 0.8) * retracted,
    )
    result = torch.lerp(retracted, gliotic, gliosis * ((retracted - 0.4) * 3).clamp(0, 1))

    # Cortex cavitates first, and the white matter under it remains gliotic.
    cavity = ((damage - draw_uniform(image, 0.2, 0.8) - depth / draw_uniform(image, 50, 200)) * 6).clamp(0, 1)
    gyri = (1 - draw_smooth_noise(image, 22).abs() / draw_uniform(image, 0.15, 0.6)).relu()
    fluid_share = cavity * (1 - gyri * draw_optional(image, 0.75, 0.3, 1))
    fluid = torch.where(is_t2, draw_uniform(image, 2.1, 3.1), draw_uniform(image, 0.08, 0.42))
    fluid = (
        fluid * compute_masked_mean(image, brain).clamp(0.8, 1.1) * (1 + 0.07 * draw_smooth_noise(image, 40))
    )
    return torch.lerp(result, fluid, fluid_share), torch.maximum(gliosis, cavity)


def _measure_extent(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The (x, y) of each mask's centre, and its standard deviation along both."""
    shares = (mask + 1e-6) / (mask + 1e-6).sum((2, 3), keepdim=True)
    middle = (shares * build_grid(mask)).sum((2, 3), keepdim=True)
    return middle, (shares * (build_grid(mask) - middle).square()).sum((2, 3), keepdim=True).sqrt()


def add_atrophy(image: Tensor, depth: Tensor, is_t2: Tensor) -> Tensor:
    """Wider sulci and ventricles. Their fluid is bright on T2, and dark on the other sequences."""
    sign = torch.where(is_t2, 1, -1)
    smooth = F.avg_pool2d(image, 3, 1, 1) * sign
    spread = (
        torch.where(draw_bernoulli(image, 0.5), F.max_pool2d(smooth, 3, 1, 1), F.max_pool2d(smooth, 5, 1, 2))
        * sign
    )
    is_fluid = torch.where(is_t2, (spread - 1.4) * 3, (0.7 - spread) * 5).clamp(0, 1)
    return torch.lerp(image, spread, is_fluid * ((depth - 3) / 4).clamp(0, 1) * draw_uniform(image, 0.6, 1))


def add_plaques(
    image: Tensor, depth: Tensor, selected: Tensor, is_water_bright: Tensor
) -> tuple[Tensor, Tensor]:
    """Plaques and caps around the ventricles, as in multiple sclerosis and old age; and their masks.

    They are no tumour. They are hyperintense on FLAIR and T2, and dark on T1.
    """
    deep = ((depth - 12) / 14).clamp(0, 1)
    ventricles = ((0.6 - image) * 5).clamp(0, 1) * (depth > 34)
    near = (blur_images(ventricles, 4) * 2 + blur_images(ventricles, 8) * 2.5).clamp(0, 1)
    coarseness = draw_uniform(image, 0.3, 1.1)
    texture = 0.85 * (
        coarseness.cos() * draw_smooth_noise(image, 28) + coarseness.sin() * draw_smooth_noise(image, 17)
    )
    texture = torch.where(draw_bernoulli(image, 0.35), 0.7 * (texture + texture.flip(-1)), texture)
    burden = draw_optional(image, 0.15, 0.3, 1.0) - draw_uniform(image, 1.1, 2.1)
    level = texture + near * draw_uniform(image, 0.3, 2.6) + 2.5 * (deep - 1) + burden
    spots = (level * draw_uniform(image, 1.5, 4)).clamp(0, 1) * ((image - 0.55) * 4).clamp(0, 1)
    contrast = torch.where(
        is_water_bright, draw_optional(image, 0.4, 0.25, 1.0), draw_optional(image, 0.15, -0.4, -0.15)
    )
    return image * (1 + spots * contrast * selected), spots * (selected & (contrast != 0))
