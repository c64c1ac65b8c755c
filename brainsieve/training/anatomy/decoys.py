"""Synthetic images that are not brain MRI: limbs, trunks, phantoms, noise, pages, photographs and CT."""

from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np
import skimage.data
from numpy.random import Generator

from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.imaging.volume import Array
from brainsieve.training.network.samples import SIZE, Sample

_PHOTOGRAPHS = (
    "astronaut",
    "brick",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "grass",
    "moon",
    "page",
    "rocket",
)
_COLUMNS, _ROWS = np.meshgrid(*[np.linspace(-1, 1, SIZE, dtype=np.float32)] * 2)


def generate_decoy(rng: Generator, with_neck: Sequence[Sample], bodies: Sequence[Array]) -> Array:
    """Return a random float (row, column) decoy of any scale. `bodies`: real images of other body parts."""
    generators: list[Callable[[Generator], Array]] = [
        *(
            _draw_limb_section,
            _draw_joint,
            _draw_spine,
            _draw_chest,
            _draw_chest,
            _draw_phantom,
            _draw_noise,
            _draw_photo,
        ),
        lambda rng: _draw_face_and_neck(rng, _choose_one(rng, with_neck)),
        *[lambda rng: _draw_collage(rng, with_neck, bodies)] * 3,
    ]
    return _choose_one(rng, generators)(rng)


def simulate_ct(rng: Generator, head: Sample) -> Array:
    """Simulate CT from an MRI slice: uniform brain inside bright bone, in a brain or full-range window."""
    image = head.image.astype(np.float32) / TISSUE_GREY_LEVEL
    outside = cv2.distanceTransform((head.depth == 0).astype(np.uint8), cv2.DIST_L2, 3)
    within = cv2.GaussianBlur((image > 0.5).astype(np.float32), (0, 0), 6) > 0.45
    vault_px = rng.uniform(4, 11) + _generate_noise_field(rng, 8)
    base = within & (image < rng.uniform(0.5, 0.8)) & (_generate_noise_field(rng, 9) > rng.uniform(-1.5, 0))
    bone = (outside > 0) & ((outside < vault_px) | base)
    narrow = rng.random() < 0.7
    brain = 1 + (np.minimum(image, 1) - 1) * (rng.uniform(0.4, 0.9) if narrow else 0.03)
    muscle, fat = (rng.uniform(1, 1.7), rng.uniform(-0.3, 0.5)) if narrow else (1, 0.9)
    flesh = np.where(image > rng.uniform(1.1, 1.6), fat, muscle) * (image > 0.5)
    tissue = np.where(outside > 0, flesh, brain) * (
        1 + rng.uniform(0.03, 0.2) * narrow * _generate_noise_field(rng, 170)
    )
    ct = np.where(
        bone, rng.uniform(1.8, 3.2) + (not narrow) * 0.2 * _generate_noise_field(rng, 30), tissue.clip(0)
    )
    return cv2.GaussianBlur(ct.astype(np.float32), (0, 0), 0.7)


def _choose_one[T](rng: Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def _generate_noise_field(rng: Generator, rows: int, columns: int | None = None) -> Array:
    coarse = rng.standard_normal((rows, columns or rows)).astype(np.float32)
    return cv2.resize(coarse, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)


def _generate_ellipse(
    rng: Generator, centre: Iterable[float], size: Iterable[float], rough: float = 0.08
) -> Array:
    """Return a map that is below 1 inside a noisy ellipse. Pairs are (row, column), from -1 to 1."""
    (row, column), (height, width) = centre, size
    return np.hypot((_ROWS - row) / height, (_COLUMNS - column) / width) + rough * _generate_noise_field(
        rng, 6
    )


def _draw_soft_tissue(rng: Generator, edge: Array, along: bool) -> tuple[Array, float]:
    """Muscles with fat between and around them, where `edge` is below 1; and the brightness of fat."""
    fat = rng.choice([rng.uniform(1.6, 3), rng.uniform(0.3, 0.8)], p=[0.7, 0.3])
    rows = 3 if along else 7
    seams = np.minimum(
        np.abs(_generate_noise_field(rng, rows, 8)), np.abs(_generate_noise_field(rng, rows, 6))
    ) < rng.uniform(0.02, 0.15)
    muscle = (
        1
        + 0.12 * _generate_noise_field(rng, 5)
        + rng.uniform(0.03, 0.2) * _generate_noise_field(rng, 8 if along else 60, 70)
    )
    fatty = seams | (edge + 0.04 * _generate_noise_field(rng, 9) > rng.uniform(0.65, 0.92))
    return np.where(fatty, fat * (1 + 0.1 * _generate_noise_field(rng, 50)), muscle) * (edge < 1), fat


def _add_bone(rng: Generator, image: Array, edge: Array, fat: float) -> Array:
    marrow = fat * rng.uniform(0.7, 1) * (1 + 0.08 * _generate_noise_field(rng, 80))
    image = np.where(edge < rng.uniform(1, 1.18), rng.uniform(0.8, 2), image)  # cartilage or fluid
    return np.where(edge < rng.uniform(0.85, 0.96), marrow, np.where(edge < 1, 0.1, image))


def _draw_limb_section(rng: Generator) -> Array:
    image, fat = _draw_soft_tissue(
        rng, _generate_ellipse(rng, (0, 0), rng.uniform(0.6, 0.95, 2), rough=0.04), along=False
    )
    for _ in range(rng.integers(1, 7)):
        organ = _generate_ellipse(rng, rng.uniform(-0.4, 0.4, 2), rng.uniform(0.08, 0.42, 2), rough=0.15)
        image = _add_bone(rng, image, organ, fat if rng.random() < 0.6 else rng.uniform(0, 2.5))
    return image


def _draw_joint(rng: Generator) -> Array:
    bend = rng.uniform(-0.3, 0.3) * _ROWS**2
    image, fat = _draw_soft_tissue(
        rng,
        np.abs(_COLUMNS + bend) / rng.uniform(0.5, 0.9) + 0.06 * _generate_noise_field(rng, 4),
        along=True,
    )
    gap = rng.uniform(-0.15, 0.25)
    for end in (-1, 1):
        height, width, column = rng.uniform(0.2, 0.36), rng.uniform(0.28, 0.5), rng.uniform(-0.12, 0.12)
        head = _generate_ellipse(rng, (gap + end * (height + 0.02), column), (height, width), rough=0.12)
        shaft = np.abs(_COLUMNS + bend - column) / rng.uniform(0.13, 0.24) + 9 * (
            end * (_ROWS - gap) < height
        )
        image = _add_bone(rng, image, np.minimum(head, shaft), fat)
    return _add_bone(
        rng, image, _generate_ellipse(rng, (gap - 0.35, rng.choice([-0.52, 0.52])), (0.2, 0.09)), fat
    )


def _draw_spine(rng: Generator) -> Array:
    across = _COLUMNS + rng.uniform(-0.2, 0.2) * np.sin(2 * _ROWS + rng.uniform(0, 6))
    image, fat = _draw_soft_tissue(rng, np.abs(across) / rng.uniform(0.55, 1), along=True)
    width = rng.uniform(0.09, 0.2)
    discs = np.sin(_ROWS * rng.uniform(16, 34)) > 0.7
    image = np.where(np.abs(across) < width, np.where(discs, rng.uniform(0.2, 1.8), 0.5 * fat + 0.4), image)
    canal = np.abs(across - 1.6 * width) / width
    return np.where(canal < 0.22, 1, np.where(canal < 0.5, rng.choice([0.3, 2.6]), image))


def _draw_chest(rng: Generator) -> Array:
    """A heart between the lungs, above the liver. Much of it is round and bright, as a tumour is."""
    edge = _generate_ellipse(rng, (0, 0), rng.uniform(0.65, 1.5, 2), rough=0.04)
    image, fat = _draw_soft_tissue(rng, edge, along=bool(rng.integers(2)))
    lungs = edge + 0.05 * _generate_noise_field(rng, 7) < rng.uniform(0.55, 0.8)
    image = np.where(lungs, 0.08 + 0.5 * (_generate_noise_field(rng, 45) - 1.5).clip(0), image)
    liver = _generate_ellipse(
        rng, (rng.uniform(0.3, 0.9), rng.uniform(-0.4, 0.4)), rng.uniform(0.25, 0.6, 2), rough=0.1
    )
    image = np.where(
        lungs & (liver < 1), rng.uniform(0.6, 1.3) * (1 + 0.12 * _generate_noise_field(rng, 40)), image
    )
    blood, middle = rng.choice([rng.uniform(1.5, 3), 0.2], p=[0.85, 0.15]), rng.uniform(-0.15, 0.15, 2)
    image = np.where(
        _generate_ellipse(rng, middle, rng.uniform(0.25, 0.5, 2), 0.1) < 1, rng.choice([fat, 0.8]), image
    )
    for _ in range(rng.integers(2, 7)):
        chamber = _generate_ellipse(
            rng, middle + rng.uniform(-0.28, 0.28, 2), rng.uniform(0.07, 0.27, 2), rough=0.08
        )
        inside = chamber + 0.1 * _generate_noise_field(rng, 30) < rng.uniform(0.6, 0.9)
        image = np.where(
            inside, blood * (1 + 0.1 * _generate_noise_field(rng, 20)), np.where(chamber < 1, 0.7, image)
        )
    return image


def _draw_phantom(rng: Generator) -> Array:
    if rng.random() < 0.12:
        return cv2.resize(skimage.data.shepp_logan_phantom(), (SIZE, SIZE)) ** rng.uniform(0.5, 1.5)
    height, width, power = *rng.uniform(0.6, 0.95, 2), rng.choice([2, 2, 2, 8])
    edge = (np.abs(_ROWS / height) ** power + np.abs(_COLUMNS / width) ** power) ** (1 / power)
    image = (edge < 1) * np.where(edge > rng.uniform(0.85, 1.1), rng.uniform(0.2, 2.5), 1.0)
    for _ in range(rng.integers(0, 9)):
        image[
            _generate_ellipse(rng, rng.uniform(-0.45, 0.45, 2), rng.uniform(0.04, 0.25, 2), rough=0) < 1
        ] = rng.uniform(0, 2.5)
    if rng.random() < 0.25:
        pitch = rng.uniform(12, 40)
        image *= (np.maximum(np.sin(_ROWS * pitch), np.sin(_COLUMNS * pitch)) < 0.9) | (edge > 0.75)
    return image * (1 + rng.uniform(0, 0.1) * _generate_noise_field(rng, 128))


def _draw_noise(rng: Generator) -> Array:
    fine = _generate_noise_field(rng, int(rng.choice([2, 4, 12, 32, 64, 128, SIZE, SIZE])))
    image = np.abs(fine + rng.uniform(0, 4))
    return (
        image * (_generate_ellipse(rng, (0, 0), rng.uniform(0.6, 0.95, 2), rough=0.02) < 1)
        if rng.random() < 0.4
        else image
    )


def _draw_photo(rng: Generator) -> Array:
    photo = np.atleast_3d(getattr(skimage.data, rng.choice(_PHOTOGRAPHS))()).mean(axis=2)
    side = int(min(photo.shape) * rng.uniform(0.4, 1))
    top, left = (rng.integers(0, length - side + 1) for length in photo.shape)
    image = cv2.resize(photo[top : top + side, left : left + side], (SIZE, SIZE))
    return image * (_generate_ellipse(rng, (0, 0), (0.9, 0.75)) < 1) if rng.random() < 0.3 else image


def _draw_face_and_neck(rng: Generator, head: Sample) -> Array:
    """Return real MRI without brain: the bottom of a sagittal or coronal image, enlarged and mirrored."""
    left = rng.integers(35, 110)
    patch = head.image[rng.integers(185, 200) : 245, left : left + 110]
    both = np.vstack([patch[::-1, :: rng.choice([-1, 1])], patch])
    return cv2.resize(both, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC) * (
        _generate_ellipse(rng, (0, 0), (rng.uniform(0.8, 3), 0.8)) < 1
    )


def _draw_collage(rng: Generator, with_neck: Sequence[Sample], bodies: Sequence[Array]) -> Array:
    """Warp patches of real MRI into a ring of fat, so that real texture alone does not imply brain."""

    def sample_patch() -> Array:
        real = _choose_one(rng, bodies) if bodies and rng.random() < 0.5 else None
        whole = _draw_face_and_neck(rng, _choose_one(rng, with_neck)) if real is None else real
        rotation = cv2.getRotationMatrix2D(
            rng.uniform(80, 176, 2), rng.uniform(0, 360), rng.uniform(0.6, 1.4)
        )
        return (
            cv2.warpAffine(whole, rotation, (SIZE, SIZE), borderMode=cv2.BORDER_REFLECT) / TISSUE_GREY_LEVEL
        )

    image = sample_patch()
    for _ in range(rng.integers(0, 4)):
        organ = _generate_ellipse(rng, rng.uniform(-0.5, 0.5, 2), rng.uniform(0.15, 0.5, 2), rough=0.15)
        smooth = rng.uniform(0, 2) * (1 + 0.06 * _generate_noise_field(rng, 70))
        image += ((1 - organ) * 12).clip(0, 1) * ((sample_patch() if rng.random() < 0.6 else smooth) - image)
    edge = _generate_ellipse(rng, (0, 0), rng.uniform(0.6, 1.1, 2), rough=0.04)
    rim = ((edge - rng.uniform(0.8, 1)) * 30).clip(0, 1)
    return (image + rim * (rng.uniform(1.2, 2.8) * (1 + 0.12 * _generate_noise_field(rng, 24)) - image)) * (
        (1 - edge) * 40
    ).clip(0, 1)
