"""The networks' input sizes, and a U-Net's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from brainsieve.imaging.score_maps import LOGIT_CLIP
from brainsieve.imaging.volume import Array
from brainsieve.models.inference import Graph

TISSUES = ("core", "enhancing", "infarct", "white_matter")
FINDING_TISSUES = TISSUES[2:]  # the diseases that `other_findings` reports
COARSE_SIZE = 160
FINE_SIZE = 224
MASK_SIZE = FINE_SIZE // 2

_MAX_BLANK_LEVEL, _MAX_BLANK_COUNT = 25, 2  # a blank row or column has at most so many brighter pixels


def run_trimmed(graph: Graph, images: Array, margin: int) -> list[list[Array]]:
    """The outputs for each of the square `images`, less `margin` pixels at two opposite sides if blank.

    A head is narrower than it is long, so this saves a fifth of the pixels, and more near the vertex.
    """
    size, is_bright = images.shape[1], images > _MAX_BLANK_LEVEL
    is_occupied = np.stack([is_bright.sum(2), is_bright.sum(1)], axis=1) > _MAX_BLANK_COUNT
    margins = margin * ~(is_occupied | is_occupied[..., ::-1])[..., :margin].any(2)
    outputs: dict[int, list[Array]] = {}
    for rows, columns in np.unique(margins, axis=0):
        indices = np.flatnonzero((margins == (rows, columns)).all(1))
        trimmed = images[indices, rows : size - rows, columns : size - columns]
        outputs |= {index: values for index, *values in zip(indices, *graph(trimmed), strict=True)}
    return [outputs[index] for index in range(len(images))]


@dataclass(frozen=True, eq=False)
class SliceLogits:
    """A U-Net's float32 outputs for one slice.

    `presence`: the logit that the slice shows a tumour. `types`, (types,): the logits of its type. `novelty`
    grows with the lesion's distance from every known type. `masks`, (channels, MASK_SIZE, MASK_SIZE): logits
    of the tumour, then of `TISSUES` if the network has them. `embedding`: the features under the mask.
    """

    presence: float
    types: Array
    novelty: float
    masks: Array
    embedding: Array

    @classmethod
    def predict(
        cls, graph: Graph, images: Array, *, margin: int = 0, mirrored: bool = False
    ) -> list[SliceLogits]:
        """One result for each of `images`, uint8 with shape (slices, size, size). See `run_trimmed`."""
        columns, results = slice(None, None, -1 if mirrored else 1), []
        for tumor, presence, types, novelty, *tissues, embedding in run_trimmed(
            graph, images[..., columns], margin
        ):
            masks = np.concatenate([tumor[None], *tissues])[..., columns]
            padding = [((images.shape[1] // 2 - length) // 2,) for length in tumor.shape]
            padded = np.pad(masks, [(0,), *padding], constant_values=-LOGIT_CLIP)
            resized = np.stack([cv2.resize(mask, (MASK_SIZE, MASK_SIZE)) for mask in padded])
            results.append(cls(float(presence), types, float(novelty), resized, embedding))
        return results

    @classmethod
    def average(cls, logits: Sequence[SliceLogits]) -> SliceLogits:
        """The embedding is that of the first, since each network has its own space."""
        fields = zip(*((one.presence, one.types, one.novelty, one.masks) for one in logits), strict=True)
        presence, types, novelty, masks = (np.mean(values, axis=0) for values in fields)
        return cls(float(presence), types, float(novelty), masks, logits[0].embedding)

    @property
    def finding_logit(self) -> float:
        """The peak logit of `FINDING_TISSUES`; -inf if the network maps none."""
        return float(self.masks[1:][-len(FINDING_TISSUES) :].max(initial=-np.inf))
