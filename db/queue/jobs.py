"""Job claims, and the state transitions that require one. A job is deleted when its result is stored.

    waiting -> dispatched -> running -> dispatched (next stage) -> running ... -> ended
       ^                        |-> delayed: after a failure, or while a dependency is unavailable
       |------------------------|-> held: its outcome is final only when the batch's discovery has ended
                                |-> failed, cancelled: only without a batch; it is kept for a retry

Each claim increments the job's fencing token, and every later write is conditional on that token. A duplicate
message, or a worker that resumes after its lease has expired, therefore has no effect.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self, assert_never

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Row,
    and_,
    bindparam,
    delete,
    exists,
    func,
    select,
    update,
)

from brainsieve.db import tables
from brainsieve.db.columns import clock
from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue import cohort_exports, pending_deletions, tool_runs
from brainsieve.db.queue.dispatch import has_jobs
from brainsieve.db.queue.enqueue import BULK_PRIORITY, STARTED_PRIORITY
from brainsieve.db.queue.payloads import (
    AdaptationRequest,
    CohortExportRequest,
    FollowUp,
    StageState,
    ToolRequest,
    reset_stage_state,
)
from brainsieve.db.queue.shards import Shard, parse_shard
from brainsieve.db.queue.stages import JobStage
from brainsieve.db.record import analyses, search_outcomes
from brainsieve.db.record.analyses import Outcome
from brainsieve.db.record.counters import update_counters
from brainsieve.db.rows import Batch, JsonObject
from brainsieve.db.tables import batches, jobs, studies
from brainsieve.errors import ReasonCode
from brainsieve.schema.field_types import from_json
from brainsieve.schema.jobs import JobKind, JobState
from brainsieve.schema.records import Status
from brainsieve.schema.tools import ToolReasonCode

# An `Outcome` is that of a held analysis.
type JobPayload = (
    Shard | StageState | Outcome | FollowUp | CohortExportRequest | AdaptationRequest | ToolRequest
)

_RETRY_DELAY_SECONDS = 2  # multiplied by the number of earlier failures, so the first retry is immediate


class ClaimLost(Exception):
    """The job was cancelled, replaced or claimed by another worker. Roll back, and discard the work."""


@dataclass(frozen=True)
class Claim:
    """The exclusive right to run one stage of a job. `failures` counts the earlier failed attempts."""

    job_id: int
    fencing_token: int
    stage: JobStage
    failures: int
    batch_id: int | None
    analysis_id: int | None
    artifact_directory: str | None
    stored_payload: JsonObject
    patient_id: int | None

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Convert a row of `_CLAIM_COLUMNS`."""
        job_id, fencing_token, stage, *other_fields = row
        return cls(job_id, fencing_token, JobStage(stage), *other_fields)

    @property
    def log_fields(self) -> dict[str, object]:
        ids = {"job": self.job_id, "batch": self.batch_id, "analysis": self.analysis_id}
        return ids | {"stage": self.stage, "attempt": self.failures + 1}

    @property
    def tool(self) -> str | None:
        return self.stored_payload.get("tool") if self.stage is JobStage.TOOL else None

    def parse_payload(self) -> JobPayload:
        """Call this after claiming, so that an invalid payload counts as a failed attempt."""
        match self.stage.kind:
            case JobKind.DISCOVERY:
                return parse_shard(self.stored_payload)
            case JobKind.ANALYSIS:
                outcome = self.stored_payload.get("outcome")
                return from_json(Outcome, outcome) if outcome else StageState.from_json(self.stored_payload)
            case JobKind.FOLLOW_UP:
                assert self.patient_id is not None
                return FollowUp(self.patient_id)
            case JobKind.COHORT_EXPORT:
                return from_json(CohortExportRequest, self.stored_payload)
            case JobKind.ADAPTATION:
                return AdaptationRequest()
            case JobKind.TOOL:
                return from_json(ToolRequest, self.stored_payload)
            case _:
                assert_never(self.stage.kind)


_CLAIM_COLUMNS = jobs.c[
    "id", "fencing_token", "stage", "failures", "batch_id", "analysis_id", "folder", "payload", "patient"
]

# Statements that run for every study are built once: building one costs more than running it.
_IS_JOB = jobs.c.id == bindparam("job")
_IS_CLAIMED = and_(_IS_JOB, jobs.c.fencing_token == bindparam("token"), jobs.c.state == JobState.RUNNING)
_IS_CLAIMABLE = and_(
    _IS_JOB, jobs.c.stage == bindparam("expected_stage"), jobs.c.state == JobState.DISPATCHED
)
_CLAIM = (
    update(jobs)
    .where(_IS_CLAIMABLE)
    .values(
        state=JobState.RUNNING, fencing_token=jobs.c.fencing_token + 1, due=clock() + bindparam("seconds")
    )
    .returning(*_CLAIM_COLUMNS)
)
_START_ANALYSIS = (
    update(tables.analyses)
    .where(tables.analyses.c.id == select(jobs.c.analysis_id).where(_IS_CLAIMABLE).scalar_subquery())
    .where(tables.analyses.c.status == "queued")
    .values(status="running")
)
_UPDATE_CLAIMED = update(jobs).where(_IS_CLAIMED)
_RELEASE_CLAIM = _UPDATE_CLAIMED.values(due=clock() + bindparam("seconds"), worker=None, backoff=1)
_DELETE_CLAIMED = delete(jobs).where(_IS_CLAIMED)
_IS_DICOM = exists().where(
    tables.analyses.c.id == bindparam("analysis"),
    studies.c.id == tables.analyses.c.study_id,
    studies.c.study_uid.is_not(None),
)
_CAN_GAIN_FILES = select(batches.c.id).where(
    batches.c.id == bindparam("batch"), ~batches.c.whole_studies, has_jobs(is_shard=True), _IS_DICOM
)


def claim_job(
    connection: Connection,
    job_id: int,
    stage: JobStage,
    worker_name: str,
    lease_seconds: float,
    artifact_directory: str | None = None,
) -> Claim | None:
    """Claim a dispatched job. Returns None if it is deleted, already claimed or at another `stage`.

    Pass `artifact_directory` when a new attempt starts.
    """
    parameters = {"job": job_id, "expected_stage": stage}
    if stage in (JobStage.DISCOVER, JobStage.SEGMENT):
        connection.execute(_START_ANALYSIS, parameters)
    lease = {"worker": worker_name, "seconds": lease_seconds} | (
        {"folder": artifact_directory} if artifact_directory else {}
    )
    row = connection.execute(_CLAIM, parameters | lease).first()
    return None if row is None else Claim.from_row(row)


def advance_job(connection: Connection, claim: Claim, stage: JobStage, state: StageState) -> None:
    """Mark the job as dispatched at `stage`. The caller's Celery chain sends the message."""
    changes = {"stage": stage, "payload": state.to_json(), "stalled_since": None}
    _release_claim(connection, claim, 0, state=JobState.DISPATCHED, priority=STARTED_PRIORITY, **changes)


def store_progress(connection: Connection, claim: Claim, fraction: float) -> None:
    """Store the job's completed `fraction`. Raises `ClaimLost`, so that a cancelled job stops."""
    _write_claimed_job(connection, _UPDATE_CLAIMED, claim, progress=fraction)


def requeue_job(connection: Connection, claim: Claim) -> None:
    """Queue the rest of a long job without a batch, behind other work. Progress resets its failures."""
    changes = {"failures": 0, "last_error": None, "stalled_since": None}
    _release_claim(connection, claim, 0, state=JobState.WAITING, priority=BULK_PRIORITY, **changes)


def can_gain_files(connection: Connection, claim: Claim) -> bool:
    """Return whether the batch's discovery may still find more files of the claimed study."""
    return bool(connection.scalar(_CAN_GAIN_FILES, {"analysis": claim.analysis_id, "batch": claim.batch_id}))


def hold_outcome(connection: Connection, claim: Claim, outcome: Outcome) -> None:
    """Store `outcome` in the job. When discovery ends, the job is dispatched again to record it."""
    payload = {"outcome": asdict(outcome)}
    _release_claim(
        connection, claim, 0, state=JobState.HELD, stage=JobStage.CLASSIFY, payload=payload, last_error=None
    )


def finish_job(connection: Connection, claim: Claim, outcome: Outcome) -> None:
    """Record `outcome` in the job's analysis, or in a new one for a shard with a source, and delete the job.

    A tool job's failure is recorded in its task. Any other job without a batch is kept in the state `FAILED`.
    """
    attempts, analysis_id = claim.failures + 1, claim.analysis_id
    if claim.stage is JobStage.TOOL:
        is_ours = outcome.reason_code is ReasonCode.PROCESSING_ERROR
        code = ToolReasonCode.PROCESSING_ERROR if is_ours else ToolReasonCode.UNREADABLE_INPUT
        finish_tool_job(connection, claim, tool_runs.TaskOutcome(reason_code=code, reason=outcome.reason))
        return
    if claim.batch_id is None:
        _release_claim(
            connection, claim, 0, state=JobState.FAILED, failures=attempts, last_error=outcome.reason
        )
        return
    with update_counters(connection) as counters:
        if analysis_id is None and "source" in claim.stored_payload:
            batch = load_claimed_batch(connection, claim)
            analysis_id = search_outcomes.add_search_analysis(
                connection, batch, claim.stored_payload, counters
            )
        if analysis_id is not None:
            analyses.finish_analysis(
                connection, analysis_id, outcome, attempts, claim.artifact_directory, counters
            )
        delete_claimed_job(connection, claim)
        if outcome.result is None and outcome.scores is None:
            pending_deletions.schedule_deletions(connection, [claim.artifact_directory])


def finish_tool_job(connection: Connection, claim: Claim, outcome: tool_runs.TaskOutcome) -> None:
    delete_claimed_job(connection, claim)
    tool_runs.finish_task(connection, claim.job_id, outcome)


def load_claimed_batch(connection: Connection, claim: Claim) -> Batch:
    """Return the job's batch. Raises `ClaimLost` if it was deleted with its upload."""
    if (row := connection.execute(select(batches).filter_by(id=claim.batch_id)).first()) is None:
        raise ClaimLost
    return Batch.from_row(row)


def delete_claimed_job(connection: Connection, claim: Claim) -> None:
    """Delete a job whose work is recorded in this transaction."""
    _write_claimed_job(connection, _DELETE_CLAIMED, claim)


def fail_attempt(connection: Connection, claim: Claim, error: str, max_attempts: int) -> None:
    """Count a failed attempt. The job restarts at its first stage, or fails after `max_attempts`.

    A cohort export then gives up only the study that it was processing, and continues with the next.
    """
    attempts = claim.failures + 1
    if attempts >= max_attempts:
        reason = f"{error}: gave up after {attempts} attempts"
        is_export = claim.stage.kind is JobKind.COHORT_EXPORT
        if (
            is_export
            and (position := cohort_exports.find_next_position(connection, claim.job_id)) is not None
        ):
            requeue_job(connection, claim)
            receipt = cohort_exports.Receipt([reason], failed=True)
            cohort_exports.store_receipt(connection, claim.job_id, position, receipt)
        else:
            outcome = Outcome(Status.FAILED, reason, reason_code=ReasonCode.PROCESSING_ERROR)
            finish_job(connection, claim, outcome)
        return
    changes: dict[str, object] = {"priority": STARTED_PRIORITY, "failures": attempts, "last_error": error}
    if claim.stage.kind is JobKind.ANALYSIS:
        payload = reset_stage_state(claim.stored_payload)
        changes |= {"stage": JobStage.SEGMENT, "folder": None, "payload": payload}
        pending_deletions.schedule_deletions(connection, [claim.artifact_directory])
    _release_claim(
        connection, claim, _RETRY_DELAY_SECONDS * claim.failures, state=JobState.DELAYED, **changes
    )


def postpone_job(
    connection: Connection,
    claim: Claim,
    delay_seconds: float,
    reason: str | None = None,
    timeout_seconds: float | None = None,
) -> None:
    """Delay a job without counting the attempt. It fails once it has been stalled for `timeout_seconds`."""
    changes: dict[str, object] = {"last_error": reason, "stalled_since": None}
    if timeout_seconds is not None:
        stalled_since = func.coalesce(jobs.c.stalled_since, clock())
        times = connection.execute(select(stalled_since, clock()).where(jobs.c.id == claim.job_id)).first()
        if times is not None and times[1] - times[0] >= timeout_seconds:
            reason = f"{reason}: gave up after {timeout_seconds:g} s"
            finish_job(connection, claim, Outcome(Status.FAILED, reason, reason_code=ReasonCode.INACCESSIBLE))
            return
        changes["stalled_since"] = times and times[0]
    if claim.stage == JobStage.SEGMENT:
        changes["folder"] = None
        pending_deletions.schedule_deletions(connection, [claim.artifact_directory])
    _release_claim(connection, claim, delay_seconds, state=JobState.DELAYED, **changes)


def list_active_claims(connection: Connection, *conditions: ColumnElement[bool]) -> list[Claim]:
    """Return the claims on running jobs that meet `conditions`, to release them on a worker's behalf."""
    query = select(*_CLAIM_COLUMNS).where(jobs.c.state == JobState.RUNNING, *conditions)
    return [Claim.from_row(row) for row in connection.execute(query)]


def renew_leases(
    connection: Connection, worker_name: str, job_ids: Sequence[int], lease_seconds: float
) -> None:
    """Extend the leases of those jobs that `worker_name` still holds."""
    claimed_jobs = (
        select(jobs.c.id).where(jobs.c.id.in_(job_ids)).filter_by(worker=worker_name, state=JobState.RUNNING)
    )
    unlocked_ids = [row.id for row in fetch_locked(connection, claimed_jobs, skip=True)]
    connection.execute(update(jobs).where(jobs.c.id.in_(unlocked_ids)).values(due=clock() + lease_seconds))


def discard_artifacts(connection: Connection, claim: Claim) -> None:
    """Schedule the deletion of a lost claim's artifacts, unless a job or an analysis refers to them.

    One does if the commit succeeded and only its acknowledgement was lost.
    """
    references = (
        exists().where(id_ == claim.analysis_id, table.c.folder == claim.artifact_directory)
        for table, id_ in ((jobs, jobs.c.analysis_id), (tables.analyses, tables.analyses.c.id))
    )
    if claim.stage == JobStage.SEGMENT and not any(connection.execute(select(*references)).one()):
        pending_deletions.schedule_deletions(connection, [claim.artifact_directory])


def _release_claim(connection: Connection, claim: Claim, delay_seconds: float, **changes: object) -> None:
    _write_claimed_job(connection, _RELEASE_CLAIM, claim, seconds=delay_seconds, **changes)


def _write_claimed_job(connection: Connection, statement: Executable, claim: Claim, **values: object) -> None:
    if not connection.execute(
        statement, {"job": claim.job_id, "token": claim.fencing_token, **values}
    ).rowcount:
        raise ClaimLost
