"""Compares the files of one directory with the indexes that earlier scans stored."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from brainsieve.db.queue.shards import FileGroup, parse_group, serialize_group
from brainsieve.version import SEGMENTER_REVISION, __version__

DIGEST_BYTES = 8


def compute_digests(groups: Iterable[FileGroup]) -> bytes:
    """Return `DIGEST_BYTES` bytes for each group. They change with its files and with the code's version."""
    return b"".join(_compute_digest(_encode_group(group)) for group in groups)


class DirectoryListing:
    """File groups in a temporary SQLite database, so that a million files need constant memory."""

    def __init__(self, groups: Iterable[FileGroup]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE files (digest BLOB PRIMARY KEY, text TEXT) WITHOUT ROWID")
        rows = ((_compute_digest(text), text) for text in map(_encode_group, groups))
        self._database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?)", rows)

    def remove_if_unchanged(self, digests: bytes) -> bool:
        """Remove the groups with these `digests` and return True, but only if all of them are present."""
        expected = [digests[start : start + DIGEST_BYTES] for start in range(0, len(digests), DIGEST_BYTES)]
        from_clause = f"FROM files WHERE digest IN ({','.join('?' * len(expected))})"
        (found_count,) = self._database.execute(f"SELECT count(*) {from_clause}", expected).fetchone()
        if not expected or found_count < len(expected):
            return False
        self._database.execute(f"DELETE {from_clause}", expected)
        return True

    def has_remaining(self) -> bool:
        return self._database.execute("SELECT 1 FROM files LIMIT 1").fetchone() is not None

    def iterate_remaining(self, chunk_size: int) -> Iterator[Sequence[FileGroup]]:
        """Yield the remaining groups in chunks, sorted by URL so that a study's files stay together."""
        cursor = self._database.execute("SELECT text FROM files ORDER BY text")
        while rows := cursor.fetchmany(chunk_size):
            yield [parse_group(json.loads(text)) for (text,) in rows]

    def close(self) -> None:
        self._database.close()


def _encode_group(group: FileGroup) -> str:
    return json.dumps(sorted(serialize_group([replace(entry, changed_at=0) for entry in group])))


def _compute_digest(text: str) -> bytes:
    content = f"{__version__} {SEGMENTER_REVISION} {text}".encode()
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest()
