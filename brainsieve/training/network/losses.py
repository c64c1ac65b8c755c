"""The U-Nets' losses: against the labels, and against a teacher's outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.training.network.architectures import UNetOutputs
from brainsieve.training.network.batches import NO_TYPE, Batch

_PRESENCE_SMOOTHING, _TYPE_SMOOTHING = 0.002, 0.03
_FALSE_ALARM_TYPE_WEIGHT = 0.2
_TEMPERATURE = 2  # of distillation


def compute_unet_loss(outputs: UNetOutputs, batch: Batch) -> Tensor:
    presence = batch.has_tumor.float().clamp(_PRESENCE_SMOOTHING, 1 - _PRESENCE_SMOOTHING)
    return (
        _compute_mask_loss(outputs.outlines, batch)
        + 0.6 * F.binary_cross_entropy_with_logits(outputs.presence, presence)
        + 0.6 * _compute_type_loss(outputs, batch)
        + 0.35 * _compute_tissue_loss(outputs.tissues, batch)
    )


def compute_distillation_loss(outputs: UNetOutputs, teacher: UNetOutputs) -> Tensor:
    """Cross-entropy to the softened outputs of `teacher`, whose images may be larger.

    Unlike a label, they say when a tumour is not visible on the slice's sequence.
    """
    outlines = F.interpolate(teacher.outlines[:, None], outputs.outlines.shape[1:], mode="bilinear")[:, 0]

    def compute_cross_entropy(logits: Tensor, expected: Tensor) -> Tensor:
        probabilities = (expected.detach() / _TEMPERATURE).sigmoid()
        return F.binary_cross_entropy_with_logits(logits / _TEMPERATURE, probabilities)

    type_shares = (teacher.types.detach() / _TEMPERATURE).softmax(1)
    type_losses = F.cross_entropy(outputs.types / _TEMPERATURE, type_shares, reduction="none")
    return _TEMPERATURE**2 * (
        0.4 * compute_cross_entropy(outputs.presence, teacher.presence)
        + 2 * compute_cross_entropy(outputs.outlines, outlines)
        + 0.2 * (teacher.presence.detach().sigmoid() * type_losses).mean()
    )


def _compute_mask_loss(logits: Tensor, batch: Batch) -> Tensor:
    expected, probabilities = F.avg_pool2d(batch.masks, 2)[:, 0], logits.sigmoid()
    dice = (2 * (probabilities * expected).sum((1, 2)) + 1) / ((probabilities + expected).sum((1, 2)) + 1)
    pixel_loss = F.binary_cross_entropy_with_logits(logits, expected, reduction="none").mean((1, 2))
    return (batch.has_mask * (8 * pixel_loss + 1.5 * batch.has_tumor * (1 - dice))).mean()


def _compute_type_loss(outputs: UNetOutputs, batch: Batch) -> Tensor:
    """A false alarm, and any infarct, is taught the last type, so that it gets no type's name."""
    is_unnamed = torch.maximum(outputs.presence.detach().sigmoid(), batch.tissues[:, 2].amax((1, 2)))
    types = torch.where(batch.has_tumor, batch.types.clamp_min(0), outputs.types.shape[1] - 1)
    weights = torch.where(batch.has_tumor, batch.types != NO_TYPE, _FALSE_ALARM_TYPE_WEIGHT * is_unnamed)
    losses = F.cross_entropy(outputs.types, types, reduction="none", label_smoothing=_TYPE_SMOOTHING)
    return (weights * losses).mean()


def _compute_tissue_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy and Dice of each tissue over the whole batch, where it is labelled."""
    weights = F.avg_pool2d(batch.tissue_weights, 2)

    def sum_labelled(values: Tensor | float) -> Tensor:
        return (values * weights).sum((0, 2, 3))

    probabilities, expected = logits.sigmoid(), F.avg_pool2d(batch.tissues, 2)
    pixel_loss = sum_labelled(F.binary_cross_entropy_with_logits(logits, expected, reduction="none"))
    overlap = 2 * sum_labelled(probabilities * expected) + 20
    dice = overlap / (sum_labelled(probabilities + expected) + 20)
    pixel_loss = pixel_loss / (sum_labelled(1.0) + 300)
    # Infarcts and plaques are labelled on the whole slice, and cover little of it.
    return pixel_loss[:2].sum() + 10 * pixel_loss[2:].sum() + 0.7 * (1 - dice).sum()
