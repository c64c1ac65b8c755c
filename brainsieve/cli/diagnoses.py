"""`brainsieve diagnoses`."""

import json
from dataclasses import asdict

import click

from brainsieve.cli.control import run_unattended_jobs
from brainsieve.cli.options import ID_TYPE
from brainsieve.cli.summary import print_table
from brainsieve.db.admin import audit
from brainsieve.service.context import Service
from brainsieve.service.diagnoses import list_imports, withdraw_import

_MAX_LISTED_IMPORTS = 100_000


@click.group()
def diagnoses() -> None:
    """List and withdraw the imports that `import-diagnoses` made."""


@diagnoses.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each import.")
def print_imports(as_json: bool) -> None:
    """Show each import, newest first, with the number of studies that it labelled."""
    imports = list_imports(Service().engine, limit=_MAX_LISTED_IMPORTS).items
    if as_json:
        for item in imports:
            click.echo(json.dumps(asdict(item)))
        return
    rows = [
        [
            str(item.id),
            item.state,
            item.imported_at[:16].replace("T", " "),
            item.imported_by,
            f"{item.row_count:,}",
            f"{item.study_count:,}",
            item.name,
        ]
        for item in imports
    ]
    print_table([["import", "state", "imported (UTC)", "by", "rows", "studies", "file"], *rows])


@diagnoses.command("withdraw")
@click.argument("import_id", metavar="IMPORT", type=ID_TYPE)
def withdraw_diagnoses(import_id: int) -> None:
    """Give the studies of IMPORT the labels that they would have without it. It stays in their history."""
    service = Service()
    withdraw_import(service.engine, import_id, audit.get_local_actor())
    click.echo(f"Import {import_id} is withdrawn.")
    run_unattended_jobs(service)
