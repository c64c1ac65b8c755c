"""The constants that depend on a model's weights, and the label that follows from its scores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from brainsieve.imaging.volume import Array
from brainsieve.models.inference import softmax
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE, Prediction

MISS_COST = 3  # in false alarms, when a curve's midpoint is fitted


class Curve(NamedTuple):
    """Platt scaling: the log odds of a tumour are `slope * (score - midpoint)`."""

    midpoint: float
    slope: float

    def compute_log_odds(self, score: float) -> float:
        return self.slope * (score - self.midpoint)

    def compute_min_score(self, probability: float) -> float:
        return self.midpoint + math.log(probability / (1 - probability)) / self.slope


_DEFAULT_PICTURE_CURVE, _DEFAULT_VOLUME_CURVE = Curve(0.0, 1.0), Curve(1.5, 1.0)
_CERTAIN_MARGIN = 3.5  # logits above the volume curve's midpoint


@dataclass(frozen=True)
class Calibration:
    """Fitted by `train` on validation patients. Scores are logits. The defaults are those of format 2.

    `picture`, `volume`: a volume has its own curve, because its score is a maximum over many slices.
    `candidate_logit`, `finding_logit`: a slice is refined if the student's logit of a tumour, or on FLAIR of
        another disease, exceeds it.
    `suspect_logit`: a slice above it has its neighbours refined, and is checked by all U-Nets.
    `isolation_penalty`: the most that a slice loses when its neighbours show no tumour.
    `mask_offset`: added to the tumour mask's logits.
    `type_temperature`, `closeup_temperature`: divide the U-Nets' and the close-up classifier's type logits.
    `min_type_probability`: a type is named if the probability of a tumour of that type reaches it, and the
        lesion's novelty is at most `novelty_limit`.
    """

    picture: Curve = _DEFAULT_PICTURE_CURVE
    volume: Curve = _DEFAULT_VOLUME_CURVE
    candidate_logit: float = -1.0
    finding_logit: float = -2.0
    suspect_logit: float = -1.0
    isolation_penalty: float = 2.5
    mask_offset: float = 0.6
    type_temperature: float = 1.0
    closeup_temperature: float = 1.0
    min_type_probability: float = 0.6
    novelty_limit: float | None = None

    @property
    def certain_score(self) -> float:
        """A run of suspects with a score above it needs no check."""
        return self.volume.midpoint + _CERTAIN_MARGIN

    def get_curve(self, is_volume: bool) -> Curve:
        return self.volume if is_volume else self.picture

    def compute_type_shares(self, unet_logits: Array, closeup_logits: Array | None = None) -> Array:
        """The mean of both classifiers' probabilities. Where they disagree, no type gets much over half."""
        shares = softmax(unet_logits / self.type_temperature)
        if closeup_logits is None:
            return shares
        return (shares + softmax(closeup_logits / self.closeup_temperature)) / 2

    def decide_label(
        self,
        score: float,
        is_volume: bool,
        type_shares: Mapping[str, float],
        novelty: float,
        threshold: float = 0.5,
    ) -> Prediction:
        """`type_shares` sum to 1, and include `tumor`, which stands for every other type."""
        curve = self.get_curve(is_volume)
        tumor_probability = 1 / (1 + math.exp(-curve.compute_log_odds(score)))
        probabilities = {name: tumor_probability * share for name, share in type_shares.items()}
        label = max(probabilities, key=probabilities.__getitem__)
        is_novel = self.novelty_limit is not None and novelty > self.novelty_limit
        if score < curve.compute_min_score(threshold):
            label = NO_TUMOR
        elif probabilities[label] < self.min_type_probability or is_novel:
            label = UNSURE_TYPE
        return Prediction(label, tumor_probability, {NO_TUMOR: 1 - tumor_probability, **probabilities})
