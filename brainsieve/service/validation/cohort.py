"""The selected studies with their ground truth and their sampling design."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from sqlalchemy import Connection

from brainsieve.db.queries import labelled_studies
from brainsieve.db.queries.labelled_studies import Draw, ModelAnswer, Truth, Verdicts
from brainsieve.models.metrics import Floats
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import LabelSource
from brainsieve.schema.selection import Selection
from brainsieve.service.validation.weighting import Design, Mask, compute_weighting


@dataclass(frozen=True)
class LabelledStudy:
    """An analysed study with its true `label`. `analysis_id` is the model's result, never a correction.

    `weight` is the number of studies that it represents in sensitivity and specificity. It is 0 for a verdict
    that belongs to no unbiased sample.
    """

    study_id: int
    analysis_id: int
    patient: int | None
    label: str
    source: LabelSource
    weight: float


@dataclass(frozen=True)
class Cohort:
    """`answers`, `truths` and the arrays are in the same order."""

    answers: list[ModelAnswer]
    truths: list[Truth | None]
    verdicts: Verdicts
    inclusion_probability: Floats
    is_in_draw_scope: Mask

    def build_design(self, excluded_ids: Collection[int] = ()) -> Design:
        answers = self.answers
        return Design(
            is_analysed=build_mask(answer.label is not None for answer in answers),
            is_flagged=build_mask(answer.label not in (None, NO_TUMOR) for answer in answers),
            probability=np.array([answer.tumor_probability or 0 for answer in answers], float),
            is_labelled=build_mask(truth is not None for truth in self.truths),
            has_tumor=build_mask(truth is not None and truth.label != NO_TUMOR for truth in self.truths),
            has_reference=build_mask(answer.reference_label is not None for answer in answers),
            is_drawn=build_mask(answer.is_drawn for answer in answers),
            inclusion_probability=self.inclusion_probability,
            is_in_draw_scope=self.is_in_draw_scope,
            is_excluded=build_mask(answer.study_id in excluded_ids for answer in answers),
        )


def build_mask(values: Iterable[bool]) -> Mask:
    return np.fromiter(values, bool)


def load_cohort(connection: Connection, selection: Selection) -> Cohort:
    answers = labelled_studies.list_model_answers(connection, selection)
    verdicts = labelled_studies.load_verdicts(connection)
    inclusion = compute_inclusion(labelled_studies.list_draws(connection), [row.study_id for row in answers])
    return Cohort(answers, [verdicts.get_truth(answer) for answer in answers], verdicts, *inclusion)


def list_labelled_studies(connection: Connection, selection: Selection) -> list[LabelledStudy]:
    """Return the analysed studies of `selection` that have a standing verdict or a reference diagnosis."""
    cohort = load_cohort(connection, selection)
    weights = compute_weighting(cohort.build_design()).overall.values.tolist()
    return [
        LabelledStudy(answer.study_id, answer.analysis_id, answer.patient, truth.label, truth.source, weight)
        for answer, truth, weight in zip(cohort.answers, cohort.truths, weights, strict=True)
        if truth and answer.label
    ]


def compute_inclusion(draws: Sequence[Draw], study_ids: Sequence[int]) -> tuple[Floats, Mask]:
    """Return each study's probability of having been drawn, and whether it was in the scope of any draw."""
    # Studies outside the selection compete in the draws too. They follow `study_ids`.
    all_ids = dict.fromkeys(chain(study_ids, *(draw.new_results for draw in draws)))
    index_by_id = {study_id: index for index, study_id in enumerate(all_ids)}
    undrawn_probability, is_in_scope = np.ones(len(all_ids)), np.zeros(len(all_ids), bool)
    eligibility_by_batch = defaultdict[int | None, Mask](lambda: np.zeros(len(all_ids), bool))
    for draw in draws:
        indices = [index_by_id[study_id] for study_id in draw.new_results]
        is_eligible = eligibility_by_batch[draw.batch_id]
        is_eligible[indices], is_in_scope[indices] = list(draw.new_results.values()), True
        undrawn_count = max(draw.count, undrawn_probability[is_eligible].sum())
        undrawn_probability[is_eligible] *= 1 - draw.count / undrawn_count
    return 1 - undrawn_probability[: len(study_ids)], is_in_scope[: len(study_ids)]
