"""The share of small tumours that are found in whole heads, by diameter.

    python -m benchmarks.small_tumors ../shared/data [--split test] [--model FILE]

Real lesions after contrast are inserted in 3D into healthy T1 heads of the same split, one at a time. One
is found if the study is flagged and the outline touches it.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.common import cases_and_model, print_table
from brainsieve.errors import Skipped, Unreadable
from brainsieve.pipeline import stages
from brainsieve.training.cases import Case
from brainsieve.training.evaluation import load_cached_model
from brainsieve.training.inserted_lesions import Donors, collect_donors, insert_lesions, is_host
from brainsieve.training.insertion import DONOR_TYPES, Kind
from brainsieve.training.parallel import map_cases

DIAMETERS_MM = (5, 7, 10, 15, 20)


def _run_trials(model_file: Path, donors: Donors, case: Case) -> list[tuple[Kind, int, str | None]]:
    """The label given for each kind and diameter; None for a miss."""
    trials = []
    for lesion in insert_lesions(case, donors, DIAMETERS_MM):
        try:
            finding, mask = stages.analyse_volumes([lesion.volume], load_cached_model(model_file))
            label = finding.label if lesion.shares[mask].any() else None
        except Skipped, Unreadable:
            label = None
        trials.append((lesion.kind, lesion.diameter_mm, label))
    return trials


def main() -> None:
    cases, model_file = cases_and_model(__doc__)
    donors, heads = collect_donors(cases), [case for case in cases if is_host(case)]
    labels = defaultdict(list)
    for trials in map_cases(heads, partial(_run_trials, model_file, donors), "Inserting"):
        for kind, diameter, label in trials:
            labels[kind, diameter].append(label)
            labels["all", diameter].append(label)

    def found(kind: str, diameter: int) -> str:
        given = labels[kind, diameter]
        return f"{len(given) - given.count(None)} of {len(given)}"

    def named(kind: str) -> str:
        given = [label for diameter in DIAMETERS_MM for label in labels[kind, diameter] if label]
        return ", ".join(f"{label} {given.count(label)}" for label in sorted(set(given)))

    print_table(
        f"Found in {len(heads)} heads",
        ["", *(f"{diameter} mm" for diameter in DIAMETERS_MM), "named"],
        [
            [kind, *(found(kind, size) for size in DIAMETERS_MM), named(kind)]
            for kind in (*DONOR_TYPES, "all")
        ],
    )


if __name__ == "__main__":
    main()
