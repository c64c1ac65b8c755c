"""The journal: deletions and key revocations, recorded outside the database so that a restore repeats them.

Each entry is one JSON file, in the home and beside the site's recent backups. It holds no patient data. Its
name starts with the site's id, since several sites may share a directory.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from sqlalchemy import Connection, select

from brainsieve.db.admin import site
from brainsieve.db.admin.backup import Page, decode_page, dump_table, get_first_audit_time
from brainsieve.db.rows import JsonObject
from brainsieve.db.tables import keys, tombstone_digests, tombstones
from brainsieve.errors import BrainsieveError
from brainsieve.ingest.records import compute_digest
from brainsieve.private_files import write_private_file
from brainsieve.service.context import Service

log = logging.getLogger(__name__)

DIRECTORY_NAME = "brainsieve.journal"
TABLE_NAMES = (tombstones.name, tombstone_digests.name, keys.name)
_MAX_BACKUP_DIRECTORIES = 8


def register_backup_directory(service: Service, directory: Path) -> None:
    """Write later entries into `directory` too."""
    with service.engine.begin() as connection:
        paths = dict.fromkeys([str(directory.resolve()), *_list_backup_directories(service, connection)])
        site.set_setting(
            connection, _get_setting_name(service), json.dumps(list(paths)[:_MAX_BACKUP_DIRECTORIES])
        )


def record_deletions(service: Service, since: datetime) -> None:
    """Add an entry for each tombstone from `since` on."""
    with service.engine.connect() as connection:
        for id_ in connection.scalars(select(tombstones.c.id).where(tombstones.c.deleted_at >= since)).all():
            pages = [
                *dump_table(connection, tombstones, tombstones.c.id == id_),
                *dump_table(connection, tombstone_digests, tombstone_digests.c.tombstone_id == id_),
            ]
            _write_entry(service, connection, f"study-{id_}", pages)


def record_revocation(service: Service, key_name: str) -> None:
    with service.engine.connect() as connection:
        pages = list(dump_table(connection, keys, keys.c.name == key_name))
        _write_entry(service, connection, f"key-{key_name}", pages)


def read_rows(connection: Connection, directory: Path) -> Iterator[tuple[str, JsonObject]]:
    """Yield each row of this site's journal in `directory`, after the name of its table."""
    for path in directory.glob(f"{DIRECTORY_NAME}/{_get_site_id(connection)}-*.json"):
        try:
            yield from [
                (page["table"], row) for page in json.loads(path.read_bytes()) for row in decode_page(page)
            ]
        except ValueError, LookupError, TypeError:
            raise BrainsieveError(
                f"{path} is damaged; remove it, and repeat its deletion or revocation after the restore"
            ) from None


def _write_entry(service: Service, connection: Connection, name: str, pages: Sequence[Page]) -> None:
    """A directory that is missing, as on another machine of a cluster, is skipped."""
    relative_path = Path(DIRECTORY_NAME, f"{_get_site_id(connection)}-{name}.json")
    for directory in (service.settings.home, *map(Path, _list_backup_directories(service, connection))):
        try:
            if directory.is_dir():
                write_private_file(directory / relative_path, json.dumps(pages).encode())
        except OSError as error:
            log.warning("cannot write the journal (%s); make a new backup instead", error.strerror)


def _list_backup_directories(service: Service, connection: Connection) -> list[str]:
    return list(json.loads(site.get_setting(connection, _get_setting_name(service)) or "[]"))


def _get_setting_name(service: Service) -> str:
    """It depends on the artifact store, so that a restored copy adds nothing to the original's journal."""
    return f"backup_directories:{compute_digest(service.store.root)[:16]}"


def _get_site_id(connection: Connection) -> str:
    first_time = get_first_audit_time(connection)
    return f"{first_time.timestamp():.6f}" if first_time else "0"
