"""`brainsieve export`."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal, get_args

import click

from brainsieve.cli.filters import filter_options, warn_unmatched
from brainsieve.cli.output import open_output
from brainsieve.db.admin import audit
from brainsieve.db.queries import progress
from brainsieve.errors import BrainsieveError, Skipped
from brainsieve.private_files import create_private_directory
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.exports.tables import TableFormat, export_table


@click.command()
@click.option(
    "--format",
    "export_format",
    type=click.Choice([*get_args(TableFormat), "bids", "nnunet", "seg", "sr", "training"]),
    help="Default: the suffix of --out. patients: a CSV row for each. bids and nnunet: images and masks. "
    "seg and sr: a DICOM file for each tumour. training: the reviewed studies, for `brainsieve train`.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path, allow_dash=True),
    required=True,
    help="A file, or - for standard output. For the formats that are no table, a folder.",
)
@click.option(
    "--pseudonymise",
    is_flag=True,
    help="Replace identifiers, shift dates, drop free text, and remove faces and burned-in text.",
)
@filter_options
def export(export_format: Any, out: Path, pseudonymise: bool, **filters: Any) -> None:
    """Write all results, or those that pass every filter given."""
    if export_format is None and out.suffix.lower() not in (".csv", ".jsonl", ".parquet"):
        raise click.UsageError("give --format, or an --out that ends in .csv, .jsonl or .parquet")
    export_format = export_format or out.suffix.lower().removeprefix(".")
    service, selection, actor = Service(), Selection(**filters), audit.get_local_actor()
    with service.engine.connect() as connection:
        if selection.batch is not None:
            progress.find_batch(connection, selection.batch)
        warn_unmatched(connection, selection)
    if export_format in get_args(TableFormat):
        chunks = export_table(service, selection, export_format, actor=actor, pseudonymise=pseudonymise)
        with open_output(out) as stream:
            stream.writelines(chunks)
        return

    if selection.history:
        raise click.UsageError("--history is for csv, jsonl and parquet")
    if pseudonymise and export_format in ("seg", "sr"):
        raise click.UsageError(
            f"{export_format} files join the patient's own study, so they cannot be pseudonymised"
        )
    if str(out) == "-" or (out.exists() and not out.is_dir()):
        raise click.UsageError(f"--format {export_format} writes many files, so --out must be a folder")
    if export_format == "training" and out.exists() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty; old labels in it would be trained on too")
    create_private_directory(out)
    with service.engine.begin() as connection:
        audit.record_event(
            connection,
            actor,
            "exported",
            format=export_format,
            pseudonymised=pseudonymise,
            selection=selection.for_audit(),
        )
    if export_format in ("seg", "sr"):
        written_count, failure_reasons = _write_reports(service, selection, export_format, out)
    else:
        written_count, failure_reasons = _write_images(service, selection, export_format, out, pseudonymise)
    click.echo(f"Studies written to {out}: {written_count}.", err=True)
    if failure_reasons:
        raise BrainsieveError(f"some studies could not be written:\n{_format_reasons(failure_reasons)}")


def _write_reports(
    service: Service, selection: Selection, export_format: Literal["seg", "sr"], output_directory: Path
) -> tuple[int, Counter[str]]:
    """Write a DICOM SEG or SR per study. Return the number written, and the failures by reason."""
    from brainsieve.service.exports.dicom import iterate_report_candidates, remove_stale_reports, write_report

    current_ids, skip_reasons, failure_reasons = set[int](), Counter[str](), Counter[str]()
    for study in iterate_report_candidates(service, selection):
        try:
            write_report(service, study, export_format, output_directory)
        except Skipped as error:
            skip_reasons[str(error)] += 1
            continue
        except (BrainsieveError, ConnectionError) as error:
            failure_reasons[str(error)] += 1  # the file from an earlier export is retained
        current_ids.add(study.id)
    if removed_count := remove_stale_reports(output_directory, export_format, current_ids):
        click.echo(f"Files removed, of studies that are no longer in this export: {removed_count}.", err=True)
    if skip_reasons:
        click.echo(f"Left out:\n{_format_reasons(skip_reasons)}", err=True)
    return len(current_ids) - failure_reasons.total(), failure_reasons


def _write_images(
    service: Service,
    selection: Selection,
    export_format: Literal["bids", "nnunet", "training"],
    output_directory: Path,
    pseudonymise: bool,
) -> tuple[int, Counter[str]]:
    """Write a cohort or a training set. Return the number of studies written, and the failures by reason."""
    from brainsieve.service.exports.cohorts.writing import write_cohort
    from brainsieve.service.exports.omissions import CLEANED_FILE, LEFT_OUT_FILE
    from brainsieve.service.exports.training import export_training

    if export_format == "training":
        outcomes = export_training(service, selection, output_directory, pseudonymise=pseudonymise).values()
        if not outcomes:
            raise BrainsieveError("no chosen study has a verdict; give some in the review pages first")
    else:
        outcomes = write_cohort(
            service, selection, export_format, output_directory, pseudonymise=pseudonymise
        ).values()
    if cleaning_reasons := Counter(reason for outcome in outcomes for reason in outcome.cleaned):
        click.echo(
            f"Cleaned, as {output_directory / CLEANED_FILE} lists:\n{_format_reasons(cleaning_reasons)}",
            err=True,
        )
    if omission_reasons := Counter(
        reason for outcome in outcomes if not outcome.failed for reason in outcome.left_out
    ):
        click.echo(
            f"Left out, as {output_directory / LEFT_OUT_FILE} lists:\n{_format_reasons(omission_reasons)}",
            err=True,
        )
    failure_reasons = Counter(str(outcome.cause) for outcome in outcomes if outcome.failed)
    return sum(bool(outcome.files) for outcome in outcomes), failure_reasons


def _format_reasons(counts: Counter[str]) -> str:
    return "\n".join(f"{count:>8}  {reason}" for reason, count in counts.most_common())
