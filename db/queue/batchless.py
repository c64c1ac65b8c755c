"""Reading, cancelling and retrying jobs without a batch. A batch's jobs are controlled through the batch."""

from sqlalchemy import Connection, Row, select, update

from brainsieve.db.columns import clock
from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue.stages import STOPPED_STATES, JobStage
from brainsieve.db.tables import jobs
from brainsieve.errors import Conflict, NotFound
from brainsieve.schema.jobs import Job, JobState


def build_job(row: Row) -> Job:
    """Convert a row of `jobs`."""
    kind, state = JobStage(row.stage).kind, JobState(row.state)
    return Job(row.id, kind, state, row.patient, row.progress, row.failures, row.last_error)


def cancel_job(connection: Connection, job_id: int) -> Job:
    """Cancel a job. Its worker, if any, loses the claim. Raises `NotFound` or `Conflict`."""
    if (state := _lock_job(connection, job_id).state) in STOPPED_STATES:
        raise Conflict(f"job {job_id} is already {state}")
    return _update_job(connection, job_id, state=JobState.CANCELLED, worker=None)


def retry_job(connection: Connection, job_id: int) -> Job:
    """Requeue a failed or cancelled job. Raises `NotFound` or `Conflict`."""
    if (state := _lock_job(connection, job_id).state) not in STOPPED_STATES:
        raise Conflict(f"job {job_id} is {state}, so there is nothing to retry")
    reset_columns = {"failures": 0, "last_error": None, "stalled_since": None, "progress": None}
    return _update_job(connection, job_id, state=JobState.WAITING, due=clock(), **reset_columns)


def _lock_job(connection: Connection, job_id: int) -> Job:
    if not (rows := fetch_locked(connection, select(jobs).filter_by(id=job_id, batch_id=None))):
        raise NotFound(f"there is no job {job_id}")
    if rows[0].stage == JobStage.TOOL:
        raise Conflict(f"job {job_id} is part of tool run {rows[0].payload['run_id']}; cancel or retry that")
    return build_job(rows[0])


def _update_job(connection: Connection, job_id: int, **changes: object) -> Job:
    statement = update(jobs).where(jobs.c.id == job_id).values(changes).returning(jobs)
    return build_job(connection.execute(statement).one())
