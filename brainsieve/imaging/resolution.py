"""Detects slices that were interpolated from a coarser acquisition, as scanners do with diffusion images."""

import numpy as np

from brainsieve.imaging.cropping import HeadCrop

_PATCH_MM, _MIN_PATCH_MM = 96, 48
# In cycles per mm. An acquisition with 2 mm pixels has no signal in the second band.
_REFERENCE_BAND, _DETAIL_BAND = (0.08, 0.14), (0.28, 0.34)
_MAX_PIXEL_MM = 1.7  # below it, the Nyquist frequency lies in or above the second band
_MIN_DETAIL_DB = -25  # the lowest of 168 FLAIR and T2 volumes of training patients has -24


def is_interpolated(crop: HeadCrop) -> bool:
    """Return whether the centre of the head lacks all detail finer than 2 mm. False if that is unknown."""
    spacing, plane_shape = crop.volume.spacing, np.array(crop.volume.voxels.shape[1:])
    if spacing is None or spacing[1:].max() >= _MAX_PIXEL_MM:
        return False
    size = np.minimum((_PATCH_MM / spacing[1:]).astype(int), plane_shape)
    if (size * spacing[1:]).min() < _MIN_PATCH_MM:
        return False
    row, column = np.clip(crop.centre.astype(int) - size // 2, 0, plane_shape - size)
    slices = crop.find_tissue_slices(0.6)
    slices = slices[len(slices) * np.arange(1, 4) // 4]
    patches = crop.volume.voxels[slices, row : row + size[0], column : column + size[1]].astype(np.float32)
    window = np.outer(np.hanning(size[0]), np.hanning(size[1]))
    spectra = np.fft.rfft2((patches - patches.mean(axis=(1, 2), keepdims=True)) * window)
    power = (np.abs(spectra) ** 2).mean(axis=0)
    frequencies = np.maximum.outer(
        np.abs(np.fft.fftfreq(size[0], spacing[1])), np.fft.rfftfreq(size[1], spacing[2])
    )
    reference, detail = (
        np.median(power[(frequencies >= low) & (frequencies < high)])
        for low, high in (_REFERENCE_BAND, _DETAIL_BAND)
    )
    return bool(detail < reference * 10 ** (_MIN_DETAIL_DB / 10))
