"""`validate_results`: the use case of `brainsieve validate` and `/v1/validation`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from sqlalchemy import Connection

from brainsieve.db.admin import audit
from brainsieve.db.queries import labelled_studies, progress
from brainsieve.db.queries.labelled_studies import ModelAnswer
from brainsieve.db.queries.versions import has_shipped_model
from brainsieve.errors import BrainsieveError
from brainsieve.models import SITE_PATIENTS_MEMBER, metrics
from brainsieve.schema.records import Status
from brainsieve.schema.selection import Selection
from brainsieve.schema.validation import (
    MAX_LISTED_STUDIES,
    Basis,
    ListedStudy,
    ModelUse,
    NoteCode,
    Subgroup,
    Validation,
)
from brainsieve.service.context import Service
from brainsieve.service.fitted_patients import find_fitted_study_ids
from brainsieve.service.shared_models import fetch_model
from brainsieve.service.validation.cohort import Cohort, build_mask, load_cohort
from brainsieve.service.validation.notes import build_notes
from brainsieve.service.validation.scoring import Domain, Scorer
from brainsieve.service.validation.subgroups import iter_subgroups
from brainsieve.service.validation.weighting import Mask, compute_weighting, is_representative

# Filters on a study's outcome. They apply after weighting, since they remove the studies to represent.
_TRUTH_FILTERS = frozenset({"label", "flagged", "final_label_source"})
_ANSWER_FILTERS = frozenset(
    {"model_label", "model_flagged", "min_probability", "min_volume", "max_volume", "region", "side", "trend"}
    | {"verdict", "for_review", "sampled"}
)


@dataclass
class _Exclusions:
    """The ids of the studies whose model was fitted to their patient, or is missing from the store."""

    fitted_ids: set[int] = field(default_factory=set)
    missing_model_ids: set[int] = field(default_factory=set)
    has_unknown_training_patients: bool = False


def validate_results(
    service: Service,
    selection: Selection,
    target_sensitivity: float,
    *,
    actor: str,
    max_study_count: int | None = None,
) -> Validation:
    """Score the results of `selection`, and record that in the audit trail.

    Raises `BrainsieveError` if it would load more than `max_study_count` studies.
    """
    if not 0 < target_sensitivity <= 1:
        raise BrainsieveError(f"the sensitivity must be above 0 and at most 1, not {target_sensitivity}")
    population = replace(selection, **dict.fromkeys(_TRUTH_FILTERS | _ANSWER_FILTERS))
    with service.engine.connect() as connection:
        if selection.batch is not None:
            progress.find_batch(connection, selection.batch)
        if max_study_count and labelled_studies.has_more_studies(connection, population, max_study_count):
            raise BrainsieveError(
                f"a request may validate {max_study_count:,} studies; choose fewer with a filter such as"
                " `since` or `batch`, or run `brainsieve validate`"
            )
        cohort = load_cohort(connection, population)
        domain = Domain(
            np.ones(len(cohort.answers), bool)
            if selection == population
            else _find_members(connection, cohort, selection),
            depends_on_answer=not _ANSWER_FILTERS.isdisjoint(selection.given),
            depends_on_truth=not _TRUTH_FILTERS.isdisjoint(selection.given),
        )
        outdated_count = int(_find_members(connection, cohort, replace(population, outdated=True)).sum())
    exclusions = _find_exclusions(service, cohort.answers)
    validation = _score_cohort(service, cohort, domain, exclusions, target_sensitivity, outdated_count)
    with service.engine.begin() as connection:
        audit.record_event(
            connection, actor, "validated", batch_id=selection.batch, selection=selection.for_audit()
        )
    return validation


def _score_cohort(
    service: Service,
    cohort: Cohort,
    domain: Domain,
    exclusions: _Exclusions,
    target_sensitivity: float,
    outdated_count: int,
) -> Validation:
    answers = cohort.answers
    design = cohort.build_design(exclusions.fitted_ids | exclusions.missing_model_ids)
    weighting = compute_weighting(design)
    scorer, weights = Scorer(cohort, design, weighting, domain), weighting.overall.values
    everything = np.ones(len(answers), bool)
    overall = scorer.compute_performance(everything)

    threshold = is_above_threshold = None
    if overall.sensitivity is not None:
        probabilities, tumors = design.probability, scorer.tumors
        threshold = metrics.find_threshold(
            probabilities[tumors], weights[tumors], target_sensitivity, probabilities
        )
        is_above_threshold = None if threshold is None else probabilities >= threshold

    is_tumor = scorer.is_scored & design.has_tumor
    reference_tumors = is_tumor & design.has_reference & design.is_analysed & (not domain.depends_on_answer)
    not_analysed_tumors = is_tumor & ~design.is_analysed
    tumor_weight = float(weights[scorer.tumors].sum())
    selected = [answer for answer, is_member in zip(answers, domain.members, strict=True) if is_member]
    not_analysed_counts = Counter(str(answer.status) for answer in selected if answer.label is None)
    model_counts = Counter((row.method, row.model_checksum, row.threshold) for row in selected if row.label)
    fitted = build_mask(answer.study_id in exclusions.fitted_ids for answer in answers) & domain.members
    is_reference_basis = weighting.basis is Basis.REFERENCE
    represented_count = int(weighting.overall.is_represented.sum())
    can_estimate = (
        bool(overall.labelled_count) and weighting.basis is not Basis.NONE and not domain.depends_on_answer
    )
    note_counts: dict[NoteCode, int] = {
        **dict.fromkeys(weighting.gaps, bool(overall.labelled_count)),
        NoteCode.NO_LABELS: not overall.labelled_count,
        NoteCode.STALE_VERDICTS: sum(row.study_id in cohort.verdicts.stale_study_ids for row in selected),
        NoteCode.WEIGHTED: bool(
            (np.maximum(weights, weighting.flagged.values * design.is_flagged) > 1).any()
        ),
        NoteCode.SAMPLING_FRAME_ONLY: weighting.basis is Basis.SAMPLING_FRAME and represented_count,
        NoteCode.REFERENCE_ONLY: is_reference_basis and represented_count,
        NoteCode.NO_TUMORS: can_estimate and overall.sensitivity is None,
        NoteCode.NO_HEALTHY: can_estimate and overall.specificity is None,
        NoteCode.UNREPRESENTATIVE: is_reference_basis and not is_representative(design, weights > 0),
        NoteCode.FILTERED_ON_ANSWER: domain.depends_on_answer,
        NoteCode.FILTERED_ON_TRUTH: domain.depends_on_truth,
        NoteCode.NOT_ANALYSED: not_analysed_counts.total(),
        NoteCode.NOT_ANALYSED_TUMORS: int(not_analysed_tumors.sum()),
        NoteCode.FITTED_PATIENTS: int(fitted.sum()),
        NoteCode.MISSING_MODEL: len(exclusions.missing_model_ids),
        NoteCode.UNKNOWN_TRAINING_PATIENTS: exclusions.has_unknown_training_patients,
        NoteCode.SEVERAL_MODELS: len(model_counts) > 1 and len(model_counts),
        NoteCode.OUTDATED: outdated_count,
        NoteCode.UNREACHABLE_SENSITIVITY: overall.sensitivity is not None and threshold is None,
    }
    return Validation(
        **vars(overall),
        target_sensitivity=target_sensitivity,
        threshold=threshold,
        review_count=None if is_above_threshold is None else int(is_above_threshold.sum()),
        sensitivity_at_threshold=(
            None
            if is_above_threshold is None
            else scorer.estimate_sensitivity(everything, is_above_threshold)
        ),
        specificity_at_threshold=(
            None
            if is_above_threshold is None
            else scorer.estimate_specificity(everything, is_above_threshold)
        ),
        flagged_count=int(design.is_flagged.sum()),
        basis=weighting.basis,
        notes=build_notes(note_counts),
        reference_sensitivity=metrics.estimate_proportion(
            design.is_flagged, scorer.patients, reference_tumors
        ),
        sensitivity_with_not_analysed=overall.sensitivity
        and overall.sensitivity * tumor_weight / (tumor_weight + int(not_analysed_tumors.sum())),
        not_analysed_counts=dict(not_analysed_counts),
        not_analysed_tumor_count=int(not_analysed_tumors.sum()),
        fitted_study_count=int(fitted.sum()),
        fitted_patient_count=len(np.unique(scorer.patients[fitted])),
        models=[ModelUse(*model, count) for model, count in model_counts.most_common()],
        subgroups=[
            Subgroup(**vars(scorer.compute_performance(group)), dimension=dimension, name=name)
            for dimension, name, group in iter_subgroups(answers, scorer.is_scored)
            if (group & domain.members).any()
        ],
        missed=_list_studies(service, cohort, is_tumor & design.is_analysed & ~design.is_flagged),
        not_analysed_tumors=_list_studies(service, cohort, not_analysed_tumors),
    )


def _find_members(connection: Connection, cohort: Cohort, selection: Selection) -> Mask:
    study_ids = set(labelled_studies.list_study_ids(connection, selection))
    return build_mask(answer.study_id in study_ids for answer in cohort.answers)


def _find_exclusions(service: Service, answers: Sequence[ModelAnswer]) -> _Exclusions:
    answers_by_model, exclusions = defaultdict(list), _Exclusions()
    for answer in answers:
        if answer.label is not None:
            answers_by_model[answer.method, answer.model_checksum].append(answer)
    for (method, checksum), model_answers in answers_by_model.items():
        with service.engine.connect() as connection:
            if has_shipped_model(connection, model_answers[0].analysis_id):
                continue
        study_ids = {answer.study_id for answer in model_answers}
        if (model := fetch_model(service.store, method, checksum)) is None:
            exclusions.missing_model_ids |= study_ids
        else:
            exclusions.fitted_ids |= study_ids & find_fitted_study_ids(service.engine, model)
            exclusions.has_unknown_training_patients |= not model.has_member(SITE_PATIENTS_MEMBER)
    return exclusions


def _list_studies(service: Service, cohort: Cohort, members: Mask) -> list[ListedStudy]:
    """Return up to `MAX_LISTED_STUDIES` labelled `members`, lowest probability first."""
    pairs = [
        (cohort.answers[index], truth) for index in np.flatnonzero(members) if (truth := cohort.truths[index])
    ]
    pairs = sorted(pairs, key=lambda pair: (pair[0].tumor_probability or 0, pair[0].study_id))[
        :MAX_LISTED_STUDIES
    ]
    with service.engine.connect() as connection:
        names = labelled_studies.load_study_names(connection, [answer.analysis_id for answer, _ in pairs])
    return [
        ListedStudy(
            id=answer.study_id,
            study_date=answer.study_date,
            truth=truth.label,
            truth_source=truth.source,
            status=Status(answer.status),
            tumor_probability=answer.tumor_probability,
            **names[answer.analysis_id]._asdict(),
        )
        for answer, truth in pairs
        if answer.analysis_id in names  # unless it was deleted meanwhile
    ]
