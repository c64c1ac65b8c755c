"""Wait for a batch to finish, run it in this process if it is local, and display its progress."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import click
from sqlalchemy.exc import OperationalError

from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Batch
from brainsieve.service.context import Service
from brainsieve.service.presenters.batches import serialize_batch
from brainsieve.workers import logs

if TYPE_CHECKING:
    from brainsieve.workers.pool import Pool

INTERRUPTED_EXIT_CODE = 130
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 1


class Snapshot(NamedTuple):
    """The progress of a batch or a tool run. `text` describes it, and includes any `waiting_reason`."""

    text: str
    finished_count: int
    total: int
    waiting_reason: str | None


def wait_for_batch(
    service: Service,
    batch_id: int,
    *,
    concurrency: int | None = None,
    pool: Pool | None = None,
    on_progress: Callable[[Batch], None] = lambda _: None,
) -> Batch:
    """Wait until the batch is done or cancelled, or a local batch is paused, and return it.

    A local batch runs on `pool`, by default a new one with `concurrency` processes. `on_progress` is called
    after each poll. SIGINT and SIGTERM print how to resume or cancel, and exit with `INTERRUPTED_EXIT_CODE`.
    """
    is_local = service.settings.broker_url is None
    logs.configure_logging(logging.ERROR)  # a study's error is stored in its `reason`
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with open_progress_display(f"Batch {batch_id}") as show_progress:

            def poll_batch() -> Batch:
                batch = _fetch_batch(service, batch_id)
                waiting_reason = "it is paused" if batch.status == "paused" else batch.waiting_for
                show_progress(
                    Snapshot(describe_progress(batch), _count_finished(batch), batch.total, waiting_reason)
                )
                on_progress(batch)
                return batch

            if not is_local:
                return _poll_until_finished(poll_batch)
            from brainsieve.workers.pool import Pool

            return _run_local_batch(service, batch_id, pool or Pool(service, concurrency), poll_batch)
    except KeyboardInterrupt:
        if is_local:
            click.echo(f"\nBatch {batch_id} is paused. The same command resumes it.", err=True)
        else:
            click.echo(f"\nBatch {batch_id} goes on. `brainsieve cancel {batch_id}` ends it.", err=True)
        sys.exit(INTERRUPTED_EXIT_CODE)


def describe_progress(batch: Batch) -> str:
    """Return text such as `120 of 400 studies, 3.1 a second, 0:01:30 left`."""
    suffix = "+" if batch.discovering else ""
    parts = [f"{_count_finished(batch):,} of {batch.total:,}{suffix} studies"]
    if batch.seconds_left is not None:
        parts += [
            f"{batch.rate:.1f} a second",
            f"{timedelta(seconds=round(batch.seconds_left))}{suffix} left",
        ]
    if batch.waiting_for:
        parts.append(batch.waiting_for)
    return ", ".join(parts)


def _count_finished(batch: Batch) -> int:
    return batch.total - batch.counts["queued"] - batch.counts["running"] + batch.held


def _fetch_batch(service: Service, batch_id: int) -> Batch:
    with service.engine.connect() as connection:
        return from_json(Batch, serialize_batch(connection, batch_id))


def _run_local_batch(service: Service, batch_id: int, pool: Pool, poll_batch: Callable[[], Batch]) -> Batch:
    from brainsieve.workers.local import LocalWorker

    with closing(LocalWorker(service, pool, batch_id).iterate_ticks()) as ticks:
        for _ in ticks:
            with suppress(OperationalError):
                poll_batch()
    return _fetch_batch(service, batch_id)


def _poll_until_finished(poll_batch: Callable[[], Batch]) -> Batch:
    """Poll until the batch is done or cancelled.

    To limit database load, the interval is short only at the start and near the estimated end.
    """
    start_time = time.monotonic()
    while True:
        interval_seconds = (time.monotonic() - start_time) / 10
        with suppress(OperationalError):  # like the workers, tolerate a database restart
            batch = poll_batch()
            if batch.status in ("done", "cancelled"):
                return batch
            if batch.seconds_left is not None and not batch.discovering:
                interval_seconds = batch.seconds_left / 4
        time.sleep(min(max(interval_seconds, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))


@contextmanager
def open_progress_display(subject: str) -> Iterator[Callable[[Snapshot], None]]:
    """Yield a callback that shows progress: a bar on a terminal, else a line per new waiting reason."""
    if not sys.stderr.isatty():
        printed_reasons: set[str | None] = {None}

        def print_waiting_reason(snapshot: Snapshot) -> None:
            if (reason := snapshot.waiting_reason) not in printed_reasons:
                printed_reasons.add(reason)
                click.echo(f"{subject} is waiting: {reason}.", err=True)

        yield print_waiting_reason
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    # No refresh thread, which would make forking the pool unsafe.
    columns = BarColumn(), TextColumn("{task.description}")
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": sys.stdout.isatty()}
    with Progress(*columns, console=Console(stderr=True, soft_wrap=True), **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task("looking for studies", total=None)

        def update_bar(snapshot: Snapshot) -> None:
            bar.update(
                task,
                description=snapshot.text,
                completed=snapshot.finished_count,
                total=snapshot.total or None,
                refresh=True,
            )

        yield update_bar
