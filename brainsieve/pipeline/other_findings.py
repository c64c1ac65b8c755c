"""Infarcts and white matter disease outside the tumour."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from brainsieve.anatomy.lesions import measure_lesions
from brainsieve.imaging.score_maps import LOGIT_CLIP
from brainsieve.pipeline.series_segmentation import SeriesSegmentation
from brainsieve.schema.findings import OtherFinding

_CONFIDENT_LOGIT = 2
# For each kind: the minimum number of cells above `_CONFIDENT_LOGIT`, and the minimum volume in millilitres.
_MIN_SIZES = {"infarct": (30, 1.0), "white_matter": (16, 0.5)}


def detect_other_findings(segmentations: Sequence[SeriesSegmentation]) -> list[OtherFinding]:
    """They are measured on the first FLAIR series, if the method maps them."""
    flair = next(
        (
            other
            for other in segmentations
            if other.series.sequence == "flair" and "infarct" in other.outline.tissues
        ),
        None,
    )
    if flair is None:
        return []
    findings = []
    for kind, (min_cell_count, min_volume_ml) in _MIN_SIZES.items():
        scores = flair.outline.tissues[kind]
        for other in segmentations:
            if other.outline.flagged and (affine := flair.compute_affine_to(other)) is not None:
                near_tumor = (
                    other.outline.tumor.apply_transform(other.view.affine).resample_to_grid(
                        scores.apply_transform(affine)
                    )
                    > -LOGIT_CLIP / 2
                )
                scores = replace(scores, values=np.where(near_tumor, -LOGIT_CLIP, scores.values))
        if np.count_nonzero(scores.values > _CONFIDENT_LOGIT) < min_cell_count:
            continue
        lesions = measure_lesions(scores.to_mask(flair.view.shape), flair.geometry)
        volumes_ml = [lesion.volume_ml for lesion in lesions if lesion.volume_ml is not None]
        if lesions and (not volumes_ml or sum(volumes_ml) >= min_volume_ml):
            total_ml, largest = sum(volumes_ml) if volumes_ml else None, lesions[0]
            findings.append(OtherFinding(kind, len(lesions), total_ml, largest.side, largest.region))
    return findings
