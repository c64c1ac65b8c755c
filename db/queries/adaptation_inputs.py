"""What an adaptation needs of the labelled studies' analyses, besides their stored scores."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, select

from brainsieve.db.tables import IS_CURRENT, IS_TOOL_MASK, analyses, lesions


class ModelResult(NamedTuple):
    label: str
    method: str
    model_checksum: str
    threshold: float
    segmenter_version: str


class LesionExtent(NamedTuple):
    centre_voxel: list[float]
    longest_diameter_px: float


def load_model_results(connection: Connection, analysis_ids: Collection[int]) -> dict[int, ModelResult]:
    """Return those of `analysis_ids` that have stored scores."""
    query = select(analyses.c.id, *analyses.c[ModelResult._fields])
    query = query.where(analyses.c.id.in_(analysis_ids), analyses.c.scores_id.is_not(None))
    return {analysis_id: ModelResult(*fields) for analysis_id, *fields in connection.execute(query)}


def load_corrected_lesions(
    connection: Connection, study_ids: Collection[int]
) -> dict[int, list[LesionExtent]]:
    """Return the lesions of those of `study_ids` whose current mask is a reviewer's."""
    query = (
        select(analyses.c.study_id, *lesions.c[LesionExtent._fields])
        .select_from(analyses.join(lesions))
        .where(analyses.c.study_id.in_(study_ids), IS_CURRENT, analyses.c.model_analysis_id.is_not(None))
        .where(~IS_TOOL_MASK)
    )
    extents = defaultdict(list)
    for study_id, *fields in connection.execute(query):
        extents[study_id].append(LesionExtent(*fields))
    return dict(extents)
