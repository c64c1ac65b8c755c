"""Both papers' features from plain scikit-image and PyWavelets calls, to compare with."""

import numpy as np
import pywt
from skimage import feature, measure, util

from brainsieve.methods import texture

_PROPERTIES = ("contrast", "correlation", "energy", "homogeneity", "entropy", "variance")
_ANGLES = np.radians([0, 45, 90, 135])


def quantised_bands(image, wavelet="haar", levels=5):
    bands, approximation = [], image.astype(float)
    for _ in range(levels):
        approximation, (_, vertical_edges, _) = pywt.dwt2(approximation, wavelet, "periodization")
        for band in (approximation, vertical_edges):
            scaled = (band - band.min()) / np.ptp(band) if np.ptp(band) > 1e-9 else np.zeros(band.shape)
            bands.append((scaled * (texture.GREY_LEVELS - 1e-6)).astype(np.uint8))
    return bands


def wavelet_texture(image, wavelet="haar", levels=5):
    found = []
    for band in quantised_bands(image, wavelet, levels):
        matrix = feature.graycomatrix(band, [1], _ANGLES, texture.GREY_LEVELS, symmetric=True, normed=True)
        found.append(np.transpose([feature.graycoprops(matrix, name)[0] for name in _PROPERTIES]))
    return np.array(found) / [1, 1, 1, 1, np.log(2), 1]  # its entropy is in nats


def zone_features(image):
    entropies = [
        measure.shannon_entropy(zone) for zone in util.view_as_blocks(image, (16, 16)).reshape(-1, 16, 16)
    ]
    moments = [
        measure.moments_hu(measure.moments_normalized(measure.moments_central(zone.astype(float))))
        for zone in util.view_as_blocks(image, (64, 64)).reshape(-1, 64, 64)
    ]
    return np.concatenate([entropies, np.log10(np.abs(moments)).ravel()])
