"""Shards: the payloads of discovery jobs, and their JSON form in the database.

A shard that searches for studies has a `source`, under which its failure is reported. A shard that verifies
studies which are already in its batch has none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from brainsieve.db.rows import JsonObject
from brainsieve.ingest import Entry

type FileGroup = list[Entry]  # files that must be indexed together, such as those of one NIfTI case


@dataclass(frozen=True)
class DirectoriesShard:
    """Walk the directories at `urls`."""

    source: str
    urls: Sequence[str]


@dataclass(frozen=True)
class SettlingShard(DirectoriesShard):
    """Index the changed files at the watched `urls`, but not their subdirectories, once they have settled.

    `digests` are the states of `urls` and of the other subdirectories of `parent` at the first listing. The
    second listing is due at `due_time`, in Unix seconds on the database's clock.
    """

    parent: str | None
    digests: Sequence[str]
    due_time: float


@dataclass(frozen=True)
class NamedFilesShard:
    """Index files that the user named. Each gets an outcome, even if it is not a scan."""

    source: str
    groups: Sequence[FileGroup]


@dataclass(frozen=True)
class ChangedFilesShard:
    """Index new or changed files of `directory`."""

    source: str
    directory: str
    groups: Sequence[FileGroup]


@dataclass(frozen=True)
class StoredIndexesShard:
    """Reuse stored indexes of `directory` that are still valid."""

    source: str
    directory: str
    index_ids: Sequence[int]


@dataclass(frozen=True)
class RereadShard:
    """Reread the `urls` of an index of `location` in which some files were inaccessible.

    While `location` is unavailable, the old index is retained unless `ignore_missing` is true. The copy in
    `file_indexes.again` has neither `replaced_index_id` nor `ignore_missing`; a retry adds them.
    """

    source: str
    location: str
    urls: Sequence[str]
    replaced_index_id: int | None = None
    ignore_missing: bool | None = None


@dataclass(frozen=True)
class UploadShard:
    """Index the file `name` in the artifact store. It has either a `source` or `only_sources`."""

    source: str | None
    name: str
    only_sources: list[str] | None = None


@dataclass(frozen=True)
class ReindexShard:
    """Index the directory or file at `location` again, for the studies at `only_sources`."""

    location: str
    only_sources: list[str] | None = None


@dataclass(frozen=True)
class ArtifactCheckShard:
    """Verify that the artifacts of these analyses exist."""

    analysis_ids: Sequence[int]


@dataclass(frozen=True)
class PacsQueryShard:
    """Query a `pacs://` URL."""

    source: str
    url: str


@dataclass(frozen=True)
class RecomputeShard:
    """Add a successor of each of these analyses to the batch. `source` describes them."""

    source: str
    analysis_ids: Sequence[int]
    reuses_scores: bool


type Shard = (
    DirectoriesShard
    | NamedFilesShard
    | ChangedFilesShard
    | StoredIndexesShard
    | RereadShard
    | UploadShard
    | ReindexShard
    | ArtifactCheckShard
    | PacsQueryShard
    | RecomputeShard
)


class _StoredForm(NamedTuple):
    identifying_key: str
    keys: tuple[str, ...]  # in field order


# The first type whose identifying key is present applies.
_STORED_FORMS: dict[type[Shard], _StoredForm] = {
    SettlingShard: _StoredForm("digests", ("source", "folders", "parent", "digests", "due_time")),
    DirectoriesShard: _StoredForm("folders", ("source", "folders")),
    NamedFilesShard: _StoredForm("named", ("source", "named")),
    ChangedFilesShard: _StoredForm("files", ("source", "folder", "files")),
    StoredIndexesShard: _StoredForm("indexes", ("source", "folder", "indexes")),
    RereadShard: _StoredForm("again", ("source", "place", "again", "replaces", "ignore_missing")),
    UploadShard: _StoredForm("upload", ("source", "upload", "only")),
    ReindexShard: _StoredForm("place", ("place", "only")),
    ArtifactCheckShard: _StoredForm("results", ("results",)),
    PacsQueryShard: _StoredForm("query", ("source", "query")),
    RecomputeShard: _StoredForm("recompute", ("source", "recompute", "reuses_scores")),
}
_GROUP_KEYS = ("named", "files")


def parse_shard(payload: JsonObject) -> Shard:
    """Convert stored JSON to a shard. Unknown keys are ignored."""
    for shard_type, form in _STORED_FORMS.items():
        if form.identifying_key in payload:
            values: list[Any] = [
                list(map(parse_group, payload[key])) if key in _GROUP_KEYS else payload.get(key)
                for key in form.keys
            ]
            return shard_type(*values)
    raise ValueError(f"no shard type has the keys {sorted(payload)}")  # the values may hold patient data


def serialize_shard(shard: Shard) -> JsonObject:
    """Convert a shard to the JSON that is stored. Fields that are None are omitted."""
    payload: JsonObject = {}
    for key, value in zip(_STORED_FORMS[type(shard)].keys, vars(shard).values(), strict=True):
        if key in _GROUP_KEYS:
            payload[key] = list(map(serialize_group, value))
        elif value is not None:
            payload[key] = list(value) if isinstance(value, tuple) else value
    return payload


def serialize_group(group: FileGroup) -> list[list[Any]]:
    """Return one list of field values for each `Entry`, in declaration order."""
    return [list(vars(entry).values()) for entry in group]


def parse_group(serialized: Sequence[Sequence[Any]]) -> FileGroup:
    return [Entry(*fields) for fields in serialized]
