"""Dumping all rows as of one moment, and loading them into either database at any revision."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal, TypedDict

from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    DateTime,
    Engine,
    LargeBinary,
    Table,
    Text,
    cast,
    column,
    delete,
    insert,
    inspect,
    literal,
    select,
    table,
    text,
    update,
)

from brainsieve.db import tables
from brainsieve.db.admin import ids
from brainsieve.db.columns import UtcDateTime
from brainsieve.db.engine import migrate_to
from brainsieve.db.queue import cohort_exports
from brainsieve.db.queue.stages import ANALYSIS_STAGES, STOPPED_STATES, JobStage
from brainsieve.db.rows import JsonObject
from brainsieve.db.tables import jobs
from brainsieve.errors import BrainsieveError
from brainsieve.schema.jobs import JobState

type Encoding = Literal["moment", "bytes"]
type Converters = Mapping[Encoding, Callable[[Any], Any]]


class Page(TypedDict):
    """Some rows of a table as JSON. `columns` has the encoding of each column that needs one."""

    table: str
    columns: dict[str, Encoding | None]
    rows: list[list[Any]]


_ROWS_PER_PAGE = 2000
_VERSION_TABLE = "alembic_version"
_PROCESS_TABLES = ("workers", "holds", "pacs_connections")  # state of live processes, which is not dumped
_STARTUP_TABLES = ("site_settings", "site_secrets")  # filled by commands that store no result
_ENCODINGS: dict[type, Encoding] = {UtcDateTime: "moment", LargeBinary: "bytes"}
_ENCODERS: Converters = {"moment": datetime.isoformat, "bytes": lambda raw: base64.b64encode(raw).decode()}
_DECODERS: Converters = {"moment": datetime.fromisoformat, "bytes": base64.b64decode}


@contextmanager
def open_snapshot(engine: Engine) -> Iterator[Connection]:
    """Yield a connection that sees nothing committed after its first statement. It blocks no writer."""
    with engine.connect() as connection:
        is_sqlite = engine.name == "sqlite"
        connection.exec_driver_sql(
            "BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        )
        yield connection


def dump_pages(connection: Connection) -> Iterator[Page]:
    """Yield each table after those that it references. JSON stays the text that it is stored as."""
    for source in tables.metadata.sorted_tables:
        if source.name not in _PROCESS_TABLES:
            yield from dump_table(connection, source)


def dump_table(connection: Connection, source: Table, *conditions: ColumnElement[bool]) -> Iterator[Page]:
    encodings = {field.name: _ENCODINGS.get(type(field.type)) for field in source.c}
    query = select(*(cast(field, Text) if isinstance(field.type, JSON) else field for field in source.c))
    for rows in connection.execute(
        query.where(*conditions).execution_options(yield_per=_ROWS_PER_PAGE)
    ).partitions():
        encoded_rows = [_convert_row(encodings, row, _ENCODERS) for row in rows]
        yield Page(table=source.name, columns=encodings, rows=encoded_rows)


def decode_page(page: Page) -> list[JsonObject]:
    encodings = page["columns"]
    return [
        dict(zip(encodings, _convert_row(encodings, row, _DECODERS), strict=True)) for row in page["rows"]
    ]


def has_audit_event(connection: Connection, event_id: int, time: datetime) -> bool:
    return connection.scalar(select(tables.audit.c.at).filter_by(id=event_id)) == time


def get_first_audit_time(connection: Connection) -> datetime | None:
    return connection.scalar(select(tables.audit.c.at).order_by(tables.audit.c.id).limit(1))


def require_unused(connection: Connection) -> None:
    """Raise unless the database has no tables, or has ours and nothing has been recorded in them."""
    names = inspect(connection).get_table_names()
    if names and _VERSION_TABLE not in names:
        raise BrainsieveError("the database has other tables; restore into an empty one")
    for name in set(names) - {_VERSION_TABLE, *_PROCESS_TABLES, *_STARTUP_TABLES}:
        if connection.scalar(select(literal(1)).select_from(table(name)).limit(1)):
            raise BrainsieveError("the database is in use; restore into an empty home and an empty database")


def create_empty_tables(connection: Connection, revision: str) -> None:
    """Give an unused database the tables of `revision`, whichever revision it is at."""
    has_schema = inspect(connection).has_table(_VERSION_TABLE)
    if has_schema and connection.scalar(text(f"SELECT version_num FROM {_VERSION_TABLE}")) > revision:
        _drop_schema(connection)
    migrate_to(connection, revision)
    require_unused(connection)
    for name in _STARTUP_TABLES:
        connection.execute(delete(table(name)))


def load_page(connection: Connection, page: Page) -> None:
    columns = (
        column(name, DateTime(timezone=True) if encoding == "moment" else None)
        for name, encoding in page["columns"].items()
    )
    connection.execute(insert(table(page["table"], *columns)), decode_page(page))


def finish_loading(connection: Connection, last_ids: Mapping[str, int]) -> None:
    """Migrate the loaded rows, continue the id counters, and restart unfinished jobs."""
    ids.advance_ids(connection, last_ids)  # for the rows that migrations insert
    migrate_to(connection, "head")
    ids.advance_ids(connection, last_ids)  # for the tables that migrations create
    cohort_exports.expire_exports(connection, only_overdue=False)  # a backup omits their files
    unfinished_jobs = update(jobs).where(jobs.c.state.not_in(STOPPED_STATES))
    connection.execute(unfinished_jobs.values(state=JobState.WAITING, worker=None, due=None))
    is_started = jobs.c.stage.in_(ANALYSIS_STAGES) & jobs.c.folder.is_not(None)
    connection.execute(update(jobs).where(is_started).values(stage=JobStage.SEGMENT, folder=None, payload={}))


def _drop_schema(connection: Connection) -> None:
    migrate_to(connection, "head")  # at which `tables.metadata` names every table
    require_unused(connection)
    connection.execute(text("DROP VIEW study_results"))
    tables.metadata.drop_all(connection)
    connection.execute(text(f"DROP TABLE {_VERSION_TABLE}"))


def _convert_row(
    encodings: Mapping[str, Encoding | None], row: Iterable[Any], converters: Converters
) -> list[Any]:
    return [
        converters[encoding](cell) if encoding and cell is not None else cell
        for encoding, cell in zip(encodings.values(), row, strict=True)
    ]
