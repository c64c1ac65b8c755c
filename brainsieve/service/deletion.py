"""Deleting a study, and purging its files from the uploads that also hold other studies."""

import tempfile

from brainsieve import ingest
from brainsieve.db.columns import now
from brainsieve.db.engine import DISCOVERY_LOCK, acquire_advisory_lock
from brainsieve.db.queue import pending_deletions
from brainsieve.db.record import deletion, file_index, purging, uploads
from brainsieve.db.record.purging import Erasure
from brainsieve.ingest import Part, identity
from brainsieve.service.artifacts import generate_directory_name
from brainsieve.service.backup import journal
from brainsieve.service.context import Service
from brainsieve.service.errors import translate_store_errors

_DRAFT_TIMEOUT_SECONDS = 3600


def delete_study(service: Service, study_id: int, *, actor: str) -> int | None:
    """Delete a study as `brainsieve.db.record.deletion.delete_study` does, and remove its files now.

    Returns the row id of its patient. If the artifact store fails, this raises after the rows are gone, and
    a worker removes the files.
    """
    unindexed_parts, start_time = _index_unopened_upload(service, study_id), now()
    with service.engine.begin() as connection:
        erasure = deletion.delete_study(connection, study_id, actor=actor, unindexed_parts=unindexed_parts)
    journal.record_deletions(service, since=start_time)
    erase_files(service, erasure)
    return erasure.patient_id


def erase_files(service: Service, erasure: Erasure) -> None:
    """Remove and purge the files of `erasure` now, and truncate SQLite's write-ahead log."""
    for directory in erasure.directories:
        service.store.remove(directory)
    for upload_id in erasure.upload_ids:
        _purge_upload(service, upload_id)
    deletion.truncate_write_ahead_log(service.engine)


def _purge_upload(service: Service, upload_id: int) -> None:
    """Replace an upload's file by a zip of only the files of the studies that are still in the record."""
    from brainsieve.ingest.repacking import repack_archive

    while True:
        with service.engine.begin() as connection:
            acquire_advisory_lock(connection, DISCOVERY_LOCK)
            if (upload := purging.find_unpurged(connection, upload_id)) is None:
                return
            assert upload.folder is not None
            old_name, directory = f"{upload.folder}/{upload.name}", generate_directory_name("uploads")
            parts = file_index.load_upload_parts(connection, old_name)
            pending_deletions.schedule_deletions(
                connection, [directory], after_seconds=_DRAFT_TIMEOUT_SECONDS
            )
        new_name = f"{directory}/{purging.format_purged_name(upload)}"
        with translate_store_errors(), tempfile.TemporaryFile() as repacked:
            members = {member for part in parts.values() for member in identity.list_members(part)}
            repack_archive(service.store.url(old_name), members, repacked)
            repacked.seek(0)
            service.store.write_stream(new_name, repacked)
        with service.engine.begin() as connection:
            is_replaced = purging.replace_file(
                connection, upload, parts, directory, service.store.url(new_name)
            )
        service.store.remove(upload.folder if is_replaced else directory)


def _index_unopened_upload(service: Service, upload_id: int) -> list[Part]:
    """Return the parts in an upload that discovery has not opened; none if `upload_id` is another id."""
    with service.engine.connect() as connection:
        name = uploads.find_unopened_name(connection, upload_id)
    return [] if name is None else ingest.index_files([ingest.get_entry(service.store.url(name))]).parts
