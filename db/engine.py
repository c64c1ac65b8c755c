"""Connecting to SQLite or PostgreSQL, and migrating the schema.

Write in `with engine.begin()`, read in `with engine.connect()`. On both databases each statement sees what is
committed when it starts, so a value that decides a write is read with `fetch_locked`.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Row,
    Select,
    Table,
    create_engine,
    event,
    func,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from brainsieve.db.migrations.snapshot import load_snapshot
from brainsieve.errors import BrainsieveError
from brainsieve.settings import Settings

MAX_IDS_PER_STATEMENT = 2000
MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
DISCOVERY_LOCK = 0x62730002  # held while studies are added, matched with their files, or deleted
LABELS_LOCK = 0x62730010  # held while a site label is given its position
_MIGRATION_LOCK = 0x62730001
_SQLITE_BUSY_TIMEOUT_SECONDS = 60
_POSTGRESQL_SETTINGS_SQL = (
    "SET {scope} jit = off; SET {scope} idle_in_transaction_session_timeout = {idle_ms}"
)
_MIN_SQLITE_VERSION = (3, 35)  # the first with RETURNING

# A connection to an unreachable host must fail well within a lease, not after TCP's 15 minutes.
_LIBPQ_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "application_name": "brainsieve",
    "client_encoding": "utf8",  # or a database created in the C locale returns bytes
}


class NewerDatabaseError(BrainsieveError):
    """A later release has migrated the database, so this release must not use it."""


def open_engine(settings: Settings, *, migrate: bool = True, is_worker: bool = False) -> Engine:
    """Return an engine for `settings.database_url`, creating or upgrading the schema if `migrate`.

    An engine does not survive a fork: open another in the child. With `is_worker`, PostgreSQL aborts a
    transaction that is idle for `settings.lease_seconds`, so that the locks of a frozen or disconnected
    worker do not block the others.
    """
    url = _parse_url(settings.database_url)
    if url.get_backend_name() == "sqlite":
        _create_sqlite(Path(url.database or ""), settings)
        url = _get_read_only_url(url) or url
        options = {"timeout": _SQLITE_BUSY_TIMEOUT_SECONDS, "isolation_level": "IMMEDIATE"}
        engine = create_engine(url, connect_args=options, hide_parameters=True, max_overflow=-1)
        event.listen(engine, "connect", _prepare_sqlite)
    else:
        url = url.set(drivername="postgresql+psycopg", query=_LIBPQ_DEFAULTS | dict(url.query))
        # Workers repeat a transaction that meets a dead connection, so they save the round trip of a ping.
        engine = create_engine(url, pool_pre_ping=not is_worker, hide_parameters=True)
        idle_ms = round(1000 * settings.lease_seconds) if is_worker else 0
        event.listen(engine, "connect", partial(_prepare_postgresql, idle_ms))
        event.listen(engine, "begin", partial(_prepare_pooled, idle_ms))
    if migrate and get_current_revision(engine) != get_head_revision():
        with begin_migration(engine) as connection:
            _migrate_to_head(connection)
    return engine


def is_read_only(engine: Engine) -> bool:
    return engine.url.query.get("mode") == "ro"


def check_encoding(connection: Connection) -> None:
    """Raise `BrainsieveError` unless the server encoding can store all of Unicode."""
    encoding = (
        connection.scalar(text("SHOW server_encoding")) if connection.dialect.name == "postgresql" else "UTF8"
    )
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise BrainsieveError(
            f"the database is in {encoding}, which cannot hold all text; use one in UTF8."
            " `backup` and `restore` move a site"
        )


def check_not_newer(engine: Engine) -> None:
    """Raise `NewerDatabaseError` if a later release has migrated the database."""
    if (current := get_current_revision(engine)) is not None and current > get_head_revision():
        raise NewerDatabaseError(f"the database is at revision {current}, which needs a newer brainsieve")


@cache
def get_head_revision() -> str:
    """Return the newest migration's revision, without importing Alembic, which would slow every start."""
    return max(path.name.partition("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))


def get_current_revision(engine: Engine) -> str | None:
    """Return the database's revision, or None if it has no schema."""
    with engine.connect() as connection:
        return _read_revision(connection)


def _read_revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))


def fetch_locked(
    connection: Connection, query: Select, values: Mapping[str, Any] | None = None, *, skip: bool = False
) -> Sequence[Row]:
    """Execute `query` and lock its rows until the transaction ends. `skip` adds SKIP LOCKED."""
    _lock_sqlite(connection)
    return connection.execute(query.with_for_update(key_share=True, skip_locked=skip), values).all()


def acquire_advisory_lock(connection: Connection, lock: int) -> None:
    """Acquire the advisory lock with the id `lock`, blocking if necessary, until the transaction ends."""
    _lock_sqlite(connection)
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(lock)))


def is_transient(error: BaseException) -> bool:
    """Whether the database was unreachable, busy or deadlocked, so that a retry may succeed."""
    return isinstance(error, OperationalError) or (
        isinstance(error, DBAPIError) and error.connection_invalidated
    )


def upsert(connection: Connection, table: Table) -> Any:
    """Return the dialect's INSERT, which has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def _parse_url(database_url: str) -> URL:
    try:
        url = make_url(database_url)
    except ArgumentError, ValueError:
        url = None
    if url is None or url.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        raise BrainsieveError("BRAINSIEVE_DATABASE_URL must start with sqlite:/// or postgresql://")
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise BrainsieveError("BRAINSIEVE_DATABASE_URL must name a file, since several processes share it")
    return url


def _get_read_only_url(url: URL) -> URL | None:
    """Return a read-only URL if this user cannot write the database, as on a disk snapshot; else None."""
    path = Path(url.database or "")
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        return None
    # Without `immutable`, SQLite would create the missing -wal file.
    immutable_option = {} if Path(f"{path}-wal").exists() else {"immutable": "1"}
    return url.set(
        database=f"file:{quote(str(path))}", query={"mode": "ro", "uri": "true", **immutable_option}
    )


def _create_sqlite(path: Path, settings: Settings) -> None:
    if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
        raise BrainsieveError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and 3.35 or later is needed;"
            " use another Python, such as uv's or conda's, or set BRAINSIEVE_DATABASE_URL to PostgreSQL"
        )
    if path.is_relative_to(settings.home):
        settings.create_home()
    if not path.exists():  # Closing a descriptor of an open database would drop this process's locks on it.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.executescript(
        "PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON"
    )


def _prepare_postgresql(idle_ms: int, connection: Any, record: Any) -> None:
    """Configure a new connection, and detect a pooler such as PgBouncer by its synthetic process id.

    A pooler preserves neither prepared statements nor session settings.
    """
    record.info["pooled"] = (
        connection.execute("SELECT pg_backend_pid()").fetchone()[0] != connection.info.backend_pid
    )
    if record.info["pooled"]:
        connection.prepare_threshold = None
    else:
        connection.execute(_POSTGRESQL_SETTINGS_SQL.format(scope="SESSION", idle_ms=idle_ms))
    connection.commit()


def _prepare_pooled(idle_ms: int, connection: Connection) -> None:
    if connection.info["pooled"]:
        driver: Any = connection.connection.driver_connection
        driver.execute(_POSTGRESQL_SETTINGS_SQL.format(scope="LOCAL", idle_ms=idle_ms))


def _lock_sqlite(connection: Connection) -> None:
    driver = connection.connection.driver_connection
    if isinstance(driver, sqlite3.Connection) and not driver.in_transaction:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def migrate_to(connection: Connection, revision: str) -> None:
    """Upgrade to `revision` under a lock, so that any number of processes may start concurrently."""
    from alembic import command, config

    acquire_advisory_lock(connection, _MIGRATION_LOCK)
    alembic = config.Config(attributes={"connection": connection})
    alembic.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(alembic, revision)


def _migrate_to_head(connection: Connection) -> None:
    acquire_advisory_lock(connection, _MIGRATION_LOCK)
    if connection.dialect.name == "sqlite" and _read_revision(connection) is None:
        load_snapshot(connection)
    if _read_revision(connection) != get_head_revision():
        migrate_to(connection, "head")


@contextmanager
def begin_migration(engine: Engine) -> Iterator[Connection]:
    """Yield the single transaction in which a database is created or upgraded."""
    check_not_newer(engine)
    is_new = get_current_revision(engine) is None
    if engine.dialect.name == "sqlite":
        _enable_write_ahead_log(engine)
    with engine.begin() as connection:
        if is_new:
            check_encoding(connection)
        yield connection


def _enable_write_ahead_log(engine: Engine) -> None:
    from filelock import FileLock

    # SQLite does not wait for a lock to change its journal mode: of two concurrent attempts, one fails.
    with FileLock(f"{engine.url.database}.lock"), engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
