"""The logits of one series, and the score and the lesions that follow from them."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from brainsieve.imaging.score_maps import LOGIT_CLIP, MIN_COMPONENT_LOGIT, ScoreMap
from brainsieve.imaging.volume import Array


@dataclass(frozen=True, eq=False)
class Presence:
    """Per-slice logits that a tumour is visible, each with shape (slices,).

    `intermediate` is the higher logit half a step above or below a slice, or -inf if not computed.
    """

    logits: Array
    intermediate: Array

    def compute_slice_scores(self, isolation_penalty: float) -> Array:
        """The mean of each slice and its highest neighbour, since most false alarms span one slice."""
        logits = self.logits.clip(-LOGIT_CLIP, LOGIT_CLIP)
        if len(logits) == 1:
            return logits
        padded = np.pad(logits, 1, constant_values=-LOGIT_CLIP)
        neighbours = np.maximum(padded[:-2], padded[2:]).clip(logits - 2 * isolation_penalty, logits)
        return (logits + np.maximum(neighbours, np.minimum(self.intermediate, LOGIT_CLIP))) / 2


@dataclass(frozen=True, eq=False)
class SeriesPrediction:
    """`tumor` and `tissues` are mask logits; `tissues` is empty for a model of format 1.

    `presence` covers `HeadCrop.select_slices`, and `image` is those slices at the coarse size. `tumor` and
    `slice_scores` span the refined ones. `type_logits`, `novelty` and `embedding` are means over the lesion.
    `slice_embeddings` has each refined slice's, by its index in the volume.
    """

    presence: Presence
    slice_scores: Array
    type_logits: Array
    novelty: float
    embedding: Array
    tumor: ScoreMap
    tissues: dict[str, ScoreMap]
    image: ScoreMap
    slice_embeddings: dict[int, Array]

    @cached_property
    def score(self) -> float:
        return float(self.slice_scores.max())

    def select_lesions(self, min_score: float) -> ScoreMap:
        """`tumor`, without the 3D components that touch no slice with `min_score`."""
        logits, best = self.tumor.values.copy(), self.slice_scores.argmax()
        # A flagged series always has a mask.
        logits[best] += max(0, 2 * MIN_COMPONENT_LOGIT - logits[best].max())
        kept = (logits > 0) & (self.slice_scores >= min_score)[:, None, None]
        order = np.arange(len(logits))
        for index, neighbour in (
            *zip(order[1:], order, strict=False),
            *zip(order[-2::-1], order[::-1], strict=False),
        ):
            if kept[neighbour].any():
                labels = cv2.connectedComponents((logits[index] > 0).view(np.uint8))[1]
                touched = np.unique(labels[kept[neighbour]])
                kept[index] |= np.isin(labels, touched[touched > 0])
        cropped, inside = (
            ScoreMap(values, self.tumor.affine).crop_to_bounds(kept, 6) for values in (logits, kept)
        )
        return ScoreMap(np.where(inside.values, cropped.values, -np.abs(cropped.values)), cropped.affine)
