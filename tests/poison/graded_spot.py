"""A method for testing thresholds: the brightest voxels are a lesion, and their value gives its log odds."""

import math
from dataclasses import dataclass

import numpy as np

from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.methods import NETWORK_EMBEDDING, Outline
from brainsieve.models import Model
from brainsieve.schema.findings import NO_TUMOR, Prediction

EVEN_ODDS_VALUE, VALUES_PER_LOG_ODDS = 230, 5


@dataclass(frozen=True)
class GradedSpot:
    model: Model

    def segment(self, crop, has_mask):
        voxels = crop.volume.voxels
        peak = int(voxels.max())
        log_odds, lesion = (peak - EVEN_ODDS_VALUE) / VALUES_PER_LOG_ODDS, ScoreMap.from_mask(voxels == peak)
        return Outline(
            lesion if log_odds >= 0 else ScoreMap.from_mask(np.zeros(voxels.shape, bool)),
            flagged=log_odds >= 0,
            evidence={"log_odds": log_odds},
            log_odds=log_odds,
            candidate=None if log_odds >= 0 else lesion,
            embeddings={NETWORK_EMBEDDING: np.float16([peak, -1])},
            slice_embeddings={index: np.float16([peak, index]) for index in range(len(voxels))},
        )

    def extract(self, image, mask, evidence, lesions):
        return {"area": float(mask.sum()), "log_odds": max(one.get("log_odds", 0) for one in evidence)}

    def classify(self, features):
        probability = 1 / (1 + math.exp(-features["log_odds"]))
        label = "glioma" if probability >= self.model.threshold else NO_TUMOR
        return Prediction(label, probability, {"glioma": probability, NO_TUMOR: 1 - probability})


def load(model):
    return GradedSpot(model)
