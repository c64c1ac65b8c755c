"""A self-contained HTML report of a `Validation`: no scripts, no external assets, and plots in inline SVG."""

from collections.abc import Sequence
from datetime import UTC, datetime

from brainsieve.api.review.report import create_environment
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.schema.selection import Selection
from brainsieve.schema.validation import ConfusionCell, Dimension, Validation


def render_validation_report(validation: Validation, selection: Selection) -> bytes:
    environment = create_environment()
    environment.filters.update(rate=format_rate, interval=format_interval)
    page = environment.get_template("validation.html").render(
        validation=validation,
        filters=selection.for_audit()
        | {name: day for name in ("since", "until") if (day := getattr(selection, name))},
        dimensions=Dimension,
        tabulate_confusion=tabulate_confusion,
        created_at=datetime.now(UTC),
    )
    return page.encode(errors="replace")


def format_rate(rate: float | None) -> str:
    """Format `rate` as a percentage. Only 0 and 1 themselves appear as 0% and 100%."""
    if rate is None:
        return "-"
    return f"{rate:.0%}" if rate in (0, 1) else f"{min(max(rate, 0.001), 0.999):.1%}"


def format_interval(interval: Sequence[float] | None) -> str:
    return " to ".join(map(format_rate, interval or ()))


def tabulate_confusion(
    cells: Sequence[ConfusionCell],
) -> tuple[list[str | None], dict[str, list[ConfusionCell | None]]]:
    """Return the model's labels, and for each true label its cells in that order. None is no cell."""

    def get_sort_key(label: str | None) -> tuple[bool, bool, bool, str]:
        return label is None, label == NO_TUMOR, label == UNSURE_TYPE, label or ""

    cell_by_labels = {(cell.truth, cell.model_label): cell for cell in cells}
    model_labels = sorted({cell.model_label for cell in cells}, key=get_sort_key)
    return model_labels, {
        truth: [cell_by_labels.get((truth, label)) for label in model_labels]
        for truth in sorted({cell.truth for cell in cells}, key=get_sort_key)
    }
