"""Serialises a study, its history, and its differences from an earlier analysis to JSON."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import Connection

from brainsieve.db import rows as stored
from brainsieve.db import tables
from brainsieve.db.queries import progress, views
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import follow_ups
from brainsieve.db.queue.workers import list_live_workers
from brainsieve.db.record import comments, diagnosis_imports, locations, reviews
from brainsieve.db.record.assignment import format_study_source
from brainsieve.db.tables import BatchState
from brainsieve.schema.change_reasons import ChangeReason, find_missing_change_reason
from brainsieve.schema.doubts import IdentityDoubt
from brainsieve.schema.field_types import get_field_types
from brainsieve.schema.findings import Change
from brainsieve.schema.jobs import JobState
from brainsieve.schema.records import DETAIL_FIELDS, Status, Study
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.presenters.batches import Json as Json
from brainsieve.service.presenters.batches import describe_missing_worker

_LISTED_FIELDS = [name for name in get_field_types(Study) if name not in DETAIL_FIELDS]
# In the order of the parameters of `_serialize_verdict`.
_VERDICT_COLUMNS = ("decision", "label", "reviewer", "reviewed_at", "analysis_id", "needs_review")


def serialize_study(view: StudyView, store: ArtifactStore) -> Json:
    """Return the fields of `Study` except `DETAIL_FIELDS`, as list endpoints show them."""
    row, columns = view.row, view.row._asdict()
    study = {name: columns.get(name) for name in _LISTED_FIELDS}
    if (location := view.location) is not None:
        source = format_study_source(location.sources, row.study_uid)
        study |= {"source": source, "patient_id": location.patient_id, "description": location.description}
    if row.review_reason:  # also as a caution, which is where programs look for a doubtful all-clear
        review_text = row.review_reason.format_text(row.review_prior_id)
        study["caution"] = "; ".join(filter(None, (review_text, row.caution)))
        study["notes"] = [*(row.notes or ()), review_text]
    if row.doubts:
        study["notes"] = [*(study["notes"] or ()), *(IdentityDoubt(doubt).text for doubt in row.doubts)]
    change_reason = row.change_reason if row.change_trend else _find_missing_change_reason(view)
    return study | {
        "id": view.id,
        "measurements": view.measurements,
        "doubts": row.doubts or [],
        "series_quality": row.series_quality or [],
        "change_reason": change_reason,
        "change_reason_text": change_reason and change_reason.text,
        "lesions": view.lesions if row.status == Status.DONE else None,
        "mask": row.mask and store.url(f"{row.folder}/{row.mask}"),
        "parts_mask": row.parts_mask and store.url(f"{row.folder}/{row.parts_mask}"),
        "attempts": row.attempts if row.stage is None else row.failures + (row.fencing_token > 0),
        "created_at": row.created_at.isoformat(),
        "finished_at": row.finished_at and row.finished_at.isoformat(),
        "verdict": row.verdict_decision
        and _serialize_verdict(*(columns[f"verdict_{name}"] for name in _VERDICT_COLUMNS)),
        "change": row.change_trend and {name: columns[f"change_{name}"] for name in get_field_types(Change)},
    }


def serialize_study_detail(connection: Connection, view: StudyView, store: ArtifactStore) -> Json:
    """Return every field of `Study`. `features` is null unless `view` was loaded with them."""
    features = getattr(view.row, "features", None)
    return {
        **serialize_study(view, store),
        "features": features and json.loads(features),
        **_get_queue_status(connection, view),
        "reanalysing": view.id == view.row.id and progress.is_reanalysing(connection, view),
        "comparing": view.row.followed is False and follow_ups.is_pending(connection, view.row.patient),
    }


def iterate_batch_lines(
    connection: Connection, store: ArtifactStore, batch_id: int, after: int = 0, *, wait: bool = False
) -> Iterator[Json]:
    """Yield the result lines of each study that `progress.iterate_batch_studies` returns."""
    for view in progress.iterate_batch_studies(connection, batch_id, after, wait=wait):
        yield from build_result_lines(view, store)


def build_result_lines(view: StudyView, store: ArtifactStore) -> list[Json]:
    """Return one result line for a DICOM study, or one per source path for an image or volume file."""
    study = serialize_study(view, store)
    sources = view.location.sources if view.location and not view.row.study_uid else [study["source"]]
    return [study | {"source": source} for source in sources]


def serialize_history(connection: Connection, study_id: int, store: ArtifactStore) -> Json:
    """Return all analyses, locations, reviews, comments and diagnoses of a study. Raises `NotFound`."""
    study_id = views.get_study_view(connection, study_id).row.id
    analyses = views.load_analysis_views(connection, views.list_analysis_ids(connection, study_id))
    location_rows = sorted(
        locations.find_locations(connection, tables.locations.c.study_id == study_id),
        key=lambda row: row.location_batch_id,
    )
    return {
        "analyses": [serialize_study(view, store) for view in analyses],
        "locations": [
            {"batch_id": row.location_batch_id, "analysis_id": row.id, "sources": row.location_sources}
            for row in location_rows
        ],
        "reviews": [_serialize_review(review) for review in reviews.list_reviews(connection, study_id)],
        "comments": [serialize_comment(row) for row in comments.list_comments(connection, study_id)],
        "diagnoses": list(map(vars, diagnosis_imports.list_study_diagnoses(connection, study_id))),
    }


def serialize_comment(row: stored.Comment) -> Json:
    return {
        "by": row.author,
        "at": row.written_at.isoformat(),
        "analysis_id": row.analysis_id,
        "text": row.text,
    }


def serialize_comparisons(
    connection: Connection, rows: Sequence[stored.AnalysisComparison], store: ArtifactStore
) -> list[Json]:
    """Return the `before` and `after` studies for each row of `comparison.list_differences`."""
    analysis_views = views.load_analysis_views(
        connection, [analysis_id for row in rows for analysis_id in (row.before, row.after)]
    )
    studies_by_analysis_id = {view.row.analysis_id: serialize_study(view, store) for view in analysis_views}
    return [
        {
            "difference": row.difference,
            "before": studies_by_analysis_id[row.before],
            "after": studies_by_analysis_id[row.after],
        }
        for row in rows
        if row.after in studies_by_analysis_id
    ]


def _find_missing_change_reason(view: StudyView) -> ChangeReason:
    row = view.row
    return find_missing_change_reason(
        is_analysed=row.status == Status.DONE,
        is_current=row.current,
        has_patient=row.patient is not None,
        has_order=row.study_date is not None or row.visit is not None,
        doubts=row.doubts or (),
        is_pending=row.followed is False,
    )


def _serialize_verdict(
    decision: str,
    label: str,
    reviewer: str,
    reviewed_at: datetime,
    analysis_id: int,
    needs_review: bool = False,
) -> Json:
    fields = {"decision": decision, "label": label, "by": reviewer, "at": reviewed_at.isoformat()}
    return fields | {"analysis_id": analysis_id, "needs_review": needs_review}


def _serialize_review(review: stored.Review) -> Json:
    verdict = review.decision and _serialize_verdict(
        *(getattr(review, name) for name in _VERDICT_COLUMNS[:-1])
    )
    return {
        "action": review.action,
        "actor": review.actor,
        "at": review.recorded_at.isoformat(),
        "verdict": verdict,
    }


def _get_queue_status(connection: Connection, view: StudyView) -> Json:
    """Return the fields `queue_place` and `waiting_for`, which are null unless the study's job is waiting."""
    job = view.row.stage and progress.find_job(connection, view)
    if not job or job.state == JobState.RUNNING:
        return {"queue_place": None, "waiting_for": None}
    reason: str | None
    if job.batch_state == BatchState.PAUSED:
        reason = "the batch is paused"
    else:
        reason = (
            describe_missing_worker(list_live_workers(connection), job.local, [job.stage]) or job.last_error
        )
    if job.state == JobState.HELD:
        return {
            "queue_place": None,
            "waiting_for": reason or "discovery may yet find more files of this study",
        }
    return {"queue_place": progress.estimate_queue_position(connection, job), "waiting_for": reason}
