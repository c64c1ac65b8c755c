"""Fits a `TypeClassifier`: a ridge classifier for each input, stacked on their out-of-fold scores.

The stacking weights select the inputs that are informative at this site, and calibrate the probabilities.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.optimize import minimize
from sklearn.linear_model import Ridge

from brainsieve.imaging.volume import Array
from brainsieve.methods.site_classifier import FACTS, LinearScorer, TypeClassifier
from brainsieve.models.inference import softmax
from brainsieve.schema.findings import UNSURE_TYPE
from brainsieve.training.adaptation.examples import (
    FOLD_COUNT,
    Example,
    assign_folds,
    compute_patient_weights,
    count_patients,
)

MIN_TYPE_PATIENTS = 8
_MIN_INPUT_PATIENTS = 4  # of every type, for an embedding to be used
_MAX_EXAMPLES = 3000  # in one fit, shared equally between the types
_EMBEDDING_ALPHA, _FACTS_ALPHA = 0.2, 1.0  # ridge penalties, for inputs with a total variance of 1
_STACKING_PENALTY = 0.05
_DISTANCE_QUANTILE, _DISTANCE_MARGIN = 0.95, 1.1
# The mean share that the base gives a type among the cases of another, at which its retention is 1 and 0.
_CONFUSION_RANGE = (0.25, 0.6)


def select_type_examples(examples: Sequence[Example]) -> list[Example]:
    """Return the examples of the types that can be learnt; none unless there are two.

    The rare types that the base lacks are pooled under the label `tumor`, so that they get no wrong name.
    """
    typed = [example for example in examples if example.shows_tumor and example.label != UNSURE_TYPE]
    counts = count_patients(typed)
    typed = [
        example
        if counts[example.label] >= MIN_TYPE_PATIENTS or example.label in example.observation.shares
        else replace(example, label=UNSURE_TYPE)
        for example in typed
    ]
    types = {name for name, count in count_patients(typed).items() if count >= MIN_TYPE_PATIENTS}
    return [example for example in typed if example.label in types] if len(types) > 1 else []


def fit_type_classifier(examples: Sequence[Example]) -> TypeClassifier:
    """`examples` are those of `select_type_examples`, or a training split of them, newest first."""
    patient_counts = count_patients(examples)
    types, base_types = sorted(patient_counts), list(examples[0].observation.shares)
    priors = np.array([patient_counts[name] for name in types]) / patient_counts.total()
    examples = _limit_examples(examples, _MAX_EXAMPLES // len(types))
    targets = np.array([[example.label == name for name in types] for example in examples], np.float32)
    weights, folds = compute_patient_weights(examples), assign_folds(examples)

    scorers, scores, presences = {}, [], []
    for name in (FACTS, *_select_embedding_names(examples, types)):
        is_present = np.array([name == FACTS or name in e.observation.embeddings for e in examples])
        observations = [example.observation for example in compress(examples, is_present)]
        inputs = np.array(
            [o.encode_facts(base_types) if name == FACTS else o.embeddings[name] for o in observations],
            np.float32,
        )
        scorers[name], fold_scores = _fit_scorer(
            inputs, targets[is_present], weights[is_present], folds[is_present], is_facts=name == FACTS
        )
        scores.append(np.zeros(targets.shape))
        scores[-1][is_present] = fold_scores
        presences.append(is_present)

    scorer_weights = np.zeros((2 ** len(scorers), len(scorers)))
    for row_index, row in enumerate(scorer_weights):
        is_used = (row_index >> np.arange(len(scorers)) & 1).astype(bool)
        if is_used.any() and (has_all := np.array(presences)[is_used].all(axis=0)).any():
            used_scores = np.array(scores)[is_used][:, has_all]
            row[is_used] = _fit_stacking_weights(used_scores, targets[has_all], weights[has_all])
    shares = np.array([list(example.observation.shares.values()) for example in examples])
    confusions = (targets.T @ shares / targets.sum(axis=0)[:, None]).max(axis=0)
    retentions = np.interp(confusions, _CONFUSION_RANGE, (1, 0))
    retentions[[name in (*types, UNSURE_TYPE) for name in base_types]] = 0
    return TypeClassifier(types, np.log(priors), scorers, scorer_weights, base_types, retentions)


def _limit_examples(examples: Sequence[Example], max_count: int) -> list[Example]:
    """Keep `max_count` examples of each type: every patient's first before any patient's second."""
    study_counts, type_counts, ranks = Counter[object](), Counter[str](), []
    for example in examples:
        study_counts[example.patient] += 1
        ranks.append(study_counts[example.patient])
    kept = []
    for index in np.argsort(ranks, kind="stable").tolist():
        type_counts[examples[index].label] += 1
        if type_counts[examples[index].label] <= max_count:
            kept.append(examples[index])
    return kept


def _select_embedding_names(examples: Sequence[Example], types: Collection[str]) -> list[str]:
    def is_usable(name: str) -> bool:
        counts = count_patients([example for example in examples if name in example.observation.embeddings])
        return all(counts[type_name] >= _MIN_INPUT_PATIENTS for type_name in types)

    return sorted(
        filter(is_usable, {name for example in examples for name in example.observation.embeddings})
    )


def _fit_scorer(
    inputs: Array, targets: Array, weights: Array, folds: Array, *, is_facts: bool
) -> tuple[LinearScorer, Array]:
    """Return the scorer, and the out-of-fold scores. `targets` are one-hot, shaped (examples, types)."""
    alpha = _FACTS_ALPHA if is_facts else _EMBEDDING_ALPHA * (inputs.var(axis=0).sum() + 1e-6)

    def fit_ridge(is_training: Array) -> Ridge:
        type_weights = weights[is_training] @ targets[is_training]
        balanced = weights[is_training] * type_weights.mean() / (targets[is_training] @ type_weights)
        return Ridge(alpha).fit(inputs[is_training], targets[is_training], balanced.astype(np.float32))

    scores = np.zeros(targets.shape)
    for fold in range(FOLD_COUNT):
        if (is_held_out := folds == fold).any():
            scores[is_held_out] = fit_ridge(~is_held_out).predict(inputs[is_held_out])
    ridge = fit_ridge(np.ones(len(inputs), bool))
    centroids = targets.T @ inputs / targets.sum(axis=0)[:, None]
    distances = np.linalg.norm(inputs - targets @ centroids, axis=1)
    max_distance = np.inf if is_facts else _DISTANCE_MARGIN * np.quantile(distances, _DISTANCE_QUANTILE)
    return LinearScorer(ridge.coef_, ridge.intercept_, centroids, np.array(max_distance)), scores


def _fit_stacking_weights(scores: Array, targets: Array, weights: Array) -> Array:
    """Return the non-negative weights of `scores`, (scorers, examples, types), that minimise the log loss."""
    log_priors = np.log(weights @ targets + 1e-9)

    def compute_loss_and_gradient(scorer_weights: Array) -> tuple[float, Array]:
        probabilities = softmax(np.tensordot(scorer_weights, scores, 1) + log_priors)
        loss = -weights @ np.log((probabilities * targets).sum(axis=1) + 1e-12)
        gradient = np.tensordot(scores, weights[:, None] * (probabilities - targets), 2)
        penalty_gradient = 2 * _STACKING_PENALTY * scorer_weights
        return loss + penalty_gradient @ scorer_weights / 2, gradient + penalty_gradient

    initial = np.ones(len(scores))
    return minimize(compute_loss_and_gradient, initial, jac=True, bounds=[(0, None)] * len(scores)).x
