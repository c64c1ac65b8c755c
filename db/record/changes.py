"""Storing each study's change relative to the patient's earlier studies."""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, bindparam, delete, insert, or_, select, update

from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue import outbox
from brainsieve.db.record.analyses import IS_CURRENT
from brainsieve.db.record.patients import mark_follow_up_outdated
from brainsieve.db.rows import TimelineEntry
from brainsieve.db.tables import FINAL_LABEL, analyses, changes, patients, studies
from brainsieve.schema.field_types import from_json, get_field_types
from brainsieve.schema.findings import Change

_SELECT_TIMELINE = (
    select(
        *studies.c["id", "study_date", "visit"],
        analyses.c.id.label("analysis_id"),
        *analyses.c["label", "model_checksum", "pipeline_version", "segmenter_version"],
        *analyses.c["outlined_by", "folder", "placement"],
        FINAL_LABEL,
    )
    .select_from(studies.join(analyses))
    .where(studies.c.patient == bindparam("patient"), IS_CURRENT, analyses.c.label.is_not(None))
    .order_by(studies.c.id)
)
_SELECT_CHANGES = select(*changes.c["analysis_id", "inputs", *get_field_types(Change)]).where(
    changes.c.patient == bindparam("patient")
)


def get_timeline(connection: Connection, patient: int) -> Sequence[TimelineEntry]:
    """Return the patient's studies that have a current result, in order of id."""
    return TimelineEntry.from_rows(connection.execute(_SELECT_TIMELINE, {"patient": patient}))


def get_stored_changes(connection: Connection, patient: int) -> dict[int, tuple[str, Change]]:
    """Return the digest of each stored change's inputs, and the change, by analysis id."""
    rows = connection.execute(_SELECT_CHANGES, {"patient": patient})
    return {row.analysis_id: (row.inputs, from_json(Change, row._asdict())) for row in rows}


def store_changes(
    connection: Connection,
    patient: int,
    expected_timeline: Sequence[TimelineEntry],
    unchanged_ids: Collection[int],
    new_changes: Mapping[int, tuple[str, Change]],
    *,
    is_all: bool,
) -> bool:
    """Replace the patient's changes with `new_changes`, except those of the analyses `unchanged_ids`.

    `new_changes` maps an analysis id to its input digest and its change. `is_all` marks the patient's
    follow-up as up to date. Returns False, and writes nothing, if the timeline differs from
    `expected_timeline`, or if the changes are partial and another job has completed them.
    """
    locked_rows = fetch_locked(connection, select(patients.c.followed).filter_by(id=patient))
    if locked_rows and locked_rows[0].followed and not is_all:  # a later job has finished; keep its changes
        return False
    if get_timeline(connection, patient) != expected_timeline:
        return False
    stored = get_stored_changes(connection, patient)
    previously_growing_ids = {id_ for id_, (_, change) in stored.items() if change.trend == "growing"}
    stored_digests = {digest for digest, _ in stored.values()}
    if any(
        change.trend == "growing"
        and analysis_id not in previously_growing_ids
        and digest not in stored_digests
        for analysis_id, (digest, change) in new_changes.items()
    ):
        outbox.queue_webhook_event(connection, "patient.growing", patient)
    if stale := [{"id": analysis_id} for analysis_id in stored if analysis_id not in unchanged_ids]:
        connection.execute(delete(changes).where(changes.c.analysis_id == bindparam("id")), stale)
    if rows := [
        {"analysis_id": analysis_id, "inputs": inputs, **vars(change)}
        for analysis_id, (inputs, change) in new_changes.items()
    ]:
        connection.execute(insert(changes).values(patient=patient), rows)
    connection.execute(update(patients).filter_by(id=patient).values(followed=is_all))
    return True


def delete_dependent_changes(connection: Connection, patient: int | None, study_id: int) -> None:
    """Delete the changes that were measured against a study. Call it before deleting the study."""
    mark_follow_up_outdated(connection, [study_id])
    id_columns = changes.c[
        "prior_id", "nadir_id", "enhancing_nadir_id", "baseline_id", "enhancing_baseline_id"
    ]
    references_study = or_(*(column == study_id for column in id_columns))
    connection.execute(delete(changes).where(changes.c.patient == patient, references_study))
