"""Runs a tool's command in a private temporary directory. `supervisor` is the other end of the pipes."""

import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from brainsieve.schema.tools import ToolReasonCode
from brainsieve.service.tools import supervisor
from brainsieve.service.tools.config import Declaration
from brainsieve.service.tools.errors import ToolFailure
from brainsieve.service.tools.supervisor import Ending, Report, Request
from brainsieve.settings import Settings

_DIRECTORY_PREFIX = "brainsieve-tool-"
_PLACEHOLDER_PATTERN = re.compile(r"\{(input|output|masks)\}")
_POLL_INTERVAL_SECONDS = 0.5
_MIN_STALE_SECONDS = 60  # a new directory is locked well within this time


@dataclass
class Workspace:
    """A private directory, in which one command can run. `log` is the end of that command's output."""

    root: Path
    _supervisor: subprocess.Popen[bytes]
    log: str | None = None

    def run_command(
        self, command: Sequence[str], declaration: Declaration, settings: Settings, poll: Callable[[], object]
    ) -> float:
        """Run `command`, and return its seconds. `poll` is called periodically, and may raise to stop it.

        Raises `ToolFailure` if the command fails, and `ConnectionError` if it was stopped from outside.
        """
        request = Request(
            [_PLACEHOLDER_PATTERN.sub(lambda match: str(self.root / match[1]), text) for text in command],
            {"TMPDIR": str(self.root / "tmp")} | declaration.build_environment(),
            str(self.root / "tmp"),
            declaration.time_limit_seconds or settings.time_limit_seconds,
            declaration.get_memory_limit_bytes(settings),
            declaration.disk_limit_mb << 20,
        )
        requests, reports = self._supervisor.stdin, self._supervisor.stdout
        assert requests is not None and reports is not None
        requests.write(json.dumps(request).encode() + b"\n")
        requests.flush()
        while not select.select([reports], [], [], _POLL_INTERVAL_SECONDS)[0]:
            poll()
        line = reports.readline()
        if not line or (report := Report(*json.loads(line))).ending == Ending.INTERRUPTED:
            raise ConnectionError("the tool's supervisor process was stopped")
        self.log = report.log
        _check_report(report, request)
        return report.seconds


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    """Yield a `Workspace`. Its processes and files are removed afterwards, even if this process is killed."""
    _remove_stale_directories()
    with ExitStack() as stack:
        root = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
        stack.callback(supervisor.remove_directory, root)
        lock = stack.enter_context(_lock_directory(root))
        process = subprocess.Popen(
            [sys.executable, "-P", "-S", supervisor.__file__, root],
            env={"PYTHONPATH": str(Path(psutil.__file__).parents[1])}
            | {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that it survives a signal to the worker's process group
            pass_fds=[lock],
        )
        stack.callback(_stop_supervisor, process)
        for name in ("input", "output", "masks", "tmp"):
            (root / name).mkdir()
        yield Workspace(root, process)


def _check_report(report: Report, request: Request) -> None:
    match report.ending, report.exit_code:
        case Ending.EXITED, 0:
            return
        case Ending.TIME_LIMIT, _:
            limit = f"time limit of {request.time_limit_seconds:g} s"
            raise ToolFailure(ToolReasonCode.TIMEOUT, f"the tool timed out: it exceeded its {limit}")
        case Ending.MEMORY_LIMIT, _:
            limit = f"memory limit of {request.memory_limit_bytes >> 20} MB"
            raise ToolFailure(ToolReasonCode.OUT_OF_MEMORY, f"the tool exceeded its {limit}")
        case Ending.DISK_LIMIT, _:
            limit = f"disk limit of {request.disk_limit_bytes >> 20} MB"
            raise ToolFailure(ToolReasonCode.INVALID_OUTPUT, f"the tool's files exceeded its {limit}")
        case _, None:
            raise ToolFailure(ToolReasonCode.CRASHED, "the tool could not be started")
        case _, int(exit_code) if exit_code < 0:
            message = f"the tool was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
            raise ToolFailure(ToolReasonCode.CRASHED, message)
    raise ToolFailure(ToolReasonCode.CRASHED, f"the tool exited with status {report.exit_code}")


def _stop_supervisor(process: subprocess.Popen[bytes]) -> None:
    """Close its input, and wait for it. If it was killed itself, kill what is left of its session."""
    process.communicate()
    if process.returncode:
        for pid in psutil.pids():
            with suppress(OSError):
                if os.getsid(pid) == process.pid:
                    os.kill(pid, signal.SIGKILL)


@contextmanager
def _lock_directory(path: Path) -> Iterator[int]:
    """Yield a descriptor that holds an exclusive lock on `path`. Raises `BlockingIOError` if another does."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


@cache
def _remove_stale_directories() -> None:
    """Once per process, remove this user's directories that a power cut, or a kill of all processes, left."""
    for path in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            status = path.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _MIN_STALE_SECONDS:
                with _lock_directory(path):
                    supervisor.remove_directory(path)
