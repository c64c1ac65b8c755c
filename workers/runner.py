"""Runs one job: claims it, calls the handler for its kind, and records errors. Both pools use this."""

import logging
import time

from brainsieve.db import tables
from brainsieve.db.engine import is_transient
from brainsieve.db.queue import dispatch, jobs
from brainsieve.db.queue.jobs import ClaimLost
from brainsieve.db.queue.stages import QUEUE_STAGES, JobStage
from brainsieve.db.queue.workers import Worker
from brainsieve.db.record import file_index
from brainsieve.db.record.analyses import Outcome
from brainsieve.errors import BrainsieveError, Inaccessible, InputError, ReasonCode, Skipped
from brainsieve.ingest.directories import describe_error
from brainsieve.schema.records import Status
from brainsieve.service.artifacts import generate_directory_name
from brainsieve.service.context import Service
from brainsieve.service.errors import Postponed, Unavailable
from brainsieve.service.tools.config import get_job_time_limit
from brainsieve.workers.context import Attempt, WorkerContext
from brainsieve.workers.handlers import record_outcome, run_handler
from brainsieve.workers.resources import OUT_OF_MEMORY, describe_timeout

log = logging.getLogger(__name__)

_MAX_EMPTY_ROUNDS = 4  # a round that dispatches nothing may still cancel or adopt jobs, or close a batch


class Runner:
    """Runs jobs in this process. `worker_name` is recorded in its claims."""

    def __init__(self, service: Service, worker_name: str) -> None:
        self._context = WorkerContext(service)
        self._settings = service.settings
        self._worker_name = worker_name

    @property
    def last_batch_id(self) -> int | None:
        batch = self._context.last_batch
        return None if batch is None else batch.id

    def run(self, job_id: int, stage: str, *, runs_later_stages: bool = False) -> bool:
        """Run `stage` of a job, and its later stages too if `runs_later_stages`.

        Returns True if the job now awaits its next stage. Does nothing if the job cannot be claimed.
        """
        start_time, settings = time.monotonic(), self._settings
        directory = generate_directory_name("studies") if stage == JobStage.SEGMENT else None
        claim = self._context.run_transaction(
            jobs.claim_job, job_id, JobStage(stage), self._worker_name, settings.lease_seconds, directory
        )
        if claim is None:
            return False
        attempt = Attempt(
            claim, start_time + get_job_time_limit(settings, claim.tool), runs_later_stages=runs_later_stages
        )
        try:
            has_next_stage = self._call_handler(attempt)
        except ClaimLost:
            log.warning("dropped work that is no longer ours", extra=claim.log_fields)
            self._context.run_transaction(jobs.discard_artifacts, claim)
            return False
        seconds = round(time.monotonic() - start_time, 3)
        log.info("ran a stage", extra=claim.log_fields | {"seconds": seconds})
        return has_next_stage

    def _call_handler(self, attempt: Attempt) -> bool:
        try:
            return run_handler(self._context, attempt)
        except ClaimLost:
            raise
        except Exception as error:
            self._record_error(attempt, error)
            return False

    def _record_error(self, attempt: Attempt, error: Exception) -> None:
        """Record `error` as the study's outcome, as a postponement, or as one failed attempt."""
        claim, settings, run_transaction = attempt.claim, self._settings, self._context.run_transaction
        if attempt.is_overdue:
            reason = describe_timeout(get_job_time_limit(settings, claim.tool))
            run_transaction(jobs.fail_attempt, claim, reason, settings.max_attempts)
        elif isinstance(error, Postponed):
            run_transaction(jobs.postpone_job, claim, error.seconds, error.reason)
        elif isinstance(error, file_index.IndexReplacedError) or is_transient(error):
            run_transaction(jobs.postpone_job, claim, 1)
        elif isinstance(error, Unavailable):
            log.warning(str(error), extra=claim.log_fields)
            delay_seconds = settings.lease_seconds / 3
            run_transaction(jobs.postpone_job, claim, delay_seconds, str(error), settings.patience_seconds)
        elif isinstance(error, BrainsieveError) and not isinstance(error, OSError):
            outcome = Outcome(
                Status.SKIPPED if isinstance(error, Skipped) else Status.FAILED,
                str(error),
                has_missing_files=isinstance(error, Inaccessible),
                reason_code=error.code if isinstance(error, InputError) else ReasonCode.PROCESSING_ERROR,
            )
            run_transaction(record_outcome, claim, outcome)
        else:
            log.warning("an attempt failed", exc_info=error, extra=claim.log_fields)
            reason = _describe_error(error, claim.stage)
            run_transaction(jobs.fail_attempt, claim, reason, settings.max_attempts)


def run_batchless_jobs(service: Service) -> None:
    """Run the follow-up jobs in this process, for a command that finds no worker.

    A job that is delayed, as while the artifact store is unavailable, stays queued.
    """
    runner = Runner(service, Worker(1).name)
    job_filter = dispatch.build_batchless_filter(None) & (tables.jobs.c.stage == JobStage.FOLLOW)
    with service.engine.begin() as connection:  # those that an interrupted scan had dispatched
        messages = dispatch.collect_unclaimed_messages(connection, job_filter, QUEUE_STAGES, 0)
    while True:
        for message in messages:
            runner.run(message.job_id, message.stage, runs_later_stages=True)
        with service.engine.begin() as connection:
            dispatch.requeue_delayed_jobs(connection)
            if not (messages := dispatch.fill_batchless_window(connection, job_filter, 1)):
                return


def run_inline(service: Service) -> None:
    """Run all queued jobs in this process, with no isolation from crashes or hangs. For profiling."""
    from brainsieve.workers.scheduler import Scheduler

    runner, scheduler = Runner(service, "inline"), Scheduler(service)
    empty_rounds = 0
    while empty_rounds < _MAX_EMPTY_ROUNDS:
        messages = scheduler.schedule(processes=1)
        empty_rounds = 0 if messages else empty_rounds + 1
        for message in messages:
            runner.run(message.job_id, message.stage, runs_later_stages=True)
    scheduler.clean_up()


def _describe_error(error: Exception, stage: JobStage) -> str:
    """Return the reason to store. It omits an unexpected error's message, which may quote file content."""
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    if isinstance(error, OSError):
        return (
            str(error)
            if isinstance(error, ConnectionError) and error.errno is None
            else describe_error(error)
        )
    return f"the {stage} stage raised {type(error).__name__}"
