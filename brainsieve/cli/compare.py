"""`brainsieve compare`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import click

from brainsieve.cli.summary import describe_result, describe_source, print_table
from brainsieve.db.queries.comparison import list_differences
from brainsieve.models import load_model
from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Comparison, Difference
from brainsieve.schema.tools import MaskAgreement
from brainsieve.service.context import Service
from brainsieve.service.presenters.studies import Json, serialize_comparisons

_PAGE_SIZE = 500
_MAX_TABLE_ROWS = 50
_MAX_TOOL_ROWS = 20


@click.command()
@click.argument("before", required=False)
@click.argument("after", required=False)
@click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object a line for each study that differs."
)
@click.option("--tool", help="Instead, compare this tool's masks with the model's and the reviewers'.")
def compare(before: str | None, after: str | None, as_json: bool, tool: str | None) -> None:
    """List the studies that are newly flagged, newly cleared, renamed, resized or no longer analysed.

    BEFORE and AFTER are each a method, a model file, the start of a model's checksum, a release such as
    0.1.0, or batch:ID. AFTER defaults to each study's current analysis, and BEFORE to its last result by
    another model, threshold or release.
    """
    if tool is not None:
        if before is not None:
            raise click.UsageError("--tool takes neither BEFORE nor AFTER")
        _compare_tool(tool, as_json)
        return
    counts, table_rows = Counter[str](), defaultdict(list)
    for comparison in _iter_comparisons(Service(), _resolve_model_file(before), _resolve_model_file(after)):
        difference = comparison["difference"]
        counts[difference] += 1
        if as_json:
            click.echo(json.dumps(comparison))
        elif counts[difference] <= _MAX_TABLE_ROWS:
            table_rows[difference].append(_format_row(from_json(Comparison, comparison)))
    titles = {difference: difference.replace("_", " ") for difference in get_args(Difference)}
    for difference in filter(table_rows.get, titles):
        count = counts[difference]
        suffix = f" ({_MAX_TABLE_ROWS} of {count:,}; --json has them all)" if count > _MAX_TABLE_ROWS else ""
        click.secho(titles[difference].capitalize() + suffix, bold=True)
        print_table([["study", "before", "after", "source"], *table_rows[difference]])
        click.echo()
    click.secho(
        ", ".join(f"{counts[difference]:,} {title}" for difference, title in titles.items()) + ".",
        bold=True,
        err=as_json,
    )


def _compare_tool(tool: str, as_json: bool) -> None:
    from brainsieve.service.tools.comparison import compare_tool  # loads imaging libraries

    comparison = compare_tool(Service(), tool, None if as_json else _MAX_TOOL_ROWS)
    if as_json:
        click.echo(json.dumps(asdict(comparison)))
        return
    _print_agreement(tool, "the model", comparison.model)
    _print_agreement(tool, "the reviewers", comparison.reviewers)
    if count := comparison.incomparable_count:
        click.echo(
            f"Not compared, as the images have changed or a mask is lost: {count:,}. Run the tool again."
        )


def _print_agreement(tool: str, source: str, agreement: MaskAgreement) -> None:
    def format_volume(volume_ml: float | None) -> str:
        return "unknown" if volume_ml is None else f"{volume_ml:.1f} ml"

    counts = (
        f"{agreement.study_count:,} with a tumour in either mask, {agreement.both_empty_count:,} in neither"
    )
    click.secho(f"{tool} against {source}: {counts}", bold=True)
    if agreement.differences:
        volumes = map(format_volume, (agreement.mean_tool_volume_ml, agreement.mean_other_volume_ml))
        click.echo(
            f"  Dice: mean {agreement.mean_dice:.3f}, median {agreement.median_dice:.3f}."
            f" Mean volume: {' against '.join(volumes)}. Most different first:"
        )
        rows = (
            [
                str(row.study_id),
                f"{row.dice:.3f}",
                *map(format_volume, (row.tool_volume_ml, row.other_volume_ml)),
            ]
            for row in agreement.differences
        )
        print_table([["study", "Dice", tool, source], *rows])
    click.echo()


def _format_row(comparison: Comparison) -> list[str]:
    before, after = comparison.before, comparison.after
    return [str(after.id), describe_result(before), describe_result(after), describe_source(after)]


def _resolve_model_file(side: str | None) -> str | None:
    """Return the model's checksum if `side` is the path of a model file, else `side` unchanged."""
    return load_model(file=side).checksum if side and Path(side).is_file() else side


def _iter_comparisons(service: Service, before: str | None, after: str | None) -> Iterator[Json]:
    last_study_id = 0
    with service.engine.connect() as connection:
        while rows := list_differences(
            connection, before, after, after_study=last_study_id, limit=_PAGE_SIZE
        ):
            yield from serialize_comparisons(connection, rows, service.store)
            last_study_id = rows[-1].study_id
