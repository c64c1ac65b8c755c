"""The worker registry. A worker renews its lease every few seconds, and is dead once the lease expires."""

import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Self

from sqlalchemy import Connection, delete, func, insert, select, update

from brainsieve import __version__
from brainsieve.db.columns import clock, now
from brainsieve.db.queue.stages import QUEUE_STAGES, TOOL_QUEUE_PREFIX
from brainsieve.db.rows import JsonObject
from brainsieve.db.tables import jobs, workers
from brainsieve.schema.jobs import JobState

_RETENTION_SECONDS = 3600  # of a row, after its lease has expired


def _generate_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class Worker:
    """A worker process. `local` marks a command that runs only its own batch or tool run.

    `stages` names the queues that it serves, which include one for each of its tools.
    """

    concurrency: int
    stages: Sequence[str] = QUEUE_STAGES
    local: bool = False
    name: str = field(default_factory=_generate_name)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    version: str = __version__
    started_at: datetime = field(default_factory=now)

    @property
    def tools(self) -> list[str]:
        return [
            name.removeprefix(TOOL_QUEUE_PREFIX) for name in self.stages if name.startswith(TOOL_QUEUE_PREFIX)
        ]

    def with_tools(self, tools: Sequence[str]) -> Self:
        stages = [name for name in self.stages if not name.startswith(TOOL_QUEUE_PREFIX)]
        return replace(self, stages=(*stages, *(TOOL_QUEUE_PREFIX + tool for tool in tools)))


@dataclass(frozen=True)
class LiveWorker(Worker):
    """A worker whose lease has not expired. `busy` counts its running jobs."""

    busy: int = 0

    def to_json(self) -> JsonObject:
        return asdict(self) | {"started_at": self.started_at.isoformat()}


def register_worker(connection: Connection, worker: Worker, lease_seconds: float) -> None:
    """Register `worker`, or renew its lease."""
    due = clock() + lease_seconds
    renewal = update(workers).where(workers.c.name == worker.name).values(due=due, stages=worker.stages)
    if not connection.execute(renewal).rowcount:
        connection.execute(delete(workers).where(workers.c.due < clock() - _RETENTION_SECONDS))
        connection.execute(insert(workers).values(due=due, **asdict(worker)))


def unregister_worker(connection: Connection, name: str) -> None:
    connection.execute(delete(workers).where(workers.c.name == name))


def list_live_workers(connection: Connection) -> list[LiveWorker]:
    """Return the live workers, oldest first."""
    busy = select(func.count()).where(jobs.c.state == JobState.RUNNING, jobs.c.worker == workers.c.name)
    columns = (column for column in workers.c if column.name != "due")
    query = select(*columns, busy.scalar_subquery().label("busy")).where(workers.c.due > clock())
    rows = connection.execute(query.order_by(workers.c.started_at))
    return [LiveWorker(**row._mapping) for row in rows]
