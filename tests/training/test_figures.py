import pytest

from brainsieve.models.metrics import estimate_mean
from brainsieve.training.evaluation import SKIPPED, Outcome
from brainsieve.training.figures import summarise_outcomes


def make_outcome(patient, truth, label, *, sequences=("t1",), whole=True, dice=None):
    return Outcome("site", "study", patient, "image", sequences, whole, truth, label, None, None, None, dice)


def test_a_perfect_score_gets_the_exact_interval_of_its_patients():
    estimate = estimate_mean([(f"p{number % 20}", True) for number in range(400)])
    assert (estimate.value, estimate.high, estimate.cases, estimate.patients) == (1, 1, 400, 20)
    assert estimate.low == pytest.approx(0.025 ** (1 / 20))


def test_one_case_for_each_patient_gives_clopper_pearson():
    estimate = estimate_mean([(f"p{number}", number < 5) for number in range(20)])
    assert (estimate.low, estimate.high) == pytest.approx((0.0866, 0.4910), abs=1e-4)


def test_more_slices_of_the_same_patients_do_not_narrow_the_interval():
    observations = [(f"p{number}", number < 15) for number in range(20)]
    few, many = estimate_mean(observations * 2), estimate_mean(observations * 50)
    assert (few.low, few.high) == (many.low, many.high)
    assert 0.5 < many.low < 0.6 and many.high >= 0.9


def test_one_patients_dice_has_no_interval():
    assert estimate_mean([("p", 0.8), ("p", 0.6)]).low is None


def test_a_skip_is_a_miss_but_no_false_alarm():
    (group,) = summarise_outcomes(
        [
            make_outcome("a", "glioma", "glioma", dice=0.9),
            make_outcome("b", "glioma", "tumor", dice=0.6),
            make_outcome("c", "glioma", "pituitary"),
            make_outcome("d", "glioma", SKIPPED, dice=0.0),
            make_outcome("e", "no_tumor", "no_tumor"),
            make_outcome("f", "no_tumor", "no_tumor"),
            make_outcome("g", "no_tumor", "glioma"),
            make_outcome("h", "no_tumor", SKIPPED),
        ]
    )
    figures = (group.accuracy, group.sensitivity, group.specificity, group.dice, group.wrong_type)
    assert [figure.value for figure in figures] == [3 / 8, 3 / 4, 2 / 4, 0.5, 1 / 4]
    assert group.tumor_or_not.value == 5 / 8
    assert (group.skipped, group.false_alarms_per_1000.value) == (2, 250)
    assert group.confusion["no_tumor"] == {"no_tumor": 2, "glioma": 1, SKIPPED: 1}


def test_a_study_counts_once_together_and_once_for_each_sequence():
    groups = summarise_outcomes(
        [
            make_outcome("a", "glioma", "glioma", sequences=("flair", "t1")),
            make_outcome("a", "glioma", "glioma", sequences=("flair",), whole=False),
            make_outcome("a", "glioma", "no_tumor", sequences=("t1",), whole=False),
            make_outcome("b", "glioma", "glioma", sequences=("flair",)),
        ]
    )
    metrics_by_sequence = {group.sequence: (group.cases, group.sensitivity.value) for group in groups}
    assert metrics_by_sequence == {"all": (2, 1), "flair": (2, 1), "t1": (1, 0)}
