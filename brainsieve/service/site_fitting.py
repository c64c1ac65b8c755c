"""Fits the site's model to the stored scores of its labelled studies. It reads no image."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched

from brainsieve.db.admin.site import get_pseudonym_secret
from brainsieve.db.queries.adaptation_inputs import (
    LesionExtent,
    ModelResult,
    load_corrected_lesions,
    load_model_results,
)
from brainsieve.db.record.scores import load_scores
from brainsieve.methods.site_classifier import observe_study
from brainsieve.models import Model, load_model
from brainsieve.models.versions import compute_versions
from brainsieve.pipeline.embeddings import decode_embeddings
from brainsieve.schema.adaptation import AdaptationReport
from brainsieve.schema.findings import DEFAULT_METHOD, METHODS, NO_TUMOR, Lesion
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.fitted_patients import StudyIdentity, encode_fitted_patients
from brainsieve.service.shared_models import fetch_model
from brainsieve.service.validation.cohort import LabelledStudy, list_labelled_studies
from brainsieve.training.adaptation import fit_site
from brainsieve.training.adaptation.examples import Example

MAX_STUDIES_PER_LABEL = 10_000
_PAGE_SIZE = 1000
_PUBLISHED_METHODS = set(METHODS) - {DEFAULT_METHOD}  # they give no embeddings


def fit_site_model(
    service: Service, report_progress: Callable[[float], object] = lambda _: None
) -> tuple[AdaptationReport, Model | None]:
    """Return the report, and the model unless the report has a refusal."""
    with service.engine.connect() as connection:
        labelled = list_labelled_studies(connection, Selection())
        results: dict[int, ModelResult] = {}
        for page in batched(labelled, _PAGE_SIZE, strict=False):
            results |= load_model_results(connection, [study.analysis_id for study in page])
    model = _select_model(service, results)
    segmenter_version = compute_versions(model.content).segmenter
    label_counts, usable = Counter[str](), []
    for study in sorted(labelled, key=lambda study: -study.study_id):
        if (result := results.get(study.analysis_id)) and result.segmenter_version == segmenter_version:
            label_counts[study.label] += 1
            if label_counts[study.label] <= MAX_STUDIES_PER_LABEL:
                usable.append(study)
    loaded = list(_load_examples(service, usable, results, model))
    fit = fit_site([example for example, _ in loaded], model, report_progress)
    notes = list(fit.report.notes)
    if incompatible_count := len(labelled) - label_counts.total():
        notes.append(
            f"Labelled studies that another segmenter or an earlier release analysed: {incompatible_count:,}."
            " Recompute them to include them."
        )
    if len(usable) < label_counts.total():
        notes.append(f"Only the newest {MAX_STUDIES_PER_LABEL:,} studies of each label were used.")
    report = replace(fit.report, left_out_count=len(labelled) - len(loaded), notes=notes)
    if report.refusal:
        return report, None
    secret = get_pseudonym_secret(service.engine)
    return report, fit.build_model(
        model, encode_fitted_patients(secret, (identity for _, identity in loaded))
    )


def _select_model(service: Service, results: Mapping[int, ModelResult]) -> Model:
    """Return the model and threshold of the most `results`, among those with a current segmenter."""
    counts = Counter(
        result._replace(label="") for result in results.values() if result.method not in _PUBLISHED_METHODS
    )
    for result, _ in counts.most_common():
        model = fetch_model(service.store, result.method, result.model_checksum)
        if model is not None and compute_versions(model.content).segmenter == result.segmenter_version:
            return model.with_threshold(result.threshold)
    return load_model()


def _load_examples(
    service: Service, studies: Sequence[LabelledStudy], results: Mapping[int, ModelResult], model: Model
) -> Iterator[tuple[Example, StudyIdentity]]:
    for page in batched(studies, _PAGE_SIZE, strict=False):
        with service.engine.connect() as connection:
            scores = load_scores(connection, [study.analysis_id for study in page])
            corrections = load_corrected_lesions(connection, [study.study_id for study in page])
        for study in page:
            if study.analysis_id not in scores or (main := scores[study.analysis_id].main) is None:
                continue
            lesions, series = main.measurements.lesions, main.measurements.series
            example = Example(
                patient=study.patient or -study.study_id,
                label=study.label,
                observation=observe_study(model, main.features, decode_embeddings(main.embeddings), lesions),
                is_flagged=results[study.analysis_id].label != NO_TUMOR,
                is_mislocated=_is_mislocated(lesions, corrections.get(study.study_id, ())),
            )
            checksums = [entry.checksum for entry in series if entry.checksum]
            yield example, StudyIdentity(study.study_id, study.patient, checksums)


def _is_mislocated(lesions: Sequence[Lesion], corrected: Sequence[LesionExtent]) -> bool:
    """Whether a correction has lesions, none of which reaches the first of the model's `lesions`."""
    return bool(lesions and corrected) and all(
        2 * math.dist(lesions[0].centre_voxel, other.centre_voxel)
        > lesions[0].longest_diameter_px + other.longest_diameter_px
        for other in corrected
    )
