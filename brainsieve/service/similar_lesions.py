"""Finds the nearest lesions of other patients, by an exact cosine search of their stored embeddings.

A process caches the embeddings, and checks that cache against SQL in every search.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from sqlalchemy import Connection, Engine

from brainsieve.db.queries import similar_lesions as queries
from brainsieve.db.queries.views import get_study_view
from brainsieve.errors import Conflict
from brainsieve.schema.adaptation import NoSimilarReason, SimilarLesion, SimilarLesions
from brainsieve.schema.field_types import from_json
from brainsieve.schema.scores import EMBEDDING_DTYPE
from brainsieve.service.context import Service

_PAGE_SIZE = 200  # hits that are joined with their studies at a time
_MAX_HITS = 10_000  # bounds a search whose nearest lesions all belong to a few patients
_REASON_TEXTS = {
    NoSimilarReason.NO_LESION: "the study has no outlined lesion",
    NoSimilarReason.NO_EMBEDDING: "its result has no embedding; recompute the study with the method network",
}


class _Block(NamedTuple):
    """`keys`: (lesions, 2), analysis id and lesion number. `vectors`: (lesions, length), unit norm."""

    signature: queries.Signature
    keys: NDArray[np.int64]
    vectors: NDArray[np.float32]


_cache = LRUCache[tuple[Engine, str], dict[int, _Block]](maxsize=2)  # by database and segmenter version
_cache_lock = threading.Lock()


def find_similar_lesions(service: Service, study_id: int, limit: int, *, actor: str) -> SimilarLesions:
    """Return the nearest lesion of each of `limit` other patients. Raises `NotFound` or `Conflict`.

    The studies that `actor` is reading blinded can be neither the query nor a result.
    """
    with service.engine.connect() as connection:
        view = get_study_view(connection, study_id)
        study, blinded_ids = view.row, queries.list_blinded_study_ids(connection, actor)
        if study.id in blinded_ids:
            raise Conflict(f"study {study_id} is in your blinded reading, so its similar lesions are hidden")
        embedding = queries.get_main_embedding(connection, study.analysis_id) if view.lesions else None
        if embedding is None:
            reason = NoSimilarReason.NO_EMBEDDING if view.lesions else NoSimilarReason.NO_LESION
            return SimilarLesions(study_id, reason, _REASON_TEXTS[reason], [])
        blocks = _refresh_blocks(connection, study.segmenter_version)
        items, seen_patients = list[SimilarLesion](), {study.patient or -study.id}
        for row, similarity in _iterate_nearest(connection, blocks, _decode_vectors([embedding])[0]):
            if (patient := row.patient or -row.study_id) in seen_patients or row.study_id in blinded_ids:
                continue
            seen_patients.add(patient)
            items.append(from_json(SimilarLesion, row._asdict() | {"similarity": round(similarity, 4)}))
            if len(items) == limit:
                break
    return SimilarLesions(study_id, None, None, items)


def _refresh_blocks(connection: Connection, segmenter_version: str) -> list[_Block]:
    """Reload the blocks that have changed, and return those with a lesion of `segmenter_version`."""
    with _cache_lock:
        cached, blocks = _cache.get((connection.engine, segmenter_version), {}), {}
        for start, signature in queries.list_block_signatures(connection).items():
            if start in cached and cached[start].signature == signature:
                blocks[start] = cached[start]
                continue
            rows = queries.load_block(connection, start, segmenter_version)
            analysis_ids, numbers, embeddings = zip(*rows, strict=True) if rows else ((), (), ())
            keys = np.array([analysis_ids, numbers], np.int64).T
            blocks[start] = _Block(signature, keys, _decode_vectors(embeddings))
        _cache[connection.engine, segmenter_version] = blocks
    return [block for block in blocks.values() if len(block.keys)]


def _decode_vectors(embeddings: Sequence[bytes]) -> NDArray[np.float32]:
    """Return the unit vectors, shaped (embeddings, length)."""
    values = np.frombuffer(b"".join(embeddings), EMBEDDING_DTYPE).astype(np.float32)
    vectors = values.reshape(len(embeddings), -1 if embeddings else 0)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-12
    return vectors


def _iterate_nearest(
    connection: Connection, blocks: Sequence[_Block], query: NDArray[np.float32]
) -> Iterator[tuple[queries.LesionRow, float]]:
    """Yield the lesions that are still current, with their similarity to `query`, nearest first."""
    if not blocks:
        return
    keys = np.concatenate([block.keys for block in blocks])
    similarities = np.concatenate([block.vectors @ query for block in blocks])
    order = np.argsort(-similarities)[: min(_MAX_HITS, np.isfinite(similarities).sum())]
    for start in range(0, len(order), _PAGE_SIZE):
        page = order[start : start + _PAGE_SIZE]
        rows = queries.load_lesion_rows(connection, set(keys[page, 0].tolist()))
        row_by_key = {(row.analysis_id, row.lesion): row for row in rows}
        for key, similarity in zip(keys[page].tolist(), similarities[page].tolist(), strict=True):
            if row := row_by_key.get(tuple(key)):
                yield row, similarity
