"""A method is three functions and a model. Each is a subpackage of its name that exports `load`."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, Mask
from brainsieve.models import Model
from brainsieve.schema.findings import Lesion, Prediction

Evidence = Mapping[str, float]
DEFAULT_THRESHOLD = Model.threshold
NETWORK_EMBEDDING, ENCODER_EMBEDDING = "network", "encoder"  # keys of `Outline.embeddings`


@dataclass(frozen=True, eq=False)
class Outline:
    """The segmentation of one series. Its score maps have the upright volume's indices as target space.

    `flagged`: this series alone would flag the study at `DEFAULT_THRESHOLD`, whatever the model's threshold.
    `evidence`: passed to the same method's `extract`.
    `clarity`: this segmentation's weight relative to those of other series.
    `tissues`: optional maps of a tumour's `core` and `enhancing` part, an `infarct` and `white_matter`
        disease. Fusion also needs the entry `tumor`, which includes every candidate lesion.
    `image`: the cropped input, for registration and fusion.
    `is_mass`: the segmentation excludes oedema.
    `log_odds`: calibrated, that the series shows a tumour.
    `candidate`: if not `flagged`, the lesion that a lower threshold would flag.
    `embeddings`: float16 vectors of the main lesion or the candidate, by the name of what computed them. They
        are comparable only within one segmenter version.
    `slice_embeddings`: the `NETWORK_EMBEDDING` of the lesion in each analysed slice, by the slice's index.
    """

    tumor: ScoreMap
    flagged: bool
    evidence: Evidence = field(default_factory=dict)
    clarity: float = 1
    tissues: Mapping[str, ScoreMap] = field(default_factory=dict)
    image: ScoreMap | None = None
    is_mass: bool = False
    log_odds: float = 0
    candidate: ScoreMap | None = None
    embeddings: Mapping[str, Array] = field(default_factory=dict)
    slice_embeddings: Mapping[int, Array] = field(default_factory=dict)

    def get_lesion_embedding(self, slice_index: float) -> Array | None:
        """The embedding of the analysed slice nearest to `slice_index` of the upright volume."""
        nearest = min(self.slice_embeddings, key=lambda index: abs(index - slice_index), default=None)
        return None if nearest is None else self.slice_embeddings[nearest]


class Method(Protocol):
    def segment(self, crop: HeadCrop, has_mask: bool) -> Outline:
        """Segment the candidate tumour in one series.

        `has_mask`: an earlier series of the study is flagged. A method may then draw a coarser mask, but its
            scores must not change.
        """

    def extract(
        self, image: Array, mask: Mask, evidence: Sequence[Evidence], lesions: Sequence[Lesion]
    ) -> dict[str, float]:
        """Return finite, named features of the key slice.

        `image`: uint8, shape (row, column).
        `mask`: bool, the same shape. May be empty.
        `evidence`: of each series that flagged the main lesion, or else of all series. The series that was
            segmented is first.
        """

    def classify(self, features: Mapping[str, float]) -> Prediction:
        """Classify the study from the `features` that `extract` returned."""


@lru_cache(maxsize=4)
def load_method(model: Model) -> Method:
    """Load `model` for inference. Call this after forking: inference sessions do not survive a fork."""
    package = importlib.import_module(f"{__name__}.{model.method.replace('-', '_')}")
    method: Method = package.load(model)
    return method
