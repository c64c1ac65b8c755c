"""Removes inner channels of inverted residual blocks, and refits each block by least squares."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from timm.models._efficientnet_blocks import InvertedResidual

_CHANNEL_MULTIPLE = 16  # a vector unit processes this many channels at once, so fewer save nothing
_MAX_ROW_COUNT = 60_000


@torch.no_grad()
def prune_stages(stages: Sequence[nn.Sequential], inputs: Tensor, kept_shares: Sequence[float]) -> None:
    """Keep each stage's share of the inner channels, in place. `inputs` are examples for the first stage."""
    original = pruned = inputs
    for stage, kept_share in zip(stages, kept_shares, strict=True):
        for block in stage:
            original = block(original)
            _prune_block(block, pruned, original, kept_share)
            pruned = block(pruned)


def _prune_block(block: InvertedResidual, inputs: Tensor, expected: Tensor, kept_share: float) -> None:
    """The projection is refitted to `expected`, so it also compensates for the errors of earlier blocks."""
    expansion = nn.Sequential(block.conv_pw, block.bn1, block.conv_dw, block.bn2)
    inner = block.se(filtered := expansion(inputs))
    scale = block.bn3.weight / (block.bn3.running_var + block.bn3.eps).sqrt()
    count = _CHANNEL_MULTIPLE * max(1, round(kept_share * inner.shape[1] / _CHANNEL_MULTIPLE))
    kept = _select_channels(_sample_rows(inner), block.conv_pwl.weight.flatten(1) * scale[:, None], count)
    if not isinstance(block.se, nn.Identity):
        pooled, squeeze = filtered.mean((2, 3), keepdim=True), block.se.conv_reduce
        squeeze.weight.data, squeeze.bias.data = _fit_projection(pooled[:, kept], squeeze(pooled))
        _keep_output_channels(block.se.conv_expand, kept)
    _keep_output_channels(expansion, kept)
    block.conv_dw.groups = len(kept)
    block.bn3.reset_parameters()
    block.conv_pwl.weight.data, block.bn3.bias.data = _fit_projection(
        block.se(expansion(inputs)), expected - inputs if block.has_skip else expected
    )


def _select_channels(values: Tensor, weights: Tensor, count: int) -> Tensor:
    """Remove, one by one, the channel that the others predict best (optimal brain surgeon)."""
    precision, weights = torch.linalg.inv(_regularise(torch.cov(values.T))), weights.double()
    is_kept = torch.ones(len(precision), dtype=torch.bool)
    for _ in range(len(is_kept) - count):
        removed = torch.where(is_kept, weights.square().sum(0) / precision.diag(), torch.inf).argmin()
        is_kept[removed], row = False, precision[removed] / precision[removed, removed]
        weights, precision = (one - torch.outer(one[:, removed], row) for one in (weights, precision))
    return is_kept.nonzero()[:, 0]


def _fit_projection(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the 1 x 1 convolution that best maps `inputs` to `outputs`."""
    rows, expected = _sample_rows(inputs), _sample_rows(outputs)
    centred = rows - rows.mean(0)
    weight = torch.linalg.solve(_regularise(centred.T @ centred), centred.T @ expected).T
    return weight[..., None, None].float().contiguous(), (expected.mean(0) - weight @ rows.mean(0)).float()


def _keep_output_channels(module: nn.Module, channels: Tensor) -> None:
    for values in (*module.parameters(), *module.buffers()):
        if values.ndim:
            values.data = values.data[channels]


def _sample_rows(maps: Tensor) -> Tensor:
    """At most `_MAX_ROW_COUNT` cells, with shape (cells, channels)."""
    rows = maps.permute(0, 2, 3, 1).flatten(0, 2)
    return rows[:: 1 + len(rows) // _MAX_ROW_COUNT].double()


def _regularise(scatter: Tensor) -> Tensor:
    return scatter + torch.diag(1e-4 * scatter.diag() + 1e-9)
