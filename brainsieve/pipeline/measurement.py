"""Step 4, `measure_study`: the sizes, lesions and notes of the fused segmentation."""

from collections.abc import Sequence

import numpy as np

from brainsieve.imaging.measuring import measure_areas, measure_part_volumes
from brainsieve.imaging.volume import Array, Mask
from brainsieve.ingest.candidates import SEQUENCE_PRIORITY
from brainsieve.pipeline.fusion import FusedSegmentation
from brainsieve.pipeline.other_findings import detect_other_findings
from brainsieve.pipeline.preprocessing import PreprocessedSeries
from brainsieve.pipeline.series_segmentation import SeriesSegmentation
from brainsieve.pipeline.snapshots import measure_sizes, sum_diameter_products
from brainsieve.schema.scores import Matrix, Measurements, Placement
from brainsieve.schema.sizes import Size

_REVERSED_NOTE = "the head lies the other way round than its header says, so left and right are unknown"
_VENTRICLES_MNI = (0, -15, 15, 1)  # homogeneous coordinates


def measure_study(
    fused: FusedSegmentation,
    segmentations: Sequence[SeriesSegmentation],
    reference_series: PreprocessedSeries,
    notes: Sequence[str],
    caution: str | None,
) -> Measurements:
    """`reference_series` is the first of `segmentations`. Its voxels are not read."""
    reference, pose = segmentations[0], segmentations[0].view.space.pose
    if (key_slice := find_key_slice(fused.mask)) is None:
        key_slice = _find_ventricle_slice(reference_series, reference)
    if reference.has_orientation and pose is not None and pose.is_reversed:
        notes = [*notes, _REVERSED_NOTE]
    series = [segmentation.series for segmentation in segmentations]
    return Measurements(
        **measure_areas(fused.mask, key_slice, reference.geometry.affine),
        **measure_part_volumes(fused.parts, reference.geometry.affine),
        tumor_volume_ml=fused.volume_ml,
        key_slice=key_slice,
        lesions=fused.lesions,
        other_findings=detect_other_findings(segmentations),
        series=series,
        sequences=[name for name in SEQUENCE_PRIORITY if any(member.sequence == name for member in series)],
        notes=list(dict.fromkeys(notes)),
        caution=caution,
    )


def find_key_slice(mask: Mask) -> int | None:
    """The index of the slice with the largest area of `mask`, or None if `mask` is empty."""
    marked = np.flatnonzero(mask.any(axis=(1, 2))).tolist()
    return max(marked, key=lambda index: np.count_nonzero(mask[index]), default=None)


def compute_placement(
    segmentations: Sequence[SeriesSegmentation], measurements: Measurements, *, is_fused: bool = True
) -> Placement:
    """Unless `is_fused`, the mask is of the first of `segmentations` alone, and so are the sizes."""
    space = segmentations[0].view.space
    fused_size = Size(
        measurements.tumor_volume_ml,
        measurements.enhancing_volume_ml,
        sum_diameter_products(measurements.lesions),
    )
    return Placement(
        to_first=[
            None if other.view.space is space else _round_affine(other.view.space.compute_transform_to(space))
            for other in segmentations
        ],
        to_atlas=_round_affine(space.pose.to_atlas if space.pose else None),
        sizes=measure_sizes(segmentations if is_fused else segmentations[:1], fused_size),
    )


def _round_affine(affine: Array | None) -> Matrix | None:
    return None if affine is None else affine.round(4).tolist()


def _find_ventricle_slice(preprocessed: PreprocessedSeries, segmentation: SeriesSegmentation) -> int:
    """The index of the slice through the lateral ventricles; without a pose, the head's middle slice."""
    head_slices, to_atlas = preprocessed.crop.find_tissue_slices(0.5), segmentation.geometry.to_atlas
    index = np.median(head_slices) if to_atlas is None else np.linalg.solve(to_atlas, _VENTRICLES_MNI)[0]
    return round(float(np.clip(index, head_slices[0], head_slices[-1])))
