"""Single slices without MNI coordinates: brain MRI from many scanners, CT, and other images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import pydicom

from brainsieve.anatomy.network import INPUT_SIZE_PX
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL, HeadCrop
from brainsieve.imaging.volume import Array, Volume
from brainsieve.schema.findings import NO_TUMOR, Series
from brainsieve.training.anatomy import decoys
from brainsieve.training.cases import Case, collect_stacked_images
from brainsieve.training.network import bank, slice_anatomy
from brainsieve.training.network.samples import SIZE

Pool = tuple[str, list[tuple[Array, str]]]  # a kind, and cropped images of it with their sequences

_DECOY_COUNT = 6000
_CT_WINDOWS = ((0, 80), (-20, 110), (-160, 240), (-1000, 2000))


def build_pools(cases: Sequence[Case], not_brain: Path) -> list[Pool]:
    """Build pools to sample with equal probability. `not_brain` holds DICOM images that are not brain MRI."""
    rng, stacked = np.random.default_rng(0), collect_stacked_images(cases)
    image_cases = [case for case in cases if case.kind == "slice" and case.scans[0].images[0] not in stacked]
    slices = bank.build_bank(image_cases, 0)
    is_ct = [sample.sequence == "unknown" and slice_anatomy.looks_like_ct(sample.image) for sample in slices]
    mri = [sample for sample, ct in zip(slices, is_ct, strict=True) if not ct]
    convex = [
        sample
        for sample in mri
        if sample.label == NO_TUMOR and sample.depth.max() > 14 and sample.image[-12].mean() < 20
    ]
    with_neck = [
        sample
        for sample in mri
        if (sample.image[-12] > TISSUE_GREY_LEVEL / 2).sum() > 100 and not sample.depth[-20:].any()
    ]
    with_neck = [sample for sample in with_neck if sample.sequence != "flair"]  # skull-stripped: no neck
    real = list(_read_non_brain_images(not_brain))
    bodies = [image for kind, image in real if kind == "other"]
    decoy_images = [_crop_image(decoys.generate_decoy(rng, with_neck, bodies)) for _ in range(_DECOY_COUNT)]
    real_ct = [sample.image for sample, ct in zip(slices, is_ct, strict=True) if ct]
    unlabelled = [
        ("ct", real_ct + [image for kind, image in real if kind == "ct"]),
        (
            "ct",
            [_crop_image(decoys.simulate_ct(rng, convex[i])) for i in rng.integers(len(convex), size=800)],
        ),
        ("other", bodies),
        *(("other", decoy_images[part::5]) for part in range(5)),
    ]
    heads = [(_downsample_image(sample.image), sample.sequence) for sample in mri]
    unknown_sequence = [pair for pair in heads if pair[1] == "unknown"]
    return [
        *[("brain", heads)] * 4,
        *[("brain", unknown_sequence)] * 2,
        *((kind, [(_downsample_image(image), "unknown") for image in images]) for kind, images in unlabelled),
    ]


def _read_non_brain_images(directory: Path) -> Iterator[tuple[str, Array]]:
    """Yield (kind, uint8 crop), 24 for each series of any length. `Modality` identifies CT."""
    series: dict[str, list[tuple[str, Array]]] = {}
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        dataset = pydicom.dcmread(path)
        if "PixelData" not in dataset:
            continue
        pixels = pydicom.pixels.apply_rescale(dataset.pixel_array, dataset).astype(np.float32)
        for crop in pixels.reshape(-1, dataset.Rows, dataset.Columns):
            ct = [("ct", np.clip(crop, *window)) for window in _CT_WINDOWS]
            series.setdefault(dataset.SeriesInstanceUID, []).extend(
                ct if dataset.Modality == "CT" else [("other", crop)]
            )
    for images in series.values():
        for index in np.linspace(0, len(images) - 1, 24).round().astype(int):
            yield images[index][0], _crop_image(images[index][1])


def _crop_image(image: Array) -> Array:
    return HeadCrop.from_volume(Volume(image[None], None, Series())).images([0], SIZE)[0]


def _downsample_image(image: Array) -> Array:
    return cv2.resize(image, (INPUT_SIZE_PX * 5 // 4,) * 2, interpolation=cv2.INTER_AREA)
