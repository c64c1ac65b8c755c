"""A tool's current masks against the model's and the reviewers' current masks of the same files."""

from dataclasses import dataclass
from statistics import fmean

from sqlalchemy import ColumnElement, Connection, Select, func, select

from brainsieve.db.engine import fetch_locked, upsert
from brainsieve.db.rows import Record
from brainsieve.db.tables import IS_CURRENT, IS_TOOL_MASK, analyses, tool_overlaps, tool_results
from brainsieve.schema.records import Status
from brainsieve.schema.tools import MaskAgreement, MaskDifference

_other = analyses.alias("other")
_HAS_SAME_FILES = _other.c.fingerprint.is_not_distinct_from(tool_results.c.fingerprint)
_IS_MEASURED = tool_overlaps.c.result_id.is_not(None)


@dataclass(frozen=True)
class MaskPair(Record):
    """A tool's result and an analysis. `mask_name` is the latter's mask in the artifact store, if any."""

    result_id: int
    analysis_id: int
    mask_name: str | None
    has_scale: bool


@dataclass(frozen=True)
class Overlap:
    """If both masks are empty, `dice` is None and the volumes are 0. If incomparable, all are None."""

    dice: float | None
    tool_volume_ml: float | None
    other_volume_ml: float | None


def list_pending_pairs(connection: Connection, tool: str, study_id: int | None = None) -> list[MaskPair]:
    """Return the pairs without a stored overlap, of all studies or of `study_id`."""
    mask_name, has_scale = _other.c.folder + "/" + _other.c.mask, _other.c.tumor_volume_ml.is_not(None)
    conditions = [_HAS_SAME_FILES, ~_IS_MEASURED]
    conditions += [] if study_id is None else [tool_results.c.study_id == study_id]
    return [
        MaskPair.from_row(row)
        for of_reviewers in (True, False)
        for row in connection.execute(
            _select_pairs(tool, of_reviewers, tool_results.c.id, _other.c.id, mask_name, has_scale).where(
                *conditions
            )
        )
    ]


def add_overlap(connection: Connection, pair: MaskPair, overlap: Overlap) -> None:
    """Store `overlap`, unless the study has been deleted or another process has stored it."""
    if fetch_locked(connection, select(analyses.c.id).filter_by(id=pair.analysis_id)):
        row = {"result_id": pair.result_id, "analysis_id": pair.analysis_id, **vars(overlap)}
        connection.execute(upsert(connection, tool_overlaps).values(row).on_conflict_do_nothing())


def count_incomparable(connection: Connection, tool: str) -> int:
    is_empty_row = _IS_MEASURED & tool_overlaps.c.dice.is_(None) & tool_overlaps.c.tool_volume_ml.is_(None)
    return sum(
        connection.execute(
            _select_pairs(tool, of_reviewers, func.count()).where(is_empty_row | ~_HAS_SAME_FILES)
        ).scalar_one()
        for of_reviewers in (True, False)
    )


def summarize_overlaps(
    connection: Connection, tool: str, limit: int | None, *, of_reviewers: bool
) -> MaskAgreement:
    """Summarise the stored overlaps, with the `limit` studies of lowest Dice, or with all."""
    dice, tool_ml, other_ml = tool_overlaps.c["dice", "tool_volume_ml", "other_volume_ml"]
    has_dice = dice.is_not(None)

    def select_measured(*columns: ColumnElement) -> Select:
        return _select_pairs(tool, of_reviewers, *columns).where(_HAS_SAME_FILES, _IS_MEASURED)

    means = (func.avg(column).filter(has_dice) for column in (dice, tool_ml, other_ml))
    study_count, both_empty_count, mean_dice, mean_tool_ml, mean_other_ml = connection.execute(
        select_measured(func.count(dice), func.count(tool_ml).filter(~has_dice), *means)
    ).one()
    middle = select_measured(dice).where(has_dice).order_by(dice).offset(max(0, study_count - 1) // 2)
    middle_values = connection.scalars(middle.limit(2 - study_count % 2)).all()
    differences = (
        select_measured(tool_results.c.study_id, dice, tool_ml, other_ml)
        .where(has_dice)
        .order_by(dice, func.abs(tool_ml - other_ml).desc().nulls_last(), tool_results.c.study_id)
    )
    return MaskAgreement(
        study_count,
        both_empty_count,
        mean_dice,
        fmean(middle_values) if middle_values else None,
        mean_tool_ml,
        mean_other_ml,
        differences=[MaskDifference(*row) for row in connection.execute(differences.limit(limit))],
    )


def _select_pairs(tool: str, of_reviewers: bool, *columns: ColumnElement) -> Select:
    """Pair each current mask of `tool` with the reviewer's correction, or with the model's own result."""
    other_id = analyses.c.id if of_reviewers else func.coalesce(analyses.c.model_analysis_id, analyses.c.id)
    is_overlap = (tool_overlaps.c.result_id == tool_results.c.id) & (
        tool_overlaps.c.analysis_id == _other.c.id
    )
    pairs = (
        tool_results.join(analyses, (analyses.c.study_id == tool_results.c.study_id) & IS_CURRENT)
        .join(_other, _other.c.id == other_id)
        .outerjoin(tool_overlaps, is_overlap)
    )
    query = select(*columns).select_from(pairs).where(_other.c.status == Status.DONE)
    query = query.where(
        tool_results.c.tool == tool, tool_results.c.is_current, tool_results.c.directory.is_not(None)
    )
    return query.where(~IS_TOOL_MASK) if of_reviewers else query
