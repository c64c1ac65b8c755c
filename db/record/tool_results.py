"""Tools' results. A result is never rewritten: a later one of the same tool becomes current instead."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, delete, func, insert, select, update

from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue import pending_deletions
from brainsieve.db.rows import Record
from brainsieve.db.tables import analyses, jobs, studies, tool_measurements, tool_results, tool_tasks
from brainsieve.errors import NotFound
from brainsieve.schema.tools import TOOL_AUTHOR_PREFIX, TOOL_MASK_FILE


@dataclass(frozen=True)
class NewResult(Record):
    """The columns of `tool_results` that a job provides."""

    study_id: int
    analysis_id: int
    tool: str
    digest: str
    fingerprint: str | None
    directory: str | None
    labels: dict[str, str]
    measurements: dict[str, float]
    notes: list[str]
    seconds: float

    @property
    def author(self) -> str:
        """The `outlined_by` of an analysis that has this result's mask."""
        return TOOL_AUTHOR_PREFIX + self.tool

    @property
    def mask_name(self) -> str | None:
        """The name of the label map in the artifact store."""
        return self.directory and f"{self.directory}/{TOOL_MASK_FILE}"


@dataclass(frozen=True)
class StoredResult(NewResult):
    id: int
    mask_analysis_id: int | None
    created_at: datetime


_COLUMNS = StoredResult.get_columns(tool_results)


def lock_study(connection: Connection, study_id: int) -> None:
    """Serialise changes to the study's tool results. Call it before locking a job, as a deletion does."""
    fetch_locked(connection, select(studies.c.id).filter_by(id=study_id))


def add_result(connection: Connection, result: NewResult) -> StoredResult:
    """Make `result` the current one of its locked study and its tool."""
    key = {"study_id": result.study_id, "tool": result.tool}
    connection.execute(update(tool_results).filter_by(**key, is_current=True).values(is_current=False))
    connection.execute(delete(tool_measurements).filter_by(**key))
    if rows := [{"name": name, "value": value} for name, value in result.measurements.items()]:
        connection.execute(insert(tool_measurements).values(**key, fingerprint=result.fingerprint), rows)
    if result.directory is not None:
        pending_deletions.cancel_pending_deletion(connection, result.directory)
    statement = insert(tool_results).values(**vars(result), is_current=True).returning(*_COLUMNS)
    return StoredResult.from_row(connection.execute(statement).one())


def list_current_results(connection: Connection, study_id: int) -> dict[str, StoredResult]:
    """Return the study's current results by tool."""
    query = select(*_COLUMNS).filter_by(study_id=study_id, is_current=True).order_by(tool_results.c.tool)
    return {row.tool: StoredResult.from_row(row) for row in connection.execute(query)}


def find_result(connection: Connection, result_id: int) -> StoredResult | None:
    row = connection.execute(select(*_COLUMNS).filter_by(id=result_id)).first()
    return None if row is None else StoredResult.from_row(row)


def get_result_with_mask(connection: Connection, study_id: int, tool: str) -> StoredResult:
    """Raises `NotFound`."""
    result = list_current_results(connection, study_id).get(tool)
    if result is None or result.directory is None:
        raise NotFound(f"study {study_id} has no mask by the tool {tool!r}")
    return result


def get_latest_labels(connection: Connection, tool: str) -> dict[str, str]:
    """Return the declared labels of the tool's latest mask; none if it has no mask."""
    query = select(tool_results.c.labels).filter_by(tool=tool, is_current=True)
    query = query.where(tool_results.c.directory.is_not(None)).order_by(tool_results.c.id.desc())
    return connection.scalar(query.limit(1)) or {}


def get_fingerprint(connection: Connection, analysis_id: int) -> str | None:
    """Return the fingerprint of the files that an analysis read."""
    return connection.scalar(select(analyses.c.fingerprint).filter_by(id=analysis_id))


def get_latest_result_ids(connection: Connection) -> dict[int, int]:
    """Return, by study id, a number that grows whenever a tool's result for that study changes."""
    query = select(tool_results.c.study_id, func.max(tool_results.c.id)).group_by(tool_results.c.study_id)
    return dict(connection.execute(query).all())


def is_on_reference_series(connection: Connection, result: StoredResult, analysis_id: int) -> bool:
    """Return whether the result's mask lies on the first series of the analysis `analysis_id`."""
    query = select(analyses.c.series).where(analyses.c.id.in_((analysis_id, result.analysis_id)))
    return len({series[0].get("checksum") if series else "" for series in connection.scalars(query)}) == 1


def is_reverted(connection: Connection, result: StoredResult, current_id: int) -> bool:
    """Return whether a mask of the result's tool was used, and the model's own `current_id` then restored."""
    query = select(analyses.c.id).filter_by(study_id=result.study_id, outlined_by=result.author)
    return connection.scalar(query.filter_by(model_analysis_id=current_id).limit(1)) is not None


def store_mask_analysis(connection: Connection, result: StoredResult) -> None:
    """Link `result` to the study's latest analysis that is `outlined_by` its tool."""
    latest_id = select(func.max(analyses.c.id)).filter_by(study_id=result.study_id, outlined_by=result.author)
    statement = update(tool_results).filter_by(id=result.id)
    connection.execute(statement.values(mask_analysis_id=latest_id.scalar_subquery()))


def delete_tool_data(connection: Connection, study_id: int) -> list[str]:
    """Delete the tool jobs of a locked study, and return its masks' directories. Its rows go by cascade."""
    connection.execute(
        delete(jobs).where(jobs.c.id.in_(select(tool_tasks.c.job_id).filter_by(study_id=study_id)))
    )
    return list(
        filter(None, connection.scalars(select(tool_results.c.directory).filter_by(study_id=study_id)))
    )
