"""`brainsieve resume`."""

import click

from brainsieve.cli import tool_runs
from brainsieve.cli.control import record_action, run_or_dispatch_batch, should_run_locally
from brainsieve.cli.options import ID_TYPE
from brainsieve.db.record import batches
from brainsieve.service.context import Service


@click.command()
@click.argument("batch_id", metavar="BATCH", type=ID_TYPE)
def resume(batch_id: int) -> None:
    """Go on with a paused batch or tool run. With no broker and no worker, this command runs it."""
    service = Service()
    if run := tool_runs.find_run(service, batch_id):
        tool_runs.resume_run(service, run)
        return
    is_local = should_run_locally(service)
    with service.engine.begin() as connection:
        is_resumed = batches.resume_batch(connection, batch_id, local=is_local)
    click.echo(f"Batch {batch_id} {'goes on' if is_resumed else 'has already ended'}.")
    if is_resumed:
        record_action(service, "resumed", batch_id)
        run_or_dispatch_batch(service, batch_id, is_local)
