"""Records a reviewer's corrected mask, or restores an earlier one."""

import base64
import io
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from brainsieve.db.queries import views
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import pending_deletions
from brainsieve.db.record import analyses, corrections, scores
from brainsieve.db.record.analysis_rules import is_flagged
from brainsieve.errors import BrainsieveError, Conflict, Skipped, Unreadable
from brainsieve.imaging.volume import Array, Mask
from brainsieve.ingest.uploaded_masks import UploadedMask, check_mask_complexity, read_uploaded_mask
from brainsieve.methods import Method, load_method
from brainsieve.models import load_model
from brainsieve.pipeline.corrected_lesions import measure_edited_mask
from brainsieve.pipeline.correcting import (
    ModelResult,
    PlacedSeries,
    agrees_with_parts,
    build_correction,
    derive_parts,
)
from brainsieve.pipeline.embeddings import find_slice_embedding
from brainsieve.pipeline.mask_alignment import align_mask
from brainsieve.schema.field_types import from_json
from brainsieve.schema.findings import Lesion
from brainsieve.schema.records import Status
from brainsieve.schema.scores import SLICE_EMBEDDINGS_FILE, Embedding
from brainsieve.schema.tools import is_reviewer
from brainsieve.service.artifacts import generate_directory_name
from brainsieve.service.context import Service
from brainsieve.service.follow_up import load_snapshot
from brainsieve.service.inputs import load_stored_masks
from brainsieve.service.shared_models import fetch_model
from brainsieve.service.viewing import load_series

_MAX_WRITE_SECONDS = 3600

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Masks:
    """A tumour's `whole` mask (bool) and its `parts` (uint8), on the reference series' upright grid."""

    whole: Mask
    parts: Array | None

    def equals(self, other: _Masks) -> bool:
        """Empty masks are equal whether or not they are in parts."""
        if not np.array_equal(self.whole, other.whole):
            return False
        if self.parts is None or other.parts is None:
            return self.parts is other.parts or not self.whole.any()
        return np.array_equal(self.parts, other.parts)


def apply_correction(
    service: Service,
    view: StudyView,
    mask_file: IO[bytes],
    *,
    in_parts: bool | None,
    actor: str,
    version: int | None,
) -> None:
    """Add an analysis with the corrected mask in `mask_file`, and keep the model's analysis.

    If the mask reverts a correction to the model's own, restore that analysis instead. If it is the current
    correction of `actor`, do nothing. `version` is the study's expected version, by default that in `view`.
    """
    row, series = view.row, load_series(service, view, 0)
    version = row.version if version is None else version
    upload = _read_mask(view, mask_file, series)
    labels = align_mask(upload, series, _iterate_series(service, view))
    check_mask_complexity(labels)
    with service.engine.connect() as connection:
        model_analysis_id = row.model_analysis_id or row.analysis_id
        model_view = views.get_study_view(connection, row.id, model_analysis_id, features=True)
    earlier = _load_masks(service, view, series)
    is_restorable = row.outlined_by and is_reviewer(actor) and _has_stored_mask(service, model_view)
    model_masks = _load_masks(service, model_view, series) if is_restorable else None

    in_parts = in_parts if upload.in_parts is None else upload.in_parts
    if in_parts is None:
        in_parts = any(agrees_with_parts(labels, known.parts) for known in (earlier, model_masks) if known)
    lesions = [from_json(Lesion, lesion) for lesion in view.lesions]
    measured = measure_edited_mask(labels > 0, earlier.whole, lesions, series.geometry)
    if not measured.lesions and not is_reviewer(actor):
        raise Skipped("the tool's mask has no lesion")
    parts = derive_parts(labels * measured.mask, earlier.parts, in_parts=in_parts)
    masks = _Masks(measured.mask, parts)
    if (row.outlined_by == actor or not is_flagged(row)) and masks.equals(earlier):
        return
    if not measured.lesions and not is_flagged(model_view.row):
        with service.engine.begin() as connection:
            corrections.restore_cleared_analysis(connection, row, actor, version)
        return
    if measured.lesions and model_masks and masks.equals(model_masks):
        restore_mask(service, view, model_view, actor=actor, version=version)
        return

    with service.engine.connect() as connection:  # before any artifact is written
        corrections.check_version(connection, row.id, actor, version)
    correction = build_correction(series, measured, parts, _load_model_result(service, model_view, view))
    embeddings = _find_embeddings(service, model_view, measured.lesions)
    directory = generate_directory_name("studies")
    with service.engine.begin() as connection:
        pending_deletions.schedule_deletions(connection, [directory], after_seconds=_MAX_WRITE_SECONDS)
    for name, content in correction.files.items():
        service.store.write(f"{directory}/{name}", content)
    columns = correction.fields | {"folder": directory}
    with service.engine.begin() as connection:
        corrections.add_correction(connection, row, columns, measured.lesions, embeddings, actor, version)


def restore_mask(
    service: Service, view: StudyView, earlier: StudyView, *, actor: str, version: int | None
) -> None:
    """Make the analysis of `earlier` current in place of that of `view`. Raises `Conflict`.

    An analysis of other files cannot be current, so its mask is applied as a correction by `actor` instead.
    The only result without a mask that can be restored is the one that `view` corrects.
    """
    row, target = view.row, earlier.row
    if target.analysis_id == row.analysis_id:
        return
    is_cleared_original = target.analysis_id == row.model_analysis_id and not is_flagged(target)
    if target.status != Status.DONE or not (is_cleared_original or _has_stored_mask(service, earlier)):
        raise Conflict(f"analysis {target.analysis_id} of study {row.id} has no mask to restore")
    with service.engine.begin() as connection:
        if corrections.has_same_images(connection, row.analysis_id, target.analysis_id):
            expected_version = row.version if version is None else version
            corrections.restore_analysis(connection, row, target.analysis_id, actor, expected_version)
            return
    content = io.BytesIO(service.store.read(f"{target.folder}/{target.parts_mask or target.mask}"))
    apply_correction(service, view, content, in_parts=bool(target.parts_mask), actor=actor, version=version)


def _read_mask(view: StudyView, mask_file: IO[bytes], series: PlacedSeries) -> UploadedMask:
    try:
        upload = read_uploaded_mask(mask_file, series.source)
    except (Skipped, Unreadable) as error:
        raise BrainsieveError(f"the mask cannot be read: {error}") from error
    checksums = {one.get("checksum") for one in view.row.series}  # 0.1.0 stored none
    if None not in checksums and not upload.header.series_checksums <= checksums:
        raise BrainsieveError(f"the mask was downloaded for another study than {view.id}")
    return upload


def _iterate_series(service: Service, view: StudyView) -> Iterator[tuple[PlacedSeries, Array]]:
    """Yield each readable series, with the transform from its millimetres to the reference series'."""
    with service.engine.connect() as connection:
        placement = analyses.get_placement(connection, view.row.analysis_id)
    for index in range(len(view.row.series)):
        try:
            series = load_series(service, view, index)
        except Conflict:
            continue
        yield series, np.array((placement and placement["to_first"][index]) or np.eye(4))


def _has_stored_mask(service: Service, view: StudyView) -> bool:
    return bool(view.row.mask) and service.store.exists(f"{view.row.folder}/{view.row.mask}")


def _load_masks(service: Service, view: StudyView, series: PlacedSeries) -> _Masks:
    """Return the stored masks. That of a result without a tumour is empty."""
    try:
        whole, parts = load_stored_masks(service, view, series.source)
    except Unreadable as error:
        raise Conflict(f"the stored mask of study {view.id} cannot be read: {error}") from error
    whole = np.zeros(series.source.voxels.shape, bool) if whole is None else whole
    upright_parts = None if parts is None else series.shown(parts).voxels
    return _Masks(np.ascontiguousarray(series.shown(whole).voxels), upright_parts)


def _load_model_result(service: Service, model_view: StudyView, view: StudyView) -> ModelResult:
    """`view` is the result that is edited. Its snapshot serves if that of `model_view` is lost."""
    row = model_view.row
    with service.engine.connect() as connection:
        placement = analyses.get_placement(connection, row.analysis_id)
    # A cleared result's directory has a snapshot if a lower threshold would flag it.
    snapshots = (load_snapshot(service.store, one.folder) for one in (row, view.row) if is_flagged(one))
    snapshot = next(filter(None, snapshots), None)
    features = json.loads(row.features or "{}")
    return ModelResult(row.key_slice, features, _load_method(service, model_view), placement, snapshot)


def _find_embeddings(
    service: Service, model_view: StudyView, lesions: Sequence[Lesion]
) -> list[Embedding | None]:
    """Return the network's embedding of each corrected lesion, or None if the model stored none.

    An unchanged lesion keeps the model's. Any other gets that of its central slice of the reference series.
    """
    row = model_view.row
    with service.engine.connect() as connection:
        stored = scores.list_analysis_embeddings(connection, row.analysis_id)
    by_centre = {
        tuple(lesion["centre_voxel"]): base64.b64encode(embedding).decode()
        for lesion, embedding in zip(model_view.lesions, stored, strict=False)
        if embedding
    }
    try:
        content = service.store.read(f"{row.folder}/{SLICE_EMBEDDINGS_FILE}")
    except FileNotFoundError:
        content = None
    return [
        by_centre.get(tuple(lesion.centre_voxel))
        or (find_slice_embedding(content, lesion.centre_voxel[0]) if content else None)
        for lesion in lesions
    ]


def _load_method(service: Service, view: StudyView) -> Method | None:
    """Load the method of `view` with its own model, or else with the shipped one."""
    row = view.row
    try:
        return load_method(
            fetch_model(service.store, row.method, row.model_checksum) or load_model(row.method)
        )
    except (BrainsieveError, ImportError, KeyError, TypeError) as error:  # a model of an earlier release
        logger.warning(
            "cannot load the method %s, so a correction has no features", row.method, exc_info=error
        )
        return None
