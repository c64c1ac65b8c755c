"""`brainsieve validate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from brainsieve.api.review.validation_report import format_interval, format_rate, render_validation_report
from brainsieve.cli.filters import filter_options, warn_unmatched
from brainsieve.cli.summary import print_table
from brainsieve.db.admin.audit import get_local_actor
from brainsieve.private_files import write_private_file
from brainsieve.schema.selection import Selection
from brainsieve.schema.validation import DEFAULT_TARGET_SENSITIVITY, REPORT_FILE_NAME, Validation
from brainsieve.service.context import Service
from brainsieve.service.validation.validating import validate_results

_MAX_TABLE_ROWS = 20


@click.command()
@click.option(
    "--sensitivity",
    type=click.FloatRange(0, 1, min_open=True),
    default=DEFAULT_TARGET_SENSITIVITY,
    show_default=True,
    metavar="S",
    help="Give the threshold that reaches this sensitivity.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a summary.")
@click.option(
    "--report",
    "--out",
    "report_file",
    type=click.Path(dir_okay=False, path_type=Path),
    default=REPORT_FILE_NAME,
    show_default=True,
    help="Write the HTML report here.",
)
@filter_options
def validate(sensitivity: float, as_json: bool, report_file: Path, **filters: Any) -> None:
    """Score the model's stored answers against verdicts and reference diagnoses, and write a report.

    Verdicts are weighted by how their studies were drawn. A note explains each missing estimate.
    """
    service, selection = Service(), Selection(**filters)
    with service.engine.connect() as connection:
        warn_unmatched(connection, selection)
    validation = validate_results(service, selection, sensitivity, actor=get_local_actor())
    if as_json:
        click.echo(json.dumps(asdict(validation)))
    else:
        _print_summary(validation)
    write_private_file(report_file, render_validation_report(validation, selection))
    click.echo(f"Report: {report_file}", err=as_json)


def _print_summary(validation: Validation) -> None:
    click.secho(
        f"Labelled studies: {validation.labelled_count:,} of {validation.study_count:,}."
        f" Patients: {validation.patient_count:,}. Intervals are 95%, by patient.",
        bold=True,
    )
    print_table(
        [
            [name, format_rate(value), format_interval(interval) or "cannot be estimated"]
            for name, value, interval in (
                ("Sensitivity", validation.sensitivity, validation.sensitivity_interval),
                ("Specificity", validation.specificity, validation.specificity_interval),
                ("Precision", validation.precision, validation.precision_interval),
            )
        ]
    )
    if validation.not_analysed_tumor_count and validation.sensitivity is not None:
        rate = format_rate(validation.sensitivity_with_not_analysed)
        click.echo(f"Counting the tumours that were not analysed as missed, sensitivity is {rate}.")
    if estimate := validation.sensitivity_at_threshold:
        click.secho(f"\nFor a sensitivity of {format_rate(validation.target_sensitivity)}", bold=True)
        print_table(
            [
                [
                    "Threshold",
                    f"{validation.threshold} (brainsieve recompute --threshold {validation.threshold})",
                ],
                ["Sensitivity", f"{format_rate(estimate.value)} ({format_interval(estimate.interval)})"],
                [
                    "Studies to review",
                    f"{validation.review_count:,} (flagged now: {validation.flagged_count:,})",
                ],
            ]
        )
    for title, studies, total in (
        ("Missed", validation.missed, validation.missed_count),
        (
            "Tumours that were not analysed",
            validation.not_analysed_tumors,
            validation.not_analysed_tumor_count,
        ),
    ):
        if studies:
            suffix = f" (the first {_MAX_TABLE_ROWS}; see the report)" if total > _MAX_TABLE_ROWS else ""
            click.secho(f"\n{title}: {total:,}{suffix}", bold=True)
            rows = [
                [
                    str(study.id),
                    study.truth,
                    study.status if study.tumor_probability is None else format_rate(study.tumor_probability),
                    study.source,
                ]
                for study in studies[:_MAX_TABLE_ROWS]
            ]
            print_table([["study", "truth", "model", "source"], *rows])
    click.echo()
    for note in validation.notes:
        click.secho(note.text, fg="yellow")
