"""Selects the jobs to send to workers, and closes batches. Safe for concurrent schedulers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Row, Select, case, exists, false, func, select, update

from brainsieve.db.columns import clock, now
from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue import follow_ups, outbox
from brainsieve.db.queue.stages import TOOL_QUEUE_PREFIX, JobStage
from brainsieve.db.record.counters import get_totals
from brainsieve.db.tables import BatchState, batches, jobs, locations
from brainsieve.schema.jobs import JobState

# A batch's window: how many of its jobs may be active, per worker process. Equal windows ensure fairness.
STUDY_JOBS_PER_PROCESS = 16
SHARD_JOBS_PER_PROCESS = 4
_HELD_JOBS_PER_SLOT = 4
_ACTIVE_STATES = (JobState.DISPATCHED, JobState.RUNNING, JobState.DELAYED)
_MAX_TRANSIT_SECONDS = 2  # from sending a message to its claim, if a worker is idle
_IS_OVERDUE = jobs.c.due < clock() - _MAX_TRANSIT_SECONDS
_MAX_BACKOFF = 8
_MAX_BATCHES_PER_ROUND = 200
_MAX_ADOPTED_JOBS = 1000
_TOOL = case((jobs.c.stage == JobStage.TOOL, jobs.c.payload["tool"].as_string()))
_MESSAGE_COLUMNS = (*jobs.c["priority", "id", "stage"], _TOOL.label("tool"))


@dataclass(frozen=True, order=True)
class Message:
    """A request to run `stage` of a job and its later stages. Sorts by priority, then by job age."""

    priority: int
    job_id: int
    stage: JobStage
    tool: str | None = None

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls(row.priority, row.id, JobStage(row.stage), row.tool)


def build_batch_filter(batch_id: int | None) -> ColumnElement[bool]:
    """Match the unfinished batch `batch_id` or, if it is None, all unfinished batches that are not local."""
    return batches.c.finished_at.is_(None) & (
        ~batches.c.local if batch_id is None else batches.c.id == batch_id
    )


def build_batchless_filter(batch_id: int | None) -> ColumnElement[bool]:
    """Match the jobs without a batch that the batch `batch_id` waits for or, if it is None, all of them.

    It omits tool jobs, which have the windows of their runs.
    """
    is_batchless = jobs.c.batch_id.is_(None) & (jobs.c.is_shard == false())  # the index has both columns
    return is_batchless & (
        jobs.c.stage != JobStage.TOOL if batch_id is None else follow_ups.match_awaited_jobs(batch_id)
    )


def select_batch_jobs(batch_id: Any, is_shard: bool | None = None, state: JobState | None = None) -> Select:
    """Select the ids of a batch's jobs, optionally filtered by `is_shard` and `state`, oldest first.

    The range condition and the sort order force PostgreSQL to use the index on these columns. With an
    equality condition, the planner expects an early match and scans a million jobs of another batch.
    """
    query = select(jobs.c.id).where(jobs.c.batch_id == batch_id)
    if is_shard is None:
        return query.order_by(jobs.c.is_shard, jobs.c.state, jobs.c.id)
    query = query.where(jobs.c.is_shard == is_shard).order_by(jobs.c.state, jobs.c.id)
    return query if state is None else query.where(jobs.c.state.between(state, state))


def has_jobs(is_shard: bool | None = None, state: JobState | None = None) -> ColumnElement[bool]:
    """Build a condition on `batches`: the batch has a job that matches `is_shard` and `state`."""
    return (
        select_batch_jobs(batches.c.id, is_shard, state)
        .correlate(batches)
        .limit(1)
        .scalar_subquery()
        .is_not(None)
    )


def list_batches_with_work(connection: Connection, batch_filter: ColumnElement[bool]) -> Sequence[int]:
    """Return the ids of running batches that have undispatched jobs, urgent ones first."""
    has_work = (
        has_jobs(True, JobState.WAITING) | has_jobs(False, JobState.WAITING) | has_jobs(False, JobState.HELD)
    )
    query = select(batches.c.id).where(batch_filter, batches.c.state == BatchState.RUNNING, has_work)
    return connection.scalars(
        query.order_by(batches.c.urgent.desc(), batches.c.id).limit(_MAX_BATCHES_PER_ROUND)
    ).all()


def fill_windows(connection: Connection, batch_id: int, process_count: int) -> list[Message]:
    """Mark a batch's next jobs as dispatched. Send their messages after the commit."""

    def dispatch_oldest(is_shard: bool, state: JobState, limit: int) -> list[Message]:
        return _dispatch_jobs(connection, select_batch_jobs(batch_id, is_shard, state), limit)

    if not fetch_locked(
        connection, select(batches.c.id).filter_by(id=batch_id, state=BatchState.RUNNING), skip=True
    ):
        return []
    active_jobs = select(jobs.c.is_shard).where(jobs.c.batch_id == batch_id, jobs.c.state.in_(_ACTIVE_STATES))
    active_counts = Counter(connection.scalars(active_jobs.where(jobs.c.is_shard.in_((False, True)))))
    free_shard_slots = SHARD_JOBS_PER_PROCESS * process_count - active_counts[True]
    shard_messages = dispatch_oldest(True, JobState.WAITING, free_shard_slots)
    free_slots = STUDY_JOBS_PER_PROCESS * process_count - active_counts[False]
    messages = dispatch_oldest(False, JobState.WAITING, free_slots)
    if not shard_messages and not active_counts[True]:
        # Recording a held outcome takes a few milliseconds, so far more of them fit between two rounds.
        messages += dispatch_oldest(False, JobState.HELD, _HELD_JOBS_PER_SLOT * free_slots)
    return sorted(messages + shard_messages)


def fill_batchless_window(
    connection: Connection, job_filter: ColumnElement[bool], process_count: int
) -> list[Message]:
    """Mark the next jobs of `build_batchless_filter` as dispatched. Together they have one batch's window."""
    active_count = select(func.count()).where(job_filter, jobs.c.state.in_(_ACTIVE_STATES))
    free_slots = STUDY_JOBS_PER_PROCESS * process_count - connection.execute(active_count).scalar_one()
    next_jobs = (
        select(jobs.c.id)
        .where(job_filter, jobs.c.state == JobState.WAITING, ~follow_ups.IS_DEFERRED)
        .order_by(jobs.c.priority, jobs.c.id)
    )
    return _dispatch_jobs(connection, next_jobs, free_slots)


def collect_unclaimed_messages(
    connection: Connection, job_filter: ColumnElement[bool], stages: Sequence[str], timeout_seconds: float
) -> list[Message]:
    """Return the messages to resend: those in the queues of `stages` unclaimed for `timeout_seconds`.

    A message may be lost or only queued, so each job's timeout doubles, up to a factor of `_MAX_BACKOFF`.
    """
    is_late = (jobs.c.state == JobState.DISPATCHED) & (
        jobs.c.due + jobs.c.backoff * timeout_seconds < clock()
    )
    served_stages = [stage for stage in JobStage if stage.queue_stage in stages]
    is_served = jobs.c.stage.in_(served_stages) | (TOOL_QUEUE_PREFIX + _TOOL).in_(stages)
    late_jobs = select(*_MESSAGE_COLUMNS).where(is_late, is_served, job_filter)
    doubled_backoff = case((jobs.c.backoff < _MAX_BACKOFF, 2 * jobs.c.backoff), else_=_MAX_BACKOFF)
    return sorted(
        Message.from_row(row)
        for row in _update_unlocked_jobs(connection, late_jobs, due=clock(), backoff=doubled_backoff)
    )


def requeue_delayed_jobs(connection: Connection) -> None:
    """Mark jobs whose delay has expired as waiting. Their low ids put them at the front of the queue."""
    due_jobs = select(jobs.c.id).where(jobs.c.state == JobState.DELAYED, jobs.c.due <= clock())
    _update_unlocked_jobs(connection, due_jobs, state=JobState.WAITING)


def list_cancelled_batches(connection: Connection, batch_filter: ColumnElement[bool]) -> Sequence[int]:
    """Return the ids of cancelled batches that still have jobs."""
    query = select(batches.c.id).where(batch_filter, batches.c.state == BatchState.CANCELLED, has_jobs())
    return connection.scalars(query).all()


def list_idle_batches(connection: Connection, batch_filter: ColumnElement[bool]) -> Sequence[int]:
    """Return the ids of unfinished batches that have no jobs."""
    return connection.scalars(
        select(batches.c.id).where(batch_filter, ~has_jobs()).limit(_MAX_BATCHES_PER_ROUND)
    ).all()


def close_batch(connection: Connection, batch_id: int) -> bool:
    """Finish an idle batch if possible, and return whether it is finished.

    The batch may be waiting for follow-ups, or for analyses that another batch queued. If no worker runs
    that batch, this one adopts the jobs.
    """
    is_batch = batches.c.id == batch_id
    batch = next(iter(fetch_locked(connection, select(batches).where(is_batch))), None)
    if batch is None or batch.finished_at is not None:
        return True
    if connection.scalar(select(has_jobs()).select_from(batches).where(is_batch)):
        return False
    if batch.state == BatchState.CANCELLED or _is_complete(connection, batch_id):
        connection.execute(update(batches).where(is_batch).values(finished_at=now()))
        outbox.queue_webhook_event(connection, "batch", batch_id)
        return True
    if batch.state == BatchState.RUNNING:
        stalled_batches = select(batches.c.id).where(batches.c.finished_at.is_(None))
        if not batch.local:
            stalled_batches = stalled_batches.where(batches.c.local | (batches.c.state != BatchState.RUNNING))
        awaited_locations = select(locations).where(
            locations.c.batch_id == batch_id, locations.c.analysis_id == jobs.c.analysis_id
        )
        is_late = (jobs.c.state == JobState.DISPATCHED) & _IS_OVERDUE
        is_unattended = jobs.c.state.in_((JobState.WAITING, JobState.HELD)) | is_late
        orphans = select(jobs.c.id).where(
            jobs.c.batch_id.in_(stalled_batches), is_unattended, awaited_locations.exists()
        )
        _update_unlocked_jobs(connection, orphans.limit(_MAX_ADOPTED_JOBS), batch_id=batch_id)
    return False


def _is_complete(connection: Connection, batch_id: int) -> bool:
    # Read the totals first: an analysis ends in the transaction that queues its follow-up.
    if get_totals(connection, [batch_id])[batch_id]["open"]:
        return False
    return not connection.scalar(select(exists().where(follow_ups.match_awaited_jobs(batch_id))))


def _dispatch_jobs(connection: Connection, query: Select, limit: int) -> list[Message]:
    if limit <= 0:
        return []
    query = query.with_only_columns(*_MESSAGE_COLUMNS).limit(limit)
    rows = _update_unlocked_jobs(connection, query, state=JobState.DISPATCHED, due=clock(), backoff=1)
    return [Message.from_row(row) for row in rows]


def _update_unlocked_jobs(connection: Connection, query: Select, **values: Any) -> Sequence[Row]:
    """Set `values` on the jobs of `query` that no other transaction has locked, and return their rows."""
    if connection.execute(query.limit(1)).first() is None:  # the usual case; it avoids SQLite's write lock
        return []
    rows = fetch_locked(connection, query, skip=True)
    connection.execute(update(jobs).where(jobs.c.id.in_([row.id for row in rows])).values(**values))
    return rows
