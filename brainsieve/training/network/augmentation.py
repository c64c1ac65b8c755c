"""Simulates other sequences, scanners, viewers and head positions.

Images are float tensors of shape (batch, 1, size, size) in which brain tissue is 1. `depth` is each pixel's
distance from the brain's edge in pixels, and 0 outside the brain.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.training.network.tensor_ops import (
    apply_where,
    blur_images,
    build_grid,
    draw_bernoulli,
    draw_optional,
    draw_smooth_noise,
    draw_uniform,
    resize_images,
    rotate_points,
    sample_images,
)


def simulate_contrast(image: Tensor, depth: Tensor) -> Tensor:
    """Enhance the veins, dura and choroid plexus of plain T1; few tumour-free heads are after contrast."""
    fluid = ((0.8 - image) * 4).clamp(0, 1) * (depth > 0)
    veins = (1 - draw_smooth_noise(image, 20).abs() / draw_uniform(image, 0.08, 0.22)).relu() * (
        draw_smooth_noise(image, 16) > 0
    )
    dots = ((draw_smooth_noise(image, 64) - 1.7) * 3).clamp(0, 1)
    plexus = (
        ((draw_smooth_noise(image, 30) + 0.5 * draw_smooth_noise(image, 70) - 1) * 2).clamp(0, 1)
        * (depth > 34)
        * (image < 0.5)
    )
    dura = (
        (1 - (depth - 1.5).abs() / 2).relu() * (depth > 0) * (draw_smooth_noise(image, 7) - 0.2).clamp(0, 1)
    )
    enhancement = torch.stack([fluid * veins, fluid * dots, 0.7 * plexus, dura]).amax(0)
    return torch.lerp(image, draw_uniform(image, 1.5, 2.7).expand_as(image), enhancement)


def simulate_t2(image: Tensor, mask: Tensor, depth: Tensor, is_flair: Tensor) -> Tensor:
    """Map FLAIR or T1 to T2 contrast. The labelled data has few T2 slices with a skull."""
    from_flair = image + draw_uniform(image, 2.2, 3.8) * (draw_uniform(image, 0.65, 0.85) - image).relu()
    from_t1 = (1 + draw_uniform(image, 1.0, 2.2) * (draw_uniform(image, 0.9, 1.05) - image)).clamp_min(0.55)
    from_t1 = from_t1 + blur_images(mask, 2) * draw_optional(image, 0.85, 0.4, 1.1)  # tumours hold water
    brain = ((depth - draw_uniform(image, 1, 4)) / 2).clamp(0, 1)
    eyes_and_sinuses = ((blur_images(image, 16) - 0.6) * 8).clamp(0, 1) * (
        draw_smooth_noise(image, 5) * 3
    ).clamp(0, 1)
    region = torch.maximum(brain, eyes_and_sinuses * draw_bernoulli(image, 0.4))
    return torch.lerp(image, torch.where(is_flair, from_flair, from_t1), region)


def strip_skull(image: Tensor, mask: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Mask a random subset to the brain. Returns the images, and which were masked."""
    selected = draw_bernoulli(image, 0.22) & (depth.amax((2, 3), keepdim=True) > 4)
    brain = (depth > draw_uniform(image, 0.5, 5) + 0.8 * draw_smooth_noise(image, 12).abs()) | (mask > 0.5)
    return torch.where(selected, image * brain, image), selected


def is_stripped(image: Tensor, depth: Tensor) -> Tensor:
    """Which slices show a brain with nothing around it."""
    around = (image > 0.3) & (blur_images((depth > 0).float(), 8) < 0.02)
    return (around.float().mean((2, 3), keepdim=True) < 0.004) & (depth.amax((2, 3), keepdim=True) > 20)


def add_skull(image: Tensor, brain: Tensor) -> Tensor:
    """Draw bone and scalp around a stripped brain, so that stripping does not predict the label."""
    inside = blur_images(blur_images(brain, image.shape[-1] // 16), 8)
    distance = (0.5 - inside) / 0.45 + 0.04 * draw_smooth_noise(
        image, 9
    )  # 0 at the brain's edge, 1 at about 12 mm

    def draw_layer(middle: Tensor, width: Tensor) -> Tensor:
        return (-((distance - middle) / width).pow(4)).exp() * (inside > 0.005)

    marrow = draw_layer(draw_uniform(image, 0.3, 0.45), draw_uniform(image, 0.05, 0.12)) * (
        0.5 + 0.35 * draw_smooth_noise(image, 10)
    )
    scalp = draw_layer(draw_uniform(image, 0.7, 0.85), draw_uniform(image, 0.08, 0.17)) * (
        1 + 0.2 * draw_smooth_noise(image, 20)
    )
    bone = 0.1 * (distance < 0.8)
    skull = (bone + marrow * draw_uniform(image, 0.2, 1.5) + scalp * draw_uniform(image, 0.7, 2.4)).clamp_min(
        0
    )
    return torch.where(brain < 0.5, torch.maximum(image, skull), image)


def transform_geometry(planes: Tensor, zoom_direction: Tensor, size: int) -> Tensor:
    """Apply one random flip, affine and elastic transform to all channels. The output has `size` pixels.

    `zoom_direction` is 1 for an image that was stripped, and -1 for one that will get a skull.
    """
    like = planes.new_empty(len(planes), 1, size, size)
    quarter_turns = draw_optional(like, 0.12, 0, 4).floor()
    angle = (
        draw_uniform(like, -0.15, 0.15) + draw_optional(like, 0.3, -0.35, 0.35) + quarter_turns * math.pi / 2
    )
    scale = (
        draw_uniform(like, -0.1, 0.1) + draw_optional(like, 0.4, -0.25, 0.3) - 0.17 * zoom_direction
    ).exp()
    aspect = draw_optional(like, 0.5, -0.12, 0.12).exp()
    mirror = 1 - 2 * draw_bernoulli(like, 0.5).float()
    points = rotate_points(build_grid(like) * scale * torch.cat([aspect * mirror, 1 / aspect], 1), angle)
    # Magnifying the middle widens the ventricles, as age and hydrocephalus do.
    points = points * (
        1 - draw_optional(like, 0.25, 0, 0.45) * (-points.square().sum(1, keepdim=True) / 0.2).exp()
    )
    shift = torch.cat([draw_uniform(like, -0.08, 0.08), draw_uniform(like, -0.08, 0.08)], 1)
    return sample_images(
        planes, points + shift + draw_optional(like, 0.6, 0, 0.03) * draw_smooth_noise(like, 5, 2)
    )


def simulate_acquisition(image: Tensor) -> Tensor:
    """Randomise the bias field, gamma, window, resolution, artefacts, noise and corner captions."""
    size = image.shape[-1]
    image = image * (draw_optional(image, 0.6, 0, 0.16) * draw_smooth_noise(image, 3)).exp()
    image = image.clamp_min(0) ** draw_optional(image, 0.75, -0.5, 0.55).exp()
    # Fat and enhancement vary far more than brain does.
    image = image + (image - 1.15).relu() * draw_optional(image, 0.5, -0.5, 0.6)
    image = image + draw_optional(image, 0.4, -0.1, 0.1) * (image * draw_uniform(image, 3, 7)).sin()
    black = draw_optional(image, 0.3, 0, 0.45)
    image = ((image - black) / (1 - black)).clamp_min(0)
    image = torch.where(
        draw_bernoulli(image, 0.35), torch.minimum(image, draw_uniform(image, 1.45, 2.6)), image
    )
    coarse = resize_images(F.interpolate(image, (size // 2, size // 2), mode="area"), size)
    image = torch.lerp(image, coarse, draw_optional(image, 0.6, -1.6, 1.1))
    image = torch.lerp(image, blur_images(image, 2), draw_optional(image, 0.1, 0, 1))
    image = apply_where(_blur_one_axis, draw_bernoulli(image, 0.2), image)
    image = apply_where(_add_ghosts, draw_bernoulli(image, 0.12), image)
    image = image + (image - blur_images(image, 8)) * draw_optional(image, 0.2, 0, 0.6)
    noise = torch.where(
        draw_bernoulli(image, 0.5),
        torch.randn_like(image),
        resize_images(torch.randn_like(coarse[..., ::2, ::2]), size),
    )
    image = (
        image + noise * draw_optional(image, 0.5, 0, 0.1) * ((image > 0.05) | draw_bernoulli(image, 0.6))
    ).abs()
    corner = (
        build_grid(image).abs().amin(1, keepdim=True) > draw_uniform(image, 0.65, 0.9)
    ) & draw_bernoulli(image, 0.08)
    image = torch.where(corner & (noise > 0.7), 2.5, image)
    return image * (draw_uniform(image, -0.12, 0.12) + draw_optional(image, 0.4, -0.25, 0.25)).exp()


def _blur_one_axis(image: Tensor) -> Tensor:
    """Blur or ringing blurred one axis, from thick slices and short acquisitions."""
    blurred = torch.where(
        draw_bernoulli(image, 0.5),
        F.avg_pool2d(image, (5, 1), 1, (2, 0)),
        F.avg_pool2d(image, (1, 5), 1, (0, 2)),
    )
    return torch.lerp(image, blurred, draw_uniform(image, -0.8, 1))


def _add_ghosts(image: Tensor) -> Tensor:
    """Motion ghosts: attenuated, shifted copies of the edges."""
    shift = rotate_points(
        torch.cat([draw_uniform(image, 0.02, 0.25), draw_uniform(image, 0, 0)], 1),
        draw_uniform(image, 0, 4).floor() * math.pi / 2,
    )
    edges = image - blur_images(image, 4)
    ghosts = sample_images(edges, build_grid(image) + shift) + sample_images(
        edges, build_grid(image) - 1.7 * shift
    )
    return image + ghosts * draw_uniform(image, 0.05, 0.25)
