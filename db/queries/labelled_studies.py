"""The model's own answer for each selected study, its ground truth, and the draws of random samples."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import batched
from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from brainsieve.db.engine import MAX_IDS_PER_STATEMENT
from brainsieve.db.queries.filters import build_model_conditions, select_analyses
from brainsieve.db.queries.views import IS_SHOWN_REVIEW, NEEDS_REVIEW
from brainsieve.db.tables import (
    IS_CURRENT,
    MODEL_LABEL,
    analyses,
    audit,
    locations,
    reference_labels,
    reviews,
    samples,
    studies,
)
from brainsieve.errors import BrainsieveError, ReasonCode
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import LabelSource, Status
from brainsieve.schema.selection import Selection

SAMPLED_ACTION = "sampled"  # the audit event that records a draw


class ModelAnswer(NamedTuple):
    """A study with the model's analysis of it. `label` and `tumor_probability` are None without a result.

    `reference_label` is set even if a verdict overrides it. `is_drawn`: it is in the random sample.
    """

    study_id: int
    patient: int | None
    analysis_id: int
    status: Status
    label: str | None
    tumor_probability: float | None
    method: str
    model_checksum: str
    threshold: float
    sequence_bits: int | None
    patient_age: int | None
    study_date: str | None
    manufacturer: str | None
    scanner_model: str | None
    field_strength_t: float | None
    reference_label: str | None
    is_drawn: bool


class Truth(NamedTuple):
    label: str
    source: LabelSource


@dataclass(frozen=True)
class Verdicts:
    """The label of each standing verdict by study id, and the studies whose verdict needs review."""

    labels: dict[int, str]
    stale_study_ids: set[int]

    def get_truth(self, answer: ModelAnswer) -> Truth | None:
        """Return the standing verdict, else the reference diagnosis."""
        if label := self.labels.get(answer.study_id):
            return Truth(label, LabelSource.REVIEWER)
        return Truth(answer.reference_label, LabelSource.REFERENCE) if answer.reference_label else None


@dataclass(frozen=True)
class Draw:
    """A draw of `count` cleared studies from the batch `batch_id`, or from the archive if that is None.

    `new_results` has the results there since the previous such draw: study id to whether it was cleared.
    """

    count: int
    batch_id: int | None
    new_results: dict[int, bool]


class StudyName(NamedTuple):
    source: str
    accession: str | None
    patient_id: str | None
    reason_code: ReasonCode | None


def list_model_answers(connection: Connection, selection: Selection) -> list[ModelAnswer]:
    """Return an answer for each study of `selection`, in no particular order.

    A correction is replaced by the model's latest result on the same files, since a recomputation never
    displaces a correction. With a batch as the filter, it is replaced by the result that it corrects.
    """
    if selection.history:
        raise BrainsieveError("each study is scored once, so the filter `history` does not apply")
    scored, later = analyses.alias("scored"), analyses.alias("later")
    latest_id = select(func.max(later.c.id)).where(
        later.c.study_id == analyses.c.study_id,
        later.c.fingerprint == analyses.c.fingerprint,
        later.c.status == Status.DONE,
        later.c.outlined_by.is_(None),
        later.c.id > analyses.c.model_analysis_id,
        *build_model_conditions(later, selection),
    )
    model_analysis_id = (
        func.coalesce(latest_id.correlate(analyses).scalar_subquery(), analyses.c.model_analysis_id)
        if selection.batch is None
        else analyses.c.model_analysis_id
    )
    scored_id = case((analyses.c.model_analysis_id.is_(None), analyses.c.id), else_=model_analysis_id)
    selected = select_analyses(connection, selection).with_only_columns(scored_id.label("id")).subquery()
    query = select(
        *studies.c["id", "patient"],
        *scored.c["id", "status", "label", "tumor_probability"],
        *scored.c["method", "model_checksum", "threshold", "sequence_bits"],
        *studies.c["patient_age", "study_date", "manufacturer", "scanner_model", "field_strength_t"],
        reference_labels.c.label,
        samples.c.study_id.is_not(None),
    ).select_from(
        selected.join(scored, scored.c.id == selected.c.id)
        .join(studies, studies.c.id == scored.c.study_id)
        .outerjoin(reference_labels, reference_labels.c.study_id == studies.c.id)
        .outerjoin(samples, samples.c.study_id == studies.c.id)
    )
    return list(map(ModelAnswer._make, connection.execute(query)))


def list_study_ids(connection: Connection, selection: Selection) -> Sequence[int]:
    return connection.scalars(
        select_analyses(connection, selection).with_only_columns(analyses.c.study_id)
    ).all()


def has_more_studies(connection: Connection, selection: Selection, study_count: int) -> bool:
    return connection.scalar(select_analyses(connection, selection).offset(study_count).limit(1)) is not None


def load_verdicts(connection: Connection) -> Verdicts:
    """Return the verdicts of all studies, as they stand against each study's current analysis."""
    query = (
        select(analyses.c.study_id, reviews.c.label, NEEDS_REVIEW)
        .select_from(analyses.join(reviews, IS_SHOWN_REVIEW))
        .where(IS_CURRENT, reviews.c.decision.is_not(None))
        .where(analyses.c.study_id.in_(select(reviews.c.study_id).correlate(None)))
    )
    rows = connection.execute(query).all()
    return Verdicts(
        {study_id: label for study_id, label, needs_review in rows if not needs_review},
        {study_id for study_id, _, needs_review in rows if needs_review},
    )


def list_draws(connection: Connection) -> list[Draw]:
    """Return the draws of random samples, oldest first, as reconstructed from the audit trail."""
    events = select(*audit.c["at", "batch_id", "detail"]).filter_by(action=SAMPLED_ACTION)
    draws, timelines = [], defaultdict[int | None, list[tuple[datetime, Draw]]](list)
    for drawn_at, batch_id, detail in connection.execute(events.order_by(audit.c.at)):
        if detail["count"]:
            draws.append(Draw(detail["count"], batch_id, {}))
            timelines[batch_id].append((drawn_at, draws[-1]))
    for batch_id, timeline in timelines.items():
        draw_times = [drawn_at for drawn_at, _ in timeline]
        results = select(analyses.c.study_id, analyses.c.finished_at, MODEL_LABEL == NO_TUMOR).where(
            analyses.c.finished_at <= draw_times[-1], analyses.c.label.is_not(None)
        )
        if batch_id is not None:
            results = results.join_from(analyses, locations).where(locations.c.batch_id == batch_id)
        for study_id, finished_at, is_cleared in connection.execute(results.order_by(analyses.c.id)):
            _, next_draw = timeline[bisect_left(draw_times, finished_at)]
            next_draw.new_results[study_id] = is_cleared
    return draws


def load_study_names(connection: Connection, analysis_ids: Collection[int]) -> dict[int, StudyName]:
    """Return the identifiers of the study of each of `analysis_ids`, by analysis id."""
    query = select(analyses.c.id, *studies.c["source", "accession", "patient_id"], analyses.c.reason_code)
    return {
        analysis_id: StudyName(*columns)
        for chunk in batched(analysis_ids, MAX_IDS_PER_STATEMENT, strict=False)
        for analysis_id, *columns in connection.execute(
            query.join_from(analyses, studies).where(analyses.c.id.in_(chunk))
        )
    }
