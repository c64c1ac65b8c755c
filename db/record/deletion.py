"""Deleting a study with all its data, and expiring uploads after the retention period.

Rows are deleted first, in one transaction that also schedules the files for deletion and marks the uploads to
purge. So after a crash no row lacks its files, and a worker deletes the remaining files.
"""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import ColumnElement, Connection, Engine, Row, Select, delete, exists, select, update

from brainsieve.db import tables
from brainsieve.db.admin import audit
from brainsieve.db.columns import now
from brainsieve.db.engine import DISCOVERY_LOCK, acquire_advisory_lock, fetch_locked
from brainsieve.db.queries import views
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import cohort_exports, enqueue, pending_deletions, saved_outcomes
from brainsieve.db.record import (
    analyses,
    changes,
    deleted_paths,
    file_index,
    locations,
    purging,
    references,
    studies,
    tombstones,
    tool_results,
    uploads,
)
from brainsieve.db.record.counters import Counters, update_counters
from brainsieve.db.record.deleted_paths import DeletedPaths
from brainsieve.db.record.purging import Erasure
from brainsieve.db.rows import Batch, Upload
from brainsieve.db.tables import batches
from brainsieve.ingest import Part, identity

_MAX_EXPIRED_UPLOADS = 200
_CHECKPOINT_TIMEOUT_MS = 2000


def delete_study(
    connection: Connection, study_id: int, *, actor: str, unindexed_parts: Sequence[Part] = ()
) -> Erasure:
    """Delete a study with its history, its files in uploads and its paths, and add its tombstone.

    The id of a failed copy deletes only that copy, with no tombstone. The id of an unopened upload deletes
    the whole upload, whose content the caller gives as `unindexed_parts`. Raises `NotFound`.
    """
    acquire_advisory_lock(connection, DISCOVERY_LOCK)  # or discovery could find more of the study meanwhile
    view = views.get_study_view(connection, study_id)
    if _is_failed_copy(view):
        return _delete_copy(connection, view, actor)
    study = view.row
    location_condition = tables.locations.c.study_id == study.id
    affected_batches, study_uploads = _lock_batches_and_uploads(
        connection,
        location_condition,
        (tables.uploads.c.study_id == study.id) | (tables.uploads.c.id == study.id),
    )
    parts = file_index.load_parts_by_key(connection, [study.key])[study.key]
    archived_parts = [part for part in parts if not uploads.is_upload_source(study_uploads, part.source)]
    new_parts = tombstones.list_unrecorded_parts(connection, list(filter(_has_images, unindexed_parts)))
    # A tombstone of a path that was only inaccessible or missing would exclude it from later scans.
    is_refusal = not any(map(_has_images, parts)) and file_index.has_refusal(connection, study.key)
    tombstone_id = study.id if new_parts or (study.key and not is_refusal) else None
    if tombstone_id is not None:
        tombstones.add_tombstone(connection, study, [*parts, *new_parts], actor)
    export_directories = cohort_exports.withdraw_exports(connection, study.id, actor)
    with update_counters(connection) as counters:
        directories, sources = _delete_record(connection, study, counters)
        directories += export_directories
        if study.key is not None:
            file_index.delete_parts(connection, study.key)
        removed, upload_ids = _erase_from_uploads(connection, study_uploads, tombstone_id, counters)
        paths = deleted_paths.classify_paths(
            connection,
            tombstone_id,
            archived_parts,
            {source for batch in affected_batches for source in batch.sources},
            # A row without a key represents a failed search, and its path may hold any number of studies.
            [source for source in sources if "/" in source] if study.key else (),
        )
        deleted_paths.redact_stored_files(connection, paths)
        deleted_paths.redact_batch_sources(connection, paths)
        for covered_id in deleted_paths.find_covered_studies(connection, paths):
            directories += cohort_exports.withdraw_exports(connection, covered_id, actor)
            _delete_record(connection, views.get_study_view(connection, covered_id).row, counters)
    # Names of uploads, and paths of failed searches, are redacted only in the batches that had the study.
    placeholder = tombstones.format_placeholder(tombstone_id)
    names = {source: placeholder for source in sources if not studies.has_study_within(connection, source)}
    deleted_paths.redact_batch_sources(
        connection, DeletedPaths(names), [batch.id for batch in affected_batches]
    )
    audit.record_event(connection, actor, "deleted", study_id=study.id)
    return Erasure([*directories, *removed], upload_ids, study.patient)


def expire_uploads(engine: Engine, days: float) -> int:
    """Schedule the removal of uploads whose batch ended over `days` ago, and return their count.

    One call handles at most `_MAX_EXPIRED_UPLOADS`. The results are retained.
    """
    cutoff = now() - timedelta(days)
    is_expired = (
        tables.uploads.c.folder.is_not(None),
        tables.uploads.c.created_at < cutoff,
        batches.c.finished_at < cutoff,
    )
    query = select(tables.uploads).join(batches).where(*is_expired)
    with engine.connect() as connection:  # most rounds find none, and should not take SQLite's write lock
        if connection.execute(query.limit(1)).first() is None:
            return 0
    with engine.begin() as connection:
        acquire_advisory_lock(connection, DISCOVERY_LOCK)
        expired_uploads = Upload.from_rows(
            fetch_locked(connection, query.limit(_MAX_EXPIRED_UPLOADS), skip=True)
        )
        for upload in expired_uploads:
            uploads.remove_file(connection, upload)
            audit.record_event(connection, "local:retention", "expired", batch_id=upload.batch_id)
    return len(expired_uploads)


def truncate_write_ahead_log(engine: Engine) -> None:
    """Empty SQLite's log, which has copies of deleted rows. A long reader, such as a backup, prevents it."""
    if engine.name != "sqlite":
        return
    with engine.connect() as connection:
        timeout_ms = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
        try:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {timeout_ms}")


def _is_failed_copy(view: StudyView) -> bool:
    """Whether `view` was requested by an upload's id, and shows that upload's own failure."""
    is_upload_analysis = view.location is not None and view.location.batch_id == view.row.batch_id
    return view.id != view.row.id and is_upload_analysis and view.row.status == "failed"


def _delete_copy(connection: Connection, view: StudyView, actor: str) -> Erasure:
    study, batch_id = view.row, view.row.batch_id
    location_condition = (tables.locations.c.study_id == study.id) & (tables.locations.c.batch_id == batch_id)
    _, study_uploads = _lock_batches_and_uploads(
        connection, location_condition, tables.uploads.c.batch_id == batch_id
    )
    analyses.lock_analyses(connection, tables.analyses.c.study_id == study.id)
    for part in file_index.load_parts_by_key(connection, [study.key])[study.key]:
        if uploads.is_upload_source(study_uploads, part.source):
            file_index.delete_parts(connection, study.key, part.source)
    with update_counters(connection) as counters:
        locations.delete_locations(connection, location_condition, counters)
        removed, upload_ids = _erase_from_uploads(connection, study_uploads, None, counters)
    # The upload's id must no longer resolve to the study, though the upload may remain for its other studies.
    connection.execute(update(tables.uploads).filter_by(id=view.id).values(study_id=view.id))
    connection.execute(delete(tables.analyses).filter_by(id=study.analysis_id))
    audit.record_event(connection, actor, "deleted", study_id=view.id)
    return Erasure(removed, upload_ids, study.patient)


def _lock_batches_and_uploads(
    connection: Connection, location_condition: ColumnElement[bool], upload_condition: ColumnElement[bool]
) -> tuple[Sequence[Batch], Sequence[Upload]]:
    """Return the locked batches of the matching locations and uploads, and those batches' uploads."""
    batch_ids = select(tables.locations.c.batch_id).where(location_condition)
    batch_ids_with_uploads = batch_ids.union(select(tables.uploads.c.batch_id).where(upload_condition))
    query = select(batches).where(batches.c.id.in_(batch_ids_with_uploads)).order_by(batches.c.id)
    affected_batches = Batch.from_rows(fetch_locked(connection, query))
    query = select(tables.uploads).where(tables.uploads.c.batch_id.in_(batch_ids_with_uploads))
    return affected_batches, Upload.from_rows(connection.execute(query))


def _delete_record(connection: Connection, study: Row, counters: Counters) -> tuple[list[str], set[str]]:
    """Delete the rows of `study`, a row of its view. Returns its artifact directories and its sources."""
    history = analyses.lock_analyses(connection, tables.analyses.c.study_id == study.id)
    deleted_locations = locations.delete_locations(
        connection, tables.locations.c.study_id == study.id, counters
    )
    for analysis in analyses.get_current_analyses(connection, [study.id]).values():
        counters.add_current(analysis, -1)
    enqueue.delete_jobs(connection, tables.jobs.c.analysis_id.in_([analysis.id for analysis in history]))
    directory_query = select(tables.analyses.c.folder).filter_by(study_id=study.id, status="done")
    scores_query = (
        select(tables.analysis_scores.c.directory).join(tables.analyses).filter_by(study_id=study.id)
    )
    directories = [
        *connection.scalars(directory_query.union(scores_query)),
        *saved_outcomes.list_artifact_directories(connection, study.id),
        *tool_results.delete_tool_data(connection, study.id),
    ]
    pending_deletions.schedule_deletions(connection, directories)
    changes.delete_dependent_changes(connection, study.patient, study.id)
    with references.refresh_after_removal(connection, [study.id], counters):
        references.delete_diagnoses(connection, study.id)
        studies.delete_studies(connection, tables.studies.c.id == study.id)
    return directories, {
        study.source,
        *(source for location in deleted_locations for source in location.location_sources),
    }


def _erase_from_uploads(
    connection: Connection, study_uploads: Sequence[Upload], tombstone_id: int | None, counters: Counters
) -> tuple[list[str], list[int]]:
    """Delete the uploads that hold no other study, with their batches, and mark the rest for purging.

    Returns the directories of the former and the ids of the latter. An upload that awaits discovery is left
    to it if an upload of the same bytes has other studies.
    """
    directories, upload_ids = list[str](), list[int]()
    for upload in study_uploads:
        signature = select(batches.c.signature).filter_by(id=upload.batch_id).correlate(None)
        same_bytes = select(batches.c.id).where(batches.c.signature == signature.scalar_subquery())
        if _has_studies(connection, [upload.batch_id]):
            upload_ids += purging.request_purge(connection, upload, tombstone_id)
        elif not (uploads.is_awaiting_discovery(connection, upload) and _has_studies(connection, same_bytes)):
            uploads.remove_file(connection, upload)
            if upload.study_id is None:
                uploads.link_to_study(connection, upload, upload.id, counters)
            connection.execute(delete(batches).filter_by(id=upload.batch_id))
            counters.delete_batch_totals(upload.batch_id)
            directories += filter(None, [upload.folder])
    return directories, upload_ids


def _has_studies(connection: Connection, batch_ids: Sequence[int] | Select[int]) -> bool:
    return bool(connection.scalar(select(exists().where(tables.locations.c.batch_id.in_(batch_ids)))))


def _has_images(part: Part) -> bool:
    return bool(part.study_uid or identity.list_file_checksums(part))
