"""Writing a backup. It replaces an earlier one only if it is verified, complete, and of the same site."""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from brainsieve.db.admin import artifact_references, audit, backup, ids
from brainsieve.db.engine import get_current_revision, open_engine
from brainsieve.errors import BrainsieveError
from brainsieve.private_files import open_private_file
from brainsieve.schema.artifacts import ArtifactFault
from brainsieve.service.artifact_checks import describe_faults, find_faults
from brainsieve.service.backup import generations, journal
from brainsieve.service.backup.file_format import InvalidBackup, open_entries, open_writer
from brainsieve.service.context import Service
from brainsieve.settings import Settings


class IncompleteBackup(BrainsieveError):
    """Artifacts are missing or damaged, and their loss has not been accepted."""

    def __init__(self, faults: Sequence[ArtifactFault], consequence: str) -> None:
        super().__init__(
            f"the artifact store has {describe_faults(faults)}, so {consequence}."
            " Mount or repair the store; or, if they are lost for good, back up once with --accept-loss"
        )


def back_up_to_stream(service: Service, stream: IO[bytes], actor: str, *, accept_loss: bool = False) -> None:
    """Write a backup that cannot be read back, as to a pipe. Raises `IncompleteBackup` after writing it."""
    _require_database(service.settings)
    faults = _write_backup(service, stream, actor)
    if new_losses := _register_losses(service, faults, accept_loss):
        raise IncompleteBackup(new_losses, "the backup is incomplete")


def back_up_to_file(service: Service, path: Path, actor: str, *, accept_loss: bool = False) -> None:
    """Write and verify a backup at `path`.

    Raises `IncompleteBackup`; an incomplete backup is kept only if `path` did not exist.
    """
    _require_database(service.settings)
    if is_replacing := path.exists():
        _require_same_site(service, path)
    with open_private_file(path) as temporary_file:
        new_losses = _register_losses(
            service, _write_verified_backup(service, temporary_file, actor), accept_loss
        )
        if new_losses and is_replacing:
            raise IncompleteBackup(new_losses, f"{path} was not replaced")
    journal.register_backup_directory(service, path.parent)
    if new_losses:
        raise IncompleteBackup(new_losses, f"{path} is incomplete")


def back_up_to_directory(
    service: Service, directory: Path, actor: str, *, keep_count: int, accept_loss: bool = False
) -> Path:
    """Add a generation, remove all but the newest `keep_count`, and return its path.

    Raises `IncompleteBackup`; an incomplete backup is saved as `INCOMPLETE_NAME`, and expires no generation.
    """
    _require_database(service.settings)
    earlier_paths = generations.list_generations(directory)
    if earlier_paths:
        _require_same_site(service, earlier_paths[-1])
    path, incomplete_path = generations.make_path(directory), directory / generations.INCOMPLETE_NAME
    with open_private_file(path) as temporary_file:
        new_losses = _register_losses(
            service, _write_verified_backup(service, temporary_file, actor), accept_loss
        )
    journal.register_backup_directory(service, directory)
    if new_losses:
        path.replace(incomplete_path)
        raise IncompleteBackup(new_losses, f"the backup is no generation, and was saved as {incomplete_path}")
    for expired_path in (incomplete_path, *earlier_paths[::-1][keep_count - 1 :]):
        expired_path.unlink(missing_ok=True)
    return path


def _write_backup(service: Service, stream: IO[bytes], actor: str) -> list[ArtifactFault]:
    with service.engine.begin() as connection:
        audit.record_event(connection, actor, "backed_up")
    faults = []
    with backup.open_snapshot(service.engine) as connection, open_writer(stream) as writer:
        for page in backup.dump_pages(connection):
            writer.add_page(page)
        for reference in artifact_references.list_references(connection):
            faults += find_faults(service.store, reference, writer.add_artifact)
        writer.finish(ids.get_last_ids(connection))
    return faults


def _write_verified_backup(service: Service, temporary_file: IO[bytes], actor: str) -> list[ArtifactFault]:
    faults = _write_backup(service, temporary_file, actor)
    temporary_file.flush()
    os.fsync(temporary_file)
    if hasattr(os, "posix_fadvise"):  # so that it is read back from the disk, not from the page cache
        os.posix_fadvise(temporary_file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with open_entries(temporary_file, "the new backup") as entries:
        deque(entries, maxlen=0)
    return faults


def _register_losses(
    service: Service, faults: Sequence[ArtifactFault], accept_loss: bool
) -> list[ArtifactFault]:
    """Return the faults that are not accepted. An artifact that is intact again is no longer accepted."""
    with service.engine.connect() as connection:
        faults = artifact_references.drop_unreferenced(connection, faults)
        previous_names = artifact_references.get_accepted_losses(connection)
    accepted_names = {fault.name for fault in faults if accept_loss or fault.name in previous_names}
    if accepted_names != previous_names:
        with service.engine.begin() as connection:
            artifact_references.set_accepted_losses(connection, accepted_names)
    return [fault for fault in faults if fault.name not in accepted_names]


def _require_database(settings: Settings) -> None:
    """Raise unless the site exists. `Service.engine` would create it, as for a mistyped home."""
    with suppress(ArgumentError, ValueError):  # `open_engine` reports an invalid URL
        url = make_url(settings.database_url)
        if url.get_backend_name() == "sqlite" and url.database and not Path(url.database).exists():
            raise BrainsieveError(f"there is no database at {url.database}; check BRAINSIEVE_HOME")
    engine = open_engine(settings, migrate=False)
    revision = get_current_revision(engine)
    engine.dispose()
    if revision is None:
        raise BrainsieveError("the database is empty; check BRAINSIEVE_HOME and BRAINSIEVE_DATABASE_URL")


def _require_same_site(service: Service, earlier_path: Path) -> None:
    with service.engine.connect() as connection, suppress(InvalidBackup):  # an invalid backup may be replaced
        if not generations.is_same_site(connection, earlier_path):
            raise BrainsieveError(
                f"{earlier_path} is a backup of another site; check BRAINSIEVE_HOME and"
                " BRAINSIEVE_DATABASE_URL, or back up to another path"
            )
