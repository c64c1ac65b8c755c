"""File indexes: groups of files that were read together, and the study parts found in them.

An index belongs to no batch and no model, so any later scan can reuse it while its files are unchanged.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import batched

from sqlalchemy import Connection, Row, bindparam, delete, exists, insert, or_, select, update

from brainsieve.db.columns import match_json_prefixes
from brainsieve.db.queue.shards import RereadShard, serialize_shard
from brainsieve.db.rows import JsonObject, PartLocation
from brainsieve.db.tables import analyses, file_indexes, parts, studies
from brainsieve.ingest import Ignored, Part
from brainsieve.ingest.records import compute_digest

_MAX_KEYS_PER_QUERY = 2000
_PART_COLUMNS = [parts.c[column.name] for column in fields(Part)]
_SELECT_ANALYSIS_PARTS = (
    select(*_PART_COLUMNS, file_indexes.c.upload, analyses.c.sources)
    .select_from(analyses.join(studies).join(parts, parts.c.key == studies.c.key).join(file_indexes))
    .where(analyses.c.id == bindparam("analysis"))
    .order_by(parts.c.id.desc())
)
_SELECT_FLAGGED_SERIES = (
    select(studies.c.flagged_series)
    .join_from(studies, analyses)
    .where(analyses.c.id == bindparam("analysis"))
)
_SELECT_INDEXES = (
    select(file_indexes.c.id, file_indexes.c.marks)
    .where(file_indexes.c.place == bindparam("place"))
    .order_by(file_indexes.c.id)
)


@dataclass
class NewIndex:
    """The parts and ignored files found at the URL `place`.

    `marks` holds digests of the files' state; if it is empty, the index replaces the previous ones at
    `place`. `again` is a shard that repeats the search, set if some files may become readable later. `upload`
    is the file's name in the artifact store if it is an upload, and then equals `place`.
    """

    place: str
    marks: bytes
    parts: list[Part]
    ignored: list[Ignored]
    again: RereadShard | None = None
    upload: str | None = None


@dataclass(frozen=True)
class StudyInputs:
    """The parts that an analysis reads, newest first. `uploads` maps sources to artifact store names.

    `flagged_series` is None unless the study's last result was a tumour.
    """

    parts: list[Part]
    uploads: Mapping[str, str]
    flagged_series: list[JsonObject] | None = None


@dataclass(frozen=True)
class DroppedPart:
    """A part of a deleted index, with that index's `place_digest` and `upload`."""

    part: Part
    place_digest: str
    upload: str | None


class IndexReplacedError(Exception):
    """A concurrent scan replaced an index that this one relies on. Search the shard again."""


def list_indexes(connection: Connection, location: str) -> Iterator[tuple[int, bytes]]:
    """Yield the `id` and `marks` of each index stored for `location`."""
    yield from connection.execute(_SELECT_INDEXES, {"place": compute_digest(location)})


def has_all_indexes(connection: Connection, index_ids: Sequence[int]) -> bool:
    existing_ids = connection.scalars(select(file_indexes.c.id).where(file_indexes.c.id.in_(index_ids))).all()
    return len(existing_ids) == len(index_ids)


def load_study_inputs(connection: Connection, analysis_id: int) -> StudyInputs:
    rows = connection.execute(_SELECT_ANALYSIS_PARTS, {"analysis": analysis_id})
    input_rows = [row for row in rows if row.sources is None or row.source in row.sources]
    uploads = {row.source: row.upload for row in input_rows if row.upload}
    flagged_series = connection.scalar(_SELECT_FLAGGED_SERIES, {"analysis": analysis_id})
    return StudyInputs([Part(*row[:-2]) for row in input_rows], uploads, flagged_series)


def load_parts_by_key(connection: Connection, keys: Iterable[str]) -> dict[str, list[Part]]:
    """Return the parts of the studies with `keys`, by key, newest first."""
    parts_by_study = defaultdict(list)
    for row in connection.execute(
        select(*_PART_COLUMNS).where(parts.c.key.in_(keys)).order_by(parts.c.id.desc())
    ):
        parts_by_study[row.key].append(Part(*row))
    return parts_by_study


def load_parts_by_id(connection: Connection, keys: Iterable[str]) -> dict[int, Part]:
    """Return the parts of the studies with `keys`, by their own id, oldest first."""
    query = select(parts.c.id, *_PART_COLUMNS).where(parts.c.key.in_(keys)).order_by(parts.c.id)
    return {part_id: Part(*fields) for part_id, *fields in connection.execute(query)}


def list_other_sources(
    connection: Connection, new_parts: Sequence[Part], index_ids: Sequence[int]
) -> set[str]:
    """Return the further sources of the studies that have one of `new_parts`, or a part in `index_ids`."""
    query = select(parts.c.key, parts.c.source)
    found = {(part.key, part.source) for part in new_parts}
    found.update(
        (key, source) for key, source in connection.execute(query.where(parts.c.index_id.in_(index_ids)))
    )
    sources = {
        row.source
        for keys in batched({key for key, _ in found}, _MAX_KEYS_PER_QUERY, strict=False)
        for row in connection.execute(query.where(parts.c.key.in_(keys)))
    }
    return sources - {source for _, source in found}


def list_part_locations(connection: Connection, study_ids: Collection[int]) -> Sequence[PartLocation]:
    """Return the location of each part of the studies `study_ids`."""
    query = select(parts.c.source, studies.c.id, *file_indexes.c["id", "place", "again", "upload"])
    joined = studies.join(parts, parts.c.key == studies.c.key).join(file_indexes)
    return PartLocation.from_rows(
        connection.execute(query.select_from(joined).where(studies.c.id.in_(study_ids)))
    )


def delete_indexes(
    connection: Connection, stale_ids: Sequence[int], new_indexes: Sequence[NewIndex]
) -> list[DroppedPart]:
    """Delete stale indexes and those that new ones replace, and return their parts."""
    replaced = [compute_digest(index.place) for index in new_indexes if not index.marks]
    if not stale_ids and not replaced:
        return []
    ids = select(file_indexes.c.id).where(
        file_indexes.c.id.in_(stale_ids) | file_indexes.c.place.in_(replaced)
    )
    query = select(file_indexes.c.place, file_indexes.c.upload, *_PART_COLUMNS).join_from(parts, file_indexes)
    rows = connection.execute(query.where(parts.c.index_id.in_(ids)))
    dropped = [DroppedPart(Part(*fields), place_digest, upload) for place_digest, upload, *fields in rows]
    connection.execute(delete(file_indexes).where(file_indexes.c.id.in_(ids)))
    return dropped


def add_indexes(connection: Connection, new_indexes: Sequence[NewIndex]) -> None:
    if not new_indexes:
        return
    rows = [
        {
            "place": compute_digest(index.place),
            "marks": index.marks,
            "again": index.again and serialize_shard(index.again),
            "upload": index.upload,
        }
        | {"ignored": [(file.url, file.reason) for file in index.ignored]}
        for index in new_indexes
    ]
    index_ids = connection.scalars(
        insert(file_indexes).returning(file_indexes.c.id, sort_by_parameter_order=True), rows
    )
    part_rows = [
        {"index_id": index_id, **vars(part)}
        for index_id, index in zip(index_ids, new_indexes, strict=True)
        for part in index.parts
    ]
    if part_rows:
        connection.execute(insert(parts), part_rows)


def retain_part(connection: Connection, dropped: DroppedPart, part: Part) -> None:
    """Store `part` at the location of `dropped`, in an index that the next search there replaces."""
    index = insert(file_indexes).values(
        place=dropped.place_digest, upload=dropped.upload, marks=b"", ignored=[]
    )
    index_id = connection.execute(index.returning(file_indexes.c.id)).scalar_one()
    connection.execute(insert(parts).values(index_id=index_id, **vars(part)))


def load_parts(connection: Connection, index_ids: Sequence[int]) -> list[Part]:
    query = select(*_PART_COLUMNS).where(parts.c.index_id.in_(index_ids))
    return [Part(*row) for row in connection.execute(query)]


def load_upload_parts(connection: Connection, name: str) -> dict[int, Part]:
    """Return the parts in the upload with this `name` in the artifact store, by id."""
    query = (
        select(parts.c.id, *_PART_COLUMNS)
        .join(file_indexes)
        .where(file_indexes.c.place == compute_digest(name))
    )
    return {part_id: Part(*fields) for part_id, *fields in connection.execute(query)}


def has_refusal(connection: Connection, key: str | None) -> bool:
    """Whether an index of the study with `key` includes a file that was inaccessible or missing."""
    query = select(parts.c.id).join(file_indexes).where(parts.c.key == key, file_indexes.c.again.is_not(None))
    return connection.scalar(query.limit(1)) is not None


def find_indexes_by_prefix(connection: Connection, prefixes: Sequence[str]) -> Sequence[Row]:
    """Return the `id`, `ignored` and `again` of the indexes that list a path with one of `prefixes`."""
    is_mentioned = or_(
        *(match_json_prefixes(column, prefixes) for column in file_indexes.c["ignored", "again"])
    )
    return connection.execute(select(*file_indexes.c["id", "ignored", "again"]).where(is_mentioned)).all()


def invalidate_indexes_by_prefix(connection: Connection, prefix: str) -> None:
    """Invalidate the indexes that ignore a path with `prefix`, so that the next scan rereads their files."""
    is_mentioned = match_json_prefixes(file_indexes.c.ignored, [prefix])
    connection.execute(update(file_indexes).where(is_mentioned).values(marks=b""))


def load_index_contents(
    connection: Connection, index_ids: Sequence[int]
) -> tuple[list[tuple[str, str]], list[Ignored]]:
    """Return the key and source of each part in the indexes, and their ignored files.

    Raises `IndexReplacedError` if one of `index_ids` no longer exists.
    """
    if not index_ids:
        return [], []
    ignored_lists = connection.scalars(
        select(file_indexes.c.ignored).where(file_indexes.c.id.in_(index_ids))
    ).all()
    if len(ignored_lists) < len(set(index_ids)):
        raise IndexReplacedError
    query = select(parts.c.key, parts.c.source).where(parts.c.index_id.in_(index_ids)).order_by(parts.c.id)
    keys_and_sources = [(key, source) for key, source in connection.execute(query)]
    return keys_and_sources, [Ignored(*file) for files in ignored_lists for file in files]


def find_locations_without_parts(
    connection: Connection, locations: Collection[str]
) -> dict[str, list[Ignored]]:
    """Return the ignored files of those `locations` that contain no part of any study, by location."""
    if not (by_digest := {compute_digest(location): location for location in locations}):
        return {}
    query = select(file_indexes.c.place, file_indexes.c.ignored).where(file_indexes.c.place.in_(by_digest))
    rows = connection.execute(query.where(~exists().where(parts.c.index_id == file_indexes.c.id)))
    return {by_digest[place_digest]: [Ignored(*file) for file in files] for place_digest, files in rows}


def delete_parts(connection: Connection, key: str, source: str | None = None) -> None:
    """Delete a study's parts, or those at one source. The next scan reads their files again."""
    conditions = [parts.c.key == key, *([] if source is None else [parts.c.source == source])]
    index_ids = connection.scalars(delete(parts).where(*conditions).returning(parts.c.index_id)).all()
    connection.execute(update(file_indexes).where(file_indexes.c.id.in_(index_ids)).values(marks=b""))


def delete_upload_indexes(connection: Connection, name: str) -> None:
    connection.execute(delete(file_indexes).where(file_indexes.c.place == compute_digest(name)))
