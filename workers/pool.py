"""The process pool of local scans.

Unlike the standard library's pools, it reports which job a dead child was running, and it can kill one hung
child without affecting the others.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from brainsieve.db.queue.dispatch import Message
from brainsieve.db.queue.workers import Worker
from brainsieve.imaging.threads import count_usable_cores
from brainsieve.service.child_processes import exit_with_parent
from brainsieve.service.context import Service
from brainsieve.service.tools.config import get_job_time_limit
from brainsieve.settings import Settings
from brainsieve.workers import logs
from brainsieve.workers.preload import preload_libraries
from brainsieve.workers.resources import apply_process_limits, describe_exit_code, describe_timeout
from brainsieve.workers.runner import Runner


@dataclass
class _Child:
    process: BaseProcess
    pipe: Connection
    job_id: int = 0
    time_limit_seconds: float = 0
    deadline: float = 0


class Pool:
    """Up to `size` children, started as they are needed and kept, with their models loaded, until `close`.

    `size` defaults to the usable cores. The children claim jobs under `worker_name`.
    """

    def __init__(self, service: Service, size: int | None = None, log_level: int = logging.ERROR) -> None:
        self._service, self.size = service, size or count_usable_cores()
        self.worker_name = Worker(self.size).name
        self._arguments = (service.settings, self.worker_name, log_level)
        self._idle: list[_Child] = []
        self._busy: list[_Child] = []

    @property
    def has_capacity(self) -> bool:
        return len(self._busy) < self.size

    @property
    def job_ids(self) -> list[int]:
        return [child.job_id for child in self._busy]

    def prestart_child(self) -> None:
        """Start a child ahead of its first job, so that its imports overlap with the caller's own work."""
        self._idle.append(self._start_child())

    def start_job(self, message: Message, thread_count: int = 1) -> None:
        self._idle = [child for child in self._idle if child.process.is_alive()]
        child = self._idle.pop() if self._idle else self._start_child()
        child.job_id = message.job_id
        child.time_limit_seconds = get_job_time_limit(self._service.settings, message.tool)
        child.deadline = time.monotonic() + child.time_limit_seconds
        self._busy.append(child)
        child.pipe.send((message, thread_count))

    def collect_finished_jobs(self, timeout_seconds: float) -> list[tuple[int, str | None]]:
        """Wait for jobs to end. Returns `(job id, error)` pairs; `error` is None unless the child died."""
        ready = wait([child.pipe for child in self._busy], timeout_seconds)
        finished = [child for child in self._busy if child.pipe in ready or time.monotonic() > child.deadline]
        return [(child.job_id, self._release_child(child, child.pipe in ready)) for child in finished]

    def close(self) -> None:
        for child in self._idle + self._busy:
            child.process.kill()
        for child in self._idle + self._busy:
            child.process.join()

    def _release_child(self, child: _Child, has_replied: bool) -> str | None:
        self._busy.remove(child)
        if not has_replied:
            child.process.kill()  # not joined: a process blocked on an unreachable network share never exits
            return describe_timeout(child.time_limit_seconds)
        try:
            child.pipe.recv()
        except EOFError, ConnectionError:
            child.process.join()
            return describe_exit_code(child.process.exitcode)
        self._idle.append(child)
        return None

    def _start_child(self) -> _Child:
        # Forking avoids repeating the imports, but is safe only with no other thread and no open database.
        can_fork = sys.platform == "linux" and threading.active_count() == 1
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        self._service.close_connections()
        parent_pipe, child_pipe = context.Pipe()
        process = context.Process(
            target=_run_child, args=(child_pipe, os.getpid(), *self._arguments), daemon=True
        )
        process.start()
        child_pipe.close()
        return _Child(process, parent_pipe)


def _run_child(
    pipe: Connection, parent_pid: int, settings: Settings, worker_name: str, log_level: int
) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the parent handles shutdown
        signal.signal(signal_number, signal.SIG_IGN)
    os.dup2(2, 1)  # a decoder's output must not corrupt that of `scan --json`
    exit_with_parent(parent_pid)
    apply_process_limits(settings)
    preload_libraries()
    logs.configure_logging(log_level)
    runner = Runner(Service(settings, is_worker=True), worker_name)
    while True:
        message, thread_count = pipe.recv()
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        runner.run(message.job_id, message.stage, runs_later_stages=True)
        pipe.send(None)
