"""The worker without a broker. An in-memory list replaces Redis, and `Pool` replaces Celery."""

import logging
import time
from collections.abc import Callable, Generator

import psutil
from sqlalchemy import select

from brainsieve.db import tables
from brainsieve.db.engine import NewerDatabaseError, is_transient
from brainsieve.db.queries import progress
from brainsieve.db.queue import dispatch, jobs, tool_runs, workers
from brainsieve.db.queue.workers import Worker
from brainsieve.db.record import batches
from brainsieve.service.context import Service
from brainsieve.service.delivery import send_deliveries
from brainsieve.service.tools.config import list_installed_tools
from brainsieve.workers.pool import Pool
from brainsieve.workers.scheduler import WORKER_LOST, Scheduler

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_RETRY_DELAY_SECONDS = 1
_IDLE_POLL_SECONDS = 0.08  # the polling interval while a child process is idle


class LocalWorker:
    """Runs the batch `batch_id` or, if it is None, all work that is not local to a command.

    With `is_tool_run`, `batch_id` is the id of a tool run.
    """

    def __init__(
        self, service: Service, pool: Pool, batch_id: int | None = None, *, is_tool_run: bool = False
    ) -> None:
        self._is_tool_run = is_tool_run
        self._service, self._pool, self._batch_id = service, pool, batch_id
        self._worker = Worker(pool.size, local=batch_id is not None, name=pool.worker_name)
        self._scheduler = Scheduler(service, batch_id)
        self._queue: list[dispatch.Message] = []
        self._next_heartbeat_time = 0.0

    def iterate_ticks(self, is_draining: Callable[[], bool] = lambda: False) -> Generator[None]:
        """Run jobs until the batch ends or is paused. Yields every `_TICK_SECONDS`; close it to stop."""
        with send_deliveries(self._service.engine):
            self._reclaim_dead_workers_jobs()
            try:
                next_tick = 0.0
                while self._run_iteration_or_recover(accept_jobs=not is_draining()):
                    if time.monotonic() >= next_tick:
                        yield
                        next_tick = time.monotonic() + _TICK_SECONDS
            finally:
                self._pool.close()
                self._shut_down()

    def _run_iteration_or_recover(self, accept_jobs: bool) -> bool:
        """A daemon retries after any error. A scan retries only while a database server is unreachable."""
        try:
            return self._run_iteration(accept_jobs)
        except NewerDatabaseError:
            raise
        except Exception as error:
            # SQLite's transient errors mean a full or broken disk, which a scan must report.
            if self._worker.local and (not is_transient(error) or self._service.engine.name == "sqlite"):
                raise
            if is_transient(error):
                log.warning("cannot use the database; trying again")
            else:
                log.exception("cannot run the local pool; trying again")
            time.sleep(_RETRY_DELAY_SECONDS)
            return accept_jobs

    def _run_iteration(self, accept_jobs: bool) -> bool:
        """Start jobs, and wait briefly for one to end. Returns False when no work remains."""
        if time.monotonic() >= self._next_heartbeat_time:
            self._next_heartbeat_time = time.monotonic() + self._service.settings.lease_seconds / 5
            self._worker = self._worker.with_tools(list_installed_tools(self._service.settings))
            self._scheduler.send_heartbeat(self._worker, self._pool.job_ids)
            unclaimed_messages = self._scheduler.collect_unclaimed_messages(self._worker.stages)
            self._queue += sorted(set(unclaimed_messages) - set(self._queue))
            self._scheduler.clean_up()
        if accept_jobs:
            self._start_jobs()
        if not self._pool.job_ids and (not accept_jobs or self._is_batch_stopped()):
            return False
        for job_id, error in self._pool.collect_finished_jobs(
            _IDLE_POLL_SECONDS if self._pool.has_capacity else _TICK_SECONDS
        ):
            if error is not None:
                self._scheduler.report_child_failure(self._worker, job_id, error)
        return True

    def _start_jobs(self) -> None:
        # A daemon schedules before every job, so that an upload overtakes a bulk scan.
        if self._pool.has_capacity and (
            self._batch_id is None or len(self._queue) < self._worker.concurrency
        ):
            self._queue += self._scheduler.schedule(self._worker.concurrency)
            self._queue.sort(key=lambda message: message.priority)
        # Divide the cores of idle processes among the running jobs, to reduce a single study's latency.
        thread_count = max(1, self._worker.concurrency // max(1, len(self._queue) + len(self._pool.job_ids)))
        while self._queue and self._pool.has_capacity:
            self._pool.start_job(self._queue.pop(0), thread_count)

    def _is_batch_stopped(self) -> bool:
        if self._batch_id is None:
            return False
        with self._service.engine.connect() as connection:
            batch = (tool_runs.get_run if self._is_tool_run else progress.find_batch)(
                connection, self._batch_id
            )
        return batch.finished_at is not None or batch.state == tables.BatchState.PAUSED

    def _reclaim_dead_workers_jobs(self) -> None:
        """Reclaim the jobs of killed scans on this host, without waiting for their leases to expire."""
        with self._service.engine.begin() as connection:
            host_workers = connection.execute(select(tables.workers).filter_by(host=self._worker.host)).all()
            dead_names = [
                other.name for other in host_workers if other.local and not psutil.pid_exists(other.pid)
            ]
            for name in dead_names:
                workers.unregister_worker(connection, name)
        if dead_names:
            self._scheduler.reclaim_jobs(WORKER_LOST, tables.jobs.c.worker.in_(dead_names))

    def _shut_down(self) -> None:
        """Requeue running jobs without counting their attempts, and pause an unfinished batch."""
        with self._service.engine.begin() as connection:
            if self._batch_id is not None:
                (tool_runs.pause_run if self._is_tool_run else batches.pause_batch)(
                    connection, self._batch_id
                )
            for claim in jobs.list_active_claims(connection, tables.jobs.c.worker == self._worker.name):
                jobs.postpone_job(connection, claim, 0)
            workers.unregister_worker(connection, self._worker.name)
        self._scheduler.clean_up()
