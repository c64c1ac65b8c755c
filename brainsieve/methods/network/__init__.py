"""The default method: a small student selects the slices that U-Nets segment. See docs/model-card.md."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import LOGIT_CLIP, ScoreMap
from brainsieve.imaging.volume import Array, Mask
from brainsieve.methods import DEFAULT_THRESHOLD, ENCODER_EMBEDDING, NETWORK_EMBEDDING, Evidence, Outline
from brainsieve.methods.features import compute_lesion_features
from brainsieve.methods.network.calibration import MISS_COST
from brainsieve.methods.network.closeups import CLASSIFIER_FILE, TYPED_SEQUENCES, CloseupClassifier
from brainsieve.methods.network.manifest import read_manifest
from brainsieve.methods.network.naming import apply_rules
from brainsieve.methods.network.networks import Networks
from brainsieve.methods.network.outputs import FINE_SIZE
from brainsieve.methods.network.passes import predict_series
from brainsieve.methods.network.predictions import SeriesPrediction
from brainsieve.models import Model
from brainsieve.schema.findings import REGIONS, Lesion, Prediction

# `Outline.clarity`: how well each sequence shows a whole abnormality, and T1 after contrast a mass.
_CLARITY = {"flair": 4, "t2": 2, "t1c": 1, "unknown": 1, "t1": 0.5}
_MASS_CLARITY = 50
# The curve counts a miss as `MISS_COST` false alarms. For a second lesion they count alike.
_FURTHER_LESION_PROBABILITY = MISS_COST / (MISS_COST + 1)
_CONTRAST_TYPE_WEIGHT = 3  # of the type logits of T1 after contrast; other sequences have 1
_MIN_MASS_SHARE = 0.6  # of the types that are segmented as a mass
_MIN_MASS_CELLS, _MASS_SEPARATION_CELLS = 6, (3, 7, 7)  # a cell is about 4 x 1.7 x 1.7 mm
_TYPE_PREFIX, _CLOSEUP_PREFIX = "type_score_", "closeup_score_"  # of the evidence that holds type logits


class Network:
    def __init__(self, model: Model) -> None:
        self._model, self._manifest = model, read_manifest(model)
        self._calibration = self._manifest.calibration
        self._networks = Networks(model, self._manifest)

    @cached_property
    def _closeups(self) -> CloseupClassifier:
        return CloseupClassifier(self._model)

    def predict(self, crop: HeadCrop, *, has_mask: bool = False) -> SeriesPrediction:
        return predict_series(crop, self._networks, self._calibration, has_mask=has_mask)

    def segment(self, crop: HeadCrop, has_mask: bool) -> Outline:
        return self.build_outline(crop, self.predict(crop, has_mask=has_mask), has_mask=has_mask)

    def build_outline(self, crop: HeadCrop, prediction: SeriesPrediction, *, has_mask: bool) -> Outline:
        sequence, is_volume = crop.volume.series.sequence, len(crop.volume.voxels) > 1
        curve = self._calibration.get_curve(is_volume)
        is_flagged = prediction.score >= curve.compute_min_score(DEFAULT_THRESHOLD)
        lesions = prediction.select_lesions(
            min(curve.compute_min_score(_FURTHER_LESION_PROBABILITY), prediction.score)
        )
        is_enhanced = is_flagged and sequence == "t1c"
        evidence = {
            "tumor_score": prediction.score,
            "is_volume": float(is_volume),
            "after_contrast": float(sequence == "t1c"),
            "novelty": prediction.novelty,
            "enhancing_masses": float(_count_enhancing_masses(prediction, lesions) if is_enhanced else 0),
            **self._name_by_type(_TYPE_PREFIX, prediction.type_logits),
        }
        embeddings = {NETWORK_EMBEDDING: prediction.embedding}
        is_typed = sequence in TYPED_SEQUENCES
        if is_flagged and (is_typed or not has_mask) and self._model.has_member(CLASSIFIER_FILE):
            embeddings[ENCODER_EMBEDDING] = encoded = self._closeups.compute_embedding(crop, lesions)
            if is_typed:
                evidence |= self._name_by_type(_CLOSEUP_PREFIX, self._closeups.compute_logits(encoded))
        shares = self._compute_type_shares(evidence)
        mass_share = sum(shares.get(name, 0) for name, rule in self._manifest.rules.items() if rule.mass)
        is_mass = sequence == "t1c" and mass_share > _MIN_MASS_SHARE
        tumor = (
            lesions if is_flagged else replace(lesions, values=np.full((1, 1, 1), -LOGIT_CLIP, np.float32))
        )
        outline = Outline(
            tumor,
            is_flagged,
            evidence,
            clarity=_MASS_CLARITY if is_mass else _CLARITY[sequence],
            image=prediction.image,
            is_mass=is_mass,
            log_odds=self._compute_log_odds(evidence),
            candidate=None if is_flagged else lesions,
            embeddings={name: vector.astype(np.float16) for name, vector in embeddings.items()},
            slice_embeddings={
                index: vector.astype(np.float16) for index, vector in prediction.slice_embeddings.items()
            },
        )
        if not prediction.tissues:
            return outline
        suspected = prediction.tumor.crop_to_bounds(prediction.tumor.values > -LOGIT_CLIP / 2, 4)
        tissues = prediction.tissues | {"tumor": suspected} | ({"core": tumor} if is_mass else {})
        image = crop.sample_volume(FINE_SIZE) if is_flagged and is_volume else prediction.image
        return replace(outline, tissues=tissues, image=image)

    def extract(
        self, image: Array, mask: Mask, evidence: Sequence[Evidence], lesions: Sequence[Lesion]
    ) -> dict[str, float]:
        max_score_series = max(evidence, key=self._compute_log_odds)
        type_names = [
            prefix + name for prefix in (_TYPE_PREFIX, _CLOSEUP_PREFIX) for name in self._manifest.types
        ]
        means = {}
        for name in ("novelty", *type_names):
            if sources := [series for series in evidence if name in series]:
                weights = [_CONTRAST_TYPE_WEIGHT if series["after_contrast"] else 1 for series in sources]
                means[name] = float(np.average([series[name] for series in sources], weights=weights))
        region = lesions[0].region if lesions else None
        return {
            **compute_lesion_features(image, mask),
            **{name: max_score_series[name] for name in ("tumor_score", "is_volume")},
            **means,
            "region": -1.0 if region is None else float(REGIONS.index(region)),
            "enhancing_masses": max(series["enhancing_masses"] for series in evidence),
        }

    def classify(self, features: Mapping[str, float]) -> Prediction:
        region = None if features["region"] < 0 else REGIONS[int(features["region"])]
        mass_count = int(features["enhancing_masses"])
        return self._calibration.decide_label(
            features["tumor_score"],
            bool(features["is_volume"]),
            apply_rules(self._compute_type_shares(features), self._manifest.rules, region, mass_count),
            features["novelty"],
            self._model.threshold,
        )

    def _compute_log_odds(self, evidence: Evidence) -> float:
        curve = self._calibration.get_curve(bool(evidence["is_volume"]))
        return curve.compute_log_odds(evidence["tumor_score"])

    def _name_by_type(self, prefix: str, values: Array) -> dict[str, float]:
        return {
            prefix + name: value for name, value in zip(self._manifest.types, values.tolist(), strict=True)
        }

    def _compute_type_shares(self, evidence: Evidence) -> dict[str, float]:
        logits = get_type_logits(evidence, self._manifest.types)
        return self._name_by_type("", self._calibration.compute_type_shares(*logits))


def get_type_logits(evidence: Evidence, types: Sequence[str]) -> tuple[Array, Array | None]:
    """The logits of `types` from the U-Nets, and from the close-up classifier if it ran."""
    unets, closeup = (
        np.array([evidence[prefix + name] for name in types if prefix + name in evidence])
        for prefix in (_TYPE_PREFIX, _CLOSEUP_PREFIX)
    )
    return unets, closeup if closeup.size else None


def _count_enhancing_masses(prediction: SeriesPrediction, tumor: ScoreMap) -> int:
    """The number of well-separated enhancing lesions. Without tissue masks, every lesion counts."""
    from scipy.ndimage import label, maximum_filter

    inside = tumor.values > 0
    groups, _ = label(maximum_filter(inside, _MASS_SEPARATION_CELLS))
    enhancing = (
        inside & (prediction.tissues["enhancing"].resample_to_grid(tumor) > 0)
        if prediction.tissues
        else inside
    )
    return int(np.count_nonzero(np.bincount(groups[enhancing]) >= _MIN_MASS_CELLS))


def load(model: Model) -> Network:
    return Network(model)
