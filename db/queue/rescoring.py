"""Claims and finishes, many at once, the jobs of analyses that reuse stored scores.

Each analysis has an ordinary job, so it is counted, paused, cancelled and retried like any other.
"""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import ColumnElement, Connection, bindparam, delete, select, tuple_, update

from brainsieve.db import tables
from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue import jobs, pending_deletions
from brainsieve.db.queue.dispatch import has_jobs, select_batch_jobs
from brainsieve.db.queue.jobs import Claim, ClaimLost
from brainsieve.db.queue.shards import RecomputeShard
from brainsieve.db.queue.stages import JobStage
from brainsieve.db.record import analyses, retries, search_outcomes
from brainsieve.db.record.analyses import Completion, Outcome
from brainsieve.db.record.counters import update_counters
from brainsieve.db.tables import BatchState, analysis_scores, batches
from brainsieve.schema.jobs import JobState

_job_columns = tables.jobs.c
_SELECT_SCORES_ID = select(tables.analyses.c.scores_id).where(tables.analyses.c.id == bindparam("analysis"))


def expand_shard(connection: Connection, claim: Claim, shard: RecomputeShard) -> None:
    """Queue the shard's analyses in its batch, and finish its job."""
    batch = jobs.load_claimed_batch(connection, claim)
    with update_counters(connection) as counters:
        retries.recompute_analyses(connection, batch, shard.analysis_ids, shard.reuses_scores, counters)
        # A shard that was cancelled is recorded as a study without a key, until this job retries it.
        placeholders = analyses.lock_analyses(connection, tables.analyses.c.id == claim.analysis_id)
        jobs.delete_claimed_job(connection, claim)
        for placeholder in placeholders:
            search_outcomes.release_studies(connection, batch.id, [placeholder.study_id], counters)


def has_stored_scores(connection: Connection, claim: Claim) -> bool:
    return connection.scalar(_SELECT_SCORES_ID, {"analysis": claim.analysis_id}) is not None


def claim_next_jobs(connection: Connection, claim: Claim, limit: int) -> list[Claim]:
    """Claim those of the batch's next `limit` waiting jobs that reuse scores, under the lease of `claim`."""
    lease_query = (
        select(_job_columns.worker, _job_columns.due)
        .join_from(tables.jobs, batches)
        .where(_match_claims([claim]), batches.c.state == BatchState.RUNNING)
    )
    if (lease := connection.execute(lease_query).first()) is None:
        return []
    waiting = select_batch_jobs(claim.batch_id, False, JobState.WAITING).limit(limit)
    waiting_ids = [row.id for row in fetch_locked(connection, waiting, skip=True)]
    scores_id = select(tables.analyses.c.scores_id).where(tables.analyses.c.id == _job_columns.analysis_id)
    statement = (
        update(tables.jobs)
        .where(_job_columns.id.in_(waiting_ids), scores_id.scalar_subquery().is_not(None))
        .filter_by(stage=JobStage.SEGMENT, failures=0)
        .values(state=JobState.RUNNING, fencing_token=_job_columns.fencing_token + 1, **lease._asdict())
    )
    claimed_ids = connection.scalars(statement.returning(_job_columns.id)).all()
    return jobs.list_active_claims(connection, _job_columns.id.in_(claimed_ids))


def release_jobs(connection: Connection, claims: Sequence[Claim]) -> None:
    """Return the jobs to the queue, without counting an attempt."""
    statement = update(tables.jobs).values(state=JobState.WAITING, worker=None)
    connection.execute(statement.where(_match_claims(claims)))


def finish_jobs(connection: Connection, outcomes: Sequence[tuple[Claim, Outcome]]) -> None:
    """Record or hold the outcome of each job of one batch, as `handlers.record_outcome` does for one.

    The outcome of a lost claim is dropped.
    """
    if not outcomes:
        return
    analyses.lock_analyses(connection, tables.analyses.c.id.in_([claim.analysis_id for claim, _ in outcomes]))
    is_discovering = select(~batches.c.whole_studies & has_jobs(is_shard=True))
    if connection.scalar(is_discovering.select_from(batches).filter_by(id=outcomes[0][0].batch_id)):
        for claim, outcome in outcomes:
            if not outcome.is_flagged and jobs.can_gain_files(connection, claim):
                with suppress(ClaimLost):
                    jobs.hold_outcome(connection, claim, outcome)
    statement = delete(tables.jobs).where(_match_claims([claim for claim, _ in outcomes]))
    finished_ids = set(connection.scalars(statement.returning(_job_columns.analysis_id)))
    completions = {
        claim.analysis_id: Completion(outcome, claim.failures + 1, None)
        for claim, outcome in outcomes
        if claim.analysis_id is not None and claim.analysis_id in finished_ids
    }
    with update_counters(connection) as counters:
        analyses.finish_analyses(connection, completions, counters)
    _discard_deleted_artifacts(
        connection, [outcome for claim, outcome in outcomes if claim.analysis_id not in finished_ids]
    )


def _discard_deleted_artifacts(connection: Connection, outcomes: Sequence[Outcome]) -> None:
    """Remove what was rendered for a study after its deletion had removed its directory."""
    if directories := {outcome.scores_id: outcome.result.directory for outcome in outcomes if outcome.result}:
        query = select(analysis_scores.c.analysis_id).where(analysis_scores.c.analysis_id.in_(directories))
        deleted_ids = directories.keys() - set(connection.scalars(query))
        pending_deletions.schedule_deletions(connection, [directories[id_] for id_ in deleted_ids])


def _match_claims(claims: Sequence[Claim]) -> ColumnElement[bool]:
    return (
        _job_columns.id.in_([claim.job_id for claim in claims])
        & tuple_(_job_columns.id, _job_columns.fencing_token).in_(
            [(claim.job_id, claim.fencing_token) for claim in claims]
        )
        & (_job_columns.state == JobState.RUNNING)
    )
