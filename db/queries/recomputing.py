"""The analyses that a recomputation repeats, and those that it could not."""

from typing import NamedTuple

from sqlalchemy import Connection, exists, func, select

from brainsieve.db.queries.filters import select_analyses
from brainsieve.db.tables import IS_CURRENT, analyses, locations, studies
from brainsieve.models.versions import RELEASED_MODEL_CHECKSUMS
from brainsieve.schema.records import OPEN_STATUSES, Status
from brainsieve.schema.selection import Selection

_others = analyses.alias("others")


class RecomputedAnalysis(NamedTuple):
    analysis_id: int
    study_id: int
    method: str
    model_checksum: str
    threshold: float
    is_shipped_model: bool | None


def list_selected_analyses(
    connection: Connection, selection: Selection, *, excludes_open: bool
) -> list[RecomputedAnalysis]:
    """Return one analysis of each selected study, the current or else the newest, ordered by study.

    With `excludes_open`, a study that has a queued or running analysis is left out.
    """
    is_shipped = analyses.c.is_shipped_model | analyses.c.model_checksum.in_(RELEASED_MODEL_CHECKSUMS)
    query = (
        select(*analyses.c["id", "study_id", "method", "model_checksum", "threshold"], is_shipped)
        .join_from(analyses, studies)
        .where(analyses.c.id.in_(select_analyses(connection, selection).correlate(None)))
        .where(studies.c.key.is_not(None))
        .order_by(*analyses.c["study_id", "is_current", "id"])
    )
    if excludes_open:
        is_open = (_others.c.study_id == analyses.c.study_id) & _others.c.status.in_(OPEN_STATUSES)
        query = query.where(~exists().where(is_open))
    return list({row.study_id: RecomputedAnalysis._make(row) for row in connection.execute(query)}.values())


def count_kept_results(connection: Connection, batch_id: int) -> int:
    """Return the number of studies that failed in the batch, and whose earlier result is still current."""
    has_result = exists().where(
        analyses.c.study_id == locations.c.study_id, IS_CURRENT, analyses.c.status == Status.DONE
    )
    query = select(func.count()).select_from(locations.join(_others)).where(locations.c.batch_id == batch_id)
    return connection.execute(query.where(_others.c.status == Status.FAILED, has_result)).scalar_one()
