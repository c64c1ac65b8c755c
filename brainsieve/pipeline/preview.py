"""The pictures that a review needs, made once so that viewing a study never reads its source.

`slices.jpg` is a column of equal tiles: the chosen slices, then the key slice denoised. `preview.json` is
its `SheetLayout`. `thumbnail.jpg` is two squares side by side: the key slice plain, then outlined.
The outline is a candidate until the study is classified, so no picture but the last has it burnt in.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import cv2
import numpy as np

from brainsieve.imaging.measuring import denoise
from brainsieve.imaging.volume import Array, Mask, Volume
from brainsieve.schema.findings import PREVIEW_FILES

FILES = LAYOUT, SHEET, THUMBNAIL = PREVIEW_FILES

MAX_SLICES = 32
_MAX_LESION_SLICES = 20
_MAX_SEPARATE_LESIONS = 8
_MAX_CONTOURS = 64  # on one slice, largest first
_TILE_PX = 256  # the longest side of a tile; twice that for a study of one slice
_THUMBNAIL_PX = 96
_JPEG_BLOCK = 8  # tiles are whole blocks, so that none bleeds into the next
_OUTLINE_BGR = (84, 180, 255)

Crop = tuple[slice, slice]
SliceSample = tuple[Sequence[int], int]  # each slice's index in the upright volume, and its slice count


@dataclass(frozen=True)
class SheetLayout:
    """How to read the sheet. Lengths and coordinates are in a tile's pixels, which are square.

    `slices` numbers the tiles among the upright volume's `slice_count`; `key` is the key slice's tile.
    `outlines` has SVG path data for each tile, to be filled even-odd, and empty where there is no lesion.
    `letters` are the patient's directions at the top, right, bottom and left. Pictures have none.
    """

    width: int
    height: int
    slices: list[int]
    slice_count: int
    key: int
    outlines: list[str]
    letters: list[str] | None
    plane: str | None
    mm_per_px: float | None


def render_previews(
    volume: Volume, mask: Mask, key_slice: int, sampled_from: SliceSample | None = None
) -> dict[str, bytes]:
    """The content of each of `FILES`, for an upright volume and its mask, which may be a sample of slices."""
    source_indices, source_slice_count = sampled_from or (range(len(mask)), len(mask))
    slices = _choose_slices(mask, key_slice)
    step = max(1, min(mask.shape[1:]) // 48)
    sample = volume.voxels[slices, ::step, ::step].astype(np.float32)
    window = _compute_window(sample, volume.voxels[key_slice][mask[key_slice]])
    crop = _compute_crop(sample > window[0] + 0.1 * (window[1] - window[0]), step, mask[slices].max(axis=0))

    rows, columns = mask[key_slice][crop].shape
    row_mm, column_mm = (1.0, 1.0) if volume.spacing is None else volume.spacing[1:].tolist()
    size = _compute_tile_size(
        columns * column_mm, rows * row_mm, max(rows, columns), is_single_slice=len(slices) == 1
    )
    scale = np.array(size) / (columns, rows)

    tiles = [_render_tile(volume.voxels[index][crop], window, size) for index in slices]
    contours = [_find_contours(mask[index][crop], scale) for index in slices]
    key = slices.index(key_slice)
    layout = SheetLayout(
        *size,
        slices=[source_indices[index] for index in slices],
        slice_count=source_slice_count,
        key=key,
        outlines=[_format_svg_path(outline) for outline in contours],
        letters=None
        if volume.affine is None or not volume.oriented
        else _get_direction_letters(volume.affine),
        plane=volume.plane,
        mm_per_px=None if volume.affine is None or not volume.measured else column_mm / float(scale[0]),
    )
    return {
        LAYOUT: json.dumps(asdict(layout), separators=(",", ":")).encode(),
        SHEET: _encode_jpeg(np.vstack([*tiles, denoise(tiles[key])])),
        THUMBNAIL: _encode_jpeg(_render_thumbnail(tiles[key], contours[key])),
    }


def render_outlined_image(grey: Array, mask: Mask, caption: str) -> Array:
    """An 8-bit slice with its outline and a caption, in blue, green and red."""
    scale = 1.5 * _TILE_PX / max(grey.shape)
    picture = cv2.cvtColor(cv2.resize(grey, None, fx=scale, fy=scale), cv2.COLOR_GRAY2BGR)
    points = [contour.astype(np.int32) for contour in _find_contours(mask, np.full(2, scale))]
    cv2.polylines(picture, points, True, _OUTLINE_BGR, 1, cv2.LINE_AA)
    return cv2.putText(picture, caption, (6, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.5, _OUTLINE_BGR, 1, cv2.LINE_AA)


def _choose_slices(mask: Mask, key_slice: int) -> list[int]:
    """The key slice, the widest slice of each separate lesion, more of the lesions, then the rest evenly."""
    if len(mask) <= MAX_SLICES:
        return list(range(len(mask)))
    areas = np.array([np.count_nonzero(plane) for plane in mask])
    marked = np.flatnonzero(areas)
    runs = np.split(marked, np.flatnonzero(np.diff(marked) > 1) + 1)
    widest = sorted((int(run[areas[run].argmax()]) for run in runs if run.size), key=lambda i: -areas[i])
    chosen = {key_slice, *widest[:_MAX_SEPARATE_LESIONS]}
    chosen |= _sample_evenly(marked, _MAX_LESION_SLICES - len(chosen))
    return sorted(chosen | _sample_evenly(np.flatnonzero(areas == 0), MAX_SLICES - len(chosen)))


def _sample_evenly(indices: Array, count: int) -> set[int]:
    return {int(part[len(part) // 2]) for part in np.array_split(indices, count) if part.size}


def _compute_window(sample: Array, lesion: Array) -> tuple[float, float]:
    """The values shown as black and white. Isolated bright voxels saturate; a bright lesion does not."""
    low, high = np.percentile(sample, (1, 99.8)).tolist()
    if lesion.size:
        high = max(high, float(np.percentile(lesion.astype(np.float32), 98)))
    if high <= low:
        high = float(sample.max())
    return low, high if high > low else low + 1


def _compute_crop(tissue: Mask, step: int, lesion: Mask) -> Crop:
    """The rows and columns that hold the head, sampled every `step` pixels, and the lesion."""
    if not tissue.any():
        return slice(None), slice(None)
    spans = []
    for axis in (1, 0):
        head = np.flatnonzero(tissue.any(axis=(0, axis + 1))) * step
        indices = np.concatenate([head, np.flatnonzero(lesion.any(axis=axis))])
        spans.append(slice(max(0, int(indices.min()) - 2 * step), int(indices.max()) + 2 * step + 1))
    return spans[0], spans[1]


def _compute_tile_size(
    width: float, height: float, source_px: int, *, is_single_slice: bool
) -> tuple[int, int]:
    longest = min(source_px, 2 * _TILE_PX if is_single_slice else _TILE_PX)
    blocks = [max(1, round(side / max(width, height) * longest / _JPEG_BLOCK)) for side in (width, height)]
    return blocks[0] * _JPEG_BLOCK, blocks[1] * _JPEG_BLOCK


def _render_tile(image: Array, window: tuple[float, float], size: tuple[int, int]) -> Array:
    low, high = window
    gain = 255 / (high - low)
    values = np.ascontiguousarray(image, np.float32)
    grey = cv2.addWeighted(values, gain, values, 0, -low * gain, dtype=cv2.CV_8U)
    return cv2.resize(
        grey, size, interpolation=cv2.INTER_AREA if len(grey) > 2 * size[1] else cv2.INTER_LINEAR
    )


def _find_contours(mask: Mask, scale: Array) -> list[Array]:
    """The edges of a slice's lesions and their holes, as (x, y) in the tile."""
    if not mask.any():
        return []
    pixels = mask.astype(np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)
    # Contours run through pixel centres. Doubling first keeps them near the edge and gives one pixel an area.
    doubled = pixels[top : top + height, left : left + width].repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:_MAX_CONTOURS]
    smooth = [cv2.approxPolyDP(contour, 1.5, True) if len(contour) > 16 else contour for contour in largest]
    return [((contour.reshape(-1, 2) + 0.5) / 2 + (left, top)) * scale for contour in smooth]


def _format_svg_path(contours: list[Array]) -> str:
    return "".join(f"M{' '.join(map(str, contour.round(1).ravel().tolist()))}Z" for contour in contours)


def _get_direction_letters(affine: Array) -> list[str]:
    down, right = affine[:3, 1], affine[:3, 2]
    letters = []
    for direction in (-down, right, down, -right):
        axis = int(np.abs(direction).argmax())
        letters.append(("RAS" if direction[axis] > 0 else "LPI")[axis])
    return letters


def _render_thumbnail(tile: Array, contours: list[Array]) -> Array:
    side = max(tile.shape)
    top, left = (side - tile.shape[0]) // 2, (side - tile.shape[1]) // 2
    square = cv2.copyMakeBorder(tile, top, top, left, left, cv2.BORDER_CONSTANT)
    small = cv2.resize(square, (_THUMBNAIL_PX, _THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    plain = cv2.cvtColor(small, cv2.COLOR_GRAY2BGR)
    points = [(np.add(contour, (left, top)) * _THUMBNAIL_PX / side).astype(np.int32) for contour in contours]
    return np.hstack([plain, cv2.polylines(plain.copy(), points, True, _OUTLINE_BGR, 2, cv2.LINE_AA)])


def _encode_jpeg(image: Array) -> bytes:
    return cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, 75))[1].tobytes()
