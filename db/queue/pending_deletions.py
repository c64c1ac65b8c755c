"""Directories of the artifact store to delete. Queueing them in SQL ties the deletion to a commit."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, delete, insert, select, update

from brainsieve.db.columns import clock
from brainsieve.db.tables import pending_deletions


def schedule_deletions(
    connection: Connection, directories: Iterable[str | None], after_seconds: float = 0
) -> None:
    if rows := [{"folder": directory} for directory in directories if directory]:
        connection.execute(insert(pending_deletions).values(due=clock() + after_seconds), rows)


def cancel_pending_deletion(connection: Connection, directory: str) -> None:
    """Cancel a deletion of `directory` that is not yet due."""
    connection.execute(delete(pending_deletions).where(pending_deletions.c.folder == directory))


def expedite_deletion(connection: Connection, directory: str | None) -> None:
    """Make a scheduled deletion of `directory` due now. Does nothing if it has been cancelled."""
    connection.execute(update(pending_deletions).filter_by(folder=directory).values(due=clock()))


def list_due_directories(connection: Connection, limit: int) -> dict[int, str]:
    """Return up to `limit` directories that are due for deletion, by row id."""
    query = select(*pending_deletions.c["id", "folder"]).where(pending_deletions.c.due <= clock())
    return {row.id: row.folder for row in connection.execute(query.limit(limit))}


def record_attempts(
    connection: Connection, attempted_ids: Sequence[int], removed_ids: Sequence[int], retry_seconds: float
) -> None:
    """Delete the rows of `removed_ids`, and delay the other `attempted_ids` by `retry_seconds`."""
    connection.execute(delete(pending_deletions).where(pending_deletions.c.id.in_(removed_ids)))
    statement = update(pending_deletions).where(pending_deletions.c.id.in_(attempted_ids))
    connection.execute(statement.values(due=clock() + retry_seconds))
