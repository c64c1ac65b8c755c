"""Heartbeats, dispatch and cleanup. Every worker runs these, so the cluster needs no coordinator."""

import logging
import time
from collections.abc import Sequence

from sqlalchemy import ColumnElement, select

from brainsieve.db import tables
from brainsieve.db.columns import clock
from brainsieve.db.engine import check_not_newer
from brainsieve.db.queue import cohort_exports, dispatch, jobs, pending_deletions, tool_runs, workers
from brainsieve.db.queue.dispatch import Message
from brainsieve.db.queue.jobs import ClaimLost
from brainsieve.db.queue.stages import QUEUE_STAGES
from brainsieve.db.queue.workers import Worker
from brainsieve.db.record import batches, deleted_paths, purging
from brainsieve.db.record.deletion import expire_uploads
from brainsieve.service.background import log_and_continue
from brainsieve.service.context import Service
from brainsieve.service.deletion import erase_files
from brainsieve.service.tools.config import list_installed_tools

log = logging.getLogger(__name__)

WORKER_LOST = "its worker died or lost the database"
_MAX_DELETIONS_PER_QUERY = 200
_DELETION_RETRY_SECONDS = 60


class Scheduler:
    """Manages the batch or the tool run `batch_id`, and the jobs without a batch that it waits for.

    If `batch_id` is None, it manages all jobs except those of batches and runs that are local to a command.
    """

    def __init__(self, service: Service, batch_id: int | None = None) -> None:
        self._service, self._settings = service, service.settings
        self._batch_filter = dispatch.build_batch_filter(batch_id)
        self._batchless_filter = dispatch.build_batchless_filter(batch_id)
        self._run_filter = tool_runs.build_run_filter(batch_id)
        self._last_heartbeat_time = self._stable_since = time.monotonic() - self._settings.lease_seconds

    def send_heartbeat(self, worker: Worker, job_ids: Sequence[int]) -> None:
        """Renew the leases of `worker` and of its `job_ids`, then reclaim jobs whose leases have expired.

        Raises `NewerDatabase` if a later release has migrated the database.
        """
        lease_seconds = self._settings.lease_seconds
        check_not_newer(self._service.engine)
        with self._service.engine.begin() as connection:
            workers.register_worker(connection, worker, lease_seconds)
            jobs.renew_leases(connection, worker.name, job_ids, lease_seconds)
        if self._has_stable_connection():
            self.reclaim_jobs(WORKER_LOST, tables.jobs.c.due < clock())

    def _has_stable_connection(self) -> bool:
        """Record a heartbeat. Returns False for a third of a lease after a gap of over half a lease.

        Such a gap suggests a database outage, during which other workers could not renew their leases either.
        """
        current_time, lease_seconds = time.monotonic(), self._settings.lease_seconds
        if current_time - self._last_heartbeat_time > lease_seconds / 2:
            self._stable_since = current_time
        self._last_heartbeat_time = current_time
        return current_time - self._stable_since >= lease_seconds / 3

    def reclaim_jobs(self, error: str, *conditions: ColumnElement[bool]) -> None:
        """Count a failed attempt against each running job that meets `conditions`."""
        with self._service.engine.connect() as connection:
            claims = jobs.list_active_claims(connection, *conditions)
        for claim in claims:
            try:
                with self._service.engine.begin() as connection:
                    jobs.fail_attempt(connection, claim, error, self._settings.max_attempts)
            except ClaimLost:
                continue  # its worker or another scheduler has already released the claim
            log.warning(error, extra=claim.log_fields)

    def report_child_failure(self, worker: Worker, job_id: int, error: str) -> None:
        """Count the attempt of a child process that crashed or was killed, without waiting for its lease."""
        self.reclaim_jobs(error, tables.jobs.c.id == job_id, tables.jobs.c.worker == worker.name)

    def schedule(self, processes: int | None = None) -> list[Message]:
        """Continue cancellations, close idle batches, and return the next messages to send.

        `processes` sizes the windows, for a caller that runs the jobs itself. The default is the cluster's.
        """
        engine = self._service.engine
        with engine.begin() as connection:
            dispatch.requeue_delayed_jobs(connection)
            cancelled_ids = dispatch.list_cancelled_batches(connection, self._batch_filter)
            idle_ids = dispatch.list_idle_batches(connection, self._batch_filter)
            runnable_ids = list(dispatch.list_batches_with_work(connection, self._batch_filter))
        for batch_id in cancelled_ids:
            with engine.begin() as connection:
                batches.cancel_next_jobs(connection, batch_id)
        for batch_id in idle_ids:
            with engine.begin() as connection:
                if dispatch.close_batch(connection, batch_id):
                    deleted_paths.redact_finished_batch(connection, batch_id)
                else:
                    # Dispatch the jobs that it has just adopted, before another scan adopts them in turn.
                    runnable_ids.append(batch_id)
        tool_messages = self._dispatch_tool_jobs(processes)
        processes = processes or self._service.count_worker_processes()
        messages = self._service.dispatch_next_jobs(runnable_ids, processes) + tool_messages
        with engine.begin() as connection:
            return dispatch.fill_batchless_window(connection, self._batchless_filter, processes) + messages

    def _dispatch_tool_jobs(self, local_process_count: int | None) -> list[Message]:
        """Dispatch jobs only for tools that a process has: the caller's, or else any live worker's."""
        with self._service.engine.connect() as connection:
            if not (runs := tool_runs.list_runs(connection, self._run_filter)):
                return []
            if local_process_count:
                live_workers = [Worker(local_process_count).with_tools(list_installed_tools(self._settings))]
            else:
                live_workers = [
                    worker for worker in workers.list_live_workers(connection) if not worker.local
                ]
        messages = []
        for run in runs:
            process_count = sum(worker.concurrency for worker in live_workers if run.tool in worker.tools)
            with self._service.engine.begin() as connection:
                messages += tool_runs.fill_window(connection, run, process_count)
        return messages

    def collect_unclaimed_messages(self, stages: Sequence[str] = QUEUE_STAGES) -> list[Message]:
        """Return the messages to resend because they may have been lost. Duplicates have no effect."""
        batch_ids = select(tables.batches.c.id).where(self._batch_filter)
        job_filter = tables.jobs.c.batch_id.in_(batch_ids) | self._batchless_filter
        job_filter |= tool_runs.build_job_filter(self._run_filter)
        with self._service.engine.begin() as connection:
            return dispatch.collect_unclaimed_messages(
                connection, job_filter, stages, self._settings.lease_seconds / 3
            )

    def clean_up(self) -> None:
        """Remove old uploads, old exports and unreferenced artifacts, and finish interrupted purges."""
        engine = self._service.engine
        expire_uploads(engine, self._settings.upload_retention_days)
        with engine.begin() as connection:
            cohort_exports.expire_exports(connection)
        with engine.begin() as connection:
            upload_ids = purging.lease_overdue(connection)
        for upload_id in upload_ids:
            with log_and_continue("purge an upload"):
                erase_files(self._service, purging.Erasure(upload_ids=[upload_id]))
        while True:
            with engine.connect() as connection:
                directories = pending_deletions.list_due_directories(connection, _MAX_DELETIONS_PER_QUERY)
            if not directories:
                return
            removed_ids = [id_ for id_, directory in directories.items() if self._remove_directory(directory)]
            with engine.begin() as connection:
                pending_deletions.record_attempts(
                    connection, list(directories), removed_ids, _DELETION_RETRY_SECONDS
                )

    def _remove_directory(self, directory: str) -> bool:
        try:
            self._service.store.remove(directory)
        except Exception as error:  # S3 clients raise errors of their own besides OSError
            log.warning("cannot remove artifacts; trying again later", exc_info=error)
            return False
        return True
