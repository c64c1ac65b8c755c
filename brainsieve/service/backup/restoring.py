"""Restores a backup. All validation runs before the first artifact is written."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import IO

from sqlalchemy import Connection

from brainsieve.db.admin import artifact_references, audit, backup
from brainsieve.db.engine import begin_migration, open_engine
from brainsieve.db.record.later_deletions import repeat_deletions, repeat_revocations
from brainsieve.db.rows import JsonObject
from brainsieve.errors import BrainsieveError
from brainsieve.schema.artifacts import ArtifactFault
from brainsieve.service.artifact_checks import find_missing_files, verify_content
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.backup import generations, journal
from brainsieve.service.backup.file_format import (
    ArtifactEntry,
    InvalidBackup,
    LastIdsEntry,
    Manifest,
    RowsEntry,
    open_entries,
    read_rows,
)
from brainsieve.service.context import Service
from brainsieve.service.deletion import erase_files

_CHUNK_BYTES = 1 << 20
_PAGE_SIZE = 500


@dataclass(frozen=True)
class RestoreReport:
    """`missing_artifacts` are those that the rows refer to, and that neither the backup nor the store had.

    `deleted_study_ids` are the studies in the backup that were deleted after it was taken.
    """

    missing_artifacts: list[ArtifactFault]
    deleted_study_ids: list[int]


@dataclass(frozen=True)
class _RestorePlan:
    """`stored_names` are the artifacts that the store has already, with the same content."""

    revision: str
    last_ids: dict[str, int]
    stored_names: set[str]


def restore_backup(
    service: Service,
    stream: IO[bytes],
    name: str,
    actor: str,
    directory: Path | None = None,
    *,
    undo_deletions: bool = False,
) -> RestoreReport:
    """Restore the backup in `stream` into an unused database. `name` is for error messages.

    Later deletions and revocations are repeated, from the home's journal, and from the journal and the newest
    generation in the backup's `directory`. The rows are committed last, so an interrupted restore can be run
    again.
    """
    with ExitStack() as stack:
        engine = open_engine(service.settings, migrate=False)
        stack.callback(engine.dispose)
        with engine.connect() as connection:
            backup.require_unused(connection)
        file = stack.enter_context(_make_seekable(service, stream))
        plan = _verify_backup(file, name, service.store)
        with begin_migration(engine) as connection:
            _load_rows(connection, file, name, plan)
            later_rows = _read_later_rows(connection, service.settings.home, directory)
            repeat_revocations(connection, later_rows["keys"])
            tombstone_rows = [] if undo_deletions else later_rows["tombstones"]
            erasures = repeat_deletions(connection, tombstone_rows, later_rows["tombstone_digests"])
            audit.record_event(connection, actor, "restored")
            _write_artifacts(service.store, file, name, plan)
            missing_artifacts = _find_missing_artifacts(connection, service.store)
    for erasure in erasures.values():
        erase_files(service, erasure)
    return RestoreReport(missing_artifacts, sorted(erasures))


@contextmanager
def _make_seekable(service: Service, stream: IO[bytes]) -> Iterator[IO[bytes]]:
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile(dir=service.settings.create_home()) as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


def _verify_backup(file: IO[bytes], name: str, store: ArtifactStore) -> _RestorePlan:
    """Read the whole file, and compare its artifacts with those of the same name in `store`."""
    revision, last_ids, stored_names, conflicting_names = "", {}, set(), []
    has_artifacts = any(map(store.exists, ("studies", "uploads", "models")))
    with open_entries(file, name) as entries:
        for entry in entries:
            match entry:
                case Manifest():
                    revision = entry.revision
                case LastIdsEntry():
                    last_ids = entry.by_table
                case ArtifactEntry() if has_artifacts and store.exists(entry.name):
                    with store.open(entry.name) as stored:
                        is_intact = verify_content(entry.name, stored)
                        if _hash_content(stored) == _hash_content(entry.content):
                            stored_names.add(entry.name)
                        elif is_intact:
                            conflicting_names.append(entry.name)
    if conflicting_names:
        raise BrainsieveError(
            f"{store.root} has {len(conflicting_names):,} intact artifacts that differ from the backup's,"
            f" such as {conflicting_names[0]}; remove them, or restore into an empty artifact store"
        )
    return _RestorePlan(revision, last_ids, stored_names)


def _load_rows(connection: Connection, file: IO[bytes], name: str, plan: _RestorePlan) -> None:
    backup.create_empty_tables(connection, plan.revision)
    with open_entries(file, name) as entries:
        for entry in entries:
            if isinstance(entry, RowsEntry):
                backup.load_page(connection, entry.page)
            elif not isinstance(entry, Manifest):
                break
    backup.finish_loading(connection, plan.last_ids)


def _read_later_rows(
    connection: Connection, home: Path, directory: Path | None
) -> dict[str, list[JsonObject]]:
    """Return the rows of `journal.TABLE_NAMES`, from the journals and the newest readable generation."""
    rows: dict[str, list[JsonObject]] = {name: [] for name in journal.TABLE_NAMES}
    paths = (
        [*generations.list_generations(directory), *directory.glob(generations.INCOMPLETE_NAME)]
        if directory
        else []
    )
    for path in reversed(paths):
        with suppress(InvalidBackup):
            if generations.is_same_site(connection, path):
                rows = {name: list(read_rows(path, name)) for name in rows}
                break
    for journal_parent in filter(None, (home, directory)):
        for table_name, row in journal.read_rows(connection, journal_parent):
            rows[table_name].append(row)
    return rows


def _write_artifacts(store: ArtifactStore, file: IO[bytes], name: str, plan: _RestorePlan) -> None:
    with open_entries(file, name) as entries:
        for entry in entries:
            if isinstance(entry, ArtifactEntry) and entry.name not in plan.stored_names:
                store.write_stream(entry.name, entry.content)


def _find_missing_artifacts(connection: Connection, store: ArtifactStore) -> list[ArtifactFault]:
    faults: list[ArtifactFault] = []
    for references in batched(artifact_references.list_references(connection), _PAGE_SIZE, strict=False):
        faults += chain.from_iterable(store.map_requests(partial(find_missing_files, store), references))
    return faults


def _hash_content(content: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    while chunk := content.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.digest()
