"""Negative outcomes whose jobs were cancelled while they were held for discovery.

They may be based on an incomplete set of files, so they are not results. The study's next analysis inherits
such an outcome, again held, if it would read the same files with the same model.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, delete, insert, select, update

from brainsieve.db.queue import pending_deletions
from brainsieve.db.queue.stages import JobStage
from brainsieve.db.tables import analyses, jobs
from brainsieve.db.tables import set_aside as saved_outcomes
from brainsieve.schema.jobs import JobState

_old, _new = analyses.alias("cancelled"), analyses.alias("next")
_WITH_ANALYSIS = saved_outcomes.join(_old, _old.c.id == saved_outcomes.c.analysis_id)
_MODEL_COLUMNS = ("segmenter_version", "classifier_version", "threshold")


def save_outcomes(connection: Connection, analysis_ids: Sequence[int]) -> None:
    """Move the held negative outcomes of locked analyses, with their artifacts, to `saved_outcomes`."""
    held_jobs = select(*jobs.c["analysis_id", "folder", "payload"]).where(
        jobs.c.analysis_id.in_(analysis_ids), jobs.c.stage == JobStage.CLASSIFY
    )
    rows = [
        row._asdict()
        for row in connection.execute(held_jobs)
        if row.folder
        and (result := row.payload.get("outcome", {}).get("result"))
        and not result["incomplete"]
    ]
    if rows:
        connection.execute(insert(saved_outcomes), rows)
        connection.execute(delete(jobs).where(jobs.c.analysis_id.in_([row["analysis_id"] for row in rows])))


def restore_outcomes(connection: Connection, analysis_ids: Collection[int]) -> None:
    """Move each study's saved outcome into its new job if files and model match; otherwise discard it."""
    query = (
        select(saved_outcomes, _new.c.id, _new.c.fingerprint)
        .add_columns(*((_old.c[name] == _new.c[name]).label(name) for name in _MODEL_COLUMNS))
        .select_from(_WITH_ANALYSIS.join(_new, _new.c.study_id == _old.c.study_id))
        .where(_new.c.id.in_(analysis_ids))
    )
    for row in connection.execute(query).all():
        connection.execute(delete(saved_outcomes).filter_by(analysis_id=row.analysis_id))
        has_same_files = row.fingerprint == row.payload["outcome"]["result"]["fingerprint"]
        if has_same_files and all(getattr(row, name) for name in _MODEL_COLUMNS):
            held_columns = {"state": JobState.HELD, "stage": JobStage.CLASSIFY, "folder": row.folder}
            connection.execute(
                update(jobs).filter_by(analysis_id=row.id).values(payload=row.payload, **held_columns)
            )
        else:
            pending_deletions.schedule_deletions(connection, [row.folder])


def list_artifact_directories(connection: Connection, study_id: int) -> Sequence[str]:
    query = select(saved_outcomes.c.folder).select_from(_WITH_ANALYSIS).where(_old.c.study_id == study_id)
    return connection.scalars(query).all()
