"""`brainsieve restore`."""

from pathlib import Path

import click

from brainsieve.cli.control import run_unattended_jobs
from brainsieve.cli.summary import describe_totals
from brainsieve.db.admin import audit
from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Summary
from brainsieve.service.artifact_checks import describe_faults
from brainsieve.service.backup.restoring import restore_backup
from brainsieve.service.context import Service
from brainsieve.service.presenters.batches import serialize_summary


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "--undo-deletions", is_flag=True, help="Also restore the studies that were deleted after the backup."
)
def restore(file: Path, undo_deletions: bool) -> None:
    """Verify a backup, and restore it into an empty database, on SQLite or PostgreSQL.

    FILE may be - for standard input. Studies that were deleted and keys that were revoked since then stay
    so, according to the journal in the home and beside FILE, and to later generations.
    """
    service = Service()
    directory = None if str(file) == "-" else file.parent
    with click.open_file(file, "rb") as stream:
        report = restore_backup(
            service, stream, file.name, audit.get_local_actor(), directory, undo_deletions=undo_deletions
        )
    run_unattended_jobs(service)
    with service.engine.connect() as connection:
        click.echo(f"Restored {describe_totals(from_json(Summary, serialize_summary(connection)))}.")
    if report.deleted_study_ids:
        study_ids = ", ".join(map(str, report.deleted_study_ids))
        click.echo(f"These studies were deleted after the backup, and stay deleted: {study_ids}.")
    if report.missing_artifacts:
        click.echo(f"The backup had {describe_faults(report.missing_artifacts)}.", err=True)
