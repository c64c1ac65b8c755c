"""A second classifier of a lesion's type: a frozen general image encoder and a linear layer.

Such an encoder has learnt nothing of the training scanners, so its features generalise to other hospitals.
"""

import io

import cv2
import numpy as np

from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array
from brainsieve.models import Model
from brainsieve.models.inference import Graph

ENCODER_GRAPH, CLASSIFIER_FILE = "encoder.onnx", "classifier.npz"
TYPED_SEQUENCES = ("t1c", "unknown")  # on any other, all real training examples are gliomas
CROP_SIZE = 256
CLOSEUP_SIZE = 168  # it shows half the crop's width


def extract_closeup(image: Array, mask: Array) -> Array:
    """The cropped `image` and its `mask` around the mask's centre: (2, CLOSEUP_SIZE, CLOSEUP_SIZE)."""
    weights, shape = mask.astype(np.float32), (CLOSEUP_SIZE, CLOSEUP_SIZE)
    moments, zoom = cv2.moments(weights), 2 * CLOSEUP_SIZE / len(image)
    shift = [CLOSEUP_SIZE / 2 - zoom * moments[name] / moments["m00"] for name in ("m10", "m01")]
    matrix = np.column_stack([zoom * np.eye(2), shift])
    magnified = cv2.warpAffine(image.astype(np.float32), matrix, shape, flags=cv2.INTER_CUBIC)
    return np.stack([magnified, cv2.warpAffine(weights, matrix, shape)])


class CloseupClassifier:
    def __init__(self, model: Model) -> None:
        arrays = np.load(io.BytesIO(model.read(CLASSIFIER_FILE)))
        self._encoder = Graph(model.read(ENCODER_GRAPH))
        self._weights, self._bias = arrays["weights"], arrays["bias"]

    def compute_embedding(self, crop: HeadCrop, tumor: ScoreMap) -> Array:
        """The encoder's features of the slice with the largest area of `tumor`."""
        largest = np.count_nonzero(tumor.values > 0, axis=(1, 2)).argmax()
        slices = np.array([round(tumor.affine[0] @ [largest, 0, 0, 1])])
        image = crop.images(slices, CROP_SIZE)
        logits = tumor.resample_to_grid(ScoreMap(image, crop.to_voxels(CROP_SIZE, slices)))[0]
        return self._encoder.run(extract_closeup(image[0], logits >= min(0, logits.max()))[None])[0][0]

    def compute_logits(self, embedding: Array) -> Array:
        """A logit for each of the model's types."""
        return self._weights @ embedding + self._bias
