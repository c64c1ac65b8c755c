"""Fits a site model to labelled studies, and cross-validates it by patient. It needs no PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from brainsieve.imaging.volume import Array
from brainsieve.methods.site_classifier import Observation, TypeClassifier, predict_at_site
from brainsieve.models import SITE_CLASSIFIER_MEMBER, SITE_PATIENTS_MEMBER, Model, SiteManifest
from brainsieve.schema.adaptation import AdaptationReport, LabelCounts, LabelReport, Refusal
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.training.adaptation.calibration import MIN_CLASS_PATIENTS, can_calibrate, fit_calibration
from brainsieve.training.adaptation.classifier import (
    MIN_TYPE_PATIENTS,
    fit_type_classifier,
    select_type_examples,
)
from brainsieve.training.adaptation.examples import FOLD_COUNT, Example, assign_folds, count_patients

_SIGNIFICANCE = 0.01
_TOO_FEW_PATIENTS = (
    f"too little evidence: it needs two tumour types with {MIN_TYPE_PATIENTS} patients each whose tumour was"
    f" flagged, or {MIN_CLASS_PATIENTS} patients with a tumour and {MIN_CLASS_PATIENTS} without"
)


class SiteFit(NamedTuple):
    """`classifier` is None if only the calibration was fitted. A fit with a refusal must not be used."""

    report: AdaptationReport
    site: SiteManifest
    classifier: TypeClassifier | None = None

    def build_model(self, model: Model, fitted_patients: bytes) -> Model:
        """Return the base of `model` with this fit."""
        members = {SITE_CLASSIFIER_MEMBER: self.classifier.to_bytes()} if self.classifier else {}
        members[SITE_PATIENTS_MEMBER] = fitted_patients
        return model.without_site_classifier().with_site_classifier(self.site, members)


def fit_site(
    examples: Sequence[Example], model: Model, report_progress: Callable[[float], object] = lambda _: None
) -> SiteFit:
    """Fit to `examples`, newest first. `model`, with its threshold, gave their stored results."""
    current = replace(model.site or SiteManifest(model.manifest["format"], []), threshold=model.threshold)
    current = replace(current, types=[])
    before = [example.observation.base.label if example.is_flagged else NO_TUMOR for example in examples]
    typed, is_calibrated = select_type_examples(examples), can_calibrate(examples)
    if not typed and not is_calibrated:
        report = _build_report(examples, before, None, current, None, is_calibrated=False)
        return SiteFit(
            replace(report, refusal=Refusal.TOO_LITTLE_EVIDENCE, refusal_text=_TOO_FEW_PATIENTS), current
        )

    folds, site, fold_sites = assign_folds(examples), current, [current] * FOLD_COUNT
    if is_calibrated:
        site, fold_sites = _cross_fit_calibration(examples, folds, current)
    after, head_labels = list(before), {}
    for fold, fold_site in enumerate(fold_sites):
        held_out = {example.patient for example in compress(examples, folds == fold)}
        training = [example for example in typed if example.patient not in held_out]
        classifier = fit_type_classifier(training) if typed else None
        for index in np.flatnonzero(folds == fold).tolist():
            observation = examples[index].observation
            after[index] = predict_at_site(observation, fold_site, classifier, site.threshold).label
            if classifier and (shares := classifier.predict_shares(observation)):
                head_labels[observation] = max(shares, key=shares.__getitem__)
        report_progress((fold + 1) / (FOLD_COUNT + 1))
    classifier = fit_type_classifier(typed) if typed else None
    site = replace(site, types=[name for name in sorted(count_patients(typed)) if name != UNSURE_TYPE])
    report = _build_report(examples, before, after, site, classifier, is_calibrated=is_calibrated)
    refusal, text = (
        _find_refusal(examples, before, after) or _check_against_chance(typed, head_labels) or (None, None)
    )
    return SiteFit(replace(report, refusal=refusal, refusal_text=text), site, classifier)


def _cross_fit_calibration(
    examples: Sequence[Example], folds: Array, current: SiteManifest
) -> tuple[SiteManifest, list[SiteManifest]]:
    """Return the calibration, and that of each fold. The cutoff rises only if no fold loses a tumour."""
    splits = [list(compress(examples, folds != fold)) for fold in range(FOLD_COUNT)]
    for may_rise in (True, False):
        fold_sites = [fit_calibration(split, current, may_rise=may_rise) for split in splits]
        if all(
            example.observation.log_odds >= fold_sites[fold].get_min_log_odds(current.threshold)
            for example, fold in zip(examples, folds, strict=True)
            if example.has_tumor and example.is_flagged
        ):
            break
    return fit_calibration(examples, current, may_rise=may_rise), fold_sites


def _find_refusal(
    examples: Sequence[Example], before: Sequence[str], after: Sequence[str]
) -> tuple[Refusal, str] | None:
    """Compare the labels before and after. A loss of types must be significant by a sign test."""
    has_tumor = [example.has_tumor for example in examples]
    found_before, found_after = (
        sum(label != NO_TUMOR for label in compress(labels, has_tumor)) for labels in (before, after)
    )
    if found_after < found_before:
        return Refusal.FEWER_TUMORS, (
            f"it finds {found_after:,} of the labelled tumours, and the stored results {found_before:,}; if"
            " those have several thresholds or models, recompute them with one"
        )
    changes = [
        _score_type(example.label, new) - _score_type(example.label, old)
        for example, old, new in zip(examples, before, after, strict=True)
        if example.label not in (NO_TUMOR, UNSURE_TYPE)
    ]
    better_count, worse_count = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    if binom.cdf(better_count, better_count + worse_count, 0.5) < _SIGNIFICANCE:
        return (
            Refusal.NO_GAIN,
            f"it names {worse_count:,} studies worse than before, and {better_count:,} better",
        )
    return None


def _score_type(true_label: str, label: str) -> int:
    """Return 1 for the true type, 0 for none, and -1 for a wrong one."""
    return 0 if label in (NO_TUMOR, UNSURE_TYPE) else 1 if label == true_label else -1


def _check_against_chance(
    typed: Sequence[Example], labels: Mapping[Observation, str]
) -> tuple[Refusal, str] | None:
    """Test the out-of-fold `labels`, by observation, against guesses with the same frequencies."""
    if not typed:
        return None
    examples = {example.patient: example for example in typed}.values()
    true_labels = np.array([example.label for example in examples])
    guesses = np.array([labels.get(example.observation, "") for example in examples])
    chance = sum((true_labels == name).mean() * (guesses == name).mean() for name in set(true_labels))
    correct_count = np.count_nonzero(guesses == true_labels)
    if binom.sf(correct_count - 1, len(guesses), chance) < _SIGNIFICANCE:
        return None
    return Refusal.TOO_LITTLE_EVIDENCE, (
        f"too little evidence: it tells the types of {correct_count:,} of {len(guesses):,} patients, which"
        " chance could do; check the diagnoses, or add more"
    )


def _build_report(
    examples: Sequence[Example],
    before: Sequence[str],
    after: Sequence[str] | None,
    site: SiteManifest,
    classifier: TypeClassifier | None,
    *,
    is_calibrated: bool,
) -> AdaptationReport:
    labels = []
    for name, patient_count in sorted(count_patients(examples).items()):
        has_label = [example.label == name for example in examples]
        labels.append(
            LabelReport(
                label=name,
                study_count=sum(has_label),
                patient_count=patient_count,
                is_learnt=name in site.types,
                before=_count_labels(name, list(compress(before, has_label))),
                after=None if after is None else _count_labels(name, list(compress(after, has_label))),
            )
        )
    return AdaptationReport(
        refusal=None,
        refusal_text=None,
        study_count=len(examples),
        patient_count=len({example.patient for example in examples}),
        left_out_count=0,
        threshold=site.threshold,
        is_calibrated=is_calibrated,
        labels=labels,
        notes=[] if after is None else _list_notes(examples, site, classifier, is_calibrated=is_calibrated),
    )


def _count_labels(true_label: str, labels: Sequence[str]) -> LabelCounts:
    """Any flagged study is correct for the true label `tumor`, which states no type."""
    flagged_count = sum(label != NO_TUMOR for label in labels)
    if true_label == UNSURE_TYPE:
        return LabelCounts(flagged_count, flagged_count, 0)
    wrong_count = sum(_score_type(true_label, label) < 0 for label in labels)
    return LabelCounts(flagged_count, labels.count(true_label), wrong_count)


def _list_notes(
    examples: Sequence[Example], site: SiteManifest, classifier: TypeClassifier | None, *, is_calibrated: bool
) -> list[str]:
    notes = []
    if not is_calibrated:
        notes.append(
            f"The probability of a tumour is unchanged: calibrating it needs {MIN_CLASS_PATIENTS} patients"
            f" with a tumour and {MIN_CLASS_PATIENTS} without."
        )
    if rare_types := sorted(count_patients(examples).keys() - {NO_TUMOR, UNSURE_TYPE, *site.types}):
        notes.append(
            f"Not learnt: {', '.join(rare_types)}. Learning needs two types with {MIN_TYPE_PATIENTS} patients"
            " each whose tumour was flagged."
        )
    if unseen_count := sum(example.has_tumor and not example.shows_tumor for example in examples):
        notes.append(f"Tumours that taught no type, since the model did not outline them: {unseen_count:,}.")
    for name, retention in (
        zip(classifier.base_types, classifier.retentions, strict=True) if classifier else ()
    ):
        if retention < 1 and name not in (*site.types, UNSURE_TYPE):
            notes.append(
                f"The base model often calls another of your types {name}, so that name is now rarer."
            )
    return notes
