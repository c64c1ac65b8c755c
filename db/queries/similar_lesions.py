"""The lesion embeddings of the current analyses, in blocks that a cache can reload singly."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from brainsieve.db.tables import (
    FINAL_LABEL,
    FINAL_LABEL_SOURCE,
    IS_CURRENT,
    analyses,
    lesion_embeddings,
    lesions,
    reading_participants,
    reading_studies,
    readings,
    studies,
)
from brainsieve.schema.findings import Region
from brainsieve.schema.readings import READER_ROLES, ReadingState

BLOCK_SIZE = 16_384  # consecutive analysis ids

type Signature = tuple[int, ...]

_ANALYSIS_ID = lesion_embeddings.c.analysis_id
_OFFSET = _ANALYSIS_ID % BLOCK_SIZE + 1


class LesionRow(NamedTuple):
    analysis_id: int
    lesion: int
    study_id: int
    patient: int | None
    final_label: str
    final_label_source: str
    source: str
    accession: str | None
    region: Region | None
    volume_ml: float | None


def get_main_embedding(connection: Connection, analysis_id: int) -> bytes | None:
    return connection.scalar(select(lesions.c.embedding).filter_by(analysis_id=analysis_id, number=0))


def list_block_signatures(connection: Connection) -> dict[int, Signature]:
    """Return a checksum of the analysis ids in each block that has a row, by the block's first id.

    An analysis's embeddings never change. Each statement reads one range of the primary key, without a sort.
    """
    signatures, start = {}, 0
    checksums = func.count(), func.sum(_OFFSET), func.sum(_OFFSET * _OFFSET)
    while first_id := connection.scalar(select(func.min(_ANALYSIS_ID)).where(start <= _ANALYSIS_ID)):
        start = first_id - first_id % BLOCK_SIZE
        query = select(*checksums).where(_ANALYSIS_ID.between(start, start + BLOCK_SIZE - 1))
        signatures[start] = tuple(connection.execute(query).one())
        start += BLOCK_SIZE
    return signatures


def load_block(
    connection: Connection, start: int, segmenter_version: str
) -> Sequence[tuple[int, int, bytes]]:
    """Return the analysis id, lesion number and embedding of the block's rows of `segmenter_version`."""
    query = select(*lesion_embeddings.c["analysis_id", "number", "embedding"])
    query = query.filter_by(segmenter_version=segmenter_version)
    with connection.execute(query.where(_ANALYSIS_ID.between(start, start + BLOCK_SIZE - 1))) as result:
        return result.cursor.fetchall()  # the driver's tuples: `Row` objects would double the time


def load_lesion_rows(connection: Connection, analysis_ids: Collection[int]) -> list[LesionRow]:
    """Return the lesions of those of `analysis_ids` that are still current."""
    query = (
        select(*lesions.c["analysis_id", "number"], *studies.c["id", "patient"])
        .add_columns(FINAL_LABEL, FINAL_LABEL_SOURCE)
        .add_columns(*studies.c["source", "accession"], *lesions.c["region", "volume_ml"])
        .select_from(lesions.join(analyses).join(studies))
        .where(lesions.c.analysis_id.in_(analysis_ids), IS_CURRENT)
    )
    return list(map(LesionRow._make, connection.execute(query)))


def list_blinded_study_ids(connection: Connection, actor: str) -> set[int]:
    """Return the studies of the blinded readings of which `actor` is a reader."""
    query = (
        select(reading_studies.c.study_id)
        .select_from(reading_studies.join(readings).join(reading_participants))
        .where(
            readings.c.state == ReadingState.BLINDED,
            reading_participants.c.key_name == actor,
            reading_participants.c.role.in_(READER_ROLES),
        )
    )
    return set(connection.scalars(query))
