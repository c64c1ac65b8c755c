"""`brainsieve recompute`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from brainsieve.cli.control import run_or_dispatch_batch, should_run_locally
from brainsieve.cli.filters import filter_options, warn_unmatched
from brainsieve.cli.options import ID_TYPE, model_options
from brainsieve.db.admin import audit
from brainsieve.db.queries import views
from brainsieve.db.queries.recomputing import RecomputedAnalysis, count_kept_results
from brainsieve.db.record.counters import count_analysed, get_totals
from brainsieve.models import load_model
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.recomputing import Recomputation, submit_selection
from brainsieve.service.submit import submit_reanalysis


@click.command()
@click.argument("study_ids", metavar="[STUDY]...", nargs=-1, type=ID_TYPE)
@model_options
@partial(filter_options, without=("method", "history"))
def recompute(
    study_ids: Sequence[int],
    method: str | None,
    model_file: str | None,
    threshold: float | None,
    **filters: Any,
) -> None:
    """Apply another threshold or model to known studies, or analyse them afresh.

    With --threshold, or a --model from `adapt`, it uses each study's stored scores and reads no image.
    Without studies or filters, that applies to the whole archive. With neither option, it reads the images
    again.

    Earlier results, verdicts and corrected masks stay. Each study keeps the model and the threshold of its
    analysis, unless you name others; with --outdated, a result of a shipped model gets this release's. With
    no broker and no worker, this command runs them.
    """
    selection = Selection(**filters)
    model = load_model(method, model_file) if method or model_file else None
    recomputation = Recomputation(model, threshold, renews_models=bool(selection.outdated))
    if selection.given if study_ids else not (selection.given or recomputation.reuses_scores):
        raise click.UsageError(
            "name either studies or filters, such as --batch or --outdated;"
            " with neither, --threshold or --model applies to the whole archive"
        )
    service, actor = Service(), audit.get_local_actor()
    is_local = should_run_locally(service)
    if study_ids:
        counts = _submit_studies(service, study_ids, recomputation, is_local)
    else:
        with service.engine.connect() as connection:
            warn_unmatched(connection, selection)
        counts = submit_selection(service, selection, recomputation, actor=actor, local=is_local)
    for batch_id in counts:
        run_or_dispatch_batch(service, batch_id, is_local)
    if not is_local:
        click.echo(f"Studies queued: {sum(counts.values()):,}.")
        return
    with service.engine.connect() as connection:
        kept_count = sum(count_kept_results(connection, batch_id) for batch_id in counts)
        ended_count = sum(map(count_analysed, get_totals(connection, counts).values()))
    click.echo(f"Studies recomputed: {ended_count - kept_count:,}.")
    if kept_count:
        cause = "have no stored scores for this model and " * recomputation.reuses_scores
        click.echo(f"Studies that {cause}could not be read again keep their results: {kept_count:,}.")


def _submit_studies(
    service: Service, study_ids: Sequence[int], recomputation: Recomputation, is_local: bool
) -> dict[int, int]:
    """Return the number of studies by batch id."""
    with service.engine.connect() as connection:
        views_by_id = {
            view.row.id: view for view in (views.get_study_view(connection, id_) for id_ in study_ids)
        }
    rows = [
        RecomputedAnalysis(row.analysis_id, row.id, row.method, row.model_checksum, row.threshold, None)
        for row in (view.row for view in views_by_id.values())
    ]
    return {
        submit_reanalysis(
            service,
            [views_by_id[row.study_id] for row in members],
            model,
            actor=audit.get_local_actor(),
            local=is_local,
            reuses_scores=recomputation.reuses_scores,
        ): len(members)
        for model, members in recomputation.group_by_model(service, rows)
    }
