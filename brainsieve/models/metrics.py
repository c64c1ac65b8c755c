"""The metrics of `evaluate`, `validate`, `adapt` and the precision page. All intervals are 95%.

Arrays have shape (case,). SciPy and scikit-learn are imported on use, since each takes up to a second.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Decimal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainsieve.schema.validation import CalibrationBin, Estimate, Roc

type Floats = NDArray[np.float64]

_TAIL_PROBABILITY = 0.025
_Z_95 = 1.96  # the standard normal quantile for a 95% interval
_BOOTSTRAP_RESAMPLE_COUNT = 2000
_MIN_BOOTSTRAP_PATIENTS = 10  # with fewer, the bootstrap interval of a proportion is far too narrow
_CASES_PER_BIN, _MAX_BIN_COUNT = 10, 10
_THRESHOLD_MARGIN = 1e-4  # in log odds; far above the rounding error of a recomputed score
_MAX_THRESHOLD = 1 - 1e-9  # a probability of 1 has no finite log odds


def estimate_proportion(
    is_success: ArrayLike,
    patients: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    unseen_success_weight: float = 0,
    unseen_failure_weight: float = 0,
) -> Estimate | None:
    """Return the weighted proportion of `is_success`, or None if no case has a positive weight.

    The interval treats the weighted totals of successes and of failures as gamma variables whose variances
    are sums over `patients`, and adds one patient to the opposite total for each bound. For unweighted
    patients with one case each, that is the Clopper-Pearson interval, so it is valid at 0% and 100%.

    The added patient has the typical weight of these patients, or the `unseen_*_weight` if that is higher.
    Pass the weight of a sampled study there if a sample could have contained such a case.
    """
    weights = np.ones(np.shape(is_success)) if weights is None else np.asarray(weights, float)
    if not (is_used := weights > 0).any():
        return None
    weights, is_success = weights[is_used], np.asarray(is_success, bool)[is_used]
    patient_indices = np.unique(np.asarray(patients)[is_used], return_inverse=True)[1]
    successes, failures = (np.bincount(patient_indices, weights * mask) for mask in (is_success, ~is_success))
    typical_weight = compute_typical_weight(successes + failures)
    return Estimate(
        float(successes.sum() / (successes.sum() + failures.sum())),
        _compute_lower_bound(successes, failures, max(typical_weight, unseen_failure_weight)),
        1 - _compute_lower_bound(failures, successes, max(typical_weight, unseen_success_weight)),
        len(weights),
        len(successes),
    )


def compute_typical_weight(weights: Floats) -> float:
    """Return the weighted mean of `weights` themselves, or 0 if their sum is 0."""
    return float(weights @ weights / weights.sum()) if weights.any() else 0.0


def _compute_lower_bound(successes: Floats, failures: Floats, added_failure_weight: float) -> float:
    """Return the lower bound of a proportion from each patient's weighted successes and failures."""
    from scipy.special import betaincinv

    if not successes.any():
        return 0.0
    failures = np.append(failures, added_failure_weight)
    success_scale, failure_scale = compute_typical_weight(successes), compute_typical_weight(failures)
    quantile = betaincinv(successes.sum() / success_scale, failures.sum() / failure_scale, _TAIL_PROBABILITY)
    return float(success_scale * quantile / (success_scale * quantile + failure_scale * (1 - quantile)))


def estimate_mean(observations: Sequence[tuple[str, float]], scale: int = 1) -> Estimate | None:
    """Return the mean of (patient, value) pairs times `scale`, with a bootstrap interval over patients.

    Boolean values get the exact binomial interval (Clopper-Pearson) over patients instead, if each patient
    has one case, if there are few patients, or if all patients have the same proportion.
    """
    if not observations:
        return None
    by_patient = defaultdict(list)
    for patient, value in observations:
        by_patient[patient].append(value)
    sums, counts = np.array([(sum(values), len(values)) for values in by_patient.values()], float).T
    mean, patients = float(sums.sum() / counts.sum()), len(counts)
    is_binary = all(isinstance(value, bool) for _, value in observations)
    if is_binary and (counts.max() == 1 or patients < _MIN_BOOTSTRAP_PATIENTS or np.ptp(sums / counts) == 0):
        low, high = _compute_exact_interval(mean * patients, patients)
    elif patients > 1:
        low, high = _compute_bootstrap_interval(sums, counts)
    else:
        return Estimate(mean * scale, None, None, len(observations), patients)
    return Estimate(mean * scale, float(low) * scale, float(high) * scale, len(observations), patients)


def _compute_exact_interval(successes: float, trials: int) -> tuple[float, float]:
    from scipy.special import betaincinv

    failures = trials - successes
    return (
        betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes > 0 else 0.0,
        betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures > 0 else 1.0,
    )


def _compute_bootstrap_interval(sums: Floats, counts: Floats) -> tuple[float, float]:
    from scipy.stats import bootstrap

    return bootstrap(
        (sums, counts),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        n_resamples=_BOOTSTRAP_RESAMPLE_COUNT,
        batch=100,
        paired=True,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval


def compute_wilson_interval(successes: int, trials: int) -> list[float]:
    """Return [lower, upper] for `trials` independent trials, which must be at least 1."""
    centre = (successes + _Z_95**2 / 2) / (trials + _Z_95**2)
    half_width = (
        _Z_95 * math.sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4) / (trials + _Z_95**2)
    )
    return [max(0.0, centre - half_width), min(1.0, centre + half_width)]


def compute_roc(has_tumor: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> Roc:
    """Return the ROC curve. Both classes must have a case with a positive weight."""
    from sklearn.metrics import auc, roc_curve

    false_positive_rates, true_positive_rates, _ = roc_curve(has_tumor, scores, sample_weight=weights)
    area = float(auc(false_positive_rates, true_positive_rates))
    return Roc(false_positive_rates.tolist(), true_positive_rates.tolist(), area)


def compute_calibration(
    has_tumor: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> list[CalibrationBin]:
    """Return the non-empty ones of 2 to 10 equal-width bins. `weights` must be positive.

    The bins are those of scikit-learn's `calibration_curve`, which takes no weights.
    """
    probabilities = np.asarray(probabilities, float)
    weights = np.ones(len(probabilities)) if weights is None else np.asarray(weights, float)
    bin_count = int(np.clip(len(probabilities) // _CASES_PER_BIN, 2, _MAX_BIN_COUNT))
    bin_indices = np.searchsorted(np.linspace(0, 1, bin_count + 1)[1:-1], probabilities)
    return [
        CalibrationBin(
            float(np.average(probabilities[in_bin], weights=weights[in_bin])),
            float(np.average(np.asarray(has_tumor)[in_bin], weights=weights[in_bin])),
            int(in_bin.sum()),
        )
        for in_bin in (bin_indices == index for index in np.unique(bin_indices))
    ]


def find_threshold(
    tumor_probabilities: Floats, weights: Floats, sensitivity: float, all_probabilities: Floats
) -> float | None:
    """Return a threshold in (0, 1) that flags at least the weighted fraction `sensitivity` of the tumours.

    It is a short decimal strictly below the last probability that must be flagged, so rounding cannot lose
    that tumour. It flags no more of `all_probabilities` than necessary. None if that probability is 0.
    """
    order = np.argsort(-tumor_probabilities)
    cumulative_weights = np.cumsum(weights[order])
    index = np.searchsorted(cumulative_weights / cumulative_weights[-1], sensitivity - 1e-12)
    if (required := min(float(tumor_probabilities[order[index]]), _MAX_THRESHOLD)) <= 0:
        return None
    highest = Decimal(required / (required + (1 - required) * math.exp(_THRESHOLD_MARGIN)))
    next_lower = all_probabilities[all_probabilities < float(highest)].max(initial=0)
    candidates = (
        float(highest.quantize(Decimal(10) ** (highest.adjusted() - decimal_count), ROUND_FLOOR))
        for decimal_count in range(1, 15)
    )
    return next((candidate for candidate in candidates if candidate > next_lower), float(highest))
