"""A cluster worker: Celery's pool, plus threads that renew leases, schedule jobs and clean up."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from celery.worker import state
from sqlalchemy.exc import OperationalError

from brainsieve.db.engine import NewerDatabaseError
from brainsieve.db.queue import workers
from brainsieve.db.queue.dispatch import STUDY_JOBS_PER_PROCESS
from brainsieve.db.queue.stages import JobStage
from brainsieve.db.queue.workers import Worker
from brainsieve.errors import BrainsieveError
from brainsieve.service import broker
from brainsieve.service.context import Service
from brainsieve.service.delivery import send_deliveries
from brainsieve.service.tools.config import list_installed_tools
from brainsieve.workers import tasks
from brainsieve.workers.scheduler import Scheduler

log = logging.getLogger(__name__)

# Returns the seconds until its next run, or None for its default interval.
type PeriodicTask = Callable[[], float | None]

_SCHEDULE_INTERVAL_SECONDS = 0.5
_RESEND_INTERVAL_SECONDS = 1
_CLEANUP_INTERVAL_SECONDS = 2


def run_worker(service: Service, concurrency: int, stages: Sequence[str]) -> int:
    """Run jobs of `stages` until SIGTERM, finish the running stages, and return the exit status."""

    def list_tools() -> list[str]:
        return list_installed_tools(service.settings) if JobStage.TOOL in stages else []

    worker = Worker(concurrency, [stage for stage in stages if stage != JobStage.TOOL]).with_tools(
        list_tools()
    )
    if not worker.stages:
        raise BrainsieveError("this machine has no tool to run; see `brainsieve doctor --only tools`")
    os.environ[tasks.WORKER_NAME_VARIABLE] = worker.name
    app, scheduler, client = service.celery, Scheduler(service), broker.create_redis_client(service.settings)

    schema_errors: list[NewerDatabaseError] = []

    def send_heartbeat() -> None:
        # Past the hard limit a request is dead, even if Celery missed its end.
        current_time = time.time()
        active_requests = [
            request
            for request in list(state.active_requests)
            if request.time_start
            and current_time - request.time_start < (request.time_limits[0] or app.conf.task_time_limit)
        ]
        try:
            scheduler.send_heartbeat(worker, [request.args[0] for request in active_requests])
        except NewerDatabaseError as error:
            if not schema_errors:
                os.kill(os.getpid(), signal.SIGTERM)
            schema_errors.append(error)

    def update_tool_queues() -> None:
        """Consume the queues of the tools that `tools.toml` has gained, and leave those that it has lost."""
        nonlocal worker
        updated, consumer = worker.with_tools(list_tools()), pool.consumer
        for name in set(worker.stages) ^ set(updated.stages):
            change_queue = consumer.add_task_queue if name in updated.stages else consumer.cancel_task_queue
            consumer.call_soon(change_queue, broker.format_task_name(name))
        worker = updated

    def schedule_jobs() -> float | None:
        while not tasks.child_failures.empty():
            scheduler.report_child_failure(worker, *tasks.child_failures.get())
        messages = scheduler.schedule()
        broker.publish_messages(app, messages)
        # If under a third of the window was free, poll less often: scheduling is much of the queue's cost.
        is_window_nearly_full = 0 < len(messages) <= concurrency * STUDY_JOBS_PER_PROCESS / 3
        return 2 * _SCHEDULE_INTERVAL_SECONDS if is_window_nearly_full else None

    def resend_messages() -> None:
        client.ping()  # raises while Redis is unreachable, so that the jobs' backoff does not double
        broker.publish_messages(app, scheduler.collect_unclaimed_messages(worker.stages))

    periodic_tasks: list[tuple[PeriodicTask, float]] = [
        (send_heartbeat, service.settings.lease_seconds / 5),
        (update_tool_queues, service.settings.lease_seconds / 5),
        (schedule_jobs, _SCHEDULE_INTERVAL_SECONDS),
        (resend_messages, _RESEND_INTERVAL_SECONDS),
        (scheduler.clean_up, _CLEANUP_INTERVAL_SECONDS),
    ]
    pool = app.Worker(
        hostname=worker.name,
        pool_cls=tasks.MonitoredPool,
        concurrency=concurrency,
        queues=[broker.format_task_name(stage) for stage in worker.stages],
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    with send_deliveries(service.engine), _run_periodically(periodic_tasks):
        log.info(
            "worker started",
            extra={"worker": worker.name, "concurrency": concurrency, "stages": worker.stages},
        )
        pool.start()
    if schema_errors:
        raise schema_errors[0]
    with service.engine.begin() as connection:
        workers.unregister_worker(connection, worker.name)
    log.info("worker stopped", extra={"worker": worker.name})
    return int(pool.exitcode or 0)


@contextmanager
def _run_periodically(periodic_tasks: Sequence[tuple[PeriodicTask, float]]) -> Iterator[None]:
    """Run each `(task, interval in seconds)` on its own thread, so that Redis cannot block the heartbeat."""
    stop = threading.Event()

    def repeat_task(task: PeriodicTask, interval_seconds: float) -> None:
        while not stop.is_set():
            delay_seconds = None
            try:
                delay_seconds = task()
            except (OperationalError, *broker.BROKER_ERRORS) as error:
                log.warning("a server is away; trying again", extra={"error": type(error).__name__})
            except Exception:
                log.exception("a periodic task failed; trying again")
            stop.wait(delay_seconds or interval_seconds)

    threads = [threading.Thread(target=repeat_task, args=task, daemon=True) for task in periodic_tasks]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(timeout=2)
