import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve

from brainsieve.methods.network.calibration import Calibration
from brainsieve.models import metrics


@pytest.mark.parametrize("success_count", [0, 1, 7, 19, 20])
@pytest.mark.parametrize("studies_per_patient", [1, 5])
def test_patients_with_identical_studies_give_the_clopper_pearson_interval(
    success_count, studies_per_patient
):
    patients = np.repeat(np.arange(20), studies_per_patient)
    estimate = metrics.estimate_proportion(patients < success_count, patients)
    assert estimate.value == success_count / 20
    assert estimate.interval == pytest.approx(list(binomtest(success_count, 20).proportion_ci()))


def test_no_miss_in_a_small_sample_leaves_a_wide_interval():
    estimate = metrics.estimate_proportion(np.ones(100), np.arange(100), unseen_failure_weight=200)
    assert (estimate.value, estimate.high) == (1, 1)
    assert estimate.low == pytest.approx(100 / (100 + 200 * -np.log(0.025)), abs=0.005)


def test_calibration_matches_scikit_learn_and_weights_equal_repeated_cases():
    rng = np.random.default_rng(0)
    probabilities, weights = rng.random(300).round(1), rng.integers(1, 4, 300)
    has_tumor = rng.random(300) < probabilities
    bins = metrics.compute_calibration(has_tumor, probabilities, weights)
    fractions, means = calibration_curve(
        has_tumor.repeat(weights), probabilities.repeat(weights), n_bins=10, strategy="uniform"
    )
    assert [entry.tumor_fraction for entry in bins] == pytest.approx(fractions)
    assert [entry.mean_probability for entry in bins] == pytest.approx(means)


@given(
    st.lists(st.tuples(st.floats(-30, 40), st.floats(1, 100)), min_size=1, max_size=20),
    st.floats(0.01, 1),
)
def test_the_network_reaches_the_sensitivity_at_the_threshold(tumors, sensitivity):
    def decide(score, threshold=0.5):
        return Calibration().decide_label(score, True, {"glioma": 1}, 0, threshold)

    scores, weights = np.array(tumors).T
    probabilities = np.array([decide(score).tumor_probability for score in scores])
    threshold = metrics.find_threshold(probabilities, weights, sensitivity, probabilities)
    is_flagged = [decide(score, threshold).label != "no_tumor" for score in scores]
    assert 0 < threshold < 1
    assert np.average(is_flagged, weights=weights) >= sensitivity - 1e-9
    assert is_flagged == list(probabilities >= threshold)


@pytest.mark.parametrize(
    ("tumors", "others", "sensitivity", "expected"),
    [
        ([0.9, 0.8, 0.4567, 0.1], [], 0.75, 0.45),
        ([0.9, 0.8, 0.4567, 0.1], [0.4551], 0.75, 0.456),
        ([0.9, 0.8, 0.4567, 0.1], [], 0.76, 0.099),
        ([1.0], [0.2], 1, 0.99),
        ([0.9, 0.0], [], 1, None),
    ],
)
def test_the_threshold_is_short_and_flags_no_more_than_necessary(tumors, others, sensitivity, expected):
    weights = np.ones(len(tumors))
    assert (
        metrics.find_threshold(np.array(tumors), weights, sensitivity, np.array(tumors + others)) == expected
    )
