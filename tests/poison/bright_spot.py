"""A method for testing the service: white voxels are a tumour. It is instant, and needs no training."""

import sys

from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.methods import Outline
from brainsieve.schema.findings import NO_TUMOR, Prediction


def load(model):
    return sys.modules[__name__]


def segment(crop, has_mask):
    mask = crop.volume.voxels >= 255
    return Outline(ScoreMap.from_mask(mask), flagged=bool(mask.any()))


def extract(image, mask, evidence, lesions):
    return {"area": float(mask.sum())}


def classify(features):
    probability = 0.9 if features["area"] else 0.1
    label = "glioma" if features["area"] else NO_TUMOR
    return Prediction(label, probability, {"glioma": probability, NO_TUMOR: 1 - probability})
