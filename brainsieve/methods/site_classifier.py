"""Applies the type classifier and the calibration that `adapt` added to a model, whatever its method."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from brainsieve.imaging.volume import Array
from brainsieve.methods import load_method
from brainsieve.models import SITE_CLASSIFIER_MEMBER, Model, SiteManifest
from brainsieve.models.inference import softmax
from brainsieve.schema.findings import NO_TUMOR, REGIONS, UNSURE_TYPE, Lesion, Prediction

FACTS = "facts"  # the name of the input that `encode_facts` returns; the other inputs are embeddings
MIN_TYPE_PROBABILITY = 0.5  # from which a type is named
_MIN_PROBABILITY = 1e-9


@dataclass(frozen=True, eq=False)
class Observation:
    """What a site classifier knows of a study's main lesion. Any of the `embeddings` may be missing.

    `base` is the base classifier's prediction with no threshold, so its label is never `no_tumor`.
    """

    base: Prediction
    embeddings: Mapping[str, Array]
    lesions: Sequence[Lesion]

    @property
    def log_odds(self) -> float:
        return convert_to_log_odds(self.base.tumor_probability)

    @property
    def shares(self) -> dict[str, float]:
        """The base's probability of each type, given a tumour."""
        by_type = {name: value for name, value in self.base.probabilities.items() if name != NO_TUMOR}
        total = sum(by_type.values())
        return {name: value / total for name, value in by_type.items()}

    def encode_facts(self, base_types: Sequence[str]) -> Array:
        """Return the shares of `base_types`, the one-hot region, and whether there are several lesions."""
        shares, region = self.shares, self.lesions[0].region if self.lesions else None
        values = [*(shares[name] for name in base_types), *(name == region for name in REGIONS)]
        return np.array([*values, len(self.lesions) > 1], np.float32)


class LinearScorer(NamedTuple):
    """Scores each type from one input. `weights` and `centroids` are (types, input length).

    An input further than `max_distance` from every centroid is unlike the site's cases.
    """

    weights: Array
    bias: Array
    centroids: Array
    max_distance: Array


@dataclass(frozen=True, eq=False)
class TypeClassifier:
    """The logits of `types` are `log_priors` plus a weighted sum of the `scorers` whose input is present.

    `scorer_weights`: (2 ** scorers, scorers). Bit i of the row index says that scorer i has its input.
    `retentions`: for each of `base_types`, the fraction of its share that it keeps. 0 for a learnt type.
    """

    types: Sequence[str]
    log_priors: Array
    scorers: Mapping[str, LinearScorer]
    scorer_weights: Array
    base_types: Sequence[str]
    retentions: Array

    def to_bytes(self) -> bytes:
        arrays = vars(self) | {"scorers": list(self.scorers)}
        for name, scorer in self.scorers.items():
            arrays |= {f"{name}.{field}": value for field, value in scorer._asdict().items()}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> TypeClassifier:
        arrays = np.load(io.BytesIO(content), allow_pickle=False)
        scorers = {
            name: LinearScorer(*(arrays[f"{name}.{field}"] for field in LinearScorer._fields))
            for name in arrays["scorers"].tolist()
        }
        types, base_types = arrays["types"].tolist(), arrays["base_types"].tolist()
        return cls(
            types, arrays["log_priors"], scorers, arrays["scorer_weights"], base_types, arrays["retentions"]
        )

    def predict_shares(self, observation: Observation) -> dict[str, float] | None:
        """Return each type's probability given a tumour, or None where the base's answer stands.

        It stands if it names a type that the site has no cases of, and for a lesion that has no embedding or
        is unlike the site's cases.
        """
        retentions = dict(zip(self.base_types, self.retentions.tolist(), strict=True))
        if retentions.get(observation.base.label) == 1:
            return None
        inputs = {**observation.embeddings, FACTS: observation.encode_facts(self.base_types)}
        scores, row_index = np.zeros((len(self.scorers), len(self.types))), 0
        for index, (name, scorer) in enumerate(self.scorers.items()):
            if name in inputs:
                vector = inputs[name].astype(np.float32)
                if not np.linalg.norm(scorer.centroids - vector, axis=1).min() <= scorer.max_distance:
                    return None
                scores[index], row_index = scorer.weights @ vector + scorer.bias, row_index | 1 << index
        if self.scorers.keys().isdisjoint(observation.embeddings):
            return None
        shares = {name: share * retentions[name] for name, share in observation.shares.items()}
        learnt = (1 - sum(shares.values())) * softmax(
            self.scorer_weights[row_index] @ scores + self.log_priors
        )
        return shares | dict(zip(self.types, learnt.tolist(), strict=True))


def predict_study(
    model: Model, features: Mapping[str, float], embeddings: Mapping[str, Array], lesions: Sequence[Lesion]
) -> Prediction:
    """Classify a study from the method's `features` and, for a site model, its main lesion's `embeddings`."""
    if model.site is None:
        return load_method(model).classify(features)
    observation = observe_study(model, features, embeddings, lesions)
    return predict_at_site(observation, model.site, _load_type_classifier(model), model.threshold)


def observe_study(
    model: Model, features: Mapping[str, float], embeddings: Mapping[str, Array], lesions: Sequence[Lesion]
) -> Observation:
    base = load_method(model.with_threshold(_MIN_PROBABILITY**2)).classify(features)
    return Observation(base, embeddings, lesions)


def predict_at_site(
    observation: Observation, site: SiteManifest, classifier: TypeClassifier | None, threshold: float
) -> Prediction:
    """`classifier` is None if only the calibration was fitted."""
    probability = convert_to_probability(site.slope * observation.log_odds + site.intercept)
    shares = classifier.predict_shares(observation) if classifier else None
    label = observation.base.label if shares is None else max(shares, key=shares.__getitem__)
    probabilities = {NO_TUMOR: 1 - probability} | dict.fromkeys([*observation.shares, *site.types], 0.0)
    probabilities |= {name: probability * share for name, share in (shares or observation.shares).items()}
    if observation.log_odds < site.get_min_log_odds(threshold):
        label = NO_TUMOR
    elif probabilities.get(label, 0) < MIN_TYPE_PROBABILITY:
        label = UNSURE_TYPE
    return Prediction(label, probability, probabilities)


def convert_to_log_odds(probability: float) -> float:
    probability = min(max(probability, _MIN_PROBABILITY), 1 - _MIN_PROBABILITY)
    return math.log(probability / (1 - probability))


def convert_to_probability(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


@lru_cache(maxsize=4)
def _load_type_classifier(model: Model) -> TypeClassifier | None:
    if not model.has_member(SITE_CLASSIFIER_MEMBER):
        return None
    return TypeClassifier.from_bytes(model.read(SITE_CLASSIFIER_MEMBER))
