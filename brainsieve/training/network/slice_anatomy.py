"""Heuristic anatomy of cropped uint8 slices, for augmentation and plaque labels only."""

import cv2
import numpy as np

from brainsieve.anatomy.network import INPUT_SIZE_PX, load_anatomy_graph
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.imaging.volume import Array, Mask
from brainsieve.methods.regions import get_disc_kernel

_WORKING_SIZE = 128
_MAX_SHRUNK_AREA_PX = 900
_MIN_INFARCT_LEVEL, _MIN_PLAQUE_LEVEL = 1.18, 1.38  # least brightness, over the brain's median
_MIN_PLAQUE_DEPTH_PX = 14
# (|x|, y, z) where other types than glioma, meningioma and pituitary adenoma prevail.
_RARE_SITES_MNI = (
    (7, -4, 17),  # body of the lateral ventricle: neurocytoma
    (23, -42, 12),  # its trigone: papilloma
    (1, -47, -34),  # fourth ventricle: medulloblastoma, ependymoma
    (1, -34, 2),  # pineal region: germinoma
    (22, -33, -42),  # cerebellopontine angle: schwannoma
)
_MAX_SITE_ERROR_MM = 6


def _fill_holes(mask: Array) -> Array:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(np.zeros_like(mask), contours, -1, 1, cv2.FILLED)


def _compute_edge_distance(mask: Array) -> Array:
    return cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]


def estimate_brain_depth(image: Array, tumor: Array) -> Array:
    """Each pixel's distance from the brain's edge, in pixels; 0 outside the brain.

    The brain is the wide, even tissue under the scalp: what survives an opening. Where that is ragged or
    runs down into the neck it is not trusted, and the whole result is 0.
    """
    small = cv2.resize(image, (_WORKING_SIZE, _WORKING_SIZE), interpolation=cv2.INTER_AREA)
    lesion = cv2.resize(tumor, (_WORKING_SIZE, _WORKING_SIZE), interpolation=cv2.INTER_AREA) > 0
    head = _fill_holes(
        cv2.morphologyEx(
            (small > 0.3 * TISSUE_GREY_LEVEL).astype(np.uint8), cv2.MORPH_CLOSE, get_disc_kernel(3)
        )
    )
    under_scalp = _compute_edge_distance(head)
    core = small[(under_scalp > 0.45 * under_scalp.max()) & (small > 0.3 * TISSUE_GREY_LEVEL)]
    if core.size < 30:
        return np.zeros_like(image)
    grey = np.median(core)
    tissue = ((small > 0.6 * grey) & (small < 1.6 * grey) & (under_scalp > 3.5) | lesion).astype(np.uint8)
    count, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.erode(tissue, get_disc_kernel(2)))
    if count < 2:
        return np.zeros_like(image)
    areas = stats[1:, cv2.CC_STAT_AREA]
    main = int(areas.argmax())
    reach = _fill_holes(
        cv2.morphologyEx((labels == main + 1).astype(np.uint8), cv2.MORPH_CLOSE, get_disc_kernel(8))
    )
    near = np.unique(labels[cv2.dilate(reach, get_disc_kernel(7)) > 0])
    parts = [label for label in near if label and areas[label - 1] > 0.06 * areas[main]]
    brain = cv2.dilate(np.isin(labels, parts).astype(np.uint8), get_disc_kernel(3)) | lesion
    brain = _fill_holes(cv2.morphologyEx(np.pad(brain, 10), cv2.MORPH_CLOSE, get_disc_kernel(8)))[
        10:-10, 10:-10
    ]
    if brain[-8:].any() or brain.sum() < 0.9 * cv2.contourArea(cv2.convexHull(cv2.findNonZero(brain))):
        return np.zeros_like(image)
    smooth = cv2.resize(cv2.GaussianBlur(brain.astype(np.float32), (0, 0), 1.2), image.shape) > 0.5
    return np.ceil(_compute_edge_distance(smooth.astype(np.uint8))).astype(np.uint8)


def locate_slice(image: Array, rng: np.random.Generator) -> tuple[float, tuple[float, float]]:
    """The mean MNI z of the brain in a slice, and the (row, column) of one of `_RARE_SITES_MNI` in it.

    Either is NaN if the anatomy model finds no brain, or no such site.
    """
    _, _, (maps,) = load_anatomy_graph("locator")(
        cv2.resize(image, (INPUT_SIZE_PX, INPUT_SIZE_PX), interpolation=cv2.INTER_AREA)[None]
    )
    is_brain = maps[4] > 0
    if not is_brain.any():
        return np.nan, (np.nan, np.nan)
    coordinates = cv2.resize(np.dstack(maps[:3]), image.shape[::-1])
    sites = []
    for site_mni in _RARE_SITES_MNI:
        distances = np.linalg.norm((coordinates - site_mni) * (1, 1, 0.6), axis=2)
        if distances.min() < _MAX_SITE_ERROR_MM:
            sites.append(np.unravel_index(distances.argmin(), distances.shape))
    row, column = sites[rng.integers(len(sites))] if sites else (np.nan, np.nan)
    return float(maps[2][is_brain].mean()), (float(row), float(column))


def mirror_healthy_half(image: Array, tumor: Array) -> Array | None:
    """The half of a slice without the tumour, mirrored into a whole head; None if there is no such half."""
    side = len(image)
    blurred = cv2.GaussianBlur(np.minimum(image, 2 * TISSUE_GREY_LEVEL), (0, 0), 2)

    def apply_pose(plane: Array, angle: float, shift: float) -> Array:
        matrix = cv2.getRotationMatrix2D((side / 2, side / 2), angle, 1)
        matrix[0, 2] += shift
        return cv2.warpAffine(plane, matrix, (side, side))

    def measure_symmetry(pose: tuple[int, int]) -> float:
        upright = apply_pose(blurred, *pose)[::2]
        return float(cv2.matchTemplate(upright, cv2.flip(upright, 1), cv2.TM_CCOEFF_NORMED)[0, 0])

    if measure_symmetry((0, 0)) < 0.6:
        return None
    pose = max(
        ((angle, shift) for angle in range(-6, 7, 2) for shift in (-3, -1, 0, 1, 3)), key=measure_symmetry
    )
    columns = np.flatnonzero(cv2.dilate(apply_pose(tumor, *pose), get_disc_kernel(4)).any(axis=0))
    if measure_symmetry(pose) < 0.84 or not columns.size or columns[0] < side // 2 <= columns[-1]:
        return None
    upright = apply_pose(image, *pose)
    half = (upright if columns[0] >= side // 2 else upright[:, ::-1])[:, : side // 2]
    return np.hstack([half, half[:, ::-1]])


def shrink_tumor(image: Array, tumor: Array) -> Array | None:
    """The slice with its tumour shrunk to nothing and the tissue around drawn in; None for a large one."""
    points = cv2.findNonZero(cv2.dilate((tumor > 0).astype(np.uint8), get_disc_kernel(2)))
    if points is None or len(points) > _MAX_SHRUNK_AREA_PX:
        return None
    points = points.reshape(-1, 2).astype(float)
    centre = points.mean(axis=0)
    to_round = np.linalg.inv(np.linalg.cholesky(np.cov(points.T)))
    reach = np.linalg.norm((points - centre) @ to_round.T, axis=1).max()
    offsets = np.dstack(np.meshgrid(*map(np.arange, image.shape))) - centre + 0.01
    radii = np.linalg.norm(offsets @ to_round.T, axis=2, keepdims=True) / reach
    sources = centre + offsets * (1 + np.exp(-radii / 1.1) / radii)
    return cv2.remap(image, sources.astype(np.float32), None, cv2.INTER_LINEAR)


def looks_like_ct(image: Array) -> bool:
    """Public sets of healthy slices hide some CT: a thick, evenly saturated skull around dull tissue."""
    depth = _compute_edge_distance(_fill_holes((image > TISSUE_GREY_LEVEL / 2).astype(np.uint8)))
    rim = image[(depth > 2) & (depth < 20)]
    return bool(rim.size and (rim >= 0.93 * np.percentile(image, 99.5)).mean() > 0.2)


def label_flair_diseases(image: Array, tumor: Array, depth: Array, infarct_mask: Mask) -> tuple[Mask, Mask]:
    """The hyperintense part of `infarct_mask`, which was drawn on DWI; and other hyperintense deep tissue."""
    brain = image[(depth > 0) & (image > 0.5 * TISSUE_GREY_LEVEL)]
    level = cv2.GaussianBlur(image, (0, 0), 1) / (np.median(brain) if brain.size else TISSUE_GREY_LEVEL)
    infarct = cv2.dilate(infarct_mask.view(np.uint8), get_disc_kernel(3)) & (level > _MIN_INFARCT_LEVEL)
    infarct = cv2.morphologyEx(
        cv2.morphologyEx(infarct, cv2.MORPH_CLOSE, get_disc_kernel(2)), cv2.MORPH_OPEN, get_disc_kernel(2)
    )
    away = cv2.dilate(infarct_mask | tumor, get_disc_kernel(10)) == 0
    plaques = ((level > _MIN_PLAQUE_LEVEL) & (depth > _MIN_PLAQUE_DEPTH_PX) & away).view(np.uint8)
    return infarct > 0, cv2.morphologyEx(plaques, cv2.MORPH_OPEN, get_disc_kernel(1)) > 0
