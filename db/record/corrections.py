"""Corrected masks. Each is stored as a new analysis, whose `repeats_id` is the one that was edited.

An edit neither adds nor changes a verdict. The exception is an empty mask, which rejects the finding.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, insert, select, update

from brainsieve.db import tables
from brainsieve.db.admin import audit
from brainsieve.db.columns import now
from brainsieve.db.queries import blinding, views
from brainsieve.db.queries.views import StudyRow
from brainsieve.db.queue import outbox, pending_deletions
from brainsieve.db.record import analyses, patients, reviews
from brainsieve.db.record.counters import get_bucket, update_counters
from brainsieve.db.rows import AnalysisSummary, JsonObject, Review
from brainsieve.db.tables import ReviewAction, locations
from brainsieve.errors import Conflict
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE, Lesion
from brainsieve.schema.scores import Embedding


def add_correction(
    connection: Connection,
    study: StudyRow,
    columns: JsonObject,
    lesions: Sequence[Lesion],
    embeddings: Sequence[Embedding | None],
    actor: str,
    version: int,
) -> None:
    """Add a copy of the study's analysis with new `columns`, `lesions` and `embeddings`, and make it current.

    Without `lesions`, its label is `no_tumor`, and `actor` rejects the finding unless it is rejected already.
    Raises `Conflict` if the study is no longer at `version`, or if that would replace a colleague's verdict.
    """
    edited = _lock_current_analysis(connection, study, actor, version)
    is_rejection = not lesions and _get_verdict_label(connection, study.id) != NO_TUMOR
    if is_rejection:
        refusal = f"the empty mask of {actor} was not stored; replace that verdict first"
        reviews.check_preconditions(connection, study.id, actor, refusal, version=None, replace=False)
    model_result = _get_analysis(connection, _get_model_analysis_id(edited))
    tumor_label = UNSURE_TYPE if model_result.label == NO_TUMOR else model_result.label
    correction_row = connection.execute(select(tables.analyses).filter_by(id=edited.id)).one()._asdict()
    del correction_row["id"]
    correction_row |= columns | {
        "is_current": False,
        "created_at": now(),
        "finished_at": now(),
        "caution": None,
        "notes": [note for note in correction_row["notes"] or () if note != correction_row["caution"]],
        "label": tumor_label if lesions else NO_TUMOR,
        "outlined_by": actor,
        "model_analysis_id": model_result.id,
        "repeats_id": edited.id,
    }
    statement = insert(tables.analyses).values(correction_row).returning(*analyses.SUMMARY_COLUMNS)
    correction = AnalysisSummary.from_row(connection.execute(statement).one())
    analyses.add_lesions(connection, correction.id, lesions, embeddings)
    pending_deletions.cancel_pending_deletion(connection, columns["folder"])
    _make_current(connection, correction, edited, actor)
    if is_rejection:
        history = reviews.list_reviews(connection, study.id)
        reviews.add_verdict(connection, study.id, correction.id, actor, "rejected", NO_TUMOR, history)


def restore_analysis(
    connection: Connection, study: StudyRow, analysis_id: int, actor: str, version: int
) -> None:
    """Make the study's result `analysis_id` current again. Raises `Conflict` unless it is at `version`."""
    current = _lock_current_analysis(connection, study, actor, version)
    _make_current(connection, _get_analysis(connection, analysis_id), current, actor)


def restore_cleared_analysis(connection: Connection, study: StudyRow, actor: str, version: int) -> None:
    """Remove what was painted on a study that the model cleared, and retract a tumour verdict of `actor`."""
    restore_analysis(connection, study, study.model_analysis_id, actor, version)
    history = reviews.list_reviews(connection, study.id)
    if history and history[-1].reviewer == actor and history[-1].label != NO_TUMOR:
        reviews.withdraw_verdict(connection, study.id, actor)


def check_version(connection: Connection, study_id: int, actor: str, version: int) -> None:
    """Raise `Conflict` unless the study is at `version`."""
    refusal = f"the mask of {actor} was not stored"
    reviews.check_preconditions(connection, study_id, actor, refusal, version=version)


def has_same_images(connection: Connection, first_id: int, second_id: int) -> bool:
    """Whether two analyses read the same files, or derive from one result of a model."""
    first, second = _get_analysis(connection, first_id), _get_analysis(connection, second_id)
    has_same_files = first.fingerprint is not None and first.fingerprint == second.fingerprint
    return has_same_files or _get_model_analysis_id(first) == _get_model_analysis_id(second)


def sync_empty_correction(connection: Connection, study_id: int, actor: str) -> None:
    """After an undo or a withdrawal, revert or reinstate an empty correction together with its rejection."""
    history = reviews.list_reviews(connection, study_id)
    current = analyses.get_current_analyses(connection, [study_id]).get(study_id)
    if len(history) < 2 or current is None:
        return
    previous, last = history[-2:]
    removed, reinstated = (_find_empty_correction(connection, review) for review in (previous, last))
    is_withdrawal_undone = (previous.action, last.action) == (ReviewAction.WITHDREW, ReviewAction.UNDID)
    if removed and removed.id == current.id and removed.repeats_id:
        _make_current(connection, _get_analysis(connection, removed.repeats_id), current, actor)
    elif is_withdrawal_undone and reinstated and reinstated.repeats_id == current.id:
        _make_current(connection, reinstated, current, actor)


def _find_empty_correction(connection: Connection, review: Review) -> AnalysisSummary | None:
    """Return the empty correction that created the verdict in `review`, if one did."""
    if (review.decision, review.label) != ("rejected", NO_TUMOR):
        return None
    analysis = _get_analysis(connection, review.analysis_id)
    return analysis if analysis.outlined_by and analysis.label == NO_TUMOR else None


def _lock_current_analysis(
    connection: Connection, study: StudyRow, actor: str, version: int
) -> AnalysisSummary:
    reviews.lock_reviews(connection, study.id)
    check_version(connection, study.id, actor, version)
    (current,) = analyses.lock_analyses(connection, tables.analyses.c.id == study.analysis_id)
    if not current.is_current:
        raise Conflict(f"study {study.id} has another current analysis than the one that was corrected")
    return current


def _make_current(connection: Connection, new: AnalysisSummary, old: AnalysisSummary, actor: str) -> None:
    """Replace the locked, current analysis `old` by `new`, also in the batches that show a correction of it.

    If `new` derives from another model result, those batches return to their own model's result.
    """
    blinding.require_not_blinded_reader(connection, new.study_id, actor)
    is_same_model_result = _get_model_analysis_id(new) == _get_model_analysis_id(old)
    assigned = new if is_same_model_result else _get_analysis(connection, _get_model_analysis_id(old))
    with update_counters(connection) as counters:
        reassignment = update(locations).filter_by(analysis_id=old.id).values(analysis_id=assigned.id)
        for batch_id in connection.scalars(reassignment.returning(locations.c.batch_id)).all():
            counters.add(batch_id, get_bucket(old), -1)
            counters.add(batch_id, get_bucket(assigned))
        analyses.promote_analyses(connection, [(new, old)], counters, force=True)
    patients.mark_follow_up_outdated(connection, [new.study_id])
    if new.label != NO_TUMOR and _get_verdict_label(connection, new.study_id) not in (None, NO_TUMOR):
        outbox.queue_pacs_result(connection, new.study_id, is_reviewed=True)
    audit.record_event(connection, actor, "corrected", study_id=new.study_id, analysis_id=new.id)


def _get_verdict_label(connection: Connection, study_id: int) -> str | None:
    """Return the label of the study's verdict, or None if it has none that is in effect."""
    row = views.get_study_view(connection, study_id).row
    return None if row.verdict_needs_review else row.verdict_label


def _get_analysis(connection: Connection, analysis_id: int) -> AnalysisSummary:
    query = select(*analyses.SUMMARY_COLUMNS).filter_by(id=analysis_id)
    return AnalysisSummary.from_row(connection.execute(query).one())


def _get_model_analysis_id(analysis: AnalysisSummary) -> int:
    return analysis.model_analysis_id or analysis.id
