"""Keyset pagination. A cursor encodes the last row's sort key, so later pages cost no more than the first."""

import base64
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, FromClause, Row, Select, func, select, tuple_

from brainsieve.db.queries import views
from brainsieve.db.queries.filters import build_model_conditions, get_required_flag, select_analyses
from brainsieve.db.queries.views import StudyView
from brainsieve.db.rows import Batch
from brainsieve.db.tables import (
    FINAL_LABEL,
    IS_CURRENT,
    analyses,
    batches,
    locations,
    studies,
    tool_measurements,
    uploads,
)
from brainsieve.errors import BrainsieveError
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import Order, Status
from brainsieve.schema.selection import Selection

type SortKey = tuple[float, ...]

_PAGE = 1000
_MAX_UNSORTED_ROWS = 2000
_MAX_MEASUREMENT_COLUMNS = 10_000
_WORKLIST_FILTERS = {"label", "flagged", "verdict", "min_probability"}  # served by the ordered indexes
_CURSOR_FORMATS = {1: ">q", 3: ">?dq"}  # by the length of the sort key


@dataclass(frozen=True)
class Page[Item]:
    """`next_cursor` is None on the last page."""

    items: Sequence[Item]
    next_cursor: str | None


def list_studies(
    connection: Connection,
    selection: Selection,
    *,
    order: Order = "newest",
    limit: int,
    cursor: str | None = None,
    features: bool = False,
) -> Page[StudyView]:
    """Return one page of studies.

    The order `probability` lists only analysed ones: the flagged, then the cleared, each highest first. A
    probability alone does not rank studies that have different thresholds, or a verdict.

    `informative` lists the same ones: those without a verdict or a diagnosis, then the others, each with the
    most uncertain first.
    """
    descending = order != "oldest"
    entries: dict[SortKey, int | StudyView] = {}
    if order == "probability":
        entries |= _list_by_probability(connection, selection, limit + 1, cursor)
    elif order == "informative":
        entries |= _list_by_uncertainty(connection, selection, limit + 1, cursor)
    else:
        last_key = _decode_cursor(cursor, 1)
        # Uploads first, so that one which is opened meanwhile is not missed.
        if (unopened := select_unopened_uploads(selection)) is not None:
            unopened = _apply_cursor(unopened, [uploads.c.id], last_key, descending).limit(limit + 1)
            entries |= {(view.id,): view for view in views.load_upload_views(connection, unopened)}
        entries |= _list_by_id(connection, selection, limit + 1, last_key, descending)
    keys = sorted(entries, reverse=descending)
    page = [entries[entry_key] for entry_key in keys[:limit]]
    ids = [entry for entry in page if isinstance(entry, int)]
    study_views = views.load_analysis_views(connection, ids, features=features, batch_id=selection.batch)
    by_id = {view.row.analysis_id: view for view in study_views}
    items = [view for entry in page if (view := by_id.get(entry) if isinstance(entry, int) else entry)]
    return Page(items, _encode_cursor(keys[limit - 1]) if len(keys) > limit else None)


def iterate_study_pages(
    engine: Engine, selection: Selection, *, features: bool = False
) -> Iterator[Sequence[StudyView]]:
    """Yield one or more pages of the selected studies, oldest first. No connection is held between pages."""
    cursor = None
    while True:
        with engine.connect() as connection:
            page = list_studies(
                connection, selection, order="oldest", limit=_PAGE, cursor=cursor, features=features
            )
        yield page.items
        if (cursor := page.next_cursor) is None:
            return


def select_in_patient_order(connection: Connection, selection: Selection) -> Select[Any]:
    """Return a query for the ids of the selected analyses, by patient and then by examination date."""
    return _order_by_patient(analyses.c.id.in_(select_analyses(connection, selection).correlate(None)))


def iterate_patient_pages(engine: Engine, selection: Selection) -> Iterator[Sequence[StudyView]]:
    """Yield pages of the selected studies and of their patients' other studies, by patient and then date."""
    with engine.connect() as connection:
        selected = select_analyses(connection, selection).correlate(None)
        selected_study_ids = selected.with_only_columns(analyses.c.study_id)
        chosen, others = studies.alias("chosen"), studies.alias("others")
        patient_ids = select(chosen.c.patient).where(chosen.c.id.in_(selected_study_ids))
        # EXCEPT, because PostgreSQL evaluates a large NOT IN in quadratic time.
        other_study_ids = (
            select(others.c.id).where(others.c.patient.in_(patient_ids)).except_(selected_study_ids)
        )
        other_ids = select(analyses.c.id).where(analyses.c.study_id.in_(other_study_ids), IS_CURRENT)
        all_ids = selected.union_all(other_ids.correlate(None)) if selection.given else selected
        ids = connection.scalars(_order_by_patient(analyses.c.id.in_(all_ids))).all()
    for start in range(0, len(ids), _PAGE):
        with engine.connect() as connection:
            page = views.load_analysis_views(connection, ids[start : start + _PAGE], batch_id=selection.batch)
        yield page


def list_classes_and_features(connection: Connection, selection: Selection) -> tuple[list[str], list[str]]:
    """Return the class labels and the feature names that occur in the selected results.

    One model may produce more features for a volume than for a 2D image.
    """
    feature_count = func.length(views.FEATURES_TEXT) - func.length(func.replace(views.FEATURES_TEXT, ":", ""))
    samples = (
        select_analyses(connection, selection)
        .where(analyses.c.status == Status.DONE)
        .with_only_columns(func.min(analyses.c.id))
    )
    ids = connection.scalars(
        samples.group_by(
            analyses.c.model_checksum,
            analyses.c.pipeline_version,
            analyses.c.classifier_version,
            feature_count,
        )
    ).all()
    query = select(analyses.c.probabilities, analyses.c.features).where(analyses.c.id.in_(ids))
    rows = connection.execute(query.order_by(analyses.c.id)).all()
    return (
        list(dict.fromkeys(label for row in rows for label in row.probabilities)),
        list(dict.fromkeys(name for row in rows for name in row.features)),
    )


def list_measurement_names(connection: Connection, selection: Selection) -> list[str]:
    """Return `TOOL.NAME` for each measurement of the selected results, sorted."""
    if connection.scalar(select(tool_measurements.c.study_id).limit(1)) is None:
        return []
    query = select_analyses(connection, selection).join(tool_measurements, views.IS_MEASUREMENT_OF_ANALYSIS)
    query = query.with_only_columns(*tool_measurements.c["tool", "name"]).distinct()
    rows = connection.execute(query.limit(_MAX_MEASUREMENT_COLUMNS + 1)).all()
    if len(rows) > _MAX_MEASUREMENT_COLUMNS:
        raise BrainsieveError(
            f"the studies have over {_MAX_MEASUREMENT_COLUMNS:,} measurement names; use the format jsonl"
        )
    return sorted(f"{row.tool}.{row.name}" for row in rows)


def list_batches(connection: Connection, *, limit: int, cursor: str | None = None) -> Page[Batch]:
    """Return one page of batches, newest first."""
    page = list_rows(connection, batches, limit=limit, cursor=cursor)
    return Page(Batch.from_rows(page.items), page.next_cursor)


def list_rows(
    connection: Connection, table: FromClause, *, limit: int, cursor: str | None = None, **filters: Any
) -> Page[Row[Any]]:
    """Return one page of `table`, by descending `id`. `filters` are column values; None matches any."""
    query = select(table).filter_by(**{name: value for name, value in filters.items() if value is not None})
    query = _apply_cursor(query, [table.c.id], _decode_cursor(cursor, 1), True)
    rows = connection.execute(query.limit(limit + 1)).all()
    return Page(rows[:limit], _encode_cursor((rows[limit - 1].id,)) if len(rows) > limit else None)


def select_unopened_uploads(selection: Selection) -> Select[Any] | None:
    """Return a query for the unopened uploads, which count as queued studies; None if none can match."""
    unreviewed = {"verdict"} if selection.verdict in ("none", "pending") else set()
    if selection.given.keys() - {"status", "batch", "method", "model_checksum"} - unreviewed:
        return None
    query = views.UNOPENED_UPLOADS.where(*build_model_conditions(batches, selection))
    if selection.status is not None:
        query = query.where(views.UPLOAD_STATUS.in_([selection.status]))
    if selection.batch is not None:
        query = query.where(uploads.c.batch_id == selection.batch)
    return query


def _order_by_patient(condition: ColumnElement[bool]) -> Select[Any]:
    order = (column.nulls_first() for column in studies.c["patient", "study_date", "visit", "id"])
    return select(analyses.c.id).join(studies).where(condition).order_by(*order)


# These select ids alone: sorting or skipping whole rows, with their JSON, costs several times as much.
def _list_by_id(
    connection: Connection, selection: Selection, limit: int, last_key: SortKey | None, descending: bool
) -> dict[SortKey, int]:
    """Return up to `limit` analysis ids after `last_key`, by their sort key."""
    study_id = analyses.c.study_id if selection.batch is None else locations.c.study_id
    key = analyses.c.id if selection.history else study_id
    query = select_analyses(connection, selection).add_columns(key.label("sort_key"))
    if selection.min_probability is not None:  # or the query would scan every queued study
        last_done = select(func.max(analyses.c.study_id)).where(analyses.c.status == Status.DONE)
        query = query.where(analyses.c.study_id <= last_done.correlate(None).scalar_subquery())
    rows = connection.execute(_apply_cursor(query, [key], last_key, descending).limit(limit))
    return {(row.sort_key,): row.id for row in rows}


def _list_by_probability(
    connection: Connection, selection: Selection, limit: int, cursor: str | None
) -> dict[SortKey, int]:
    """Return the next `limit` or more analysis ids after `cursor`, by the key (is flagged, probability, id).

    The flagged and the cleared are separate queries, so that each reads an index in order. SQLite would
    scan those indexes for a few matches too, so a small selection is fetched whole instead.
    """
    key = [analyses.c.tumor_probability, analyses.c.id if selection.history else analyses.c.study_id]
    columns = (analyses.c.id.label("analysis"), *key)
    last_key = _decode_cursor(cursor, 3)
    if selection.status not in (None, Status.DONE):
        return {}
    selection = replace(selection, status=None)  # it is implied, and its index is not in this order
    if selection.given.keys() - _WORKLIST_FILTERS:
        query = select_analyses(connection, selection).with_only_columns(*columns, FINAL_LABEL)
        rows = connection.execute(query.limit(_MAX_UNSORTED_ROWS + 1)).all()
        if len(rows) <= _MAX_UNSORTED_ROWS:
            ids = {(label != NO_TUMOR, *row_key): id_ for id_, *row_key, label in rows if label is not None}
            return {row_key: id_ for row_key, id_ in ids.items() if last_key is None or row_key < last_key}
    required_flag = get_required_flag(selection)
    entries: dict[SortKey, int] = {}
    for is_flagged in (False,) if selection.for_review else (True, False):
        if required_flag not in (None, is_flagged) or (last_key and last_key[0] < is_flagged):
            continue
        group = selection if required_flag is not None else replace(selection, flagged=is_flagged)
        query = select_analyses(connection, group).with_only_columns(*columns)
        start = last_key[1:] if last_key and last_key[0] == is_flagged else None
        page = connection.execute(_apply_cursor(query, key, start, True).limit(limit - len(entries)))
        entries |= {(is_flagged, *row[1:]): row.analysis for row in page}
        if len(entries) == limit:
            break
    return entries


def _list_by_uncertainty(
    connection: Connection, selection: Selection, limit: int, cursor: str | None
) -> dict[SortKey, int]:
    """Return the next `limit` analysis ids after `cursor`, by the key (is unlabelled, uncertainty, id)."""
    key = [analyses.c.uncertainty, analyses.c.id if selection.history else analyses.c.study_id]
    last_key = _decode_cursor(cursor, 3)
    query = select_analyses(connection, selection).where(analyses.c.label.is_not(None))
    query = query.with_only_columns(analyses.c.id.label("analysis"), *key)
    entries: dict[SortKey, int] = {}
    for is_unlabelled in (True, False):
        if len(entries) < limit and (last_key is None or last_key[0] >= is_unlabelled):
            is_in_group = analyses.c.override_source.is_(None)
            start = last_key[1:] if last_key and last_key[0] == is_unlabelled else None
            group = _apply_cursor(
                query.where(is_in_group if is_unlabelled else ~is_in_group), key, start, True
            )
            page = connection.execute(group.limit(limit - len(entries)))
            entries |= {(is_unlabelled, *row[1:]): row.analysis for row in page}
    return entries


def _apply_cursor(
    query: Select[Any], key: Sequence[ColumnElement[Any]], last_key: SortKey | None, descending: bool
) -> Select[Any]:
    """Order `query` by the columns `key`, and start after their values `last_key`."""
    if last_key is not None:
        query = query.where(tuple_(*key) < last_key if descending else tuple_(*key) > last_key)
    return query.order_by(*(column.desc() if descending else column for column in key))


def _encode_cursor(key: SortKey) -> str:
    return base64.urlsafe_b64encode(struct.pack(_CURSOR_FORMATS[len(key)], *key)).decode().rstrip("=")


def _decode_cursor(cursor: str | None, key_length: int) -> SortKey | None:
    if cursor is None:
        return None
    try:
        return struct.unpack(_CURSOR_FORMATS[key_length], base64.urlsafe_b64decode(f"{cursor}=="))
    except ValueError, struct.error:
        raise BrainsieveError("the cursor is not one that this list gave, in this order") from None
