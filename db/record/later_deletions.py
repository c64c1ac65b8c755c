"""Repeating, in a restored database, the deletions and revocations that followed its backup."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, func, select, update

from brainsieve.db import tables
from brainsieve.db.engine import upsert
from brainsieve.db.record import deletion, tombstones
from brainsieve.db.record.purging import Erasure
from brainsieve.db.rows import JsonObject
from brainsieve.errors import NotFound

type Rows = Sequence[JsonObject]  # decoded from a backup's pages


def repeat_revocations(connection: Connection, key_rows: Rows) -> None:
    """Revoke the keys that are revoked in `key_rows`, which are of a later backup or of the journal."""
    for row in key_rows:
        statement = update(tables.keys).filter_by(digest=row["digest"], revoked_at=None)
        connection.execute(statement.values(revoked_at=row["revoked_at"]))


def repeat_deletions(connection: Connection, tombstone_rows: Rows, digest_rows: Rows) -> dict[int, Erasure]:
    """Adopt the tombstones that postdate the backup, and delete their studies.

    Returns what remains to be erased after the commit, by the id of each deleted study.
    """
    backup_time = connection.scalar(select(func.max(tables.audit.c.at)).filter_by(action="backed_up"))
    later_tombstones = {
        row["id"]: row for row in tombstone_rows if not backup_time or row["deleted_at"] > backup_time
    }
    if not later_tombstones:
        return {}
    tombstone_id_by_digest = {
        row["digest"]: row["tombstone_id"] for row in digest_rows if row["tombstone_id"] in later_tombstones
    }
    # A study that was readmitted, or scanned again after an earlier restore, was deleted under another id.
    tombstone_ids = {id_: id_ for id_ in later_tombstones} | {
        study.id: tombstone_id_by_digest[digest]
        for study in connection.execute(select(*tables.studies.c["id", "key"]))
        if study.key and (digest := tombstones.digest_key(study.key)) in tombstone_id_by_digest
    }
    erasures = {}
    for study_id, tombstone_id in tombstone_ids.items():
        with suppress(NotFound):  # it was added after the backup
            erasures[study_id] = deletion.delete_study(
                connection, study_id, actor=later_tombstones[tombstone_id]["deleted_by"]
            )
    digests = [row for row in digest_rows if row["tombstone_id"] in later_tombstones]
    for table, rows in (
        (tables.tombstones, list(later_tombstones.values())),
        (tables.tombstone_digests, digests),
    ):
        if rows:
            connection.execute(upsert(connection, table).on_conflict_do_nothing(), rows)
    return erasures
