"""A model's inference sessions: the student, and the U-Nets, of which the first is the refiner."""

from functools import cache, cached_property

import numpy as np

from brainsieve.imaging.volume import Array
from brainsieve.methods.network.manifest import NetworkManifest, load_unet
from brainsieve.methods.network.outputs import COARSE_SIZE, SliceLogits, run_trimmed
from brainsieve.models import Model
from brainsieve.models.inference import Graph


class Networks:
    """Each session is created on first use. `images` are uint8 with shape (slices, size, size)."""

    def __init__(self, model: Model, manifest: NetworkManifest) -> None:
        self._model, self._student_graph = model, manifest.student_graph
        self._load_unet = cache(lambda index: load_unet(model.read(manifest.unet_graphs[index])))
        self._margin = manifest.trimmed_margin
        self.unet_count = len(manifest.unet_graphs)

    @cached_property
    def _student(self) -> Graph | None:
        return Graph(self._model.read(self._student_graph)) if self._student_graph else None

    def run_student(self, images: Array) -> tuple[Array, Array]:
        """Each slice's logit of a tumour, and of another disease. Those that a model lacks are infinite."""
        logits = np.full((2, len(images)), np.inf)
        if self._student:
            outputs: Array = np.array(run_trimmed(self._student, images, self._margin)).T
            logits[: len(outputs)] = outputs
        return logits[0], logits[1]

    def run_unet(self, index: int, images: Array) -> list[SliceLogits]:
        """A U-Net with an odd `index` sees the slices mirrored, so that their errors differ more."""
        margin = self._margin if images.shape[1] == COARSE_SIZE else 0
        return SliceLogits.predict(self._load_unet(index), images, margin=margin, mirrored=index % 2 == 1)
