"""One Celery task for each `JobStage`. Each calls `Runner.run` in a child process of the pool."""

import os
import queue
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import billiard
from billiard.pool import ApplyResult
from celery import Task, shared_task, signals
from celery.concurrency import asynpool, prefork
from celery.worker import state
from celery.worker.request import Request

from brainsieve.db.queue.stages import JobStage
from brainsieve.service.broker import format_task_name, get_task_time_limits
from brainsieve.service.context import Service
from brainsieve.service.tools.config import get_job_time_limit
from brainsieve.settings import load_settings
from brainsieve.workers import logs
from brainsieve.workers.preload import preload_libraries
from brainsieve.workers.resources import apply_process_limits, describe_exit_code, describe_timeout
from brainsieve.workers.runner import Runner

WORKER_NAME_VARIABLE = "_BRAINSIEVE_WORKER"  # passes the worker's name to its child processes

# In the main process: `(job id, reason)` for each child process that died while running a job.
child_failures: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()


class MonitoredRequest(Request):
    """Reports a child that is killed at the hard time limit. By default, Celery drops its task."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if tool := self._get_tool():  # only this worker's declaration has the tool's time limit
            self.time_limits = get_task_time_limits(get_job_time_limit(load_settings(), tool))

    def _get_tool(self) -> str | None:
        return next(iter(self.args[1:]), None)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            child_failures.put(
                (self.args[0], describe_timeout(get_job_time_limit(load_settings(), self._get_tool())))
            )
        super().on_timeout(soft, timeout)


class MonitoredPool(prefork.TaskPool):
    """Reports a child that dies, with its exit code, which `WorkerLostError` has only as text."""

    class Pool(asynpool.AsynPool):
        def mark_as_worker_lost(self, job: ApplyResult, exitcode: int | None) -> None:
            if request := state.requests.get(job.correlation_id):
                child_failures.put((request.args[0], describe_exit_code(exitcode)))
            super().mark_as_worker_lost(job, exitcode)


@signals.setup_logging.connect
def _configure_logging(**_: Any) -> None:
    logs.configure_logging()
    billiard.get_logger().propagate = True  # otherwise it writes plain text


@signals.worker_process_init.connect
def _initialize_child(**_: Any) -> None:
    apply_process_limits(load_settings())
    preload_libraries()


@cache
def _get_service() -> Service:
    return Service(is_worker=True)


@cache
def _get_runner() -> Runner:
    return Runner(_get_service(), os.environ[WORKER_NAME_VARIABLE])


@contextmanager
def _ignore_sigterm() -> Iterator[None]:
    """Let the stage finish when SIGTERM is sent to the whole process group, as systemd does."""
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _define_task(stage: JobStage) -> Any:
    @shared_task(name=format_task_name(stage), bind=True, Request=MonitoredRequest)
    def run_stage(task: Task, job_id: int, _tool: str | None = None) -> None:
        with _ignore_sigterm():
            if not _get_runner().run(job_id, stage):
                task.request.chain = None
        if stage is JobStage.DISCOVER and (batch_id := _get_runner().last_batch_id) is not None:
            _get_service().dispatch(batch_id)

    return run_stage


TASKS = {stage: _define_task(stage) for stage in JobStage}
