"""The same volume, stored another way."""

from dataclasses import replace

import numpy as np
from nibabel import orientations


def stored_as(volume, order, flipped):
    """Axis n becomes axis `order[n]`, reversed if n is in `flipped`. nibabel does the geometry."""
    change = np.array([[to, -1 if axis in flipped else 1] for axis, to in enumerate(order)])
    affine = volume.affine @ orientations.inv_ornt_aff(change, volume.voxels.shape)
    return replace(volume, voxels=orientations.apply_orientation(volume.voxels, change), affine=affine)
