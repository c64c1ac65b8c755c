"""Registers one series to the atlas: first on its native slices, then on reslices in the standard planes."""

from dataclasses import replace

import numpy as np

from brainsieve.anatomy import pose, regions
from brainsieve.anatomy.network import INPUT_SIZE_PX, Anatomy, Cells, predict_anatomy
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL, HeadCrop
from brainsieve.imaging.volume import Array, transform_points

# A 2D image has no geometry. Only for atlas registration, it is assumed axial with 1 mm pixels.
IMAGE_2D_TO_RAS = np.array([[0, 0, -1.0, 0], [0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
# Shape (plane, axis, xyz). For the sagittal, coronal and axial planes: the MNI directions of the normal, the
# rows and the columns.
STANDARD_PLANE_AXES_MNI = np.array(
    [
        [(1, 0, 0), (0, 0, -1), (0, -1, 0)],
        [(0, 1, 0), (0, 0, -1), (-1, 0, 0)],
        [(0, 0, 1), (0, -1, 0), (-1, 0, 0)],
    ],
    float,
)
BRAIN_CENTRE_MNI = np.array([0.0, -18.0, 8.0])  # mm
_NATIVE_SLICE_COUNT, _SLAB_SLICE_COUNT = 6, 6
# In-plane coordinates are predicted far more accurately than the through-plane one, so a whole head is
# resliced in all three planes.
# Each entry is (plane index, offset in mm from `BRAIN_CENTRE_MNI`).
_RESLICE_PLANES = ((0, -14), (0, 26), (1, -28), (1, 26), (2, -22), (2, 18))
_THROUGH_PLANE_ERROR_FACTOR = 3  # through-plane error / in-plane error
_PLANE_WIDTH_MM = 220
_MAX_TILT_DEGREES = 15
_MAX_PASSES = 4
_MAX_FIT_ERROR_MM = 12
_MAX_SLAB_THICKNESS_MM = 70  # a thinner volume is only rotated in-plane
_BRAIN_MARGIN_MM = 25  # for the error of the pose, and for tumours that extend out of the skull


def get_voxel_to_ras(crop: HeadCrop) -> Array:
    return IMAGE_2D_TO_RAS if crop.volume.affine is None else crop.volume.affine


def locate_brain(crop: HeadCrop) -> tuple[Anatomy, pose.Pose | None]:
    """Return the network's predictions for the series, and the brain's pose.

    The pose is None if too few cells are brain.
    """
    tissue_slices = crop.find_tissue_slices(0.3)
    slices = np.unique(
        tissue_slices[
            ((np.arange(_NATIVE_SLICE_COUNT) + 0.5) * len(tissue_slices) / _NATIVE_SLICE_COUNT).astype(int)
        ]
    )
    plane_to_voxel = np.stack(
        [crop.to_voxels(INPUT_SIZE_PX, slices[[index]]) for index in range(len(slices))]
    )
    anatomy = predict_anatomy(crop.images(slices, INPUT_SIZE_PX), plane_to_voxel)
    cells, head_pose = anatomy.cells, _fit_cells(anatomy.cells, crop)
    if head_pose is None or len(slices) < 3:
        return anatomy, head_pose
    end_voxels = np.array([[index, *crop.centre] for index in tissue_slices[[0, -1]]])
    is_slab = (
        float(
            np.linalg.norm(
                np.diff(transform_points(end_voxels, head_pose.to_atlas @ get_voxel_to_ras(crop)), axis=0)
            )
        )
        < _MAX_SLAB_THICKNESS_MM
    )
    for pass_index in range(1, _MAX_PASSES):
        voxel_to_mni = head_pose.to_atlas @ get_voxel_to_ras(crop)
        planes = (
            _build_slab_planes(voxel_to_mni, end_voxels)
            if is_slab
            else np.stack(
                [
                    _build_plane_to_mni(STANDARD_PLANE_AXES_MNI[plane_index], offset_mm)
                    for plane_index, offset_mm in _RESLICE_PLANES
                ]
            )
        )
        if (is_slab or pass_index > 1) and _compute_angle_degrees(
            voxel_to_mni @ plane_to_voxel[0], planes[0]
        ) < _MAX_TILT_DEGREES:
            break
        plane_to_voxel = np.linalg.inv(voxel_to_mni) @ planes
        resliced_cells = predict_anatomy(_reslice_volume(crop, plane_to_voxel), plane_to_voxel).cells
        resliced_cells = replace(
            resliced_cells,
            errors=resliced_cells.errors
            * (1 + (_THROUGH_PLANE_ERROR_FACTOR - 1) * _compute_normals(planes)[resliced_cells.images] ** 2),
        )
        if (refitted_pose := _fit_cells(resliced_cells, crop)) is None:
            break
        if refitted_pose.error > max(
            head_pose.error, _MAX_FIT_ERROR_MM
        ):  # possibly a partial brain, or no brain
            head_pose = replace(head_pose, error=refitted_pose.error)
            break
        cells, head_pose = resliced_cells, refitted_pose
    return replace(anatomy, cells=cells, is_slab=is_slab), head_pose


def straighten_crop(crop: HeadCrop, head_pose: pose.Pose) -> HeadCrop:
    """Rotate `crop` with the head, if its in-plane angle exceeds `_MAX_TILT_DEGREES` and the fit is good."""
    voxel_to_mni = head_pose.to_atlas @ get_voxel_to_ras(crop)
    rows = STANDARD_PLANE_AXES_MNI[np.abs(_compute_normals(voxel_to_mni)).argmax(), 1]
    row_component, column_component = rows @ (
        voxel_to_mni[:3, 1:3] / np.linalg.norm(voxel_to_mni[:3, 1:3], axis=0)
    )
    angle_radians = float(np.arctan2(column_component, row_component))
    is_rotated = abs(np.degrees(angle_radians)) > _MAX_TILT_DEGREES and head_pose.error < _MAX_FIT_ERROR_MM
    return crop.rotate_in_plane(angle_radians) if is_rotated else crop


def limit_slices(crop: HeadCrop, head_pose: pose.Pose) -> HeadCrop:
    """Exclude the slices far from the brain, such as those through the neck, if the fit is good."""
    if head_pose.error >= _MAX_FIT_ERROR_MM:
        return crop
    mni_to_voxel = np.linalg.inv(head_pose.to_atlas @ get_voxel_to_ras(crop))
    indices = transform_points(regions.sample_brain_points()[0], mni_to_voxel)[:, 0]
    margin = _BRAIN_MARGIN_MM * np.linalg.norm(mni_to_voxel[0, :3])
    return replace(crop, slice_limits=(indices.min() - margin, indices.max() + margin))


def _fit_cells(cells: Cells, crop: HeadCrop) -> pose.Pose | None:
    return pose.fit_pose(
        transform_points(cells.voxels, get_voxel_to_ras(crop)), cells.points_mni, cells.errors
    )


def _build_plane_to_mni(axes: Array, offset_mm: float) -> Array:
    """Return the (4, 4) affine from a square's (0, row, column) to MNI mm.

    `axes`: (3, 3), the MNI directions of its normal, rows and columns.
    """
    affine = np.eye(4)
    affine[:3, :3] = axes.T * _PLANE_WIDTH_MM / INPUT_SIZE_PX
    affine[:3, 3] = BRAIN_CENTRE_MNI + offset_mm * axes[0] - (axes[1] + axes[2]) * _PLANE_WIDTH_MM / 2
    return affine


def _compute_normals(planes: Array) -> Array:
    normals = np.cross(planes[..., :3, 1], planes[..., :3, 2])
    return normals / np.linalg.norm(normals, axis=-1, keepdims=True)


def _build_slab_planes(voxel_to_mni: Array, end_voxels: Array) -> Array:
    """Return affines to MNI mm, shape (count, 4, 4), of squares parallel to a slab's slices.

    They lie between `end_voxels`, shape (2, 3), and are rotated in-plane to the nearest standard axes.
    """
    normal = _compute_normals(voxel_to_mni)
    _, rows, columns = STANDARD_PLANE_AXES_MNI[np.abs(normal).argmax()]
    rows = rows - normal * (normal @ rows)
    rows /= np.linalg.norm(rows)
    column_axis = np.cross(normal, rows)
    axes = np.array([normal, rows, column_axis * np.sign(column_axis @ columns)])
    first, last = (transform_points(end_voxels, voxel_to_mni) - BRAIN_CENTRE_MNI) @ normal
    offsets_mm = np.linspace(first, last, _SLAB_SLICE_COUNT + 2)[1:-1]
    return np.stack([_build_plane_to_mni(axes, offset_mm) for offset_mm in offsets_mm])


def _compute_angle_degrees(first_plane: Array, second_plane: Array) -> float:
    """Return the larger of the angles between two planes' rows and their columns, ignoring mirroring."""
    first, second = (
        affine[:3, 1:3] / np.linalg.norm(affine[:3, 1:3], axis=0) for affine in (first_plane, second_plane)
    )
    rows, columns = (first * second).sum(axis=0)
    return float(np.degrees(np.arccos(min(rows, abs(columns), 1))))


def _reslice_volume(crop: HeadCrop, plane_to_voxel: Array) -> Array:
    """Sample one plane per affine: float32, shape (count, size, size), on the crop's 0-255 scale."""
    from scipy.ndimage import affine_transform

    planes = [
        affine_transform(
            crop.volume.voxels,
            affine,
            output_shape=(1, INPUT_SIZE_PX, INPUT_SIZE_PX),
            output=np.float32,
            order=1,
            cval=crop.black,
        )[0]
        for affine in plane_to_voxel
    ]
    return ((np.stack(planes) - crop.black) * TISSUE_GREY_LEVEL / (crop.grey - crop.black)).clip(0, 255)
