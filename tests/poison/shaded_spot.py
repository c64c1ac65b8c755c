"""`bright_spot` with an embedding: the mean grey levels of the image's left and right halves."""

import sys
from dataclasses import replace

import numpy as np

from brainsieve.methods import NETWORK_EMBEDDING, bright_spot
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE, Prediction

extract = bright_spot.extract


def load(model):
    return sys.modules[__name__]


def segment(crop, has_mask):
    voxels, outline = crop.volume.voxels, bright_spot.segment(crop, has_mask)
    embedding = np.array([half.mean() for half in np.array_split(voxels, 2, axis=2)], np.float16)
    return replace(
        outline,
        log_odds=4 if outline.flagged else -4,
        embeddings={NETWORK_EMBEDDING: embedding},
        slice_embeddings=dict.fromkeys(range(len(voxels)), embedding),
    )


def classify(features):
    probability = 0.98 if features["area"] else 0.02
    label = UNSURE_TYPE if features["area"] else NO_TUMOR
    return Prediction(label, probability, {UNSURE_TYPE: probability, NO_TUMOR: 1 - probability})
