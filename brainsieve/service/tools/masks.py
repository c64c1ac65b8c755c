"""Loads a tool's stored mask, and makes it the study's current one."""

import io
from collections.abc import Mapping

import numpy as np

from brainsieve.db.queries import views
from brainsieve.db.queries.views import StudyView
from brainsieve.db.record import tool_results
from brainsieve.db.record.tool_results import StoredResult
from brainsieve.errors import Conflict, Skipped, TooLarge, Unreadable
from brainsieve.imaging.volume import Array, Volume
from brainsieve.ingest import encode_volume, read_volume
from brainsieve.schema.findings import NO_TUMOR, Series
from brainsieve.schema.records import LabelSource
from brainsieve.schema.tools import MaskUse, is_reviewer
from brainsieve.service.context import Service
from brainsieve.service.errors import Postponed
from brainsieve.service.tools.config import MAX_LABEL, WHOLE_TUMOR, classify_labels


def load_labels(service: Service, result: StoredResult) -> Volume:
    """Return a result's label map, on the grid of the reference series. Raises `Unreadable`."""
    assert result.mask_name is not None
    return read_volume(service.store.url(result.mask_name))


def convert_to_tumor_labels(labels: Array, label_names: Mapping[str, str]) -> tuple[Array, bool]:
    """Return the tumour in `labels` as uint8, and whether that has the labels of `PART_NAMES` or only 1."""
    classes = classify_labels(label_names)
    in_parts = bool(classes) and WHOLE_TUMOR not in classes.values()
    lookup_table = np.zeros(MAX_LABEL + 1, np.uint8)
    lookup_table[list(classes)] = list(classes.values()) if in_parts else 1
    tumor_labels, is_labelled = np.zeros(labels.shape, np.uint8), labels > 0
    tumor_labels[is_labelled] = lookup_table[labels[is_labelled]]  # most voxels are background
    return tumor_labels, in_parts


def load_display_labels(service: Service, view: StudyView, tool: str) -> Array:
    """Return the tool's mask as the viewer shows a model's. If no label is tumour, all are shown as 1.

    Raises `NotFound`, or `Conflict` if the mask is lost or is not on the reference series of `view`.
    """
    with service.engine.connect() as connection:
        result = tool_results.get_result_with_mask(connection, view.row.id, tool)
        if not tool_results.is_on_reference_series(connection, result, view.row.analysis_id):
            raise Conflict(f"the tool {tool} ran on other images of study {view.id}; run it again")
    try:
        labels = load_labels(service, result).voxels
    except Unreadable as error:
        raise Conflict(f"the mask of the tool {tool} cannot be read; run it again") from error
    if not classify_labels(result.labels):
        return (labels > 0).astype(np.uint8)
    return convert_to_tumor_labels(labels, result.labels)[0]


def use_mask(service: Service, result: StoredResult) -> MaskUse:
    """Make the tumour in `result` the study's current mask, unless a reviewer has decided otherwise.

    Raises `Postponed` if the study has changed meanwhile, so that the job checks it again.
    """
    from brainsieve.service.correcting import apply_correction  # it imports this module

    if result.mask_name is None:
        return MaskUse.NO_MASK
    with service.engine.connect() as connection:
        view = views.get_study_view(connection, result.study_id)
        if not tool_results.is_on_reference_series(connection, result, view.row.analysis_id):
            raise Postponed(0)
        is_reverted = tool_results.is_reverted(connection, result, view.row.analysis_id)
    row = view.row
    if row.analysis_id == result.mask_analysis_id:
        return MaskUse.USED
    if is_reviewer(row.outlined_by) or is_reverted:
        return MaskUse.KEPT_REVIEWER_MASK
    if (row.final_label, row.final_label_source) == (NO_TUMOR, LabelSource.REVIEWER):
        return MaskUse.KEPT_REVIEWER_VERDICT
    labels = load_labels(service, result)
    tumor_labels, in_parts = convert_to_tumor_labels(labels.voxels, result.labels)
    if not tumor_labels.any():
        return MaskUse.EMPTY_MASK
    mask_file = io.BytesIO(encode_volume(Volume(tumor_labels, labels.affine, Series())))
    try:
        apply_correction(
            service, view, mask_file, in_parts=in_parts, actor=result.author, version=row.version
        )
    except Skipped:
        return MaskUse.EMPTY_MASK
    except TooLarge:
        return MaskUse.UNUSABLE_MASK
    except Conflict:
        with service.engine.connect() as connection:
            if views.get_study_view(connection, row.id).row.version != row.version:
                raise Postponed(0) from None
        raise
    with service.engine.begin() as connection:
        tool_results.store_mask_analysis(connection, result)
    return MaskUse.USED
