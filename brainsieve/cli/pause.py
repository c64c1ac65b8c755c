"""`brainsieve pause`."""

import click

from brainsieve.cli import tool_runs
from brainsieve.cli.control import record_action
from brainsieve.cli.options import ID_TYPE
from brainsieve.db.record import batches
from brainsieve.service.context import Service


@click.command()
@click.argument("batch_id", metavar="BATCH", type=ID_TYPE)
def pause(batch_id: int) -> None:
    """Start no more studies of a batch or a tool run. Those under way finish."""
    service = Service()
    if run := tool_runs.find_run(service, batch_id):
        tool_runs.pause_run(service, run)
        return
    with service.engine.begin() as connection:
        is_paused = batches.pause_batch(connection, batch_id)
    if is_paused:
        record_action(service, "paused", batch_id)
    click.echo(f"Batch {batch_id} {'is paused' if is_paused else 'has already ended'}.")
