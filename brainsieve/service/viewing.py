"""Serves an analysis's series at full resolution from their source, and its mask for editing."""

import threading
from dataclasses import replace
from functools import lru_cache

import numpy as np
from cachetools import LRUCache, cached

from brainsieve.db.queries.views import StudyView
from brainsieve.db.record import analyses
from brainsieve.errors import Conflict, NotFound, Skipped, Unreadable
from brainsieve.follow_up.matching import register_snapshots
from brainsieve.ingest import encode_volume, read_volume
from brainsieve.ingest.slicer_segmentations import encode_segmentation
from brainsieve.pipeline.correcting import PlacedSeries
from brainsieve.schema.findings import Series
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.context import Service
from brainsieve.service.inputs import load_analysis_parts, load_stored_masks, open_study
from brainsieve.service.shared_models import fetch_model
from brainsieve.service.tools.masks import load_display_labels

_SERIES_CACHE_BYTES = 256 << 20


def encode_series(
    service: Service,
    view: StudyView,
    series_index: int,
    *,
    labels: bool,
    onto: StudyView | None,
    tool: str | None = None,
) -> bytes:
    """Return a series of `view` as NIfTI in canonical orientation; with `labels`, the mask instead.

    With `tool`, that is the tool's mask.

    The affine maps to the patient coordinates (mm) of the reference series, whose `series_index` is 0. If
    `onto` is given, it maps to those of that study's reference series, by rigid registration.
    """
    series = load_series(service, view, 0 if labels else series_index)
    transform = (
        np.eye(4)
        if onto is None
        else register_snapshots(
            load_series(service, onto, 0).snapshot(), load_series(service, view, 0).snapshot()
        )
    )
    if labels and tool is not None:
        volume = series.shown(load_display_labels(service, view, tool))
    elif labels:
        mask, parts = load_stored_masks(service, view, series.source)
        background = np.zeros(series.source.voxels.shape, np.uint8)
        volume = series.shown(background + (0 if mask is None else mask if parts is None else parts))
    else:
        with service.engine.connect() as connection:
            placement = analyses.get_placement(connection, view.row.analysis_id)
        if placement and (to_reference := placement["to_first"][series_index]):
            transform = transform @ to_reference
        volume = series.shown()
    assert volume.affine is not None
    return encode_volume(replace(volume, affine=transform @ volume.affine))


def encode_slicer_segmentation(service: Service, view: StudyView) -> bytes:
    """Return the stored mask of `view` as a `.seg.nrrd`, in parts if it has them. Raises `NotFound`."""
    row = view.row
    if row.mask is None:
        raise NotFound(f"study {view.id} has no mask: it is {row.label or row.status}")
    labels = read_volume(service.store.url(f"{row.folder}/{row.parts_mask or row.mask}"))
    if labels.affine is None:
        raise NotFound(f"study {view.id} is a picture, whose mask is a PNG")
    checksum = row.series[0].get("checksum")
    return encode_segmentation(labels, in_parts=row.parts_mask is not None, series_checksum=checksum)


def load_series(service: Service, view: StudyView, series_index: int) -> PlacedSeries:
    """Load a series of `view` from its source, or from the cache. Raises `NotFound` or `Conflict`."""
    row = view.row
    if series_index >= len(row.series or ()):
        raise NotFound(f"study {view.id} has no series {series_index}")
    brain_only = _is_brain_only_model(service.store, row.method, row.model_checksum)
    try:
        return _read_series(service, row.analysis_id, Series(**row.series[series_index]), brain_only)
    except (Skipped, Unreadable) as error:
        raise Conflict(f"the study cannot be read again: {error}") from error


@lru_cache(maxsize=8)
def _is_brain_only_model(store: ArtifactStore, method: str, checksum: str) -> bool:
    """Return whether the model analyses brain images only. True if the model is unavailable."""
    model = fetch_model(store, method, checksum)
    return model is None or model.brain_only


def _estimate_cached_bytes(series: PlacedSeries) -> int:
    """Return the cache weight, clipped so that the largest series fits and at most eight are cached."""
    source, analysed = series.source.voxels, series.analysed.voxels
    byte_count = source.nbytes + (0 if np.may_share_memory(source, analysed) else analysed.nbytes)
    return min(max(byte_count, _SERIES_CACHE_BYTES // 8), _SERIES_CACHE_BYTES)


@cached(LRUCache(_SERIES_CACHE_BYTES, _estimate_cached_bytes), condition=threading.Condition())
def _read_series(service: Service, analysis_id: int, series: Series, brain_only: bool) -> PlacedSeries:
    with open_study(service, load_analysis_parts(service, analysis_id)) as study:
        return PlacedSeries.of(study.load(series), brain_only=brain_only)
