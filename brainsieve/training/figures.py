"""Accuracy, sensitivity, specificity and Dice, with 95% intervals that count patients and not slices."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from brainsieve.models.metrics import estimate_mean
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.schema.validation import Estimate
from brainsieve.training.evaluation import SKIPPED, Outcome

ALL = "all"
_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Group:
    """The metrics of one source, kind of case and sequence. A metric that has no cases is None.

    A skipped case counts as a miss, but not as a false positive.

    `accuracy`: of the label. `tumor_or_not` ignores the tumour type.
    `wrong_type`: the fraction of tumours of a known type that were given another type.
    `named`: the recall of each class.
    `confusion`: true label to predicted label to count.
    `other_findings`: the number of cases for which each kind was reported.
    """

    source: str
    kind: str
    sequence: str
    cases: int
    patients: int
    skipped: int
    accuracy: Estimate | None
    tumor_or_not: Estimate | None
    sensitivity: Estimate | None
    specificity: Estimate | None
    dice: Estimate | None
    core_dice: Estimate | None
    enhancing_dice: Estimate | None
    wrong_type: Estimate | None
    false_alarms_per_1000: Estimate | None
    named: dict[str, Estimate | None]
    confusion: dict[str, dict[str, int]]
    other_findings: dict[str, int]


@dataclass(frozen=True)
class OperatingPoint:
    """The metrics at one threshold. `found` is the sensitivity, `false_alarms` the false positive rate.

    `precision` is the positive predictive value at the assumed prevalence.
    """

    kind: str
    threshold: float
    found: float
    false_alarms: float
    precision: float | None


def compute_operating_points(outcomes: Sequence[Outcome], prevalence: float) -> Iterator[OperatingPoint]:
    """Yield points for each kind of case that has both tumour and healthy cases. A skip is not flagged."""
    for kind in sorted({outcome.kind for outcome in outcomes}):
        tumours, healthy = (
            np.array(
                [
                    outcome.tumor_probability or 0
                    for outcome in outcomes
                    if (outcome.kind, outcome.whole, outcome.has_tumor) == (kind, True, truth)
                ]
            )
            for truth in (True, False)
        )
        for threshold in _THRESHOLDS if tumours.size and healthy.size else ():
            sensitivity, false_positive_rate = (
                float((tumours >= threshold).mean()),
                float((healthy >= threshold).mean()),
            )
            flagged_fraction = prevalence * sensitivity + (1 - prevalence) * false_positive_rate
            yield OperatingPoint(
                kind,
                threshold,
                sensitivity,
                false_positive_rate,
                prevalence * sensitivity / flagged_fraction if flagged_fraction else None,
            )


def summarise_outcomes(outcomes: Sequence[Outcome]) -> list[Group]:
    """Return, for slices and for studies: each source, each of its sequences, then all sources."""
    return [_summarise_group(*key, members) for key, members in _select_groups(outcomes)]


def _select_groups(outcomes: Sequence[Outcome]) -> Iterator[tuple[tuple[str, str, str], list[Outcome]]]:
    for kind in sorted({outcome.kind for outcome in outcomes}):
        of_kind = [outcome for outcome in outcomes if outcome.kind == kind]
        sources = sorted({outcome.source for outcome in of_kind})
        for source in sources:
            of_source = [outcome for outcome in of_kind if outcome.source == source]
            yield (source, kind, ALL), [outcome for outcome in of_source if outcome.whole]
            sequences = sorted({sequence for outcome in of_source for sequence in outcome.sequences})
            for sequence in sequences if len(sequences) > 1 else ():
                yield (
                    (source, kind, sequence),
                    [outcome for outcome in of_source if outcome.sequences == (sequence,)],
                )
        if len(sources) > 1:
            yield (ALL, kind, ALL), [outcome for outcome in of_kind if outcome.whole]


def _summarise_group(source: str, kind: str, sequence: str, outcomes: list[Outcome]) -> Group:
    def estimate_metric(
        members: list[Outcome], get_value: Callable[[Outcome], float | None], scale: int = 1
    ) -> Estimate | None:
        pairs = [(f"{member.source}/{member.patient}", get_value(member)) for member in members]
        return estimate_mean([(patient, value) for patient, value in pairs if value is not None], scale)

    by_truth = {
        truth: [outcome for outcome in outcomes if outcome.truth == truth]
        for truth in sorted({outcome.truth for outcome in outcomes})
    }
    tumours = [outcome for outcome in outcomes if outcome.has_tumor]
    typed = [outcome for outcome in tumours if outcome.truth != UNSURE_TYPE]
    healthy = by_truth.get(NO_TUMOR, [])
    return Group(
        source=source,
        kind=kind,
        sequence=sequence,
        cases=len(outcomes),
        patients=len({(outcome.source, outcome.patient) for outcome in outcomes}),
        skipped=sum(outcome.label == SKIPPED for outcome in outcomes),
        accuracy=estimate_metric(outcomes, _is_correct),
        tumor_or_not=estimate_metric(
            outcomes, lambda outcome: outcome.flagged if outcome.has_tumor else _is_correct(outcome)
        ),
        sensitivity=estimate_metric(tumours, lambda outcome: outcome.flagged),
        specificity=estimate_metric(healthy, _is_correct),
        dice=estimate_metric(tumours, lambda outcome: outcome.dice),
        core_dice=estimate_metric(tumours, lambda outcome: outcome.core_dice),
        enhancing_dice=estimate_metric(tumours, lambda outcome: outcome.enhancing_dice),
        wrong_type=estimate_metric(
            typed, lambda outcome: outcome.flagged and outcome.label not in (outcome.truth, UNSURE_TYPE)
        ),
        false_alarms_per_1000=estimate_metric(healthy, lambda outcome: outcome.flagged, scale=1000),
        named={truth: estimate_metric(members, _is_correct) for truth, members in by_truth.items()},
        confusion={
            truth: dict(Counter(outcome.label for outcome in members)) for truth, members in by_truth.items()
        },
        other_findings=dict(Counter(kind for outcome in outcomes for kind in outcome.other_findings)),
    )


def _is_correct(outcome: Outcome) -> bool:
    """Return whether the label is correct. Any tumour type is correct if the true type is unknown."""
    return outcome.flagged if outcome.truth == UNSURE_TYPE else outcome.label == outcome.truth
