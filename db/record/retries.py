"""Reanalysing studies: those without a result, results whose artifacts are missing, and any on request.

Each gets a new analysis, and the earlier ones remain in its history.
"""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import ColumnElement, Connection, Engine, func, select, update

from brainsieve.db import tables
from brainsieve.db.columns import now
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import enqueue
from brainsieve.db.queue.shards import ReindexShard, RereadShard, Shard, UploadShard, parse_shard
from brainsieve.db.record import analyses, batches, file_index, locations
from brainsieve.db.record.analysis_rules import (
    get_repeated_id,
    has_lost_flagged_files,
    is_cleared_without_files,
)
from brainsieve.db.record.counters import CounterKind, Counters, get_totals, update_counters
from brainsieve.db.record.locations import StudySighting
from brainsieve.db.record.scores import ScoreReuse
from brainsieve.db.rows import AnalysisSummary, Batch
from brainsieve.db.tables import BatchState
from brainsieve.errors import ReasonCode
from brainsieve.ingest.identity import is_pacs
from brainsieve.ingest.records import compute_digest
from brainsieve.schema.records import Status

RETRYABLE_STATUSES = (Status.FAILED, Status.CANCELLED)
MAX_TRANSIENT_FAILURES = 6  # of one study in a day


def retry_batch(
    engine: Engine,
    batch_id: int,
    *,
    statuses: Sequence[str] = RETRYABLE_STATUSES,
    cause: str | None = None,
    only_transient: bool = False,
    local: bool = False,
    ignore_missing_files: bool = False,
) -> int:
    """Requeue the batch's studies that have one of `statuses`, and `cause` if given. Returns their count.

    With `only_transient`, only studies that were inaccessible, and have seldom been so within the last day.
    With `ignore_missing_files`, missing files are ignored. With `local`, the caller runs the jobs.
    """
    conditions = [
        tables.analyses.c.status.in_(statuses),
        *([] if cause is None else [tables.analyses.c.cause == cause]),
        *([_build_transient_condition()] if only_transient else []),
    ]
    study_id = tables.locations.c.study_id
    candidates = (
        select(study_id).join(tables.analyses).where(tables.locations.c.batch_id == batch_id, *conditions)
    )
    retried_count = last_study_id = 0
    while True:
        with engine.begin() as connection:
            batch = batches.lock_batch(connection, batch_id)
            study_ids = connection.scalars(
                candidates.where(study_id > last_study_id).order_by(study_id).limit(batches.CHUNK)
            ).all()
            if not study_ids:
                return retried_count
            retried_count += _retry_studies(
                connection, batch, study_ids, conditions, local, ignore_missing_files
            )
            last_study_id = study_ids[-1]


def _build_transient_condition() -> ColumnElement[bool]:
    earlier = tables.analyses.alias()
    recent_failure_count = select(func.count()).where(
        earlier.c.study_id == tables.analyses.c.study_id,
        earlier.c.reason_code == ReasonCode.INACCESSIBLE,
        earlier.c.created_at > now() - timedelta(days=1),
    )
    return (tables.analyses.c.reason_code == ReasonCode.INACCESSIBLE) & (
        recent_failure_count.scalar_subquery() < MAX_TRANSIENT_FAILURES
    )


def find_retryable_batches(connection: Connection, statuses: Sequence[str]) -> Sequence[int]:
    """Return the ids of the batches that requested a current analysis with one of `statuses`."""
    batch_id = tables.analyses.c.batch_id
    query = select(batch_id).where(tables.analyses.c.status.in_(statuses), analyses.IS_CURRENT)
    return connection.scalars(query.distinct().order_by(batch_id)).all()


def count_retryable(
    connection: Connection, batch_ids: Sequence[int], statuses: Sequence[str], cause: str | None
) -> int:
    """Return how many studies `retry_batch` would change in `batch_ids`, from their running totals.

    That includes the open studies of a cancelled batch, whose cancellation a retry completes first.
    """
    cancelled = select(tables.batches.c.id).filter_by(state=BatchState.CANCELLED)
    cancelled_ids = set(connection.scalars(cancelled.where(tables.batches.c.id.in_(batch_ids))))
    study_count = 0
    for batch_id, total in get_totals(connection, batch_ids).items():
        study_count += sum(
            total[status].total() if cause is None else total[status][cause] for status in statuses
        )
        study_count += total[CounterKind.OPEN].total() if batch_id in cancelled_ids else 0
    return study_count


def retry_study(
    connection: Connection, view: StudyView, *, local: bool = False, ignore_missing_files: bool = False
) -> int | None:
    """Requeue a study in the batch of `view`, or else in the batch of its latest analysis.

    Returns that batch's id, or None unless the study was skipped, failed or cancelled there.
    """
    study_id, location_columns = view.row.id, tables.locations.c
    newest = (
        select(location_columns.batch_id)
        .where(location_columns.study_id == study_id)
        .order_by(location_columns.analysis_id.desc(), location_columns.batch_id.desc())
    )
    if (batch_id := view.location.batch_id if view.location else connection.scalar(newest.limit(1))) is None:
        return None
    has_no_result = tables.analyses.c.status.in_((*RETRYABLE_STATUSES, Status.SKIPPED))
    is_queued = _retry_studies(
        connection,
        batches.lock_batch(connection, batch_id),
        [study_id],
        [has_no_result],
        local,
        ignore_missing_files,
    )
    return batch_id if is_queued else None


def recompute_analyses(
    connection: Connection, batch: Batch, analysis_ids: Sequence[int], reuses_scores: bool, counters: Counters
) -> None:
    """Add the studies of `analysis_ids` to `batch`, to be analysed by its model.

    Their files are read again, unless `reuses_scores` and they have stored scores of the same segmenter.
    """
    rows = analyses.lock_analyses(connection, tables.analyses.c.id.in_(analysis_ids))
    columns = tables.studies.c["id", "source", "patient_id", "description"]
    query = select(*columns).where(tables.studies.c.id.in_([row.study_id for row in rows]))
    sightings = {
        study.id: StudySighting([study.source], study.patient_id, study.description)
        for study in connection.execute(query)
    }
    ignore_missing_ids = [row.study_id for row in rows if is_cleared_without_files(row)]
    reusing_ids = set(analysis_ids) if reuses_scores else set()
    _queue_analyses(connection, batch, rows, sightings, counters, ignore_missing_ids, reusing_ids)


def rebuild_missing_artifacts(
    connection: Connection, batch: Batch, analysis_ids: Sequence[int], counters: Counters
) -> None:
    """Requeue the batch's results `analysis_ids`, whose artifacts are missing."""
    if analysis_ids:
        analyses.lock_analyses(connection, tables.analyses.c.id.in_(analysis_ids))
        rows = locations.find_locations(
            connection,
            tables.locations.c.batch_id == batch.id,
            tables.locations.c.analysis_id.in_(analysis_ids),
        )
        _queue_analyses(
            connection,
            batch,
            rows,
            {row.study_id: StudySighting.from_analysis(row) for row in rows},
            counters,
        )
        # A correction stays current while its fingerprint matches, so clear that if its mask is missing.
        lost = (tables.analyses.c.id.in_(analysis_ids), tables.analyses.c.outlined_by.is_not(None))
        connection.execute(update(tables.analyses).where(*lost).values(fingerprint=None))


def _retry_studies(
    connection: Connection,
    batch: Batch,
    study_ids: Sequence[int],
    conditions: Sequence[ColumnElement[bool]],
    local: bool,
    ignore_missing_files: bool,
) -> int:
    if batch.state == BatchState.CANCELLED and batch.finished_at is None:
        # Complete the cancellation, or reopening the batch would resume its remaining jobs.
        while batches.cancel_next_jobs(connection, batch.id):
            pass
    analyses.lock_analyses(connection, tables.analyses.c.study_id.in_(study_ids))
    in_batch = (tables.locations.c.batch_id == batch.id, tables.locations.c.study_id.in_(study_ids))
    if not (rows := locations.find_locations(connection, *in_batch, *conditions)):
        return 0
    # For a flagged study that lost files, the skip reason says that a retry ignores the missing files.
    ignore_missing_ids = [row.study_id for row in rows if ignore_missing_files or has_lost_flagged_files(row)]
    with update_counters(connection) as counters:
        _queue_analyses(
            connection,
            batch,
            rows,
            {row.study_id: StudySighting.from_analysis(row) for row in rows},
            counters,
            ignore_missing_ids,
            set() if ignore_missing_files else _find_interrupted_reuse(connection, [row.id for row in rows]),
        )
    if batch.state != BatchState.PAUSED:
        batches.reopen_batch(connection, batch.id, local)
    return len(rows)


def _find_interrupted_reuse(connection: Connection, analysis_ids: Sequence[int]) -> set[int]:
    """Return those of `analysis_ids` that were to reuse stored scores, but ended before they had."""
    columns = tables.analyses.c
    query = select(columns.id).where(columns.id.in_(analysis_ids), columns.scores_id != columns.id)
    is_interrupted = (columns.status == Status.CANCELLED) | (
        columns.reason_code == ReasonCode.PROCESSING_ERROR
    )
    return set(connection.scalars(query.where(is_interrupted)))


def _queue_analyses(
    connection: Connection,
    batch: Batch,
    previous_analyses: Sequence[AnalysisSummary],
    sightings: Mapping[int, StudySighting],
    counters: Counters,
    ignore_missing_ids: Collection[int] = (),
    reusing_ids: Collection[int] = (),
) -> None:
    """Add a successor to each of `previous_analyses`, held until its files have been indexed again.

    The studies `ignore_missing_ids` are analysed without their missing files. The successors of the
    analyses `reusing_ids` use stored scores if there are any, and then need no files.
    """
    requests = [
        analyses.AnalysisRequest(
            row.study_id,
            row.fingerprint,
            row.sources,
            row.is_copy,
            get_repeated_id(row),
            ScoreReuse.CURRENT if row.id in reusing_ids else ScoreReuse.NONE,
        )
        for row in previous_analyses
    ]
    added = analyses.add_analyses(connection, batch, requests, counters)
    locations.upsert_locations(
        connection, batch.id, [(row, sightings[row.study_id]) for row in added], counters
    )
    query = select(tables.studies.c.id, tables.studies.c.shard).where(tables.studies.c.id.in_(sightings))
    shard_by_study, priority = dict(connection.execute(query).all()), enqueue.get_batch_priority(batch)
    for row in added:
        if shard_by_study[row.study_id] is not None:
            enqueue.add_shards(
                connection, batch.id, [parse_shard(shard_by_study[row.study_id])], priority, row.id
            )
    reusing = select(tables.analyses.c.study_id).where(
        tables.analyses.c.id.in_([row.id for row in added]), tables.analyses.c.scores_id.is_not(None)
    )
    scored_ids = set(connection.scalars(reusing))
    enqueue.add_analyses(connection, batch, [row.id for row in added if row.study_id in scored_ids])
    to_reread = [
        row for row in previous_analyses if row.status != Status.CANCELLED and row.study_id not in scored_ids
    ]
    shards = _build_reread_shards(connection, to_reread, ignore_missing_ids)
    enqueue.add_shards(connection, batch.id, shards, priority)
    queued = [row for row in added if shard_by_study[row.study_id] is None and row.study_id not in scored_ids]
    ignore_missing_analysis_ids = {row.id for row in queued if row.study_id in ignore_missing_ids}
    enqueue.add_analyses(
        connection, batch, [row.id for row in queued], ignore_missing_analysis_ids, held=bool(shards)
    )


def _build_reread_shards(
    connection: Connection, previous_analyses: Sequence[AnalysisSummary], ignore_missing_ids: Collection[int]
) -> list[Shard]:
    """Return a shard for each directory, file or upload that the analyses read.

    A PACS needs none, since every analysis queries it.
    """
    input_sources = {row.study_id: row.sources for row in previous_analyses}
    rereads: dict[int, Shard] = {}
    sources_by_upload, sources_by_location = defaultdict(list), defaultdict(list)
    for part in file_index.list_part_locations(connection, input_sources):
        study_sources = input_sources[part.study_id]
        if study_sources is not None and part.source not in study_sources:
            continue
        if part.repeat_shard is not None:
            shard = parse_shard(part.repeat_shard)
            assert isinstance(shard, RereadShard)
            ignore_missing = part.study_id in ignore_missing_ids
            rereads[part.index_id] = replace(
                shard, replaced_index_id=part.index_id, ignore_missing=ignore_missing
            )
        elif part.upload is not None:
            sources_by_upload[part.upload].append(part.source)
        for url in (part.source, posixpath.dirname(part.source)):
            if part.repeat_shard is None and compute_digest(url) == part.place_digest and not is_pacs(url):
                sources_by_location[url].append(part.source)
    return [
        *rereads.values(),
        *(UploadShard(None, name, sources) for name, sources in sources_by_upload.items()),
        *(ReindexShard(url, sources) for url, sources in sources_by_location.items()),
    ]
