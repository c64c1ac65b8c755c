"""Changes a tumour's signal, and keeps its shape and mass effect. Images are as in `augmentation`.

The data has three tumour types. These transforms imitate other types and other sequences.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.training.network.tensor_ops import (
    blur_images,
    compute_masked_mean,
    draw_bernoulli,
    draw_optional,
    draw_smooth_noise,
    draw_uniform,
)


def remove_enhancement(tumor: Tensor, mask: Tensor, is_water_bright: Tensor) -> Tensor:
    """A mass without contrast is near grey matter's level, and a cleft of fluid or vessels often rims it.

    `is_water_bright` selects FLAIR or T2 contrast instead of T1.
    """
    mean = compute_masked_mean(tumor, mask)
    level = torch.where(is_water_bright, draw_uniform(tumor, 0.95, 2.0), draw_uniform(tumor, 0.6, 0.95))
    # What does not enhance is fluid, which is bright on T2.
    slope = torch.where(is_water_bright, draw_uniform(tumor, -0.9, 0.4), draw_uniform(tumor, 0.2, 0.6))
    rim = ((1 - F.avg_pool2d(mask, 5, 1, 2)) * 3).clamp(0, 1) * (
        0.6 + 0.4 * draw_smooth_noise(tumor, 16)
    ).clamp(0, 1)
    cleft = draw_optional(tumor, 0.7, 0.2, 0.6) * torch.where(
        is_water_bright & draw_bernoulli(tumor, 0.5), 1, -1
    )
    return level * (1 + slope * (tumor / mean.clamp_min(0.1) - 1)).clamp_min(0.2) * (1 + rim * cleft)


def simulate_plain_t1(image: Tensor, mask: Tensor) -> Tensor:
    """An enhancing mass as plain T1 would show it."""
    near = (blur_images(mask, 2) * 4).clamp(0, 1)
    around = torch.lerp(image, image.clamp_max(1.05), near)
    return torch.lerp(
        around, remove_enhancement(image, mask, draw_bernoulli(image, 0)), F.avg_pool2d(mask, 3, 1, 1)
    )


def add_cysts(image: Tensor, mask: Tensor, is_flair: Tensor, is_t2: Tensor) -> Tensor:
    """Fluid in part or most of a tumour: cysts, necrosis, or the cavity that surgery leaves."""
    inner = ((blur_images(mask, 4) - draw_uniform(image, 0.6, 0.85)) * 8).clamp(0, 1)
    pattern = torch.where(
        draw_bernoulli(image, 0.6), draw_smooth_noise(image, 9), draw_smooth_noise(image, 20)
    )
    cysts = ((pattern - draw_uniform(image, -1.0, 0.7)) * 6).clamp(0, 1) * inner
    on_flair = torch.where(
        draw_bernoulli(image, 0.65), draw_uniform(image, 0.15, 0.6), draw_uniform(image, 1.2, 2.2)
    )
    fluid = torch.where(
        is_t2, draw_uniform(image, 2.0, 3.1), torch.where(is_flair, on_flair, draw_uniform(image, 0.3, 0.7))
    )
    return torch.lerp(image, fluid * (1 + 0.04 * draw_smooth_noise(image, 40)), cysts)


def add_haemorrhage(image: Tensor, mask: Tensor) -> Tensor:
    """Dark or bright patches in a tumour, as blood, calcium and vessels make."""
    pattern = 0.7 * (draw_smooth_noise(image, 16) + draw_smooth_noise(image, 44))
    patches = ((pattern - draw_uniform(image, 0.1, 1.1)) * 2.5).clamp(0, 1) * (
        (blur_images(mask, 4) - 0.5) * 3
    ).clamp(0, 1)
    level = torch.where(
        draw_bernoulli(image, 0.75), image * draw_uniform(image, 0.25, 0.65), draw_uniform(image, 1.5, 2.3)
    )
    return torch.lerp(image, level, patches)
