"""ROC and reliability plots of `tumor_probability`, for single slices and for whole studies."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainsieve.models.metrics import compute_calibration, compute_roc
from brainsieve.training.evaluation import Outcome

_KINDS = {"slice": "slices", "study": "studies"}


def write_plots(outcomes: Sequence[Outcome], output_directory: Path) -> None:
    """Write roc.png and reliability.png, with a curve for slices and a curve for studies."""
    roc = _create_axes("ROC", "Healthy cases not cleared", "Tumours found")
    reliability = _create_axes("Reliability", "Stated probability of a tumour", "Share with a tumour")
    for kind, plural in _KINDS.items():
        cases = [outcome for outcome in outcomes if outcome.kind == kind and outcome.whole]
        if len({case.has_tumor for case in cases}) == 2:
            _draw_roc(roc, cases, plural)
            _draw_reliability(reliability, cases, plural)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, axes in (("roc", roc), ("reliability", reliability)):
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", frameon=False)
        else:
            axes.text(0.5, 0.8, "Needs both tumours and healthy cases", ha="center")
        axes.figure.savefig(output_directory / f"{name}.png", dpi=130)


def _create_axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.4, 4.4), layout="constrained").add_subplot()
    axes.set(
        title=title, xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal"
    )
    axes.plot([0, 1], [0, 1], color="0.75", linestyle=":")
    return axes


def _draw_roc(axes: Axes, cases: list[Outcome], plural: str) -> None:
    """Draw the ROC curve, and a dot at the model's decision. A skip is an error at every threshold."""
    has_tumor = np.array([case.has_tumor for case in cases])
    scores = [
        (-1 if case.has_tumor else 2) if case.tumor_probability is None else case.tumor_probability
        for case in cases
    ]
    roc = compute_roc(has_tumor, scores)
    (line,) = axes.plot(
        roc.false_positive_rates, roc.true_positive_rates, label=f"{len(cases)} {plural}, area {roc.area:.3f}"
    )
    is_positive = np.array([case.flagged if case.has_tumor else case.label != case.truth for case in cases])
    axes.plot(is_positive[~has_tumor].mean(), is_positive[has_tumor].mean(), "o", color=line.get_color())


def _draw_reliability(axes: Axes, cases: list[Outcome], plural: str) -> None:
    scored = [case for case in cases if case.tumor_probability is not None]
    if scored:
        has_tumor = [case.has_tumor for case in scored]
        probabilities = np.array([case.tumor_probability for case in scored])
        bins = compute_calibration(has_tumor, probabilities)
        means = [entry.mean_probability for entry in bins]
        tumor_fractions = [entry.tumor_fraction for entry in bins]
        axes.plot(means, tumor_fractions, "o-", label=f"{len(scored)} {plural}")
