"""`brainsieve adapt`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

import click

from brainsieve.cli.summary import print_table
from brainsieve.db.admin import audit
from brainsieve.private_files import write_private_file
from brainsieve.schema.adaptation import AdaptationReport, LabelCounts, LabelReport
from brainsieve.service.context import Service


@click.command()
@click.option(
    "--out",
    "output_path",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The model file to write.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def adapt(output_path: Path, as_json: bool) -> None:
    """Fit the site's type classifier and calibration to its diagnoses and verdicts. No image is read.

    It shows the labelled studies before and after, cross-validated by patient. It writes no model, and exits
    with status 1, if that would find fewer tumours, name them worse, or rest on too little evidence.
    """
    from brainsieve.service.site_fitting import fit_site_model  # loads scikit-learn

    service = Service()
    report, model = fit_site_model(service)
    if as_json:
        click.echo(json.dumps(asdict(report)))
    else:
        _print_report(report)
    if model is None:
        raise click.ClickException(f"no model was written: {report.refusal_text}")
    write_private_file(output_path, model.content)
    with service.engine.begin() as connection:
        audit.record_event(connection, audit.get_local_actor(), "adapted", model_checksum=model.checksum)
    quoted_path = shlex.quote(str(output_path))
    click.echo(f"Wrote {output_path}. Apply it: brainsieve recompute --model {quoted_path}", err=as_json)


def _print_report(report: AdaptationReport) -> None:
    if not report.study_count and not report.left_out_count:
        click.echo(
            "No analysed study has a diagnosis or a verdict. See `brainsieve import-diagnoses --help`."
        )
        return
    click.secho(
        f"Labelled studies: {report.study_count:,}, of {report.patient_count:,} patients."
        + " Before -> after, cross-validated by patient:" * any(label.after for label in report.labels),
        bold=True,
    )
    header = ["label", "studies", "patients", "flagged", "correct", "wrong type", "learnt"]
    print_table([header, *map(_format_row, report.labels)])
    for note in report.notes:
        click.echo(note)


def _format_row(label: LabelReport) -> list[str]:
    stages: list[LabelCounts] = [label.before, *filter(None, [label.after])]
    percentages = [
        " -> ".join(f"{getattr(counts, name) / label.study_count:.0%}" for counts in stages)
        for name in ("flagged_count", "correct_count", "wrong_count")
    ]
    counts = [f"{label.study_count:,}", f"{label.patient_count:,}"]
    return [label.label, *counts, *percentages, "yes" if label.is_learnt else "no"]
