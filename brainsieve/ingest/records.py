"""The records that discovery produces. They hold plain data, so they can be stored and sent to workers."""

import hashlib
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class PayloadKind(StrEnum):
    """The stored `kind` of a `Part.payload`, or of a file within one."""

    DICOM = "dicom"
    PACS = "pacs"
    PICTURE = "picture"
    VOLUME = "volume"
    HEADER = "header"  # the detached header of a volume file
    FAILED = "failed"  # is or may be an image, and cannot be read
    SKIPPED = "skipped"
    NO_IMAGE = "no image"  # only its name or preamble is that of an image; reported as skipped


@dataclass(frozen=True)
class Entry:
    """A file or directory in a listing.

    `url` is an absolute local path or an fsspec URL. `size` is in bytes. `stamp` changes whenever the file
    does. `problem` is the reason why the entry cannot be opened; such an entry is never `is_dir`, so that it
    reaches `index_files`, which reports it. `is_unlisted` marks a directory that could not be listed.
    """

    url: str
    is_dir: bool = False
    size: int = 0
    stamp: str = ""
    problem: str | None = None
    changed_at: float = 0  # Unix time in seconds
    is_unlisted: bool = False


@dataclass(frozen=True)
class Part:
    """The files of one study within one `FileIndex`. Parts with equal `key` belong to the same study.

    `key` is 64 hex digits: a digest of StudyInstanceUID and PatientID, which `matching` may replace, or for
    other formats of the file content. `files` is the file count. `payload` is zlib-compressed JSON, and is
    the only field that `open_study` needs. `study_uid` is None for non-DICOM input, `date` is YYYY-MM-DD, and
    `visit` is the number in a BIDS session label.
    """

    key: str
    source: str
    files: int
    payload: bytes
    study_uid: str | None = None
    patient_id: str | None = None
    issuer: str | None = None
    accession: str | None = None
    date: str | None = None
    description: str | None = None
    visit: int | None = None
    patient_age: int | None = None
    patient_sex: str | None = None
    manufacturer: str | None = None
    scanner_model: str | None = None
    field_strength_t: float | None = None


@dataclass(frozen=True)
class Payload:
    """The content of `Part.payload`. The field names are stored in the database and must not change.

    `identities` has one content key per file, which is equal for all copies of that file. Which other fields
    are set depends on `kind`, a value of `PayloadKind`. Nested records stay in their JSON form until loading.
    """

    kind: str
    identities: Sequence[str]
    reason: str = ""  # why the part has no images
    members: Sequence[str | None] = ()  # the archive members to which `reason` applies
    code: str = ""  # the `ReasonCode` of `reason`, unless it is the default for `kind`
    images: Sequence[Sequence[Any]] = ()  # of `cases.HashedFile`
    doubts: Sequence[str] = ()  # of `IdentityDoubt`, about the metadata of `images`
    instances: Sequence[Sequence[Any]] = ()  # of `dicom.instances.Instance`
    samples: Sequence[Sequence[Any]] = ()  # of `profiles.PixelSample`
    notes: Sequence[str] = ()
    lettered: Sequence[str] = ()  # the UIDs of the series whose headers declare burned-in text
    pacs: str = ""  # its name in pacs.toml
    listed_at: float = 0  # Unix time in seconds
    listing: Mapping[str, Any] = field(default_factory=dict)  # a `pacs.search.StudyListing`


@dataclass(frozen=True)
class Ignored:
    """A file that belongs to no study. `reason` is one of a few fixed strings, so it can be grouped by."""

    url: str
    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", escape_path(self.url))


@dataclass(frozen=True)
class FileIndex:
    """The result of indexing a list of files.

    `is_cacheable` is False if the result must not be cached, because it can change while the files do not.
    """

    parts: list[Part] = field(default_factory=list)
    ignored: list[Ignored] = field(default_factory=list)
    is_cacheable: bool = True


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` grouped by `key(item)`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def pack_payload(payload: Payload) -> bytes:
    """Return a `Part.payload`: the fields that are set, as zlib-compressed JSON."""
    values = {name: value for name, value in vars(payload).items() if value or name == "identities"}
    return zlib.compress(json.dumps(values, check_circular=False).encode(), 1)


def unpack_payload(part: Part) -> Payload:
    return Payload(**json.loads(zlib.decompress(part.payload)))


def compute_digest(*values: str) -> str:
    """Return the hex SHA-256 of the strings, joined with NUL."""
    return hashlib.sha256("\0".join(values).encode(errors="surrogatepass")).hexdigest()


def fingerprint(parts: Iterable[Part]) -> str:
    """Return a hex SHA-256 of a study's content. It is stable if files are moved, split or copied."""
    return compute_digest(
        *sorted({identity for part in parts for identity in unpack_payload(part).identities})
    )


def escape_path(url: str) -> str:
    """Return `url` as valid Unicode for storage and display, with non-UTF-8 bytes backslash-escaped."""
    return url if url.isascii() else url.encode(errors="surrogateescape").decode(errors="backslashreplace")


def unescape_path(source: str) -> str:
    """Return the URL for which `escape_path` returned `source`."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda escape: chr(0xDC00 + int(escape[1], 16)), source)


def find_common_source(sources: Iterable[str]) -> str:
    """Return the longest common path of `sources`, or the first in sort order if they have none."""
    paths = [escape_path(source).split("/") for source in sorted(set(sources))]
    common_path = "/".join(os.path.commonprefix(paths))  # noqa: RUF071 - compares whole components
    return common_path if common_path and not common_path.endswith(":/") else "/".join(paths[0])


def list_ancestors(url: str) -> list[str]:
    """Return the ancestor directories of `url`, innermost first."""
    ancestors = []
    while url := url.rpartition("/")[0]:
        ancestors.append(url)
    return ancestors
