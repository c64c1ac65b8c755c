"""The three stages of a method that, like both published ones, classifies one slice at a time.

A study is flagged if either of two scores reaches its threshold: the paper's classifier, or the score of the
grown region. The classifier alone misses obvious tumours from scanners outside its training data.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, TypedDict

import numpy as np

from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, Mask, Volume, scale_to_uint8
from brainsieve.methods import Evidence, Outline, regions
from brainsieve.models import Model
from brainsieve.schema.field_types import from_json
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE, Lesion, Prediction

SLICE_GAP_MM = 5  # between the slices that are scored
WINDOW_SLICE_COUNT = (
    3  # A study's score is the mean over this many adjacent scored slices, so one outlier does not flag it.
)
_MIN_TISSUE_FRACTION = 0.25  # of the largest tissue area of any slice
_REGISTRATION_SIZE_PX = 112
_MAX_Z_SCORE = 4  # standardised features are clipped to +/- this value
_MAX_SCORE_DECREASE = 5  # log odds below the peak region's, at which propagation to further slices stops

Weights = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Examples:
    """A training set.

    `features`: float32, (example, feature), standardised.
    `labels`: int, (example,). Class indices below `classes`, the class count.
    `shares`: float, (example,). Sample weights that sum to 1.
    `groups`: int, (example,). Examples of one group, such as a patient's slices, are too correlated to
        validate each other.
    """

    features: Array
    labels: Array
    shares: Array
    groups: Array
    classes: int


class PublishedMethod(Protocol):
    """One paper's slice features and classifier. An implementation's dataclass fields are its settings."""

    method: ClassVar[str]

    @property
    def names(self) -> Sequence[str]: ...

    def describe(self, image: Array, mask: Mask) -> Array:
        """Return the features, ordered as `names`, of a uint8 `image` and its bool `mask`, (row, column)."""

    def fit(self, examples: Examples, seed: int) -> Weights: ...

    def predict(self, weights: Weights, features: Array) -> Array:
        """Map standardised `features`, (example, feature), to probabilities, (example, class)."""


@dataclass(frozen=True)
class DecisionThresholds:
    """The log odds at which the classifier and the grown region each flag a slice or a study."""

    classifier: float
    region: float


class SourceAccuracy(TypedDict):
    slices: int
    accuracy: float


@dataclass(frozen=True)
class SliceManifest:
    """The manifest of a published method's model. The field names are the keys of its JSON.

    `settings`: the fields of the `PublishedMethod`. `alarms`: thresholds for a `slice` and for a `study`.
    `only_study_type`: the type of every tumour volume in the training data, if there was just one.
    `trained_on` (patient counts) and `cross_validation` are by source.
    """

    method: str
    classes: list[str]
    settings: Mapping[str, object]
    screen: bool
    alarms: Mapping[str, DecisionThresholds]
    only_study_type: str | None
    trained_on: Mapping[str, int]
    cross_validation: Mapping[str, SourceAccuracy]

    @classmethod
    def from_model(cls, model: Model) -> SliceManifest:
        alarms = {kind: DecisionThresholds(**levels) for kind, levels in model.manifest["alarms"].items()}
        return replace(from_json(cls, model.manifest), alarms=alarms)


@dataclass(frozen=True, eq=False)
class Classifier:
    """A paper's classifier with its weights, which include the `mean` and `scale` of each feature."""

    paper: PublishedMethod
    classes: Sequence[str]
    weights: Weights

    def probabilities(self, features: Array) -> Array:
        return self.paper.predict(self.weights, standardise_features(features, self.weights))

    def tumor_log_odds(self, probabilities: Array) -> Array:
        """Map `probabilities`, (example, class), to finite log odds; maximal if no class is healthy."""
        healthy = (
            probabilities[:, [name == NO_TUMOR for name in self.classes]].sum(axis=1).clip(1e-6, 1 - 1e-6)
        )
        return np.log((1 - healthy) / healthy)


def standardise_features(features: Array, scaling: Weights) -> Array:
    return (
        ((features - scaling["mean"]) / scaling["scale"]).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)
    )


def select_slices(volume: Volume) -> Array:
    """Return the indices of slices about `SLICE_GAP_MM` apart, except nearly empty ones.

    `volume` must be upright.
    """
    stride = max(1, min(volume.voxels.shape[1:]) // 64)
    coarse = volume.voxels[:, ::stride, ::stride]
    tissue = np.count_nonzero(coarse > coarse.mean(), axis=(1, 2))
    step = 1 if volume.spacing is None else max(1, round(SLICE_GAP_MM / volume.spacing[0]))
    return np.flatnonzero(tissue >= _MIN_TISSUE_FRACTION * tissue.max())[::step]


def find_best_window(scores: Array) -> tuple[int, float]:
    """Return the index of the maximum in the window with the highest mean score, and that mean.

    A window is `WINDOW_SLICE_COUNT` consecutive `scores`.
    """
    length = min(WINDOW_SLICE_COUNT, len(scores))
    means = np.convolve(scores, np.ones(length) / length, "valid")
    start = int(means.argmax())
    return start + int(scores[start : start + length].argmax()), float(means[start])


class SliceMethod:
    def __init__(self, paper: PublishedMethod, model: Model) -> None:
        weights = dict(np.load(io.BytesIO(model.read("weights.npz"))))
        self._classifier = Classifier(paper, model.classes, weights)
        manifest = SliceManifest.from_model(model)
        self._decision_thresholds, self._can_type_studies = manifest.alarms, manifest.only_study_type is None
        self._threshold = model.threshold

    def segment(self, crop: HeadCrop, has_mask: bool) -> Outline:
        volume = crop.volume
        if len(volume.voxels) == 1:
            region = regions.grow_best_region(image := scale_to_uint8(volume.voxels[0]))
            mask, evidence = region.mask[None], {"region_log_odds": region.score}
            log_odds = 0.0  # A 2D image is a whole study, so it is flagged, and `classify` alone scores it.
            if volume.affine is not None:
                features = self.extract(image, region.mask, [evidence], [])
                log_odds = self._compute_log_odds(features, self._classify_key_slice(features))
        else:
            peak_slice, region_score, classifier_score = self._score_slices(volume)
            mask = _propagate_region(volume, peak_slice)
            evidence = {"region_log_odds": region_score, "study_log_odds": classifier_score}
            log_odds = self._combine_log_odds(evidence, classifier_score)
        flagged, tumor = log_odds >= 0, ScoreMap.from_mask(mask)
        return Outline(
            tumor,
            flagged,
            evidence,
            # The series whose region has the highest odds supplies the segmentation.
            clarity=math.exp(min(max(evidence["region_log_odds"], -20), 20)),
            image=crop.sample_volume(_REGISTRATION_SIZE_PX) if flagged else None,
            log_odds=log_odds,
            candidate=None if flagged else tumor,
        )

    def _score_slices(self, volume: Volume) -> tuple[int, float, float]:
        """Return the index of the slice with the best region, the region score and the classifier score."""
        classifier, indices = self._classifier, select_slices(volume)
        scores, features = [], []
        for index in indices:
            image = scale_to_uint8(volume.voxels[index])
            region = regions.grow_best_region(image)
            scores.append(region.score)
            features.append(classifier.paper.describe(image, region.mask))
        peak_slice, region_score = find_best_window(np.array(scores))
        _, classifier_score = find_best_window(
            classifier.tumor_log_odds(classifier.probabilities(np.array(features)))
        )
        return int(indices[peak_slice]), region_score, classifier_score

    def extract(
        self, image: Array, mask: Mask, evidence: Sequence[Evidence], lesions: Sequence[Lesion]
    ) -> dict[str, float]:
        paper = self._classifier.paper
        features = dict(zip(paper.names, paper.describe(image, mask).tolist(), strict=True))
        comparable = [
            series_evidence for series_evidence in evidence if series_evidence.keys() == evidence[0].keys()
        ]
        return features | {
            name: float(max(series_evidence[name] for series_evidence in comparable)) for name in evidence[0]
        }

    def classify(self, features: Mapping[str, float]) -> Prediction:
        probabilities = self._classify_key_slice(features)
        key_slice = dict(zip(self._classifier.classes, probabilities[0].tolist(), strict=True))
        decision = make_prediction(
            key_slice, self._compute_log_odds(features, probabilities), self._threshold
        )
        if "study_log_odds" in features and not self._can_type_studies and decision.label != NO_TUMOR:
            return replace(decision, label=UNSURE_TYPE)
        return decision

    def _classify_key_slice(self, features: Mapping[str, float]) -> Array:
        """Return the class probabilities, shape (1, class)."""
        classifier = self._classifier
        return classifier.probabilities(np.array([[features[name] for name in classifier.paper.names]]))

    def _compute_log_odds(self, features: Mapping[str, float], probabilities: Array) -> float:
        if "study_log_odds" in features:
            return self._combine_log_odds(features, features["study_log_odds"])
        return self._combine_log_odds(features, self._classifier.tumor_log_odds(probabilities)[0])

    def _combine_log_odds(self, evidence: Evidence, classifier_log_odds: float) -> float:
        """Return the tumour log odds: the larger margin of the two scores over their thresholds."""
        thresholds = self._decision_thresholds["study" if "study_log_odds" in evidence else "slice"]
        region_margin = evidence["region_log_odds"] - thresholds.region
        return float(max(classifier_log_odds - thresholds.classifier, region_margin))


def make_prediction(
    key_slice: Mapping[str, float], tumor_log_odds: float, threshold: float = 0.5
) -> Prediction:
    """Combine `tumor_log_odds` with `key_slice`, the class probabilities that apportion the tumour types.

    The label is `UNSURE_TYPE` if the classifier considers the key slice itself healthy.
    """
    types = {name: max(probability, 1e-12) for name, probability in key_slice.items() if name != NO_TUMOR}
    tumor_probability = 1 / (1 + math.exp(-tumor_log_odds)) if NO_TUMOR in key_slice else 1.0
    scale = tumor_probability / sum(types.values())
    probabilities = {
        name: types[name] * scale if name in types else 1 - tumor_probability for name in key_slice
    }
    if tumor_probability < threshold:
        label = NO_TUMOR
    elif key_slice.get(NO_TUMOR, 0) > 0.5 and len(types) > 1:
        label = UNSURE_TYPE
    else:
        label = max(types, key=types.__getitem__)
    return Prediction(label, tumor_probability, probabilities)


def _propagate_region(volume: Volume, peak_slice: int) -> Mask:
    """Extend the region of `peak_slice` through adjacent slices while their regions overlap and score high.

    The result is bool, shaped like `volume.voxels`.
    """
    mask = np.zeros(volume.voxels.shape, bool)
    peak_region = regions.grow_best_region(scale_to_uint8(volume.voxels[peak_slice]))
    mask[peak_slice] = peak_region.mask
    for step, end in ((1, len(mask)), (-1, -1)):
        for index in range(peak_slice + step, end, step):
            region = regions.grow_best_region(scale_to_uint8(volume.voxels[index]))
            if (
                region.score < peak_region.score - _MAX_SCORE_DECREASE
                or not (region.mask & mask[index - step]).any()
            ):
                break
            mask[index] = region.mask
    return mask
