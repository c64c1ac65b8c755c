"""Sampling weights: how many studies each labelled study represents. Arrays have shape (study,).

Reference diagnoses are taken to be independent of the model's answer, and have a weight of 1. Verdicts are
not independent, so the other studies form strata, each of which needs its own evidence:

- Flagged studies are reviewed in order of probability, so they need verdicts in every probability band.
- Cleared studies need a random sample, or a verdict each.
"""

from dataclasses import dataclass, replace

import numpy as np

from brainsieve.models.metrics import Floats, estimate_proportion
from brainsieve.schema.validation import Basis, NoteCode

type Mask = np.typing.NDArray[np.bool_]

_MIN_BAND_COUNT, _MAX_BAND_COUNT = 2, 10
_VERDICTS_PER_BAND = 8  # so that verdicts in random order almost never leave a band empty


@dataclass(frozen=True, kw_only=True)
class Design:
    """How the studies of a selection got their labels.

    `has_tumor`: the ground truth, where `is_labelled`.
    `inclusion_probability`: of being drawn in any random sample so far.
    `is_in_draw_scope`: it had a result when a sample was drawn from its batch or from the archive.
    `is_excluded`: its label must not be used, since the model was fitted to its patient.
    """

    is_analysed: Mask
    is_flagged: Mask
    probability: Floats
    is_labelled: Mask
    has_tumor: Mask
    has_reference: Mask
    is_drawn: Mask
    inclusion_probability: Floats
    is_in_draw_scope: Mask
    is_excluded: Mask


@dataclass(frozen=True)
class Weights:
    """`values` are 0 for unused studies. The used ones represent the studies of `is_represented`."""

    values: Floats
    is_represented: Mask


@dataclass(frozen=True)
class Weighting:
    """`overall` weighs sensitivity and specificity. `flagged` weighs precision, and needs no random sample.

    `gaps` says why `basis` is not the archive.
    """

    basis: Basis
    overall: Weights
    flagged: Weights
    gaps: frozenset[NoteCode]


def compute_weighting(design: Design) -> Weighting:
    """Weigh the labelled studies for the widest `Basis` that they support."""
    is_usable = design.is_analysed & ~design.is_excluded
    population = _select_population(design, is_usable)
    design = replace(design, is_labelled=design.is_labelled & is_usable, is_drawn=design.is_drawn & is_usable)
    weights, gaps = _weigh_strata(design, population)
    is_reference = design.has_reference & is_usable
    if not gaps and design.is_labelled.any():
        return Weighting(Basis.ARCHIVE, weights, weights, gaps)
    no_weights = Weights(np.zeros(len(population)), np.zeros_like(population))
    flagged = None if NoteCode.UNREVIEWED_FLAGGED in gaps else weights
    frame_weights, frame_gaps = _weigh_strata(design, population & design.is_in_draw_scope)
    if not frame_gaps and np.count_nonzero(frame_weights.values) > is_reference.sum():
        return Weighting(Basis.SAMPLING_FRAME, frame_weights, flagged or frame_weights, gaps)
    reference_weights = Weights(is_reference.astype(float), is_reference)
    if not flagged:
        flagged = reference_weights if is_representative(design, is_reference) else no_weights
    return Weighting(Basis.REFERENCE if is_reference.any() else Basis.NONE, reference_weights, flagged, gaps)


def is_representative(design: Design, members: Mask) -> bool:
    """Whether `members` have both classes, and a flagged fraction that is consistent with the selection's."""
    if len(np.unique(design.has_tumor[members])) < 2:
        return False
    fraction = estimate_proportion(design.is_flagged[members], np.flatnonzero(members))
    assert fraction and fraction.low is not None and fraction.high is not None
    return bool(fraction.low <= design.is_flagged[design.is_analysed].mean() <= fraction.high)


def _select_population(design: Design, is_usable: Mask) -> Mask:
    """Return the studies to represent.

    Excluded studies that were chosen for review remain as unlabelled members, since removing mostly flagged
    studies would lower the sensitivity. They are removed if all others are labelled and some are flagged.
    """
    if design.is_labelled[is_usable].all() and design.is_flagged[is_usable].any():
        return is_usable
    has_stratum = design.is_flagged | (design.inclusion_probability > 0)
    return is_usable | (design.is_analysed & ~design.has_reference & has_stratum)


def _weigh_strata(design: Design, population: Mask) -> tuple[Weights, frozenset[NoteCode]]:
    """Return the weights, and the reason for each stratum that has none."""
    values, gaps = (population & design.has_reference).astype(float), set()
    was_eligible = design.inclusion_probability > 0
    for is_flagged, is_eligible in ((True, True), (True, False), (False, True), (False, False)):
        in_stratum = (design.is_flagged == is_flagged) & (was_eligible == is_eligible)
        stratum = np.flatnonzero(population & ~design.has_reference & in_stratum)
        weights: Floats | None
        if design.is_labelled[stratum].all():
            weights = np.ones(len(stratum))
        elif is_flagged:
            weights, gap = _weigh_bands(design, stratum), NoteCode.UNREVIEWED_FLAGGED
        elif is_eligible and design.is_drawn[stratum].any():
            weights, gap = _weigh_sample(design, stratum), NoteCode.UNREVIEWED_SAMPLE
        else:
            weights, gap = None, NoteCode.UNSAMPLED_CLEARED
        if weights is None:
            gaps.add(gap)
        else:
            values[stratum] = weights
    return Weights(values, population), frozenset(gaps)


def _weigh_bands(design: Design, indices: np.typing.NDArray[np.intp]) -> Floats | None:
    """Let the labelled `indices` represent their quantile band of probability. None if a band has none."""
    probability, is_labelled = design.probability[indices], design.is_labelled[indices]
    band_count = np.clip(is_labelled.sum() // _VERDICTS_PER_BAND, _MIN_BAND_COUNT, _MAX_BAND_COUNT)
    edges = np.quantile(probability, np.arange(1, band_count) / band_count)
    bands = np.unique(np.searchsorted(edges, probability), return_inverse=True)[1]
    labelled_counts = np.bincount(bands, is_labelled)
    return is_labelled * (np.bincount(bands) / labelled_counts)[bands] if labelled_counts.all() else None


def _weigh_sample(design: Design, indices: np.typing.NDArray[np.intp]) -> Floats | None:
    """Weigh the cleared studies `indices` by inverse inclusion probability. None if too few are reviewed.

    A study that was reviewed without being drawn represents only itself. It is one of those that the drawn
    studies of its class represent, so it is deducted from their weights rather than counted twice.
    """
    is_drawn, is_labelled = design.is_drawn[indices], design.is_labelled[indices]
    if (response_weights := _weigh_bands(design, indices[is_drawn])) is None:
        return None
    weights = np.zeros(len(indices))
    weights[is_drawn] = response_weights / design.inclusion_probability[indices[is_drawn]]
    represented_counts = np.maximum(weights * len(indices) / weights.sum() - 1, 0)
    for in_class in (design.has_tumor[indices], ~design.has_tumor[indices]):
        if class_total := represented_counts[in_class].sum():
            undrawn_count = np.count_nonzero(in_class & is_labelled & ~is_drawn)
            represented_counts[in_class] *= max(0, 1 - undrawn_count / class_total)
    return is_labelled + represented_counts * np.count_nonzero(~is_labelled) / represented_counts.sum()
