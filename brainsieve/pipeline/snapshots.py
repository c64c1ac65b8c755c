"""The sizes and the low-resolution snapshot with which follow-up compares analyses without their sources."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from isal import igzip

from brainsieve.anatomy.lesions import Geometry, measure_lesions
from brainsieve.anatomy.space import compute_brain_coverage
from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, Mask
from brainsieve.pipeline.fluid import exclude_fluid
from brainsieve.pipeline.registration import is_aligned
from brainsieve.pipeline.series_segmentation import SeriesSegmentation
from brainsieve.schema.findings import ENHANCING, Lesion
from brainsieve.schema.sizes import MEASURABLE_MM, TOGETHER, Size, Sizes

UNCORRECTED = "uncorrected"
_EMPTY_MASK = ScoreMap.from_mask(np.zeros((1, 1, 1), bool))
_MAP_KINDS = ("images", "whole", "enhancing", "suspected")
IMAGE_SIZE = 112  # pixels across the head
_MIN_BRAIN_COVERAGE = 0.85  # of the brain, that a series must show for its sizes to count
_LOGIT_SCALE = 15  # int8 steps per logit


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Low-resolution `images` and mask logits by sequence, in the millimetres of the reference series.

    `head` is the reference series' image, which registration uses. `whole` and `enhancing` also have the
    fused mask, under the key `TOGETHER`, and after a correction the model's under `UNCORRECTED`. `suspected`
    has each series' candidates, below the threshold too.
    """

    images: dict[str, ScoreMap]
    whole: dict[str, ScoreMap]
    enhancing: dict[str, ScoreMap]
    suspected: dict[str, ScoreMap]
    to_atlas: Array | None

    @property
    def head(self) -> ScoreMap:
        return next(iter(self.images.values()))

    @classmethod
    def from_segmentations(
        cls, crop: HeadCrop, segmentations: Sequence[SeriesSegmentation], mask: Mask, parts: Array | None
    ) -> Snapshot:
        """`crop` and the masks are those of the first of `segmentations`."""
        reference = segmentations[0]
        image = reference.outline.image
        head = downsample_image(image) if image else crop.sample_volume(IMAGE_SIZE)
        images = {str(reference.series.sequence): head.apply_transform(reference.view.affine)}
        whole, enhancing = {}, {}
        affines = {
            segmentation: affine
            for segmentation in segmentations
            if (affine := segmentation.compute_affine_to(reference)) is not None
        }
        for sequence, segmentation in _select_by_sequence(list(affines)).items():
            if segmentation.outline.image and sequence not in images and is_aligned(segmentation, reference):
                images[sequence] = downsample_image(segmentation.outline.image).apply_transform(
                    affines[segmentation]
                )
            if segmentation.outline.flagged:
                whole[sequence] = _select_whole(segmentation).apply_transform(affines[segmentation])
            if (enhancing_logits := _select_enhancing(segmentation)) is not None:
                enhancing[sequence] = enhancing_logits.apply_transform(affines[segmentation])
        suspected = {
            str(number): segmentation.outline.tissues.get(
                "tumor", segmentation.outline.tumor
            ).apply_transform(affine)
            for number, (segmentation, affine) in enumerate(affines.items())
        }
        pose = reference.view.space.pose
        snapshot = cls(images, whole, enhancing, suspected, None if pose is None else pose.to_atlas)
        return snapshot.with_masks(mask, parts, reference.view.affine)

    def apply_correction(self, mask: Mask, parts: Array | None, affine: Array) -> Snapshot:
        """Return a copy with a reviewer's masks under `TOGETHER`, and the model's under `UNCORRECTED`."""
        whole, enhancing = (
            {UNCORRECTED if name == TOGETHER else name: logits for name, logits in maps.items()}
            if UNCORRECTED not in self.whole
            else {name: logits for name, logits in maps.items() if name != TOGETHER}
            for maps in (self.whole, self.enhancing)
        )
        whole.setdefault(UNCORRECTED, _EMPTY_MASK)  # the model had cleared the study
        return replace(self, whole=whole, enhancing=enhancing).with_masks(mask, parts, affine)

    def get_whole_mask(self, basis: str) -> ScoreMap | None:
        """Return the logits on `basis`, a sequence or `TOGETHER`. A reviewer's mask serves for any."""
        return self.whole.get(TOGETHER if UNCORRECTED in self.whole else basis)

    def with_masks(self, mask: Mask, parts: Array | None, affine: Array) -> Snapshot:
        whole = {TOGETHER: ScoreMap.from_mask(mask).apply_transform(affine)}
        enhancing = (
            {}
            if parts is None
            else {TOGETHER: ScoreMap.from_mask(parts == ENHANCING).apply_transform(affine)}
        )
        return replace(self, whole=self.whole | whole, enhancing=self.enhancing | enhancing)

    def apply_transform(self, motion: Array) -> Snapshot:
        """The snapshot after the 4 x 4 transform `motion` of its millimetres."""
        kinds = {
            kind: {name: scores.apply_transform(motion) for name, scores in getattr(self, kind).items()}
            for kind in _MAP_KINDS
        }
        return Snapshot(
            **kinds, to_atlas=None if self.to_atlas is None else self.to_atlas @ np.linalg.inv(motion)
        )

    def to_bytes(self) -> bytes:
        arrays = {} if self.to_atlas is None else {"to_atlas": self.to_atlas}
        for kind in _MAP_KINDS:
            for name, field in getattr(self, kind).items():
                values = (
                    field.values if kind == "images" else np.rint(field.values * _LOGIT_SCALE).astype(np.int8)
                )
                arrays |= {f"{kind} {name}": values, f"affine {kind} {name}": field.affine}
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return bytes(igzip.compress(buffer.getvalue(), 1, mtime=0))

    @classmethod
    def from_bytes(cls, content: bytes) -> Snapshot:
        arrays = np.load(io.BytesIO(igzip.decompress(content)))
        fields: dict[str, dict[str, ScoreMap]] = {kind: {} for kind in _MAP_KINDS}
        for key in arrays:
            kind, _, name = key.partition(" ")
            if kind in fields:
                values = arrays[key] if kind == "images" else arrays[key] / np.float32(_LOGIT_SCALE)
                fields[kind][name] = ScoreMap(values, arrays[f"affine {key}"])
        return cls(**fields, to_atlas=arrays.get("to_atlas"))


def measure_sizes(segmentations: Sequence[SeriesSegmentation], together: Size) -> Sizes | None:
    """None unless some series of a known sequence shows the whole brain, in millimetres."""
    if not (series := _select_by_sequence(segmentations)):
        return None
    reference = segmentations[0]
    return Sizes(
        alone={sequence: _measure_size(segmentation) for sequence, segmentation in series.items()},
        together=together if series.get(reference.series.sequence) is reference else None,
        outlined=reference.series.sequence,
        is_mass=reference.outline.is_mass,
        slice_steps_mm={
            sequence: segmentation.view.affine[:3, 0].round(3).tolist()
            for sequence, segmentation in series.items()
        },
    )


def sum_diameter_products(lesions: Iterable[Lesion]) -> float:
    """The sum of the products of perpendicular diameters, over the lesions that are measurable."""
    pairs = ((lesion.longest_diameter_mm or 0, lesion.perpendicular_diameter_mm or 0) for lesion in lesions)
    return sum(longest * across for longest, across in pairs if across >= MEASURABLE_MM)


def _select_by_sequence(segmentations: Sequence[SeriesSegmentation]) -> dict[str, SeriesSegmentation]:
    """The clearest series of each sequence, among those that can be compared."""
    series: dict[str, SeriesSegmentation] = {}
    for segmentation in sorted(segmentations, key=lambda segmentation: -segmentation.reference_score):
        is_known = (
            segmentation.series.sequence not in ("unknown", *series)
            and segmentation.has_scale
            and segmentation.view.shape[0] > 1
        )
        if is_known and (
            segmentation.view.space.pose is None
            or compute_brain_coverage([segmentation.view])[0] >= _MIN_BRAIN_COVERAGE
        ):
            series[segmentation.series.sequence] = segmentation
    return series


def _measure_size(segmentation: SeriesSegmentation) -> Size:
    tumor = _select_whole(segmentation).apply_transform(segmentation.view.affine)
    enhancing = _select_enhancing(segmentation)
    inside, cell_ml = tumor.values > 0, abs(float(np.linalg.det(tumor.affine))) / 1000
    enhancing_ml = None if enhancing is None else cell_ml * int(np.count_nonzero(enhancing.values > 0))
    if not segmentation.outline.flagged:
        return Size(None, enhancing_ml)
    lesions = measure_lesions(inside, Geometry(tumor.affine))
    return Size(cell_ml * int(np.count_nonzero(inside)), enhancing_ml, sum_diameter_products(lesions))


def _select_whole(segmentation: SeriesSegmentation) -> ScoreMap:
    """The series' own tumour logits. They depend on no other series, which another study may lack."""
    outline = segmentation.outline
    return exclude_fluid(outline.tumor, [segmentation]) if outline.flagged else outline.tumor


def _select_enhancing(segmentation: SeriesSegmentation) -> ScoreMap | None:
    """What enhances within the series' own outline; None unless it is after contrast."""
    outline = segmentation.outline
    if segmentation.series.sequence != "t1c" or not outline.tissues:
        return None
    if not outline.flagged:
        return _EMPTY_MASK
    within = np.minimum(outline.tumor.values, outline.tissues["enhancing"].resample_to_grid(outline.tumor))
    return replace(outline.tumor, values=within)


def downsample_image(image: ScoreMap) -> ScoreMap:
    """`image` with its square slices resized to `IMAGE_SIZE`."""
    step = image.values.shape[-1] / IMAGE_SIZE
    scale = np.diag([1, step, step, 1])
    scale[1:3, 3] = (step - 1) / 2
    planes = [
        cv2.resize(plane, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA) for plane in image.values
    ]
    return ScoreMap(np.stack(planes), image.affine @ scale)
