"""Fits `Calibration` on validation patients. A constant with too few cases keeps its starting value."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import log_softmax, ndtr

from brainsieve.imaging.volume import Array, Mask
from brainsieve.methods.network import get_type_logits
from brainsieve.methods.network.calibration import MISS_COST, Calibration, Curve
from brainsieve.methods.network.outputs import COARSE_SIZE, FINE_SIZE, MASK_SIZE, SliceLogits, run_trimmed
from brainsieve.models.inference import Graph
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.training.network.architectures import TRIMMED_MARGIN
from brainsieve.training.network.batches import BatchSampler
from brainsieve.training.network.samples import INSERTED, Sample, draw_samples, stack_images, stack_masks
from brainsieve.training.network.validation import ScoredSeries

_SCORE_DRIFT = 1.5  # assumed standard deviation of a score on another scanner; it keeps a margin to the cases
_MIN_SERIES_COUNT, _MIN_SLICE_COUNT = 5, 50  # of each class
_MAX_SLICE_COUNT, _MAX_MASK_COUNT, _BATCH_SIZE = 3000, 500, 50
# Of the augmented slices that the next pass would flag, the share that a pass must select. A lesion needs
# only one selected slice, since its neighbours are then refined too.
_CANDIDATE_RECALL, _FINDING_RECALL, _SUSPECT_RECALL = 0.95, 0.95, 0.99
_CONFIDENT_LOGIT = 2
_NOVELTY_RECALL = 0.98  # of the right names; the rest are traded for fewer wrong ones


def has_enough_slices(samples: Sequence[Sample]) -> bool:
    tumor_count = sum(sample.has_tumor for sample in samples)
    return min(tumor_count, len(samples) - tumor_count) >= _MIN_SLICE_COUNT


def calibrate_slices(
    student: Graph | None, refiner: Graph, samples: Sequence[Sample], types: Sequence[str], start: Calibration
) -> Calibration:
    """Fit `mask_offset`, the picture curve, and the logits by which a pass selects slices.

    Each of `samples` has a mask. But for `mask_offset` they are augmented, to stand for other scanners.
    """
    sampler, rows = BatchSampler(samples, types, torch.device("cpu")), []
    for _ in range(math.ceil(min(len(samples), _MAX_SLICE_COUNT) / _BATCH_SIZE)):
        batch = sampler.draw_batch(_BATCH_SIZE, FINE_SIZE)
        images = batch.resize(COARSE_SIZE).images[:, 0].numpy()
        coarse = SliceLogits.predict(refiner, images, margin=TRIMMED_MARGIN)
        selecting = run_trimmed(student, images, TRIMMED_MARGIN) if student else np.zeros((_BATCH_SIZE, 2))
        is_flair = [samples[index].sequence == "flair" for index in batch.sample_indices]
        rows.append(
            np.array(
                [
                    batch.has_tumor,
                    refiner(batch.images[:, 0].numpy())[1],
                    [one.presence for one in coarse],
                    np.where(is_flair, [one.finding_logit for one in coarse], -np.inf),
                    *np.transpose(selecting),
                ]
            )
        )
    labels, fine_presence, coarse_presence, coarse_findings, presence, findings = np.hstack(rows)
    has_tumor = labels > 0
    is_found = has_tumor & (fine_presence > _CONFIDENT_LOGIT)
    suspect_logit = min(0, _fit_lower_limit(coarse_presence[is_found], _SUSPECT_RECALL))
    is_suspect = is_found & (coarse_presence > suspect_logit)
    return replace(
        start,
        picture=min(start.picture, _fit_curve(fine_presence, has_tumor, np.ones(len(has_tumor)))[1]),
        candidate_logit=_fit_lower_limit(presence[is_suspect], _CANDIDATE_RECALL),
        finding_logit=_fit_lower_limit(findings[coarse_findings > _CONFIDENT_LOGIT], _FINDING_RECALL),
        suspect_logit=suspect_logit,
        mask_offset=_fit_mask_offset(refiner, samples),
    )


def calibrate_curves(series: Sequence[ScoredSeries], start: Calibration) -> Calibration:
    """Fit the two curves and `isolation_penalty`.

    Validation tumours come from the training hospitals, so pictures can only lower the midpoint of `start`.
    """
    pictures, volumes = ([one for one in series if one.is_volume == kind] for kind in (False, True))
    fitted = start
    if _has_both_classes(pictures):
        fitted = replace(fitted, picture=min(start.picture, _fit_series_curve(pictures, 0)[1]))
    if _has_both_classes(volumes):
        fits = {penalty: _fit_series_curve(volumes, penalty) for penalty in _build_grid(0.5, 4, 0.5)}
        penalty = min(fits, key=lambda penalty: fits[penalty][0])
        fitted = replace(fitted, volume=fits[penalty][1], isolation_penalty=penalty)
    return fitted


def merge_volume_curve(series: Sequence[ScoredSeries], start: Calibration) -> Calibration:
    """Combine the curve of `start`, fitted on the refiner alone, with that of `series` from all U-Nets.

    One network is noisier than their mean, and teachers that have seen the patients are too confident.
    """
    if not _has_both_classes(volumes := [one for one in series if one.is_volume]):
        return start
    curve = _fit_series_curve(volumes, start.isolation_penalty)[1]
    midpoint, slope = min(curve.midpoint, start.volume.midpoint), math.sqrt(curve.slope * start.volume.slope)
    return replace(start, volume=Curve(midpoint, round(slope, 2)))


def calibrate_types(series: Sequence[ScoredSeries], types: Sequence[str], start: Calibration) -> Calibration:
    """Fit the temperatures and `novelty_limit`."""
    typed = [
        one
        for one in series
        if one.label in types[:-1]
        and one.source != INSERTED
        and compute_score(one, start.isolation_penalty) >= start.get_curve(one.is_volume).midpoint
    ]
    temperatures = [start.type_temperature, start.closeup_temperature]
    for position in range(len(temperatures)):
        scored = [(one, get_type_logits(one.evidence, types)[position]) for one in typed]
        if len(pairs := [(one, logits) for one, logits in scored if logits is not None]) >= _MIN_SERIES_COUNT:
            temperatures[position] = _fit_temperature(pairs, types)
    fitted = replace(start, type_temperature=temperatures[0], closeup_temperature=temperatures[1])
    novelties = [
        one.evidence["novelty"]
        for one in typed
        if types[int(get_type_logits(one.evidence, types)[0].argmax())] == one.label
    ]
    if len(novelties) * (1 - _NOVELTY_RECALL) < 1:
        return fitted
    return replace(fitted, novelty_limit=round(float(np.quantile(novelties, _NOVELTY_RECALL)), 2))


def compute_score(series: ScoredSeries, isolation_penalty: float) -> float:
    return float(series.presence.compute_slice_scores(isolation_penalty).max())


def _fit_mask_offset(refiner: Graph, samples: Sequence[Sample]) -> float:
    real = [one for one in samples if one.has_tumor and one.source != INSERTED]
    tumors = draw_samples(real, _MAX_MASK_COUNT, np.random.default_rng(0))
    expected, outputs = (
        stack_masks(tumors, MASK_SIZE),
        SliceLogits.predict(refiner, stack_images(tumors, FINE_SIZE)),
    )
    logits = np.stack([one.masks[0] for one in outputs])

    def compute_dice(offset: float) -> float:
        mask = logits > -offset
        return float(
            np.mean(2 * (mask & expected).sum((1, 2)) / (1 + mask.sum((1, 2)) + expected.sum((1, 2))))
        )

    return max(_build_grid(-1, 1.5), key=compute_dice)


def _fit_series_curve(series: Sequence[ScoredSeries], isolation_penalty: float) -> tuple[float, Curve]:
    """Any series can flag a study, so each series of a tumour-free case counts with the case's highest score.

    A tumour must be found on each of its sequences alone.
    """
    has_tumor = np.array([one.label != NO_TUMOR for one in series])
    scores = np.array([compute_score(one, isolation_penalty) for one in series])
    case_indices = np.array([one.case_index for one in series])
    for case_index in set(case_indices[~has_tumor]):
        same_case = (case_indices == case_index) & ~has_tumor
        scores[same_case] = scores[same_case].max()
    return _fit_curve(scores, has_tumor, _compute_group_weights(series))


def _fit_curve(scores: Array, has_tumor: Mask, weights: Array) -> tuple[float, Curve]:
    """The lowest expected cost of misses and false alarms, and the curve whose midpoint has it."""
    signs = np.where(has_tumor, 1, -1)
    weights = weights / np.where(has_tumor, weights[has_tumor].sum(), weights[~has_tumor].sum())
    error_costs = weights * np.where(has_tumor, MISS_COST, 1)
    cost, midpoint = min(
        (float(error_costs @ ndtr(signs * (midpoint - scores) / _SCORE_DRIFT)), midpoint)
        for midpoint in _build_grid(-3, 3)
    )
    margins = signs * (scores - midpoint)
    slope = min(_build_grid(0.3, 2), key=lambda slope: weights @ np.logaddexp(0, -slope * margins))
    return cost, Curve(midpoint, slope)


def _fit_lower_limit(logits: Array, recall: float) -> float:
    """The limit that a share `recall` of `logits` exceeds. With too few, one that selects every slice."""
    return round(float(np.quantile(logits, 1 - recall)), 2) if len(logits) >= _MIN_SERIES_COUNT else -100.0


def _fit_temperature(pairs: Sequence[tuple[ScoredSeries, Array]], types: Sequence[str]) -> float:
    """The temperature under which each series' logits make its true type likeliest."""
    series, logits = zip(*pairs, strict=True)
    is_true, weights = np.equal.outer([one.label for one in series], types), _compute_group_weights(series)
    return max(
        _build_grid(0.8, 3), key=lambda value: weights @ log_softmax(np.divide(logits, value), 1)[is_true]
    )


def _compute_group_weights(series: Sequence[ScoredSeries]) -> Array:
    """Weights under which a source's tumours, or its other series, count as the root of their number."""
    groups = [(one.source, one.label == NO_TUMOR) for one in series]
    sizes = Counter(groups)
    return np.array([sizes[group] ** -0.5 for group in groups])


def _has_both_classes(series: Sequence[ScoredSeries]) -> bool:
    healthy_count = sum(one.label == NO_TUMOR for one in series)
    return min(healthy_count, len(series) - healthy_count) >= _MIN_SERIES_COUNT


def _build_grid(first: float, last: float, step: float = 0.05) -> list[float]:
    return list(np.arange(first, last + step / 2, step).round(2).tolist())
