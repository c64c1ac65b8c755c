"""`brainsieve cancel`."""

import click

from brainsieve.cli import tool_runs
from brainsieve.cli.control import batch_or_study_options, record_action, run_unattended_jobs
from brainsieve.db.queries import views
from brainsieve.db.queue import dispatch
from brainsieve.db.record import batches
from brainsieve.service.context import Service
from brainsieve.workers.scheduler import Scheduler


@click.command()
@batch_or_study_options
def cancel(batch_id: int | None, study_id: int | None) -> None:
    """Cancel the rest of a batch or tool run, or one study. Results so far stay, and `retry` undoes it."""
    service = Service()
    if study_id is None and (run := tool_runs.find_run(service, batch_id)):
        tool_runs.cancel_run(service, run)
        return
    if study_id is not None and batch_id is None:
        with service.engine.begin() as connection:
            subject = f"Study {study_id}"
            is_cancelled = batches.cancel_study(connection, views.get_study_view(connection, study_id).row.id)
    elif batch_id is not None and study_id is None:
        subject, is_cancelled = f"Batch {batch_id}", _cancel_batch(service, batch_id)
    else:
        raise click.UsageError("name either a BATCH or a --study")
    if is_cancelled:
        record_action(service, "cancelled", batch_id, study_id)
    run_unattended_jobs(service)
    Scheduler(service).clean_up()
    click.echo(f"{subject} {'is cancelled' if is_cancelled else 'has already ended'}.")


def _cancel_batch(service: Service, batch_id: int) -> bool:
    """Cancel every open study in this process, since no worker may be running.

    Return False if the batch has already ended.
    """
    with service.engine.begin() as connection:
        if not batches.cancel_batch(connection, batch_id):
            return False
    while True:
        with service.engine.begin() as connection:
            if not batches.cancel_next_jobs(connection, batch_id):
                dispatch.close_batch(connection, batch_id)
                return True
