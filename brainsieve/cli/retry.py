"""`brainsieve retry`."""

import click

from brainsieve.cli import tool_runs
from brainsieve.cli.control import (
    batch_or_study_options,
    record_action,
    run_or_dispatch_batch,
    should_run_locally,
)
from brainsieve.db.queries import views
from brainsieve.db.record.retries import RETRYABLE_STATUSES, find_retryable_batches, retry_batch, retry_study
from brainsieve.schema.records import Status
from brainsieve.service.context import Service


@click.command()
@batch_or_study_options
@click.option("--skipped", is_flag=True, help="Skipped studies too.")
@click.option("--cause", help="Only studies with this cause, as `status BATCH` words it.")
@click.option(
    "--without-missing",
    "ignore_missing_files",
    is_flag=True,
    help="Judge a study by the files that are left, and clear it on those.",
)
def retry(
    batch_id: int | None, study_id: int | None, skipped: bool, cause: str | None, ignore_missing_files: bool
) -> None:
    """Try again the failed and cancelled studies of a batch; or one study; or, with neither, all that failed.

    BATCH may be a tool run. With no broker and no worker, this command runs them.
    """
    if batch_id is not None and study_id is not None:
        raise click.UsageError("name either a BATCH or a --study")
    service = Service()
    if run := tool_runs.find_run(service, batch_id):
        if cause or ignore_missing_files:
            raise click.UsageError("--cause and --without-missing are for batches, not for tool runs")
        tool_runs.retry_run(service, run, skipped=skipped)
        return
    is_local = should_run_locally(service)
    if study_id is not None:
        with service.engine.begin() as connection:
            reopened_batch_id = retry_study(
                connection,
                views.get_study_view(connection, study_id),
                local=is_local,
                ignore_missing_files=ignore_missing_files,
            )
        retry_counts = {} if reopened_batch_id is None else {reopened_batch_id: 1}
    else:
        statuses = [
            *(RETRYABLE_STATUSES if batch_id else [Status.FAILED]),
            *([Status.SKIPPED] if skipped else []),
        ]
        with service.engine.connect() as connection:
            batch_ids = [batch_id] if batch_id else find_retryable_batches(connection, statuses)
        retry_counts = {
            id_: retry_batch(
                service.engine,
                id_,
                statuses=statuses,
                cause=cause,
                local=is_local,
                ignore_missing_files=ignore_missing_files,
            )
            for id_ in batch_ids
        }
    click.echo(f"Studies queued again: {sum(retry_counts.values()):,}.")
    for id_ in filter(retry_counts.get, retry_counts):
        record_action(service, "retried", id_, study_id)
        run_or_dispatch_batch(service, id_, is_local)
