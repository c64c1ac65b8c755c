"""Tool runs. A run has a task for each study, and a task has a job only while it is in the run's window.

A task is `queued` until it ends; whether it is running follows from its job. A transaction locks the run
before its jobs, and those before their tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    literal,
    select,
    update,
)

from brainsieve.db.columns import clock, now
from brainsieve.db.engine import fetch_locked, upsert
from brainsieve.db.queue.dispatch import STUDY_JOBS_PER_PROCESS, Message
from brainsieve.db.queue.enqueue import BULK_PRIORITY
from brainsieve.db.queue.stages import JobStage
from brainsieve.db.rows import Record
from brainsieve.db.tables import BatchState, batches, jobs, tool_runs, tool_tasks
from brainsieve.errors import Conflict, NotFound
from brainsieve.schema.jobs import JobState
from brainsieve.schema.records import Status
from brainsieve.schema.tools import MaskUse, ToolReasonCode

_SKIP_CODES = (ToolReasonCode.NO_RESULT, ToolReasonCode.MISSING_SEQUENCE, ToolReasonCode.UNSUPPORTED_INPUT)
_IS_QUEUED = tool_tasks.c.status == Status.QUEUED
_TASKS_WITH_JOBS = tool_tasks.outerjoin(jobs, jobs.c.id == tool_tasks.c.job_id)
_STATUS = case((jobs.c.state == JobState.RUNNING, Status.RUNNING.value), else_=tool_tasks.c.status)

# The fields of `ToolTask`, with `study_id` also as the `id` that pagination needs.
TASKS = (
    select(
        tool_tasks.c.run_id,
        tool_runs.c.tool,
        tool_tasks.c.study_id,
        _STATUS.label("status"),
        func.coalesce(tool_tasks.c.reused, False).label("reused"),
        *tool_tasks.c["mask_use", "reason_code", "reason", "log"],
        tool_tasks.c.study_id.label("id"),
    )
    .select_from(_TASKS_WITH_JOBS.join(tool_runs, tool_runs.c.id == tool_tasks.c.run_id))
    .subquery()
)


@dataclass(frozen=True)
class StoredRun(Record):
    """A row of `tool_runs`."""

    id: int
    tool: str
    state: BatchState
    use_mask: bool
    local: bool
    signature: str
    requested_by: str
    created_at: datetime
    finished_at: datetime | None


@dataclass(frozen=True)
class TaskOutcome:
    """How a task ended: with a `result_id`, or with a `reason_code` and a `reason`."""

    result_id: int | None = None
    reused: bool | None = None
    mask_use: MaskUse | None = None
    reason_code: ToolReasonCode | None = None
    reason: str | None = None
    log: str | None = None

    @property
    def status(self) -> Status:
        if self.reason_code is None:
            return Status.DONE
        return Status.SKIPPED if self.reason_code in _SKIP_CODES else Status.FAILED


@dataclass(frozen=True)
class TaskCount(Record):
    status: str
    reused: bool | None
    mask_use: str | None
    reason_code: str | None
    count: int


def add_run(
    connection: Connection, tool: str, signature: str, actor: str, *, use_mask: bool, local: bool
) -> int:
    """Insert a run without tasks. Its id is drawn from those of batches, so that one id names either."""
    placeholder = dict.fromkeys(("method", "model_checksum", "signature"), "") | {
        "sources": [],
        "source_count": 0,
    }
    flags = dict.fromkeys(("urgent", "local", "whole_studies"), False)
    run_id: int = connection.execute(
        insert(batches).values(placeholder | flags).returning(batches.c.id)
    ).scalar_one()
    connection.execute(delete(batches).filter_by(id=run_id))
    columns = {
        "tool": tool,
        "signature": signature,
        "requested_by": actor,
        "use_mask": use_mask,
        "local": local,
    }
    connection.execute(insert(tool_runs).values(id=run_id, **columns))
    return run_id


def restart_run(connection: Connection, signature: str, *, local: bool) -> int | None:
    """Reopen the unfinished run with `signature`, keeping only its running tasks. None if none exists."""
    query = select(tool_runs.c.id).filter_by(signature=signature, local=local, finished_at=None)
    if not (rows := fetch_locked(connection, query.limit(1))):
        return None
    _withdraw_jobs(connection, run_id := rows[0].id, jobs.c.state != JobState.RUNNING)
    connection.execute(delete(tool_tasks).filter_by(run_id=run_id, job_id=None))
    _update_run(connection, run_id, state=BatchState.RUNNING)
    return int(run_id)


def add_tasks(connection: Connection, run_id: int, study_ids: Select) -> None:
    """Queue a task for each result of the query `study_ids` that the run lacks."""
    rows = select(literal(run_id), *study_ids.subquery().c, literal(Status.QUEUED.value)).where(literal(True))
    statement = upsert(connection, tool_tasks).from_select(["run_id", "study_id", "status"], rows)
    connection.execute(statement.on_conflict_do_nothing())


def find_run(connection: Connection, run_id: int) -> StoredRun | None:
    row = connection.execute(select(tool_runs).filter_by(id=run_id)).first()
    return None if row is None else StoredRun.from_row(row)


def get_run(connection: Connection, run_id: int) -> StoredRun:
    """Raises `NotFound`."""
    if (run := find_run(connection, run_id)) is None:
        raise NotFound(f"there is no tool run {run_id}")
    return run


def build_run_filter(run_id: int | None) -> ColumnElement[bool]:
    """Match the unfinished run `run_id` or, if it is None, all unfinished runs that are not local."""
    return tool_runs.c.finished_at.is_(None) & (
        ~tool_runs.c.local if run_id is None else tool_runs.c.id == run_id
    )


def build_job_filter(run_filter: ColumnElement[bool]) -> ColumnElement[bool]:
    """Match the jobs of the runs that match `run_filter`."""
    task = select(tool_tasks.c.job_id).join(tool_runs).where(tool_tasks.c.job_id == jobs.c.id, run_filter)
    return (jobs.c.stage == JobStage.TOOL) & task.correlate(jobs).exists()


def list_runs(connection: Connection, run_filter: ColumnElement[bool]) -> Sequence[StoredRun]:
    return StoredRun.from_rows(
        connection.execute(select(tool_runs).where(run_filter).order_by(tool_runs.c.id))
    )


def count_tasks(connection: Connection, run_id: int) -> Sequence[TaskCount]:
    columns = (*tool_tasks.c["reused", "mask_use", "reason_code"], func.count())
    query = select(_STATUS.label("task_status"), *columns).select_from(_TASKS_WITH_JOBS)
    query = query.where(tool_tasks.c.run_id == run_id).group_by("task_status", *columns[:-1])
    return TaskCount.from_rows(connection.execute(query))


def find_stall_reason(connection: Connection, run_id: int) -> str | None:
    """Return the unavailable dependency, such as a PACS, that one of the run's jobs waits for."""
    query = select(jobs.c.last_error).where(_match_jobs(run_id), jobs.c.stalled_since.is_not(None))
    return connection.scalar(query.limit(1))


def fill_window(connection: Connection, run: StoredRun, process_count: int) -> list[Message]:
    """Dispatch the next jobs for the `process_count` processes that have the tool, or finish the run."""
    has_open_tasks = exists().where(tool_tasks.c.run_id == run.id, _IS_QUEUED)
    if not connection.scalar(select(has_open_tasks)):
        _lock_run(connection, run.id)
        connection.execute(
            update(tool_runs).where(tool_runs.c.id == run.id, ~has_open_tasks).values(finished_at=now())
        )
        return []
    # Most rounds have nothing to dispatch, and should not take SQLite's write lock.
    if run.state != BatchState.RUNNING or not any(_plan_dispatch(connection, run.id, process_count)):
        return []
    if not fetch_locked(
        connection, select(tool_runs.c.id).filter_by(id=run.id, state=BatchState.RUNNING), skip=True
    ):
        return []
    job_ids, study_ids = _plan_dispatch(connection, run.id, process_count)
    dispatched = {"state": JobState.DISPATCHED, "due": clock(), "backoff": 1}
    connection.execute(
        update(jobs).where(jobs.c.id.in_(job_ids)).filter_by(state=JobState.WAITING).values(dispatched)
    )
    new_job = insert(jobs).values(is_shard=False, stage=JobStage.TOOL, priority=BULK_PRIORITY, **dispatched)
    link_task = update(tool_tasks).filter_by(run_id=run.id, study_id=bindparam("study"))
    for study_id in study_ids:
        payload = {"run_id": run.id, "study_id": study_id, "tool": run.tool, "use_mask": run.use_mask}
        job_ids.append(connection.execute(new_job.returning(jobs.c.id), {"payload": payload}).scalar_one())
        connection.execute(link_task, {"study": study_id, "job_id": job_ids[-1]})
    return [Message(BULK_PRIORITY, job_id, JobStage.TOOL, run.tool) for job_id in job_ids]


def finish_task(connection: Connection, job_id: int, outcome: TaskOutcome) -> None:
    """Record `outcome`, in the transaction that deletes the task's job."""
    statement = update(tool_tasks).filter_by(job_id=job_id)
    connection.execute(statement.values(status=outcome.status, job_id=None, **vars(outcome)))


def pause_run(connection: Connection, run_id: int) -> bool:
    """Start no more of the run's studies; running ones finish. Returns False if it has already ended."""
    if is_open := _lock_run(connection, run_id).finished_at is None:
        _update_run(connection, run_id, state=BatchState.PAUSED)
        _withdraw_jobs(connection, run_id, jobs.c.state != JobState.RUNNING)
    return is_open


def resume_run(connection: Connection, run_id: int, *, local: bool) -> bool:
    """Returns False if the run has already ended. With `local`, the caller runs its jobs."""
    run = _lock_run(connection, run_id)
    if run.state == BatchState.CANCELLED:
        raise Conflict(f"tool run {run_id} was cancelled; retry it instead")
    if run.finished_at is None:
        _update_run(connection, run_id, state=BatchState.RUNNING, local=local)
    return run.finished_at is None


def cancel_run(connection: Connection, run_id: int) -> bool:
    """Cancel the open tasks. Their workers lose their claims. Returns False if the run has already ended."""
    if is_open := _lock_run(connection, run_id).finished_at is None:
        _update_run(connection, run_id, state=BatchState.CANCELLED, finished_at=now())
        _withdraw_jobs(connection, run_id)
        open_tasks = update(tool_tasks).where(tool_tasks.c.run_id == run_id, _IS_QUEUED)
        connection.execute(open_tasks.values(status=Status.CANCELLED))
    return is_open


def retry_run(connection: Connection, run_id: int, *, local: bool, skipped: bool = False) -> int:
    """Queue the failed and cancelled tasks again, also the `skipped` ones, and return their count."""
    _lock_run(connection, run_id)
    statuses = [Status.FAILED, Status.CANCELLED, *[Status.SKIPPED] * skipped]
    statement = update(tool_tasks).where(tool_tasks.c.run_id == run_id, tool_tasks.c.status.in_(statuses))
    if task_count := connection.execute(
        statement.values(status=Status.QUEUED, **vars(TaskOutcome()))
    ).rowcount:
        _update_run(connection, run_id, state=BatchState.RUNNING, finished_at=None, local=local)
    return task_count


def _plan_dispatch(
    connection: Connection, run_id: int, process_count: int
) -> tuple[list[int], Sequence[int]]:
    """Return the ids of the run's waiting jobs, and of the studies that its window has room for."""
    if not process_count:
        return [], []
    window = connection.execute(select(jobs.c.id, jobs.c.state).where(_match_jobs(run_id))).all()
    next_studies = select(tool_tasks.c.study_id).filter_by(run_id=run_id, job_id=None).where(_IS_QUEUED)
    free_slots = max(0, STUDY_JOBS_PER_PROCESS * process_count - len(window))
    return (
        [job.id for job in window if job.state == JobState.WAITING],
        connection.scalars(next_studies.order_by(tool_tasks.c.study_id).limit(free_slots)).all(),
    )


def _match_jobs(run_id: int) -> ColumnElement[bool]:
    return jobs.c.batch_id.is_(None) & build_job_filter(tool_runs.c.id == run_id)


def _withdraw_jobs(connection: Connection, run_id: int, *conditions: ColumnElement[bool]) -> None:
    """Delete the run's jobs that meet `conditions`. Their tasks stay queued."""
    job_ids = connection.scalars(
        delete(jobs).where(_match_jobs(run_id), *conditions).returning(jobs.c.id)
    ).all()
    connection.execute(update(tool_tasks).where(tool_tasks.c.job_id.in_(job_ids)).values(job_id=None))


def _lock_run(connection: Connection, run_id: int) -> StoredRun:
    fetch_locked(connection, select(tool_runs.c.id).filter_by(id=run_id))
    return get_run(connection, run_id)


def _update_run(connection: Connection, run_id: int, **changes: object) -> None:
    connection.execute(update(tool_runs).filter_by(id=run_id).values(changes))
