"""Runs one command under limits, as a program of its own: `python supervisor.py DIRECTORY`.

It reads a request as one JSON line, and writes a report as one. The end of its standard input, which also
follows the worker's death, makes it kill the command's process tree, remove `DIRECTORY` and exit.
It imports nothing from brainsieve, so that it starts quickly.

Memory is measured, and not capped by a resource limit: that would count each process separately, and would
count the address space that CUDA reserves but never uses.
"""

import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

import psutil

_LOG_TAIL_BYTES = 4000
_READ_BYTES = 1 << 16
_CHECK_INTERVAL_SECONDS = 0.2
_KILL_TIMEOUT_SECONDS = 10  # a process that is blocked in a driver or on a network share may never exit
_PR_SET_CHILD_SUBREAPER = 36
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit of `ru_maxrss`


class Ending(StrEnum):
    EXITED = auto()
    NOT_STARTED = auto()
    TIME_LIMIT = auto()
    MEMORY_LIMIT = auto()
    DISK_LIMIT = auto()
    INTERRUPTED = auto()  # by the worker, or by a signal to all of the service's processes


class Request(NamedTuple):
    """A `memory_limit_bytes` of 0 disables that limit."""

    command: list[str]
    environment: dict[str, str]
    working_directory: str
    time_limit_seconds: float
    memory_limit_bytes: int
    disk_limit_bytes: int


class Report(NamedTuple):
    """`ending` is an `Ending`. A negative `exit_code` is a signal number. `log` ends the command's output."""

    ending: str
    exit_code: int | None
    log: str
    seconds: float


def remove_directory(root: Path) -> None:
    """Remove `root` recursively, including subdirectories without write permission. Follows no link."""
    with suppress(OSError):
        root.chmod(0o700)
    for directory, directory_names, _ in root.walk():
        for name in directory_names:
            with suppress(OSError):
                (directory / name).chmod(0o700)
    shutil.rmtree(root, ignore_errors=True)


def run_command(request: Request, root: Path, signal_pipe: int) -> Report:
    """Run the command until it exits or must be stopped, and then kill all of its descendants."""
    start_time = time.monotonic()
    try:
        process = subprocess.Popen(
            request.command,
            env=request.environment,
            cwd=request.working_directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except OSError as error:
        return Report(Ending.NOT_STARTED, None, str(error.strerror), 0)
    assert process.stdout is not None
    log, log_pipe, ending = b"", process.stdout.fileno(), None
    watched, next_check_time = (
        [sys.stdin.fileno(), signal_pipe, log_pipe],
        start_time + _CHECK_INTERVAL_SECONDS,
    )
    try:
        while ending is None:
            ready = select.select(watched, [], [], max(0, next_check_time - time.monotonic()))[0]
            if log_pipe in ready:
                log = (log + (chunk := os.read(log_pipe, _READ_BYTES)))[-_LOG_TAIL_BYTES:]
                watched = watched if chunk else watched[:2]
            signal_numbers = os.read(signal_pipe, _READ_BYTES) if signal_pipe in ready else b""
            if sys.stdin.fileno() in ready or signal.SIGTERM in signal_numbers:
                ending = Ending.INTERRUPTED
            elif process.poll() is not None:
                ending = Ending.EXITED
            elif time.monotonic() >= next_check_time:
                ending = _find_exceeded_limit(request, root, time.monotonic() - start_time)
                next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS
    finally:
        seconds = time.monotonic() - start_time
        _kill_descendants(process.pid)
    if select.select([log_pipe], [], [], 0)[0]:
        log = (log + os.read(log_pipe, 16 * _READ_BYTES))[-_LOG_TAIL_BYTES:]
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _MAXRSS_BYTES
    if ending is Ending.EXITED and 0 < request.memory_limit_bytes < peak_bytes:  # between two checks
        ending = Ending.MEMORY_LIMIT
    return Report(ending, process.returncode, log.decode(errors="replace"), seconds)


def _find_exceeded_limit(request: Request, root: Path, elapsed_seconds: float) -> Ending | None:
    if elapsed_seconds > request.time_limit_seconds:
        return Ending.TIME_LIMIT
    if limit_bytes := request.memory_limit_bytes:
        processes = psutil.Process().children(recursive=True)
        # RSS is quick to read, but counts a page that forked processes share once for each of them.
        if all(_measure_memory(processes, is_exact=is_exact) > limit_bytes for is_exact in (False, True)):
            return Ending.MEMORY_LIMIT
    disk_bytes = 0
    for directory, _, file_names in root.walk():
        for name in file_names:
            with suppress(OSError):
                disk_bytes += (directory / name).lstat().st_blocks * 512
    return Ending.DISK_LIMIT if disk_bytes > request.disk_limit_bytes else None


def _measure_memory(processes: list[psutil.Process], *, is_exact: bool) -> int:
    """Return the resident bytes of `processes`. With `is_exact`, a shared page counts once on Linux."""
    total_bytes = 0
    for process in processes:
        with suppress(psutil.Error):
            uses_pss = is_exact and sys.platform == "linux"
            total_bytes += process.memory_full_info().pss if uses_pss else process.memory_info().rss
    return total_bytes


def _kill_descendants(process_group: int) -> None:
    """Kill and reap all descendants. As a subreaper, this process also has those that have daemonised."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process_group, signal.SIGKILL)
    with suppress(ChildProcessError):  # none is left
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                time.sleep(0.005)


def _configure_process() -> int:
    """Undo what the worker's process passes on, and return a pipe that gets the numbers of signals."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (hard_limit, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold patient data
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)  # unlike SIG_IGN, the command does not inherit this
    return read_end


def main() -> None:
    root = Path(sys.argv[1])
    try:
        signal_pipe = _configure_process()
        if line := sys.stdin.readline():
            report = run_command(Request(*json.loads(line)), root, signal_pipe)
            with suppress(BrokenPipeError):
                os.write(sys.stdout.fileno(), json.dumps(report).encode() + b"\n")
            sys.stdin.read()  # until the worker has read the command's output files
    finally:
        remove_directory(root)


if __name__ == "__main__":
    main()
