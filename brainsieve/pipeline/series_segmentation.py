"""Step 2, `segment_series`: the method's tumour mask for one preprocessed series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from brainsieve.anatomy import regions
from brainsieve.anatomy.lesions import Geometry
from brainsieve.anatomy.quality import ImageQuality, measure_quality, remove_rim
from brainsieve.anatomy.space import FieldOfView
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, Mask
from brainsieve.methods import Outline, load_method
from brainsieve.models import Model
from brainsieve.pipeline.clearance import SeriesCoverage
from brainsieve.pipeline.preprocessing import PreprocessedSeries
from brainsieve.schema.findings import SEQUENCE_DISPLAY_NAMES, Series

PILE_UP_NOTE = "the bright rim of a signal void, as from an implant, was not counted as a lesion"
_MIN_RIM_FRACTION = 0.9  # of a series' tumour, for it to be taken for signal pile-up


@dataclass(frozen=True, eq=False)
class SeriesSegmentation:
    """An analysed series, without its voxels. `has_scale` and `has_orientation` describe its header.

    `is_outside_brain`: the method flagged the series, but only for lesions in the neck or the face.
    `notes`: on its image quality.
    `candidate`: the outline that a low enough threshold would flag. None if that lies outside the brain.
    """

    series: Series
    outline: Outline
    view: FieldOfView
    coverage: SeriesCoverage
    has_scale: bool
    has_orientation: bool
    is_outside_brain: bool = False
    notes: Sequence[str] = ()
    candidate: Outline | None = None

    @cached_property
    def reference_score(self) -> float:
        """The series with the highest becomes the reference series. It is 0 unless the series is flagged."""
        tumor = self.outline.tumor.apply_transform(self.view.affine)
        volume_mm3 = np.count_nonzero(tumor.values > 0) * abs(np.linalg.det(tumor.affine))
        return float(self.outline.flagged * self.outline.clarity * (volume_mm3 + 1e-6))

    @cached_property
    def components(self) -> list[ScoreMap]:
        """The 26-connected components of the tumour, each cropped to its bounding box."""
        tumor = self.outline.tumor
        return [_keep_cells(tumor, inside).crop_to_bounds(inside, 2) for inside in _find_components(tumor)]

    @property
    def geometry(self) -> Geometry:
        affine, pose = self.view.affine, self.view.space.pose
        if pose is None:
            return Geometry(affine if self.has_scale else None)
        has_sides = self.has_orientation and pose.has_laterality and not pose.is_reversed
        return Geometry(affine if self.has_scale else None, pose.to_atlas @ affine, has_sides)

    def compute_affine_to(self, other: SeriesSegmentation) -> Array | None:
        """The 4 x 4 affine from this series' voxel indices to the millimetres of `other`; None if unknown."""
        space_to_space = self.view.space.compute_transform_to(other.view.space)
        return None if space_to_space is None else space_to_space @ self.view.affine


def segment_series(
    preprocessed: PreprocessedSeries, model: Model, *, has_mask: bool = False
) -> SeriesSegmentation:
    """`has_mask` is passed to `Method.segment`."""
    crop, volume, pose = preprocessed.crop, preprocessed.crop.volume, preprocessed.pose
    method = load_method(model)
    outline, view = method.segment(crop, has_mask), FieldOfView.from_crop(crop, preprocessed.space)
    quality, is_outside_brain, notes = ImageQuality(), False, list[str]()
    candidate = _flag_candidate(outline)
    if model.brain_only and pose is not None:
        quality, voxel_to_mni = measure_quality(crop, pose), pose.to_atlas @ view.affine
        if candidate and _is_pile_up(candidate.tumor.apply_transform(voxel_to_mni), quality):
            without_rim = method.segment(remove_rim(crop, pose, quality), has_mask)
            if not without_rim.flagged:
                candidate = _flag_candidate(without_rim)
                outline, notes = (without_rim, [PILE_UP_NOTE]) if outline.flagged else (outline, [])
        if candidate and preprocessed.is_peripheral:
            # The series may show the neck or the orbits, on which no method was trained.
            tumor = _remove_extracranial_components(candidate.tumor, voxel_to_mni)
            candidate = replace(candidate, tumor=tumor) if (tumor.values > 0).any() else None
            if outline.flagged:
                is_outside_brain = candidate is None
                outline = replace(outline, tumor=tumor, flagged=not is_outside_brain)
    notes += [str(quality.defect)] if quality.defect else []
    spacing = None if volume.stands_alone else volume.spacing
    coverage = SeriesCoverage(
        series=volume.series,
        defect=volume.doubt or quality.defect,
        view=None if spacing is None else view,
        span_mm=0 if spacing is None else len(crop.find_tissue_slices()) * spacing[0],
        is_sequence_confirmed=preprocessed.is_sequence_confirmed,
        quality=quality,
    )
    return SeriesSegmentation(
        series=volume.series,
        outline=outline,
        view=view,
        coverage=coverage,
        has_scale=volume.affine is not None and volume.measured,
        has_orientation=volume.affine is not None and volume.oriented,
        is_outside_brain=is_outside_brain,
        notes=[f"{SEQUENCE_DISPLAY_NAMES[volume.series.sequence]}: {note}" for note in notes],
        candidate=candidate,
    )


def _flag_candidate(outline: Outline) -> Outline | None:
    """`outline` if it is flagged; else with its candidate as the tumour, or None if the method gave none."""
    if outline.flagged:
        return outline
    return None if outline.candidate is None else replace(outline, tumor=outline.candidate, flagged=True)


def _is_pile_up(tumor_mni: ScoreMap, quality: ImageQuality) -> bool:
    """Whether nearly all of the tumour lies in the rim of an implant's void."""
    if quality.implant_void is None or not (is_tumor := tumor_mni.values > 0).any():
        return False
    return bool(quality.is_in_rim(tumor_mni.get_cell_coordinates(is_tumor)).mean() >= _MIN_RIM_FRACTION)


def _remove_extracranial_components(tumor: ScoreMap, voxel_to_mni: Array) -> ScoreMap:
    """`tumor` without the components of which at most half is in or next to the brain."""
    kept = np.zeros(tumor.values.shape, bool)
    for inside in _find_components(tumor):
        points_mni = tumor.apply_transform(voxel_to_mni).get_cell_coordinates(inside)
        kept |= inside & (regions.is_near_brain(points_mni).mean() > 0.5)
    return _keep_cells(tumor, kept)


def _find_components(tumor: ScoreMap) -> Iterator[Mask]:
    """Yield a mask, shaped like `tumor.values`, of each 26-connected component of its positive cells."""
    from scipy.ndimage import label

    labels, count = label(tumor.values > 0, np.ones((3, 3, 3)))
    return (labels == number for number in range(1, count + 1))


def _keep_cells(tumor: ScoreMap, selection: Mask) -> ScoreMap:
    return replace(tumor, values=np.where(selection, tumor.values, -np.abs(tumor.values)))
