"""Waiting for, controlling and printing tool runs. Commands take a run's id wherever they take a batch's."""

import json
import logging
import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict

import click
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from brainsieve.cli.progress import INTERRUPTED_EXIT_CODE, Snapshot, open_progress_display
from brainsieve.cli.summary import escape_control_characters, print_table
from brainsieve.db.admin import audit
from brainsieve.db.queue import tool_runs
from brainsieve.db.queue.tool_runs import TASKS, StoredRun
from brainsieve.db.record import tool_results
from brainsieve.schema.records import Status
from brainsieve.schema.tools import MaskUse, ToolRun, ToolRunStatus
from brainsieve.service.context import Service
from brainsieve.service.tools import config, runs
from brainsieve.workers import logs

_POLL_SECONDS = 0.25
_POLL_COST_FACTOR = 10  # a poll counts the run's tasks, so a large run is polled less often
_MAX_LISTED_STUDIES = 20
_LOG_LINE_COUNT = 10
_MASK_USE_TEXTS = {
    MaskUse.USED: "have the tool's mask as their current one",
    MaskUse.NO_MASK: "keep their mask: the tool left none",
    MaskUse.EMPTY_MASK: "keep their result: the tool's mask has no tumour",
    MaskUse.UNUSABLE_MASK: "keep their mask: the tool's is too large or too fragmented to measure",
    MaskUse.KEPT_REVIEWER_MASK: "keep the mask that a reviewer corrected or restored",
    MaskUse.KEPT_REVIEWER_VERDICT: "keep their result: a reviewer found no tumour",
}


def find_run(service: Service, run_id: int | None) -> StoredRun | None:
    """Return the tool run `run_id`, or None if that is None or a batch's id."""
    with service.engine.connect() as connection:
        return None if run_id is None else tool_runs.find_run(connection, run_id)


def should_run_tool_locally(service: Service, tool: str) -> bool:
    """Whether this command must run the jobs itself: no broker is set, and no worker daemon has `tool`."""
    return service.settings.broker_url is None and not runs.has_tool_worker(service, tool)


def pause_run(service: Service, run: StoredRun) -> None:
    with service.engine.begin() as connection:
        if is_paused := tool_runs.pause_run(connection, run.id):
            audit.record_event(connection, audit.get_local_actor(), "paused", tool_run=run.id)
    click.echo(f"Tool run {run.id} {'is paused' if is_paused else 'has already ended'}.")


def cancel_run(service: Service, run: StoredRun) -> None:
    with service.engine.begin() as connection:
        if is_cancelled := tool_runs.cancel_run(connection, run.id):
            audit.record_event(connection, audit.get_local_actor(), "cancelled", tool_run=run.id)
    click.echo(f"Tool run {run.id} {'is cancelled' if is_cancelled else 'has already ended'}.")


def resume_run(service: Service, run: StoredRun) -> None:
    is_local = _check_runnable(service, run.tool)
    with service.engine.begin() as connection:
        if is_resumed := tool_runs.resume_run(connection, run.id, local=is_local):
            audit.record_event(connection, audit.get_local_actor(), "resumed", tool_run=run.id)
    click.echo(f"Tool run {run.id} {'goes on' if is_resumed else 'has already ended'}.")
    if is_resumed and is_local:
        print_run(service, wait_for_run(service, run.id, is_local=True))


def retry_run(service: Service, run: StoredRun, *, skipped: bool) -> None:
    is_local = _check_runnable(service, run.tool)
    with service.engine.begin() as connection:
        if task_count := tool_runs.retry_run(connection, run.id, local=is_local, skipped=skipped):
            audit.record_event(connection, audit.get_local_actor(), "retried", tool_run=run.id)
    click.echo(f"Studies queued again: {task_count:,}.")
    if task_count and is_local:
        print_run(service, wait_for_run(service, run.id, is_local=True))


def wait_for_run(service: Service, run_id: int, *, is_local: bool, concurrency: int | None = None) -> ToolRun:
    """Wait until the run is done or cancelled, or a local run is paused, and return it.

    SIGINT and SIGTERM print how to resume or cancel, and exit with `INTERRUPTED_EXIT_CODE`.
    """
    logs.configure_logging(logging.ERROR)  # a study's error is stored in its task
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo(f"Tool run {run_id} has started.", err=True)
    try:
        ticks = _iterate_local_ticks(service, run_id, concurrency) if is_local else _iterate_sleeps()
        with open_progress_display(f"Tool run {run_id}") as show_progress, closing(ticks):
            next_poll_time = 0.0
            for _ in ticks:
                if (start_time := time.monotonic()) < next_poll_time:
                    continue
                with suppress(OperationalError):  # like the workers, tolerate a database restart
                    run = runs.fetch_run(service, run_id)
                    if not is_local and run.status in (ToolRunStatus.DONE, ToolRunStatus.CANCELLED):
                        break
                    show_progress(_build_snapshot(run))
                next_poll_time = start_time + _POLL_COST_FACTOR * (time.monotonic() - start_time)
    except KeyboardInterrupt:
        advice = (
            "is paused. The same command resumes it"
            if is_local
            else f"goes on. `brainsieve cancel {run_id}` ends it"
        )
        click.echo(f"\nTool run {run_id} {advice}.", err=True)
        sys.exit(INTERRUPTED_EXIT_CODE)
    if is_local:
        from brainsieve.cli.control import run_unattended_jobs

        run_unattended_jobs(service)  # the follow-ups of studies whose mask has changed
    return runs.fetch_run(service, run_id)


def print_status(service: Service, run_id: int, *, as_json: bool) -> None:
    run = runs.fetch_run(service, run_id)
    if as_json:
        click.echo(json.dumps(asdict(run)))
    else:
        print_run(service, run)


def print_run(service: Service, run: ToolRun) -> None:
    """Print the run's first failed and skipped studies, the log of each distinct failure, and its totals."""
    for status in filter(run.counts.get, (Status.SKIPPED, Status.FAILED)):
        query = select(TASKS).filter_by(run_id=run.id, status=status).order_by(TASKS.c.study_id)
        with service.engine.connect() as connection:
            tasks = connection.execute(query.limit(_MAX_LISTED_STUDIES)).all()
        count = run.counts[status]
        suffix = f" ({len(tasks)} of {count:,}; --json has them all)" if count > len(tasks) else ""
        click.secho(status.capitalize() + suffix, bold=True)
        print_table([["study", "reason"], *([str(task.study_id), task.reason] for task in tasks)])
        for task in {task.reason: task for task in tasks if task.log}.values():
            click.echo(f"  The log of study {task.study_id} ends:")
            for line in task.log.splitlines()[-_LOG_LINE_COUNT:]:
                click.echo(f"    {escape_control_characters(line)}")
        click.echo()
    totals = [f"{count:,} {status}" for status, count in run.counts.items() if count or status == Status.DONE]
    reuse_note = f"; {run.reused:,} reused, as they were up to date" if run.reused else ""
    click.secho(
        f"Tool run {run.id} of {run.tool} is {run.status}: {', '.join(totals)}{reuse_note}.", bold=True
    )
    for mask_use, count in run.mask_uses.items():
        click.echo(f"{count:>8,}  {_MASK_USE_TEXTS[MaskUse(mask_use)]}")
    if run.waiting_for:
        click.echo(f"It is waiting: {run.waiting_for}.")


def print_tasks_as_json(service: Service, run_id: int) -> None:
    """Print each `ToolTask` of the run, with the `mask`, `measurements` and `notes` of its result."""
    query = select(TASKS).filter_by(run_id=run_id).order_by(TASKS.c.study_id)
    with service.engine.connect() as connection:
        for task in map(runs.present_task, connection.execute(query).all()):
            results = (
                tool_results.list_current_results(connection, task.study_id)
                if task.status == Status.DONE
                else {}
            )
            fields: dict[str, object] = asdict(task) | {"mask": None, "measurements": {}, "notes": []}
            if result := results.get(task.tool):
                mask = result.mask_name and service.store.url(result.mask_name)
                fields |= {"mask": mask, "measurements": result.measurements, "notes": result.notes}
            click.echo(json.dumps(fields))


def _check_runnable(service: Service, tool: str) -> bool:
    """Return `should_run_tool_locally`. Raises `BrainsieveError` if it should, but lacks the tool."""
    if is_local := should_run_tool_locally(service, tool):
        config.load_declaration(service.settings, tool).resolve_command(service.settings)
    return is_local


def _build_snapshot(run: ToolRun) -> Snapshot:
    finished_count = run.total - run.counts[Status.QUEUED] - run.counts[Status.RUNNING]
    waiting_reason = "it is paused" if run.status is ToolRunStatus.PAUSED else run.waiting_for
    text = ", ".join(filter(None, (f"{finished_count:,} of {run.total:,} studies", waiting_reason)))
    return Snapshot(text, finished_count, run.total, waiting_reason)


def _iterate_local_ticks(service: Service, run_id: int, concurrency: int | None) -> Generator[None]:
    from brainsieve.workers.local import LocalWorker
    from brainsieve.workers.pool import Pool

    if concurrency is None:
        tool = runs.fetch_run(service, run_id).tool
        concurrency = config.get_default_concurrency(service.settings, tool)
    return LocalWorker(service, Pool(service, concurrency), run_id, is_tool_run=True).iterate_ticks()


def _iterate_sleeps() -> Generator[None]:
    while True:
        yield
        time.sleep(_POLL_SECONDS)
