"""Adaptations. Each has the id of its job, and a report once that job has ended."""

from dataclasses import asdict, dataclass
from datetime import datetime

from sqlalchemy import Connection, insert, select, update

from brainsieve.db.engine import DISCOVERY_LOCK, acquire_advisory_lock
from brainsieve.db.queue import enqueue
from brainsieve.db.queue.jobs import Claim, delete_claimed_job
from brainsieve.db.queue.stages import STOPPED_STATES, JobStage
from brainsieve.db.rows import JsonObject
from brainsieve.db.tables import adaptations, jobs
from brainsieve.errors import Conflict, NotFound
from brainsieve.schema.adaptation import AdaptationReport

ADAPTATIONS_WITH_JOBS = (
    select(
        adaptations,
        jobs.c.state.label("job_state"),
        *jobs.c["progress", "last_error"],
        jobs.c.stalled_since.is_not(None).label("is_stalled"),
    )
    .outerjoin(jobs, jobs.c.id == adaptations.c.id)
    .subquery()
)


@dataclass(frozen=True)
class StoredAdaptation:
    """A row of `ADAPTATIONS_WITH_JOBS`. `report` is None while it has a job, and `job_state` afterwards."""

    id: int
    requested_by: str
    created_at: datetime
    report: JsonObject | None
    model_checksum: str | None
    job_state: str | None
    progress: float | None
    last_error: str | None
    is_stalled: bool


def add_adaptation(connection: Connection, actor: str) -> int:
    """Insert an adaptation with its job, and return its id. Raises `Conflict` if another is unfinished."""
    acquire_advisory_lock(connection, DISCOVERY_LOCK)
    unfinished = select(jobs.c.id).filter_by(batch_id=None, stage=JobStage.ADAPT)
    if (other_id := connection.scalar(unfinished.where(jobs.c.state.not_in(STOPPED_STATES)))) is not None:
        raise Conflict(f"adaptation {other_id} has not ended; wait for it, or cancel its job")
    job = insert(jobs).values(is_shard=False, stage=JobStage.ADAPT, priority=enqueue.BULK_PRIORITY)
    adaptation_id: int = connection.execute(job.returning(jobs.c.id)).scalar_one()
    connection.execute(insert(adaptations).values(id=adaptation_id, requested_by=actor))
    return adaptation_id


def get_adaptation(connection: Connection, adaptation_id: int) -> StoredAdaptation:
    if (row := connection.execute(select(ADAPTATIONS_WITH_JOBS).filter_by(id=adaptation_id)).first()) is None:
        raise NotFound(f"there is no adaptation {adaptation_id}")
    return StoredAdaptation(**row._mapping)


def complete_adaptation(
    connection: Connection, claim: Claim, report: AdaptationReport, model_checksum: str | None
) -> None:
    """End the job, and store its outcome. Raises `ClaimLost` if the job was cancelled."""
    delete_claimed_job(connection, claim)
    statement = update(adaptations).filter_by(id=claim.job_id)
    connection.execute(statement.values(report=asdict(report), model_checksum=model_checksum))
