"""Blanks everything around the head, and refuses an image that may have text on what remains.

Blanking does not depend on detection, so text in the air goes however faint or small it is. Text on the
head cannot be removed without inventing tissue, so one detection there excludes the whole series.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from brainsieve.imaging.threads import map_in_threads
from brainsieve.imaging.volume import Array, Mask, Volume
from brainsieve.redaction.detection import STRIDE, compute_text_logits, read_thresholds

_HYSTERESIS = 1.0  # lowers the threshold on the head, in a plane that has text elsewhere

_WORKING_SIDE = 128  # pixels along the longer side, at which the head is segmented
_TISSUE_THRESHOLD = 0.1  # of the intensity range
_GAP_DIAMETER, _CORE_DIAMETER, _MARGIN_DIAMETER = 7, 13, 5  # in pixels at `_WORKING_SIDE`
_MIN_PLANE_SIDE = 32  # pixels
_MAX_PIXEL_ASPECT = 2.5


@dataclass(frozen=True, eq=False)
class Redaction:
    """`volume` has a blank background, or is None if it may have text on the head or in its mask."""

    volume: Volume | None
    has_text: bool


def redact_volume(volume: Volume, labels: Array | None = None) -> Redaction:
    """`labels` is the mask that is exported with `volume`, on its grid. No labelled voxel is blanked."""
    slice_axis, *other_axes = _list_plane_axes(volume)
    low, high = estimate_intensity_range(volume.voxels)

    def scale_plane(plane: Array) -> Array:
        return (plane.astype(np.float32) - low) / (high - low)

    silhouette = _segment_head(map(scale_plane, np.moveaxis(volume.voxels, slice_axis, 0)))
    if labels is not None:
        silhouette |= labels.any(axis=slice_axis)
    is_kept = np.broadcast_to(np.expand_dims(silhouette, slice_axis), volume.voxels.shape)
    plane_count = sum(volume.voxels.shape[axis] for axis in (slice_axis, *other_axes))
    thresholds = read_thresholds()
    threshold = thresholds.base + thresholds.slope * math.log(plane_count)

    def detect_text(planes: tuple[Array, Mask]) -> tuple[bool, bool]:
        """Whether a plane has text, and whether that may reach the pixels that are kept."""
        plane, is_kept_in_plane = planes
        if (
            plane.min() == plane.max()
            or (logits := compute_text_logits(scale_plane(plane))).max() < threshold
        ):
            return False, False
        # A line may continue on the head, where tissue of the same intensity hides it from the detector.
        kernel = np.ones((STRIDE + 1, STRIDE + 1), np.uint8)
        is_near_text = cv2.dilate((logits >= threshold).view(np.uint8), kernel) > 0
        return True, bool((is_near_text | (logits >= threshold - _HYSTERESIS))[is_kept_in_plane].any())

    has_text = False
    for axis in (slice_axis, *other_axes):
        if labels is not None and _has_painted_text(np.moveaxis(labels, axis, 0), thresholds.mask):
            return Redaction(None, has_text=True)
        planes = zip(np.moveaxis(volume.voxels, axis, 0), np.moveaxis(is_kept, axis, 0), strict=True)
        for is_detected, is_on_head in map_in_threads(detect_text, list(planes)):
            if is_on_head:
                return Redaction(None, has_text=True)
            has_text |= is_detected
    return Redaction(replace(volume, voxels=np.where(is_kept, volume.voxels, volume.voxels.min())), has_text)


def _list_plane_axes(volume: Volume) -> list[int]:
    """The axes whose planes can show legible text, the shortest first. Any may be the acquired one."""
    shape = np.array(volume.voxels.shape)
    spacing = np.ones(3) if volume.spacing is None or not volume.measured else volume.spacing
    shortest_axis = int(shape.argmin())
    return [shortest_axis] + [
        axis
        for axis in range(3)
        if axis != shortest_axis
        and shape.min() >= _MIN_PLANE_SIDE
        and np.delete(spacing, axis).max() <= _MAX_PIXEL_ASPECT * np.delete(spacing, axis).min()
    ]


def estimate_intensity_range(voxels: Array) -> tuple[float, float]:
    """The values of air and of bright tissue, which an annotation at the data type's limit does not shift."""
    sample = voxels[*(slice(None, None, side // 64 + 1) for side in voxels.shape)].astype(np.float32)
    low = float(np.percentile(sample, 2))
    foreground = sample[sample > max(float(sample.mean()), low)]
    if not foreground.size:
        return low, max(float(voxels.max()), low + 1)
    return low, min(float(np.percentile(foreground, 99.5)), low + 3 * (float(np.median(foreground)) - low))


def _segment_head(planes: Iterator[Array]) -> Mask:
    """The convex hull, with a margin, of the head's projection through `planes`."""
    projection = None
    for plane in planes:
        size = np.maximum(np.array(plane.shape[::-1]) * _WORKING_SIDE // max(plane.shape), 1).tolist()
        smoothed = cv2.blur(cv2.resize(plane.clip(0, 1), size, interpolation=cv2.INTER_AREA), (3, 3))
        projection = smoothed if projection is None else np.maximum(projection, smoothed)
    assert projection is not None
    tissue = _apply_morphology(
        (projection > _TISSUE_THRESHOLD).view(np.uint8), cv2.MORPH_CLOSE, _GAP_DIAMETER
    )
    contours = cv2.findContours(tissue, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    # The head is the components with a solid core. A line of text has none, and a label's is small.
    core_areas = [
        int(_apply_morphology(_fill_hull(contour, tissue.shape), cv2.MORPH_OPEN, _CORE_DIAMETER).sum())
        for contour in contours
    ]
    if not any(core_areas):
        return np.ones(plane.shape, bool)
    head_contours = [
        one for one, area in zip(contours, core_areas, strict=True) if area > max(core_areas) / 4
    ]
    hull = _fill_hull(np.concatenate(head_contours), tissue.shape)
    padded_hull = _apply_morphology(hull, cv2.MORPH_DILATE, _MARGIN_DIAMETER)
    return cv2.resize(255 * padded_hull, plane.shape[::-1]) > 127


def _has_painted_text(label_planes: Array, threshold: float) -> bool:
    def has_text(plane: Array) -> bool:
        return bool(compute_text_logits(plane.astype(np.float32) / int(plane.max())).max() >= threshold)

    return any(map_in_threads(has_text, [plane for plane in label_planes if plane.any()]))


def _fill_hull(points: Array, shape: tuple[int, ...]) -> Array:
    return cv2.fillConvexPoly(np.zeros(shape, np.uint8), cv2.convexHull(points), 1)


def _apply_morphology(image: Array, operation: int, diameter: int) -> Array:
    """Beyond its edges `image` is taken as 0, so that closing does not join the head to them."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    return cv2.morphologyEx(np.pad(image, diameter), operation, disc)[diameter:-diameter, diameter:-diameter]
