"""`brainsieve evaluate`"""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.table import Table

from brainsieve.cli.options import threshold_option
from brainsieve.errors import BrainsieveError
from brainsieve.models import load_model
from brainsieve.private_files import write_private_file
from brainsieve.schema.findings import METHODS
from brainsieve.schema.validation import Estimate

if TYPE_CHECKING:
    from brainsieve.training.cases import Case
    from brainsieve.training.figures import Group, OperatingPoint

_FILE_PATH = click.Path(dir_okay=False, path_type=Path)
_HEADINGS = (
    "source\n sequence",
    "cases\n patients",
    "skipped",
    "label\nright %",
    "tumour\nor not %",
    "sensi-\ntivity %",
    "speci-\nficity %",
    "Dice",
    "false\nalarms\n/1000",
)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--method", type=click.Choice(METHODS), help="[default: the model file's, else network]")
@click.option("--model", "model_file", type=_FILE_PATH, help="A model file, instead of the shipped one.")
@click.option(
    "--split",
    type=click.Choice(["test", "validation", "train", "all"], case_sensitive=False),
    help="[default: test; all if no case is marked test]",
)
@click.option("--source", "sources", multiple=True, help="Only this source. May be repeated.")
@click.option(
    "--kind", type=click.Choice(["slice", "study"]), help="Only single slices, or only whole studies."
)
@threshold_option
@click.option(
    "--prevalence",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.05,
    show_default=True,
    help="The share of your archive's studies that have a tumour, for the precision at each threshold.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
@click.option("--cases", "cases_file", type=_FILE_PATH, help="Write each case's outcome here, as JSON Lines.")
@click.option(
    "--plots", type=click.Path(file_okay=False, path_type=Path), help="A folder for ROC and reliability."
)
def evaluate(
    data: Path,
    method: str | None,
    model_file: Path | None,
    split: str | None,
    sources: tuple[str, ...],
    kind: str | None,
    threshold: float | None,
    prevalence: float,
    as_json: bool,
    cases_file: Path | None,
    plots: Path | None,
) -> None:
    """Measure a model on DATA: a label list (CSV), or a folder for each class.

    Cases go through the same stages as in a scan, and a skip counts as a miss.
    """
    from brainsieve.training import dataset, evaluation, figures

    if plots and importlib.util.find_spec("matplotlib") is None:
        raise BrainsieveError("--plots needs matplotlib: install brainsieve with its `train` extra")
    model = load_model(method, model_file).with_threshold(threshold)
    cases = dataset.read_cases(data)
    if split is None:
        split = "test" if any(case.split == "test" for case in cases) else "all"
    if split != "test":
        click.echo(
            f"Using {split} cases: the figures hold only if the model never learnt from them.", err=True
        )
    outcomes = evaluation.evaluate(_select_cases(cases, split, sources, kind), model)
    groups, points = (
        figures.summarise_outcomes(outcomes),
        list(figures.compute_operating_points(outcomes, prevalence)),
    )

    if as_json:
        metadata = {"method": model.method, "model_checksum": model.checksum, "split": split}
        tables = {"groups": list(map(asdict, groups)), "thresholds": list(map(asdict, points))}
        click.echo(json.dumps({**metadata, "prevalence": prevalence, **tables}))
    else:
        _print_tables(groups, points, prevalence, f"{model.method} ({model.checksum[:12]}) on {split} cases")
    if cases_file:
        lines = "".join(f"{json.dumps(asdict(outcome))}\n" for outcome in outcomes)
        write_private_file(cases_file, lines.encode())
    if plots:
        from brainsieve.training.plots import write_plots

        write_plots(outcomes, plots)


def _select_cases(cases: list[Case], split: str, sources: Sequence[str], kind: str | None) -> list[Case]:
    known_sources = sorted({case.source.casefold() for case in cases})
    requested_sources = {source.casefold() for source in sources} or set(known_sources)
    if unknown_sources := requested_sources.difference(known_sources):
        raise BrainsieveError(
            f"no source is named {min(unknown_sources)!r}; the data has {', '.join(known_sources)}"
        )
    selected = [
        case
        for case in cases
        if split in ("all", case.split)
        and case.source.casefold() in requested_sources
        and kind in (None, case.kind)
    ]
    if not selected:
        raise BrainsieveError(
            f"no {kind or 'case'} of {', '.join(sorted(requested_sources))} is in the {split} split"
        )
    return selected


def _print_tables(groups: list[Group], points: list[OperatingPoint], prevalence: float, title: str) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(f"{title}, with 95% intervals by patient; a skip is a miss")
    for kind, heading in (("slice", "Single slices"), ("study", "Whole studies")):
        if kind_groups := [group for group in groups if group.kind == kind]:
            console.print(f"\n{heading}", style="bold")
            console.print(_build_metrics_table(kind_groups))
        if kind_points := [point for point in points if point.kind == kind]:
            console.print(f"\n{heading}, by threshold", style="bold")
            console.print(_build_thresholds_table(kind_points, prevalence))
    if groups_with_parts := [group for group in groups if group.core_dice and group.sequence == "all"]:
        console.print("\nDice of the tumour's parts", style="bold")
        console.print(_build_parts_table(groups_with_parts))
    for group in groups:
        if group.sequence == "all":
            console.print(f"\nConfusion matrix: {group.source}, by {group.kind}", style="bold")
            console.print(_build_confusion_table(group))
            for finding, count in sorted(group.other_findings.items()):
                console.print(f"{finding} reported in {count} of {group.cases}")


def _build_metrics_table(groups: list[Group]) -> Table:
    table = Table(*_HEADINGS, box=None, padding=(0, 1, 0, 0))
    for group in groups:
        rates = (group.accuracy, group.tumor_or_not, group.sensitivity, group.specificity)
        table.add_row(
            f"{group.source}\n {group.sequence}",
            f"{group.cases}\n {group.patients}",
            str(group.skipped),
            *(_format_estimate(rate, 100, 1, 0) for rate in rates),
            _format_estimate(group.dice, 1, 2, 2),
            _format_estimate(group.false_alarms_per_1000, 1, 0, 0),
        )
    return table


def _build_thresholds_table(points: list[OperatingPoint], prevalence: float) -> Table:
    table = Table("threshold", "found", "false alarms", f"precision at {prevalence:.1%} prevalence", box=None)
    for point in points:
        precision = "-" if point.precision is None else f"{point.precision:.0%}"
        table.add_row(f"{point.threshold:g}", f"{point.found:.1%}", f"{point.false_alarms:.1%}", precision)
    return table


def _build_parts_table(groups: list[Group]) -> Table:
    table = Table("source", "whole", "core", "enhancing", box=None)
    for group in groups:
        cells = (
            _format_estimate(dice, 1, 2, 2) for dice in (group.dice, group.core_dice, group.enhancing_dice)
        )
        table.add_row(f"{group.source}, by {group.kind}", *cells)
    return table


def _build_confusion_table(group: Group) -> Table:
    labels = list(dict.fromkeys([*group.confusion, *sorted(set().union(*group.confusion.values()))]))
    table = Table("true \\ given", *labels, box=None, padding=(0, 1, 0, 0))
    for true_label, counts in group.confusion.items():
        table.add_row(true_label, *(str(counts.get(label, 0)) for label in labels))
    return table


def _format_estimate(estimate: Estimate | None, scale: int, digits: int, interval_digits: int) -> str:
    """Format `estimate` times `scale` on two lines, value then interval, so the table fits 80 columns."""
    if estimate is None:
        return "-"
    bounds = [
        f"{bound * scale:.{interval_digits}f}" for bound in (estimate.low, estimate.high) if bound is not None
    ]
    return f"{estimate.value * scale:.{digits}f}\n{'-'.join(bounds)}"
