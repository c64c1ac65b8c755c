"""Selects the embeddings that are stored with an analysis, and gives a corrected lesion one."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np

from brainsieve.imaging.volume import Array, transform_points
from brainsieve.pipeline.series_segmentation import SeriesSegmentation
from brainsieve.schema.findings import Lesion
from brainsieve.schema.scores import EMBEDDING_DTYPE, Embedding, SeriesScores


def encode_embedding(vector: Array) -> Embedding:
    return base64.b64encode(vector.astype(EMBEDDING_DTYPE).tobytes()).decode()


def decode_embeddings(embeddings: Mapping[str, Embedding]) -> dict[str, Array]:
    """Return each vector by name: float16, read-only, with shape (length,)."""
    return {name: np.frombuffer(base64.b64decode(text), EMBEDDING_DTYPE) for name, text in embeddings.items()}


def build_series_scores(segmentation: SeriesSegmentation) -> SeriesScores:
    outline = segmentation.outline
    return SeriesScores(
        segmentation.series.sequence,
        float(outline.log_odds),
        bool(outline.flagged),
        dict(outline.evidence),
        {name: encode_embedding(vector) for name, vector in outline.embeddings.items()},
    )


def select_main_embeddings(supporting: Sequence[SeriesSegmentation]) -> dict[str, Embedding]:
    """Each embedding of the main lesion, from T1 after contrast or else from the first series with it."""
    ordered = sorted(supporting, key=lambda segmentation: segmentation.series.sequence != "t1c")
    return {
        name: encode_embedding(vector)
        for segmentation in reversed(ordered)
        for name, vector in segmentation.outline.embeddings.items()
    }


def list_lesion_embeddings(
    lesions: Sequence[Lesion], segmentations: Sequence[SeriesSegmentation]
) -> list[Embedding | None]:
    """The network's embedding of each lesion, from the series that it was measured on."""

    def find_embedding(lesion: Lesion) -> Embedding | None:
        owner, centre = segmentations[lesion.series], np.array([lesion.centre_voxel])
        if lesion.series and (affine := segmentations[0].compute_affine_to(owner)) is not None:
            centre = transform_points(centre, np.linalg.solve(owner.view.affine, affine))
        vector = owner.outline.get_lesion_embedding(centre[0, 0])
        return None if vector is None else encode_embedding(vector)

    return list(map(find_embedding, lesions))


def encode_slice_embeddings(slice_embeddings: Mapping[int, Array]) -> bytes:
    """The content of `SLICE_EMBEDDINGS_FILE`, or no bytes if `slice_embeddings` is empty."""
    if not slice_embeddings:
        return b""
    shape = next(iter(slice_embeddings.values())).shape
    rows = np.array(list(slice_embeddings.items()), [("index", "<i4"), ("vector", EMBEDDING_DTYPE, shape)])
    np.save(buffer := io.BytesIO(), rows, allow_pickle=False)
    return buffer.getvalue()


def find_slice_embedding(content: bytes, slice_index: float) -> Embedding:
    """The embedding of the slice nearest to `slice_index`, in the `content` of `SLICE_EMBEDDINGS_FILE`."""
    rows = np.load(io.BytesIO(content))
    return encode_embedding(rows["vector"][np.abs(rows["index"] - slice_index).argmin()])
