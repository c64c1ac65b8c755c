"""The metrics of any subset of a weighted cohort. Arrays have shape (study,)."""

from dataclasses import dataclass, replace

import numpy as np

from brainsieve.models import metrics
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.validation import Basis, ConfusionCell, Estimate, Performance, Roc
from brainsieve.service.validation.cohort import Cohort, build_mask
from brainsieve.service.validation.weighting import Design, Mask, Weighting, Weights

_MAX_ROC_SEGMENTS = 200


@dataclass(frozen=True)
class Domain:
    """The studies that pass the filters on a study's outcome, and what those filters depend on."""

    members: Mask
    depends_on_answer: bool = False
    depends_on_truth: bool = False


class Scorer:
    """A `group` is a mask of studies that is independent of their outcome, such as one scanner's.

    `tumors` and `healthy` are the studies that sensitivity and specificity are estimated from.
    """

    def __init__(self, cohort: Cohort, design: Design, weighting: Weighting, domain: Domain) -> None:
        self._design, self._weighting, self._domain = design, weighting, domain
        self.patients = np.array([answer.patient or -answer.study_id for answer in cohort.answers], np.int64)
        self.is_scored = design.is_labelled & ~design.is_excluded & domain.members
        self.tumors = self.is_scored & design.has_tumor & (weighting.overall.values > 0)
        self.healthy = self.is_scored & ~design.has_tumor & (weighting.overall.values > 0)
        if domain.depends_on_answer:
            self.tumors[:] = self.healthy[:] = False
        elif weighting.basis is Basis.REFERENCE:
            # If only verdicts supply a class, its studies were found because of the model's answer.
            is_healthy = build_mask(answer.reference_label == NO_TUMOR for answer in cohort.answers)
            self.tumors &= (self.tumors & ~is_healthy).any()
            self.healthy &= (self.healthy & is_healthy).any()
        cell_keys = [
            (truth.label if truth else "", answer.label)
            for answer, truth in zip(cohort.answers, cohort.truths, strict=True)
        ]
        self._cell_keys = sorted(set(cell_keys), key=lambda key: (key[0], key[1] or ""))
        index_by_key = {key: index for index, key in enumerate(self._cell_keys)}
        self._cell_indices = np.array([index_by_key[key] for key in cell_keys], np.intp)

    def compute_performance(self, group: Mask) -> Performance:
        design, weights = self._design, self._weighting.overall.values
        sensitivity = self.estimate_sensitivity(group, design.is_flagged)
        specificity = self.estimate_specificity(group, design.is_flagged)
        precision = self._estimate_precision(group)
        roc, calibration = None, []
        if sensitivity and specificity:
            used = group & (self.tumors | self.healthy)
            curve_inputs = design.has_tumor[used], design.probability[used], weights[used]
            roc = _simplify_roc(metrics.compute_roc(*curve_inputs))
            calibration = metrics.compute_calibration(*curve_inputs)
        scored = group & self.is_scored
        analysed = scored & design.is_analysed
        counts = np.bincount(self._cell_indices[scored])
        weighted_counts = np.bincount(self._cell_indices[scored], weights[scored])
        return Performance(
            sensitivity=sensitivity.value if sensitivity else None,
            sensitivity_interval=sensitivity.interval if sensitivity else None,
            specificity=specificity.value if specificity else None,
            specificity_interval=specificity.interval if specificity else None,
            precision=precision.value if precision else None,
            precision_interval=precision.interval if precision else None,
            study_count=int(np.count_nonzero(group & self._domain.members)),
            labelled_count=int(analysed.sum()),
            patient_count=len(np.unique(self.patients[analysed])),
            tumor_count=int(np.count_nonzero(analysed & design.has_tumor)),
            missed_count=int(np.count_nonzero(analysed & design.has_tumor & ~design.is_flagged)),
            confusion=[
                ConfusionCell(*self._cell_keys[index], int(counts[index]), float(weighted_counts[index]))
                for index in np.flatnonzero(counts)
            ],
            roc=roc,
            calibration=calibration,
        )

    def estimate_sensitivity(self, group: Mask, is_flagged: Mask) -> Estimate | None:
        return self._estimate(group, self.tumors, is_flagged)

    def estimate_specificity(self, group: Mask, is_flagged: Mask) -> Estimate | None:
        return self._estimate(group, self.healthy, ~is_flagged)

    def _estimate(self, group: Mask, cases: Mask, is_success: Mask) -> Estimate | None:
        weights, is_flagged = self._weighting.overall, self._design.is_flagged
        unseen_weights = np.zeros(len(group))
        for has_answer in (is_flagged, ~is_flagged):
            if (unseen_weight := _find_unseen_weight(weights, group, has_answer)) is None:
                return None
            unseen_weights[has_answer] = unseen_weight
        is_unseen, used = group & weights.is_represented & (weights.values == 0), group & cases
        return metrics.estimate_proportion(
            is_success[used],
            self.patients[used],
            weights.values[used],
            unseen_success_weight=unseen_weights[is_unseen & is_success].max(initial=0),
            unseen_failure_weight=unseen_weights[is_unseen & ~is_success].max(initial=0),
        )

    def _estimate_precision(self, group: Mask) -> Estimate | None:
        weights, design = self._weighting.flagged, self._design
        unseen_weight = _find_unseen_weight(weights, group, design.is_flagged)
        if unseen_weight is None or self._domain.depends_on_truth:
            return None
        used = group & self.is_scored & design.is_flagged
        return metrics.estimate_proportion(
            design.has_tumor[used],
            self.patients[used],
            weights.values[used],
            unseen_success_weight=unseen_weight,
            unseen_failure_weight=unseen_weight,
        )


def _find_unseen_weight(weights: Weights, group: Mask, has_answer: Mask) -> float | None:
    """Return the highest weight that an unlabelled study of `group` with `has_answer` could have had.

    That is 0 if there is no such study, and None if no labelled study of `group` represents them.
    """
    values = weights.values[group & has_answer & weights.is_represented]
    if values.all():
        return 0.0
    return float(weights.values[has_answer].max()) if values.any() else None


def _simplify_roc(roc: Roc) -> Roc:
    """Keep the first and last vertex of each of `_MAX_ROC_SEGMENTS` equal lengths. The area stays exact."""
    vertices = np.array([roc.false_positive_rates, roc.true_positive_rates])
    changes_segment = np.diff(np.floor(vertices.mean(axis=0) * _MAX_ROC_SEGMENTS)) != 0
    kept = vertices[:, np.append(True, changes_segment) | np.append(changes_segment, True)].round(4)
    return replace(roc, false_positive_rates=kept[0].tolist(), true_positive_rates=kept[1].tolist())
