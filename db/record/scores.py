"""The stored `StudyScores` of analyses, and the embeddings of current lesions.

The analysis that read the images owns a row of `analysis_scores`. Its `scores_id` names that row, as does
that of each correction and recomputation derived from it. A queued analysis has a `scores_id` if it is to
reuse it.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import batched
from typing import NamedTuple

from sqlalchemy import (
    BindParameter,
    Connection,
    bindparam,
    delete,
    insert,
    select,
    update,
)

from brainsieve.db.engine import MAX_IDS_PER_STATEMENT
from brainsieve.db.rows import Record
from brainsieve.db.tables import IS_CURRENT, analyses, analysis_scores, lesion_embeddings, lesions
from brainsieve.errors import ReasonCode
from brainsieve.ingest.records import group_by
from brainsieve.schema.records import OPEN_STATUSES, Status
from brainsieve.schema.scores import FORMAT_VERSION, StoredScores, StudyScores


class ScoreReuse(Enum):
    """Which stored scores a new analysis may use in place of the images."""

    NONE = auto()
    COMPLETE = auto()  # not those of damaged or missing files, which may have been restored since
    CURRENT = auto()  # also those of the current analysis, whatever it lacked


@dataclass(frozen=True)
class _HistoryEntry(Record):
    id: int
    study_id: int
    scores_id: int | None
    is_current: bool
    status: Status
    reason_code: ReasonCode | None
    incomplete: bool | None
    fingerprint: str | None
    segmenter_version: str | None


class ReusedScores(NamedTuple):
    """`fingerprint` is that of the analysis that refers to the row `scores_id`."""

    scores_id: int
    fingerprint: str | None
    segmenter_version: str
    stored: StoredScores


_IDS: BindParameter[list[int]] = bindparam("ids", expanding=True)
_SELECT_SCORES = (
    select(*analyses.c["id", "scores_id", "fingerprint", "segmenter_version"], analysis_scores.c.content)
    .join_from(analyses, analysis_scores, analysis_scores.c.analysis_id == analyses.c.scores_id)
    .where(analyses.c.id.in_(_IDS), analysis_scores.c.version == FORMAT_VERSION)
)
_SELECT_HISTORY = (
    select(*_HistoryEntry.get_columns(analyses), analysis_scores.c.version)
    .outerjoin_from(analyses, analysis_scores, analysis_scores.c.analysis_id == analyses.c.scores_id)
    .where(analyses.c.study_id.in_(_IDS))
)
_DELETE_EMBEDDINGS = delete(lesion_embeddings).where(
    lesion_embeddings.c.analysis_id.in_(select(analyses.c.id).where(analyses.c.study_id.in_(_IDS)))
)
_INSERT_EMBEDDINGS = insert(lesion_embeddings).from_select(
    ["analysis_id", "number", "segmenter_version", "embedding"],
    select(*lesions.c["analysis_id", "number"], analyses.c.segmenter_version, lesions.c.embedding)
    .join_from(analyses, lesions)
    .where(analyses.c.study_id.in_(_IDS), IS_CURRENT, lesions.c.embedding.is_not(None)),
)


def add_scores(connection: Connection, analysis_id: int, directory: str, text: str) -> None:
    """Store the `text` of a `StoredScores`, whose artifacts are in `directory`."""
    row = {"analysis_id": analysis_id, "version": FORMAT_VERSION, "directory": directory}
    connection.execute(insert(analysis_scores), row | {"content": zlib.compress(text.encode())})


def load_reused_scores(connection: Connection, analysis_ids: Collection[int]) -> dict[int, ReusedScores]:
    """Return the stored scores that each analysis refers to, by its id. One that has none is absent."""
    return {
        row.id: ReusedScores(
            row.scores_id,
            row.fingerprint,
            row.segmenter_version,
            StoredScores.from_text(zlib.decompress(row.content)),
        )
        for chunk in batched(analysis_ids, MAX_IDS_PER_STATEMENT, strict=False)
        for row in connection.execute(_SELECT_SCORES, {"ids": chunk})
    }


def load_scores(connection: Connection, analysis_ids: Collection[int]) -> dict[int, StudyScores]:
    """Return the scores of each analysis, by its id. One that has none, such as one of 0.2.0, is absent."""
    return {id_: reused.stored.scores for id_, reused in load_reused_scores(connection, analysis_ids).items()}


def find_reusable_scores(
    connection: Connection, requests: Mapping[int, tuple[str | None, ScoreReuse]], segmenter_version: str
) -> dict[int, int]:
    """Return the `scores_id` that a new analysis may reuse, by study id.

    `requests` has, for each study, the fingerprint of the files to analyse. It must also be that of the
    current analysis and of any open one. Scores of other files could clear a study that was flagged since.
    """
    study_ids = [study_id for study_id, (_, reuse) in requests.items() if reuse is not ScoreReuse.NONE]
    rows = connection.execute(_SELECT_HISTORY, {"ids": study_ids}).all() if study_ids else []
    readable_ids = {row.id for row in rows if row.version == FORMAT_VERSION}
    scores_ids = {}
    for study_id, history in group_by((_HistoryEntry(*row[:-1]) for row in rows), _get_study_id).items():
        fingerprint, reuse = requests[study_id]
        leading = [entry for entry in history if entry.is_current or entry.status in OPEN_STATUSES]
        if fingerprint is None or {entry.fingerprint for entry in leading} != {fingerprint}:
            continue
        usable = [
            entry
            for entry in history
            if entry.id in readable_ids
            and (entry.fingerprint, entry.segmenter_version) == (fingerprint, segmenter_version)
            and (_is_complete(entry) or (entry.is_current and reuse is ScoreReuse.CURRENT))
        ]
        if usable and (best := max(usable, key=lambda entry: (entry.is_current, entry.id)).scores_id):
            scores_ids[study_id] = best
    return scores_ids


def _get_study_id(entry: _HistoryEntry) -> int:
    return entry.study_id


def _is_complete(entry: _HistoryEntry) -> bool:
    if entry.status == Status.DONE:
        return not entry.incomplete
    return entry.status == Status.SKIPPED and entry.reason_code is not ReasonCode.PREVIOUSLY_FLAGGED


def require_images(connection: Connection, analysis_ids: Sequence[int]) -> None:
    """Make open analyses read the images, because their stored scores cannot be used."""
    is_open = analyses.c.status.in_(OPEN_STATUSES)
    connection.execute(
        update(analyses).where(analyses.c.id.in_(analysis_ids), is_open).values(scores_id=None)
    )


def refresh_lesion_embeddings(connection: Connection, study_ids: Collection[int]) -> None:
    """Make `lesion_embeddings` follow the current analyses of the locked studies."""
    connection.execute(_DELETE_EMBEDDINGS, {"ids": list(study_ids)})
    connection.execute(_INSERT_EMBEDDINGS, {"ids": list(study_ids)})


def list_analysis_embeddings(connection: Connection, analysis_id: int) -> Sequence[bytes | None]:
    """Return the embedding of each lesion of an analysis, in the order of their numbers."""
    query = select(lesions.c.embedding).filter_by(analysis_id=analysis_id).order_by(lesions.c.number)
    return connection.scalars(query).all()
