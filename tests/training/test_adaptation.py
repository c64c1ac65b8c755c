"""Fitting a site model to synthetic embeddings, whose types are separable clusters."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brainsieve.errors import BrainsieveError
from brainsieve.methods.site_classifier import (
    MIN_TYPE_PROBABILITY,
    Observation,
    TypeClassifier,
    convert_to_probability,
    predict_at_site,
)
from brainsieve.models import SITE_CLASSIFIER_MEMBER, Model
from brainsieve.models.versions import compute_versions
from brainsieve.schema.adaptation import Refusal
from brainsieve.schema.findings import Prediction
from brainsieve.training.adaptation import fit_site
from brainsieve.training.adaptation.examples import Example, assign_folds

BASE_TYPES = ["glioma", "meningioma", "pituitary", "tumor"]
BASE = Model.build({"format": 2, "method": "network", "classes": ["no_tumor", *BASE_TYPES]}, {"a.onnx": b"a"})
LENGTHS = {"network": 6, "encoder": 12}


def make_examples(label, count, *, appearance=None, base_label="tumor", log_odds=6, seed=0, names=LENGTHS):
    """Return a study for each of `count` patients. Its cluster is `appearance`, or else `label`."""
    appearance = appearance or label
    rng = np.random.default_rng([seed, zlib.crc32(label.encode())])
    centre = np.random.default_rng(zlib.crc32(appearance.encode())).normal(0, 4, max(LENGTHS.values()))
    probability = convert_to_probability(log_odds)
    shares = {name: probability * (0.85 if name == base_label else 0.05) for name in BASE_TYPES}
    base = Prediction(base_label, probability, {"no_tumor": 1 - probability, **shares})
    examples = []
    for index in range(count):
        embeddings = {name: rng.normal(centre[: LENGTHS[name]]).astype(np.float16) for name in names}
        examples.append(
            Example((label, seed, index), label, Observation(base, embeddings, []), log_odds >= 0)
        )
    return examples


def predict_labels(fit, examples):
    return [
        predict_at_site(e.observation, fit.site, fit.classifier, fit.site.threshold).label for e in examples
    ]


def get_share(fit, label, **options):
    """Return the fraction of 40 unseen examples of `label` that get it."""
    return predict_labels(fit, make_examples(label, 40, seed=99, **options)).count(label) / 40


@pytest.fixture(scope="module")
def two_types():
    return make_examples("glioma", 20) + make_examples("schwannoma", 20)


@pytest.fixture(scope="module")
def fit(two_types):
    return fit_site(two_types, BASE)


def test_a_new_type_is_learnt_without_any_healthy_study(fit):
    assert (fit.report.refusal, fit.report.is_calibrated) == (None, False)
    for label in fit.report.labels:
        assert (label.before.correct_count, label.after.wrong_count, label.is_learnt) == (0, 0, True)
        assert label.after.correct_count >= 17
    assert get_share(fit, "schwannoma") >= 0.85
    assert get_share(fit, "schwannoma", names=["network"]) >= 0.85
    assert predict_labels(fit, make_examples("schwannoma", 1, names=[], base_label="glioma")) == ["glioma"]
    assert predict_labels(fit, make_examples("schwannoma", 1, log_odds=-0.1)) == ["no_tumor"]


def test_a_type_without_cases_is_kept_and_an_unknown_appearance_is_not_named(fit):
    assert get_share(fit, "pituitary", appearance="glioma", base_label="pituitary") == 1
    assert set(predict_labels(fit, make_examples("lymphoma", 20))) == {"tumor"}


def test_a_learnt_type_displaces_the_name_that_the_base_gave_it():
    fit = fit_site(
        make_examples("glioma", 20) + make_examples("schwannoma", 20, base_label="meningioma"), BASE
    )
    assert get_share(fit, "schwannoma", base_label="meningioma") >= 0.85
    assert any("meningioma" in note for note in fit.report.notes)


def test_rare_types_are_pooled_as_an_unsure_type(two_types):
    rare = [e for label in ("lymphoma", "chordoma") for e in make_examples(label, 5, appearance="rare")]
    fit = fit_site(two_types + rare, BASE)
    assert (fit.site.types, fit.classifier.types) == (
        ["glioma", "schwannoma"],
        ["glioma", "schwannoma", "tumor"],
    )


@pytest.mark.parametrize("changes", [{"is_flagged": False}, {"is_mislocated": True}])
def test_a_label_without_a_matching_lesion_teaches_no_appearance(fit, two_types, changes):
    unmatched = [replace(e, **changes) for e in make_examples("schwannoma", 30, appearance="glioma", seed=1)]
    assert fit_site(two_types + unmatched, BASE).classifier.to_bytes() == fit.classifier.to_bytes()


@pytest.mark.parametrize(
    "examples",
    [
        [],
        make_examples("glioma", 7) + make_examples("schwannoma", 30),
        [replace(e, patient=e.label) for name in ("glioma", "lymphoma") for e in make_examples(name, 30)],
        [e for name in ("glioma", "schwannoma") for e in make_examples(name, 30, appearance="same")],
    ],
    ids=["none", "one type", "two patients", "indistinguishable"],
)
def test_too_little_evidence_is_refused(examples):
    assert fit_site(examples, BASE).report.refusal is Refusal.TOO_LITTLE_EVIDENCE


def test_repeated_studies_of_a_patient_do_not_inflate_the_report():
    examples = [e for name in ("glioma", "schwannoma") for e in make_examples(name, 10, appearance="same")]
    assert fit_site(examples * 6, BASE).report.refusal is Refusal.TOO_LITTLE_EVIDENCE


def test_a_model_that_finds_fewer_tumors_than_the_stored_results_is_refused(two_types):
    faint = [replace(e, is_flagged=True) for e in make_examples("glioma", 2, log_odds=-1, seed=1)]
    assert fit_site(two_types + faint, BASE).report.refusal is Refusal.FEWER_TUMORS
    lower = fit_site(two_types + faint, BASE.with_threshold(0.2))
    assert (lower.report.refusal, lower.build_model(BASE, b"").threshold) == (None, 0.2)


@pytest.mark.parametrize(
    ("tumor_log_odds", "healthy_log_odds", "expected_counts"),
    [
        ([8] * 60, 1, (60, 0)),
        ([8] * 30, 1, (30, 60)),  # too few tumours to raise the cutoff
        ([8] * 59 + [0.5], 1, (60, 60)),
        ([4] * 30 + [-1] * 30, -8, (60, 0)),
    ],
)
def test_calibration_removes_false_alarms_only_without_losing_a_tumor(
    tumor_log_odds, healthy_log_odds, expected_counts
):
    tumors = [make_examples("tumor", 1, log_odds=x, seed=n)[0] for n, x in enumerate(tumor_log_odds)]
    healthy = make_examples("no_tumor", 60, log_odds=healthy_log_odds)
    fit = fit_site(tumors + healthy, BASE)
    assert (fit.report.refusal, fit.report.is_calibrated, fit.classifier) == (None, True, None)
    counts = tuple(len(some) - predict_labels(fit, some).count("no_tumor") for some in (tumors, healthy))
    assert counts == expected_counts


def test_a_site_model_is_its_base_with_another_classifier_version(fit, monkeypatch):
    model = fit.build_model(BASE, b"patients")
    base_versions, versions = compute_versions(BASE.content), compute_versions(model.content)
    assert (versions.segmenter, model.classes[-1]) == (base_versions.segmenter, "schwannoma")
    assert versions.classifier != base_versions.classifier
    assert model.without_site_classifier().checksum == BASE.checksum
    assert fit.build_model(model, b"patients").checksum == model.checksum
    assert (
        TypeClassifier.from_bytes(model.read(SITE_CLASSIFIER_MEMBER)).to_bytes() == fit.classifier.to_bytes()
    )
    monkeypatch.setattr("brainsieve.models.MAX_FORMAT_VERSION", 2)
    with pytest.raises(BrainsieveError, match="needs a newer brainsieve"):
        Model.from_bytes(model.content)


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["no_tumor", "tumor", "glioma", "schwannoma", "lymphoma"]),
            st.integers(1, 25),
            st.sampled_from(BASE_TYPES),
            st.sampled_from([-3, 0.2, 5]),
            st.sets(st.sampled_from(list(LENGTHS))),
        ),
        min_size=3,
        max_size=8,
    )
)
def test_any_site_gets_consistent_predictions(groups):
    examples = [
        replace(example, patient=(seed // 2, index))
        for seed, (label, count, base_label, log_odds, names) in enumerate(groups)
        for index, example in enumerate(
            make_examples(label, count, base_label=base_label, log_odds=log_odds, seed=seed, names=names)
        )
    ]
    folds = {(example.patient, fold) for example, fold in zip(examples, assign_folds(examples), strict=True)}
    assert len(folds) == len({example.patient for example in examples})
    fit = fit_site(examples, BASE)
    for example in examples:
        prediction = predict_at_site(example.observation, fit.site, fit.classifier, 0.5)
        assert sum(prediction.probabilities.values()) == pytest.approx(1)
        assert (
            prediction.label == "tumor" or prediction.probabilities[prediction.label] >= MIN_TYPE_PROBABILITY
        )
        assert prediction.label != "no_tumor" or not (example.has_tumor and example.is_flagged)
