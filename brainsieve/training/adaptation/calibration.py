"""Fits the site's probability of a tumour: Platt scaling, with a bounded shift of the operating point."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from brainsieve.methods.site_classifier import convert_to_log_odds
from brainsieve.models import SiteManifest
from brainsieve.training.adaptation.examples import Example, compute_patient_weights

MIN_CLASS_PATIENTS = 20  # with a tumour, and without one
_MIN_STRICTER_PATIENTS = 50  # with a tumour, for the operating point to rise
_STRICTER_MARGIN = 2.0  # log odds between the operating point and the lowest tumour that was found
_MAX_SHIFT = 2.0  # of the operating point, in log odds
_SLOPE_BOUNDS = (0.25, 4.0)
_PENALTY = 2.0  # on the squared distance from the current slope and operating point


def can_calibrate(examples: Sequence[Example]) -> bool:
    return all(
        len({example.patient for example in examples if example.has_tumor == has_tumor}) >= MIN_CLASS_PATIENTS
        for has_tumor in (True, False)
    )


def fit_calibration(examples: Sequence[Example], current: SiteManifest, *, may_rise: bool) -> SiteManifest:
    """Return `current` with a new slope and intercept. The operating point rises only if it `may_rise`.

    Both classes get equal weight, since labelled studies are seldom a random sample of the archive.
    """
    log_odds = np.array([example.observation.log_odds for example in examples])
    has_tumor = np.array([example.has_tumor for example in examples])
    weights = compute_patient_weights(examples)
    tumor_weight, healthy_weight = weights[has_tumor].sum(), weights[~has_tumor].sum()
    weights *= min(tumor_weight, healthy_weight) / np.where(has_tumor, tumor_weight, healthy_weight)
    offset, cutoff = convert_to_log_odds(current.threshold), current.get_min_log_odds(current.threshold)
    max_cutoff, found = cutoff, log_odds[has_tumor & (log_odds >= cutoff)]
    if may_rise and tumor_weight >= _MIN_STRICTER_PATIENTS and found.size:
        max_cutoff = np.clip(found.min() - _STRICTER_MARGIN, cutoff, cutoff + _MAX_SHIFT)
    initial = np.array([current.slope, cutoff])

    def compute_loss(parameters: np.ndarray) -> float:
        logits = parameters[0] * (log_odds - parameters[1]) + offset
        losses = np.logaddexp(0, np.where(has_tumor, -logits, logits))
        return weights @ losses + _PENALTY * np.square(parameters - initial).sum()

    slope, cutoff = minimize(
        compute_loss, initial, bounds=[_SLOPE_BOUNDS, (cutoff - _MAX_SHIFT, max_cutoff)]
    ).x
    return replace(current, slope=float(slope), intercept=float(offset - slope * cutoff))
