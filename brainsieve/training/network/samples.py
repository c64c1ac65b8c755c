"""The record of one training slice, and how often each is drawn."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntFlag

import cv2
import numpy as np

from brainsieve.imaging.volume import Array, Mask
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE

SIZE = 256
BLANK = np.zeros((SIZE, SIZE), np.uint8)
SYNTHETIC, INSERTED, DONOR_ONLY = "synthetic", "inserted", "donor_only"  # sources that no label list names

_SOURCE_WEIGHTS = {SYNTHETIC: 0.3}
_VENOUS_SINUS_WEIGHT = 2  # of the tumour-free inserted slices, since few real such heads are after contrast
# Every archive is full of T2, and few labelled sets have any. Types are learnt after contrast.
_SEQUENCE_WEIGHTS = {"t2": 1.7, "t1c": 1.6}
_TUMOR_SHARE = 0.45


class Tissue(IntFlag):
    """The bits of a label image. Those after `TUMOR` are in the order of the networks' `TISSUES`."""

    TUMOR = 1
    CORE = 2
    ENHANCING = 4
    INFARCT = 8
    PLAQUE = 16


@dataclass(frozen=True, eq=False)
class Sample:
    """One cropped slice. All arrays are uint8 with shape (SIZE, SIZE).

    `mask` is the tumour's share of each pixel, from 0 to 255, or None for a tumour without a mask. `depth` is
    the distance from the brain's edge in pixels. `tissues` holds `Tissue` bits, of which `labelled_tissues`
    are valid. `atlas_z_mm` is the mean MNI z of the brain in the slice. `rare_site` is a (row, column) at
    which to paste a tumour of a rare type, or NaN. If `is_donor`, its tumour may be pasted into other slices.
    """

    label: str
    source: str
    patient: str
    sequence: str
    is_validation: bool = False
    is_donor: bool = False
    image: Array = field(default_factory=lambda: BLANK)
    mask: Array | None = None
    depth: Array = field(default_factory=lambda: BLANK)
    tissues: Array = field(default_factory=lambda: BLANK)
    labelled_tissues: int = 0
    atlas_z_mm: float = np.nan
    rare_site: tuple[float, float] = (np.nan, np.nan)

    @property
    def has_tumor(self) -> bool:
        return self.label != NO_TUMOR

    @property
    def has_type(self) -> bool:
        """A label of plain `tumor` means an unknown type, except on an inserted lesion."""
        return self.has_tumor and (self.label != UNSURE_TYPE or self.source == INSERTED)

    @property
    def donor_mask(self) -> Mask:
        """The pixels to paste: after contrast the core, if that is labelled, and otherwise the whole mask."""
        if self.labelled_tissues & Tissue.ENHANCING:
            return self.tissues & Tissue.CORE.value > 0
        return np.asarray(self.mask) > 127


def compute_sampling_weights(samples: Sequence[Sample]) -> Array:
    """Probabilities that grow with the square root of a patient's slice count and of a group's size."""
    groups = [(sample.source, sample.sequence, sample.label) for sample in samples]
    patients = [(*group, sample.patient) for group, sample in zip(groups, samples, strict=True)]
    slice_counts = Counter(patients)
    weights = np.array([slice_counts[patient] ** -0.5 for patient in patients])
    for group in dict.fromkeys(groups):
        in_group = np.array([other == group for other in groups])
        factor = _SOURCE_WEIGHTS.get(group[0], 1) * _SEQUENCE_WEIGHTS.get(group[1], 1)
        factor *= _VENOUS_SINUS_WEIGHT if (group[0], group[2]) == (INSERTED, NO_TUMOR) else 1
        weights[in_group] *= factor * weights[in_group].sum() ** -0.5
    has_tumor = np.array([sample.has_tumor for sample in samples])
    for in_class, share in ((has_tumor, _TUMOR_SHARE), (~has_tumor, 1 - _TUMOR_SHARE)):
        weights[in_class] *= share / (weights[in_class].sum() or 1)
    return weights


def draw_samples(samples: Sequence[Sample], max_count: int, rng: np.random.Generator) -> list[Sample]:
    """At most `max_count` distinct samples, drawn by `compute_sampling_weights`."""
    if len(samples) <= max_count:
        return list(samples)
    weights = compute_sampling_weights(samples)
    return [
        samples[index]
        for index in rng.choice(len(samples), max_count, False, weights / weights.sum()).tolist()
    ]


def stack_images(samples: Sequence[Sample], size: int) -> Array:
    """uint8, with shape (len(samples), size, size)."""
    return np.stack([cv2.resize(sample.image, (size, size)) for sample in samples])


def stack_masks(samples: Sequence[Sample], size: int) -> Mask:
    """Boolean, with shape (len(samples), size, size). Every sample must have a mask."""
    return np.stack([cv2.resize(np.asarray(sample.mask), (size, size)) > 127 for sample in samples])
