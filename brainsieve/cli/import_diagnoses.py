"""`brainsieve import-diagnoses`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from brainsieve.cli.control import run_unattended_jobs
from brainsieve.cli.summary import escape_control_characters, print_table
from brainsieve.db.admin import audit
from brainsieve.ingest.csv_tables import read_content
from brainsieve.ingest.diagnoses.tables import TableFile
from brainsieve.schema.diagnoses import DiagnosisReport, RowCause
from brainsieve.service import diagnoses
from brainsieve.service.context import Service

_FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("import-diagnoses")
@click.argument("path", metavar="FILE", type=_FILE_TYPE)
@click.option(
    "--map", "map_path", type=_FILE_TYPE, help="The site's own terms, in the columns term and label."
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def import_diagnoses(path: Path, map_path: Path | None, as_json: bool) -> None:
    """Import the site's reference diagnoses from a CSV or Excel FILE.

    It has the columns diagnosis; one of accession, patient_id and source; and optionally date. A diagnosis
    is an ICD-10 code, an ICD-O-3 code or a name. Each row that labels no study is listed with the cause.
    `brainsieve diagnoses withdraw` undoes an import.
    """
    service = Service()
    file = TableFile(path, read_content(path))
    map_file = TableFile(map_path, read_content(map_path)) if map_path else None
    report = diagnoses.import_file(service.engine, file, map_file, audit.get_local_actor())
    if as_json:
        click.echo(json.dumps(asdict(report)))
    else:
        _print_report(report)
    run_unattended_jobs(service)


def _print_report(report: DiagnosisReport) -> None:
    for problem in report.problems:
        row = f"Row {problem.row}" if problem.sheet is None else f"Sheet {problem.sheet}, row {problem.row}"
        value = f" ({problem.value})" if problem.value else ""
        click.echo(escape_control_characters(f"{row}{value}: {problem.text}"))
    click.echo(f"Import {report.id} read {report.row_count:,} rows. Studies labelled: {report.study_count:,}")
    print_table([[f"{count:,}", label] for label, count in report.labels.items()])
    if report.problems:
        click.secho(f"Rows with a problem: {len(report.problems):,}", fg="yellow")
        print_table([[f"{count:,}", RowCause(cause).text] for cause, count in report.causes.items()])
