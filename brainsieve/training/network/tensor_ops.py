"""Random values and resampling for float image batches of shape (batch, channels, size, size).

A `like` parameter supplies only the batch size, the image size and the device.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor


def draw_uniform(like: Tensor, low: float, high: float) -> Tensor:
    """One value for each image, with shape (batch, 1, 1, 1)."""
    return torch.empty(len(like), 1, 1, 1, device=like.device).uniform_(low, high)


def draw_bernoulli(like: Tensor, probability: float) -> Tensor:
    return draw_uniform(like, 0, 1) < probability


def draw_optional(like: Tensor, probability: float, low: float, high: float) -> Tensor:
    """A uniform value with `probability`, and otherwise 0."""
    return draw_uniform(like, low, high) * draw_bernoulli(like, probability)


def draw_smooth_noise(like: Tensor, cell_count: int, channels: int = 1) -> Tensor:
    """Gaussian noise on `cell_count` x `cell_count` cells, upsampled bicubically to the image size."""
    weights = _get_bicubic_weights(cell_count, like.shape[-1], like.device)
    return weights @ torch.randn(len(like), channels, cell_count, cell_count, device=like.device) @ weights.T


def apply_where(
    transform: Callable[..., Tensor], selected: Tensor, images: Tensor, *others: Tensor
) -> Tensor:
    """`images`, with those that are `selected` replaced by `transform(images, *others)`."""
    indices = selected.flatten().nonzero()[:, 0]
    if not len(indices):
        return images
    return images.index_copy(0, indices, transform(images[indices], *(other[indices] for other in others)))


def resize_images(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, (size, size), mode="bilinear")


def blur_images(images: Tensor, radius_px: int) -> Tensor:
    """An approximate Gaussian blur: block means, a 3 x 3 box filter and bilinear upsampling."""
    return resize_images(F.avg_pool2d(F.avg_pool2d(images, radius_px), 3, 1, 1), images.shape[-1])


def compute_masked_mean(images: Tensor, mask: Tensor) -> Tensor:
    return (images * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp_min(1)


def build_grid(like: Tensor) -> Tensor:
    """Each pixel centre's (x, y) in [-1, 1], with shape (1, 2, size, size)."""
    size = like.shape[-1]
    axis = (torch.arange(size, device=like.device) * 2 + 1) / size - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"))[None]


def rotate_points(points: Tensor, radians: Tensor) -> Tensor:
    x, y = points[:, :1], points[:, 1:]
    return torch.cat([x * radians.cos() - y * radians.sin(), x * radians.sin() + y * radians.cos()], 1)


def sample_images(images: Tensor, points: Tensor) -> Tensor:
    """Bilinear values at `points`, which are in the coordinates of `build_grid`; 0 outside the image."""
    return F.grid_sample(images, points.permute(0, 2, 3, 1), align_corners=False)


@cache
def _get_bicubic_weights(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """The (output_size, input_size) matrix of 1D upsampling. On a GPU it is faster than `F.interpolate`."""
    identity = torch.eye(input_size, device=device)[None, None]
    return F.interpolate(identity, (output_size, input_size), mode="bicubic")[0, 0]
