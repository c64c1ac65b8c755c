"""`brainsieve status`."""

import json

import click
from sqlalchemy import Connection

from brainsieve.cli import tool_runs
from brainsieve.cli.options import ID_TYPE
from brainsieve.cli.progress import describe_progress
from brainsieve.cli.summary import (
    describe_result,
    describe_totals,
    escape_control_characters,
    print_review_count,
    print_table,
    print_totals,
)
from brainsieve.db.queries import listing, progress, views
from brainsieve.db.queue.workers import list_live_workers
from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Batch, History, Summary, Verdict
from brainsieve.service.context import Service
from brainsieve.service.presenters.batches import (
    NO_WORKER,
    serialize_batch,
    serialize_batches,
    serialize_summary,
)
from brainsieve.service.presenters.studies import Json, serialize_history, serialize_study_detail

_MAX_LISTED_BATCHES = 10


@click.command()
@click.argument("batch_id", metavar="[BATCH]", type=ID_TYPE, required=False)
@click.option("--study", "study_id", metavar="ID", type=ID_TYPE, help="Show one study instead.")
@click.option("--history", is_flag=True, help="Show every analysis, review and diagnosis of that study.")
@click.option("--ignored", is_flag=True, help="List the files of BATCH that belong to no study.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(batch_id: int | None, study_id: int | None, history: bool, ignored: bool, as_json: bool) -> None:
    """Show the totals, the latest batches and the workers; or one batch or tool run; or one study."""
    if ignored and batch_id is None:
        raise click.UsageError("--ignored needs a BATCH")
    if history and study_id is None:
        raise click.UsageError("--history needs a --study")
    service = Service()
    if not ignored and study_id is None and (run := tool_runs.find_run(service, batch_id)):
        tool_runs.print_status(service, run.id, as_json=as_json)
        return
    with service.engine.connect() as connection:
        if study_id is not None and history:
            document, print_text = serialize_history(connection, study_id, service.store), _print_history
        elif study_id is not None:
            document = serialize_study_detail(
                connection, views.get_study_view(connection, study_id), service.store
            )
            print_text = _print_study
        elif batch_id is None:
            document, print_text = _fetch_overview(connection), _print_overview
        else:
            document, print_text = serialize_batch(connection, batch_id), _print_batch
        if ignored and batch_id is not None:
            for file in progress.iterate_ignored_files(connection, batch_id):
                click.echo(
                    json.dumps(file._asdict())
                    if as_json
                    else escape_control_characters(f"{file.source}: {file.reason}")
                )
        elif as_json:
            click.echo(json.dumps(document))
        else:
            print_text(document)


def _fetch_overview(connection: Connection) -> Json:
    latest = listing.list_batches(connection, limit=_MAX_LISTED_BATCHES).items
    return serialize_summary(connection) | {
        "batches": serialize_batches(connection, latest),
        "workers": [worker.to_json() for worker in list_live_workers(connection)],
    }


def _print_overview(document: Json) -> None:
    summary = from_json(Summary, document)
    click.secho(describe_totals(summary).capitalize() + ".", bold=True)
    print_review_count(summary.for_review)
    if summary.outdated:
        advice = "Scan their sources again, or run `brainsieve recompute --outdated`."
        click.secho(f"Results that an older release made: {summary.outdated:,}. {advice}", fg="yellow")
    if batches := [from_json(Batch, batch) for batch in document["batches"]]:
        click.echo()
        rows = [
            [str(batch.id), batch.status, batch.method, describe_progress(batch), _describe_sources(batch)]
            for batch in batches
        ]
        print_table([["batch", "status", "method", "progress", "source"], *rows])
    click.echo()
    if not document["workers"]:
        click.echo(NO_WORKER.capitalize() + ".")
        return
    rows = [
        [worker["name"], f"{worker['busy']} of {worker['concurrency']}", ", ".join(worker["stages"])]
        for worker in document["workers"]
    ]
    print_table([["worker", "busy", "stages"], *rows])


def _print_batch(document: Json) -> None:
    batch = from_json(Batch, document)
    click.echo(
        escape_control_characters(f"{_describe_sources(batch)}: {batch.status}, {describe_progress(batch)}.")
    )
    print_totals(batch)
    for outcome, causes in batch.reasons.items():
        if causes:
            click.echo(f"{outcome.capitalize()}:")
        for cause, count in causes.items():
            click.echo(f"{count:>9,}  {escape_control_characters(cause)}")


def _print_study(document: Json) -> None:
    print_table([[name, str(value)] for name, value in document.items() if value not in (None, [])])


def _print_history(document: Json) -> None:
    history = from_json(History, document)
    analyses = [
        [
            f"{analysis.analysis_id}{' (current)' * analysis.current}",
            _format_timestamp(analysis.finished_at or analysis.created_at),
            f"{analysis.method} {analysis.model_checksum[:12]} at {analysis.threshold:g}",
            analysis.pipeline_version,
            describe_result(analysis),
        ]
        for analysis in history.analyses
    ]
    locations = [
        [str(location.batch_id), str(location.analysis_id), ", ".join(location.sources)]
        for location in history.locations
    ]
    reviews = [
        [_format_timestamp(review.at), f"{review.actor} {review.action}", _describe_verdict(review.verdict)]
        for review in history.reviews
    ]
    diagnoses = [
        [
            str(row.import_id),
            row.label,
            row.date or "",
            "withdrawn" if row.withdrawn_at else "in effect" * row.is_in_effect,
        ]
        for row in history.diagnoses
    ]
    print_table([["analysis", "time (UTC)", "model", "release", "outcome"], *analyses])
    for heading, rows in (
        (["batch", "analysis", "found at"], locations),
        (["time (UTC)", "review", "verdict"], reviews),
        (["import", "diagnosis", "date", "state"], diagnoses),
    ):
        if rows:
            click.echo()
            print_table([heading, *rows])


def _describe_verdict(verdict: Verdict | None) -> str:
    if verdict is None:
        return "none"
    return f"{verdict.decision} as {verdict.label} by {verdict.by}, on analysis {verdict.analysis_id}"


def _format_timestamp(timestamp: str) -> str:
    """Truncate an ISO 8601 timestamp to `YYYY-MM-DD HH:MM`."""
    return timestamp[:16].replace("T", " ")


def _describe_sources(batch: Batch) -> str:
    other_count = batch.source_count - 1
    return batch.sources[0] + (f" and {other_count:,} more" if other_count else "")
