"""The weighted estimators, against simulated archives whose ground truth is known."""

import numpy as np
import pytest

from brainsieve.db.queries.labelled_studies import Draw, ModelAnswer, Verdicts
from brainsieve.schema.validation import Basis, NoteCode
from brainsieve.service.validation.cohort import Cohort, compute_inclusion
from brainsieve.service.validation.scoring import Domain, Scorer
from brainsieve.service.validation.weighting import compute_weighting
from tests.simulated_archives import simulate_archive

STUDY_COUNT = 1500
ALL, NONE = np.ones(STUDY_COUNT, bool), np.zeros(STUDY_COUNT, bool)
FIRST_HALF = np.arange(STUDY_COUNT) < STUDY_COUNT // 2
BLANK_ANSWER = ModelAnswer(*[None] * len(ModelAnswer._fields))


class Simulation:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.archive = simulate_archive(self.rng, STUDY_COUNT)
        self.is_flagged, self.has_tumor = self.archive.is_flagged, self.archive.has_tumor
        self.draws, self.is_drawn = [], NONE.copy()

    def draw_sample(self, count, scope=ALL):
        is_eligible = scope & ~self.is_flagged
        self.is_drawn[self.rng.choice(np.flatnonzero(is_eligible & ~self.is_drawn), count, replace=False)] = (
            True
        )
        results = {index: is_eligible[index] for index in np.flatnonzero(scope)}
        self.draws.append(Draw(count, len(self.draws), results))
        return self.is_drawn

    def choose_randomly(self, probability):
        return self.rng.random(STUDY_COUNT) < probability

    def score(self, reviewed=NONE, diagnosed=NONE, excluded=NONE, group=ALL):
        archive = self.archive
        answers = [
            BLANK_ANSWER._replace(
                study_id=index,
                patient=patient,
                label="glioma" if probability >= 0.5 else "no_tumor",
                tumor_probability=probability,
                reference_label=archive.get_true_label(index) if diagnosed[index] else None,
                is_drawn=self.is_drawn[index],
            )
            for index, (patient, probability) in enumerate(
                zip(archive.patients, archive.probability, strict=True)
            )
        ]
        verdicts = Verdicts(
            {index: archive.get_true_label(index) for index in np.flatnonzero(reviewed)}, set()
        )
        inclusion = compute_inclusion(self.draws, range(STUDY_COUNT))
        cohort = Cohort(answers, list(map(verdicts.get_truth, answers)), verdicts, *inclusion)
        design = cohort.build_design(set(np.flatnonzero(excluded)))
        self.weighting = compute_weighting(design)
        return Scorer(cohort, design, self.weighting, Domain(ALL)).compute_performance(group)

    def compute_true_rates(self, members=ALL):
        is_flagged, has_tumor = self.is_flagged[members], self.has_tumor[members]
        return [is_flagged[has_tumor].mean(), 1 - is_flagged[~has_tumor].mean(), has_tumor[is_flagged].mean()]


def get_rates(performance):
    return [performance.sensitivity, performance.specificity, performance.precision]


def review_flagged_and_sample(simulation):
    return simulation.score(simulation.is_flagged | simulation.draw_sample(200))


def review_a_tiny_sample(simulation):
    return simulation.score(simulation.is_flagged | simulation.draw_sample(15))


def review_mostly_high_probabilities(simulation):
    is_chosen = simulation.choose_randomly(simulation.archive.probability**2)
    return simulation.score(is_chosen & simulation.is_flagged | simulation.draw_sample(200))


def also_review_suspicious_cleared_studies(simulation):
    is_suspicious = simulation.has_tumor & simulation.choose_randomly(0.5)
    return simulation.score(simulation.is_flagged | is_suspicious | simulation.draw_sample(300))


def sample_the_suspicious_studies_more_densely(simulation):
    simulation.draw_sample(120, simulation.archive.probability > 0.25)
    return simulation.score(simulation.is_flagged | simulation.draw_sample(150))


def add_a_registry_of_tumors(simulation):
    is_registered = simulation.has_tumor & (simulation.archive.patients % 2 == 0)
    return simulation.score(simulation.is_flagged | simulation.draw_sample(200), is_registered)


def exclude_many_flagged_patients(simulation):
    is_fitted = simulation.is_flagged & FIRST_HALF
    return simulation.score(simulation.is_flagged | simulation.draw_sample(400), excluded=is_fitted)


@pytest.mark.parametrize("repeat_count", [12, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("label_and_score", "max_bias"),
    [
        (review_flagged_and_sample, 0.02),
        (review_a_tiny_sample, 0.06),
        (review_mostly_high_probabilities, 0.02),
        (also_review_suspicious_cleared_studies, 0.02),
        (sample_the_suspicious_studies_more_densely, 0.02),
        (add_a_registry_of_tumors, 0.02),
        (exclude_many_flagged_patients, 0.02),
    ],
)
def test_estimates_are_unbiased_and_intervals_cover_the_truth(label_and_score, max_bias, repeat_count):
    errors, is_covered = [], []
    for simulation in map(Simulation, range(repeat_count)):
        performance, true_rates = label_and_score(simulation), simulation.compute_true_rates()
        if simulation.weighting.basis is Basis.ARCHIVE:
            errors.append(np.subtract(get_rates(performance), true_rates))
            intervals = [
                getattr(performance, f"{name}_interval")
                for name in ("sensitivity", "specificity", "precision")
            ]
            is_covered.append(
                [low <= rate <= high for (low, high), rate in zip(intervals, true_rates, strict=True)]
            )
    assert len(errors) >= 0.9 * repeat_count
    standard_errors = np.std(errors, axis=0) / np.sqrt(len(errors))
    assert (np.abs(np.mean(errors, axis=0)) <= max_bias + 2 * standard_errors).all()
    assert (np.mean(is_covered, axis=0) >= 0.9).all()


@pytest.fixture
def simulation():
    return Simulation(0)


def test_a_fully_labelled_archive_gives_its_plain_rates(simulation):
    simulation.draw_sample(50)
    assert get_rates(simulation.score(ALL, FIRST_HALF)) == pytest.approx(simulation.compute_true_rates())


def test_verdicts_on_flagged_and_suspicious_studies_give_only_the_precision(simulation):
    performance = simulation.score(simulation.archive.probability > 0.3)
    assert get_rates(performance) == [None, None, pytest.approx(simulation.compute_true_rates()[2])]
    assert simulation.weighting.gaps == {NoteCode.UNSAMPLED_CLEARED}
    assert performance.missed_count > 0 and performance.roc is None


def test_lists_that_are_reviewed_only_from_the_top_give_no_estimate(simulation):
    probability = simulation.archive.probability
    performance = simulation.score((probability > 0.8) | simulation.draw_sample(200) & (probability > 0.1))
    assert get_rates(performance) == [None, None, None]
    assert simulation.weighting.gaps == {NoteCode.UNREVIEWED_FLAGGED, NoteCode.UNREVIEWED_SAMPLE}


def test_a_registry_of_tumors_gives_only_the_sensitivity(simulation):
    performance = simulation.score(diagnosed=simulation.has_tumor & FIRST_HALF)
    assert get_rates(performance) == [pytest.approx(simulation.compute_true_rates(FIRST_HALF)[0]), None, None]


def test_a_case_control_list_gives_no_precision(simulation):
    is_listed = simulation.has_tumor | simulation.choose_randomly(0.1)
    expected_rates = [*map(pytest.approx, simulation.compute_true_rates(is_listed)[:2]), None]
    assert get_rates(simulation.score(diagnosed=is_listed)) == expected_rates
    assert get_rates(simulation.score(diagnosed=FIRST_HALF)) == pytest.approx(
        simulation.compute_true_rates(FIRST_HALF)
    )


def test_a_sample_represents_only_the_studies_that_it_was_drawn_from(simulation):
    is_drawn = simulation.draw_sample(np.count_nonzero(FIRST_HALF & ~simulation.is_flagged), FIRST_HALF)
    performance = simulation.score(simulation.is_flagged | is_drawn)
    assert simulation.weighting.basis is Basis.SAMPLING_FRAME
    assert get_rates(performance)[:2] == pytest.approx(simulation.compute_true_rates(FIRST_HALF)[:2])


def test_a_subgroup_without_a_sampled_study_has_no_sensitivity(simulation):
    is_drawn = simulation.draw_sample(100)
    performance = simulation.score(simulation.is_flagged | is_drawn, group=FIRST_HALF & ~is_drawn)
    assert get_rates(performance) == [None, None, pytest.approx(simulation.compute_true_rates(FIRST_HALF)[2])]
