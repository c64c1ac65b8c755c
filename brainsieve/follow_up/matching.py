"""Registers two studies rigidly, counts new and vanished lesions, and checks the masks against the images."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import label

from brainsieve.anatomy.lesions import Geometry, measure_lesions
from brainsieve.anatomy.locating import BRAIN_CENTRE_MNI
from brainsieve.follow_up.differences import MapPair, measure_shared_contrast
from brainsieve.follow_up.timeline import LesionMatch, Part
from brainsieve.imaging.measuring import convert_voxels_to_ml
from brainsieve.imaging.registration import find_nearest_rigid, register_rigid
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array
from brainsieve.pipeline.snapshots import Snapshot
from brainsieve.schema.sizes import MEASURABLE_MM, TOGETHER

_SUSPECTED_LOGIT = -2  # above this, a voxel is not confidently tumour-free
_MIN_LESION_VOLUME_ML = 0.2  # detection of smaller lesions depends on slice positions
_MAX_LESION_POINTS = 500  # sampled per lesion
_MIN_HEAD_GREY_LEVEL = 30
# From this, a region that only one mask has is unchanged. A thin enhancing rim blurs into its growth.
_MIN_SHARED_CONTRAST = {Part.WHOLE: 0.75, Part.ENHANCING: 0.9}


def match(before: Snapshot | None, after: Snapshot | None, basis: str) -> LesionMatch | None:
    """Compare the masks of `basis`, a sequence name or `TOGETHER`; None if a snapshot lacks that mask.

    `before` or `after` is None for a study without a tumour.
    """
    if any(snapshot and snapshot.get_whole_mask(basis) is None for snapshot in (before, after)):
        return None
    unchanged_parts: frozenset[Part] = frozenset()
    if before and after:
        after = after.apply_transform(register_snapshots(before, after))
        unchanged_parts = frozenset(_find_unchanged_parts(before, after, basis))
    new_diameters_mm = list(_measure_unmatched_lesions(after, before, basis))
    return LesionMatch(
        new_count=len(new_diameters_mm),
        measurable_count=sum(diameter_mm >= MEASURABLE_MM for diameter_mm in new_diameters_mm),
        vanished_count=len(list(_measure_unmatched_lesions(before, after, basis))),
        unchanged_parts=unchanged_parts,
    )


def register_snapshots(before: Snapshot, after: Snapshot) -> Array:
    """Return the rigid (4, 4) transform from the patient coordinates (mm) of `after` to those of `before`.

    Starts from the atlas transforms if both snapshots have one, and otherwise from the heads' centroids.
    """
    if before.to_atlas is None or after.to_atlas is None:
        earlier_centre, later_centre = (
            head.get_cell_coordinates(head.values > _MIN_HEAD_GREY_LEVEL).mean(axis=0)
            for head in (before.head, after.head)
        )
        transform = np.eye(4)
        transform[:3, 3] = earlier_centre - later_centre
    else:
        later_centre = np.linalg.solve(after.to_atlas, [*BRAIN_CENTRE_MNI, 1])[:3]
        transform = find_nearest_rigid(np.linalg.solve(before.to_atlas, after.to_atlas), later_centre)
    for _ in range(2):  # the optimiser's step only shrinks, so one run can stop short of the optimum
        transform = register_rigid(after.head, before.head, transform).transform
    return transform


def _find_unchanged_parts(before: Snapshot, after: Snapshot, basis: str) -> Iterator[Part]:
    """Yield each part whose larger mask exceeds the smaller only where the registered images agree."""
    enhancing_basis = TOGETHER if basis == TOGETHER else "t1c"
    for part, masks, sequences in (
        (Part.WHOLE, (before.get_whole_mask(basis), after.get_whole_mask(basis)), list(before.images)),
        (
            Part.ENHANCING,
            (before.enhancing.get(enhancing_basis), after.enhancing.get(enhancing_basis)),
            ["t1c"],
        ),
    ):
        earlier_mask, later_mask = masks
        if earlier_mask is None or later_mask is None:
            continue
        if _compute_volume_ml(earlier_mask) > _compute_volume_ml(later_mask):
            contrast = measure_shared_contrast(
                (earlier_mask, later_mask), _pair_images(before, after, sequences)
            )
        else:
            contrast = measure_shared_contrast(
                (later_mask, earlier_mask), _pair_images(after, before, sequences)
            )
        if contrast >= _MIN_SHARED_CONTRAST[part]:
            yield part


def _measure_unmatched_lesions(own: Snapshot | None, other: Snapshot | None, basis: str) -> Iterator[float]:
    """Yield the perpendicular diameter in mm of each lesion of `own` that `other` does not have.

    A lesion is unmatched if `other` has no logit above `_SUSPECTED_LOGIT` near it, and its images do not
    show the lesion either.
    """
    if own is None or (logits := own.get_whole_mask(basis)) is None:
        return
    labels, component_count = label(logits.values > 0, np.ones((3, 3, 3)))
    other_logit_maps = [] if other is None else [*other.suspected.values(), *other.whole.values()]
    for component_label in range(1, component_count + 1):
        lesion = ScoreMap.from_mask(labels == component_label).apply_transform(logits.affine)
        if _compute_volume_ml(lesion) < _MIN_LESION_VOLUME_ML:
            continue
        points = lesion.get_cell_coordinates(lesion.values > 0)
        points = points[:: len(points) // _MAX_LESION_POINTS + 1]
        if any(
            (scores.sample_neighborhood_max(points) > _SUSPECTED_LOGIT).any() for scores in other_logit_maps
        ):
            continue
        if other is not None:
            images = _pair_images(own, other, list(own.images))
            if (
                measure_shared_contrast((lesion, other.whole[TOGETHER]), images)
                >= _MIN_SHARED_CONTRAST[Part.WHOLE]
            ):
                continue
        yield measure_lesions(lesion.values > 0, Geometry(lesion.affine))[0].perpendicular_diameter_mm or 0


def _pair_images(first: Snapshot, second: Snapshot, sequences: Sequence[str]) -> list[MapPair]:
    shared = (first.images.keys() & second.images.keys()) - {"unknown"}
    return [(first.images[name], second.images[name]) for name in sequences if name in shared]


def _compute_volume_ml(logits: ScoreMap) -> float:
    return convert_voxels_to_ml(int(np.count_nonzero(logits.values > 0)), logits.affine)
