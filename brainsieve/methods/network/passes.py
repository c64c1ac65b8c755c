"""Runs the networks on one series. Its scores depend on no other series, and not on the threshold.

1. The student scores every slice of `HeadCrop.select_slices`. After contrast, all are candidates.
2. The refiner segments the student's candidates, and the neighbours of each suspect slice.
3. All U-Nets check the suspects outside a certain tumour, and the skipped slices next to the highest.
4. In a flagged series the teachers take turns on the other suspects, for a finer mask.
"""

from dataclasses import replace

import numpy as np

from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import LOGIT_CLIP, ScoreMap
from brainsieve.imaging.volume import Array
from brainsieve.methods.network.calibration import Calibration
from brainsieve.methods.network.closeups import TYPED_SEQUENCES
from brainsieve.methods.network.networks import Networks
from brainsieve.methods.network.outputs import COARSE_SIZE, FINE_SIZE, MASK_SIZE, TISSUES, SliceLogits
from brainsieve.methods.network.predictions import Presence, SeriesPrediction
from brainsieve.models.inference import sigmoid

_MAX_CHECKED_SLICES, _MAX_SUBDIVIDED_SLICES = 8, 2  # they bound the time of an uncertain series
_TUMOR_CHANNEL_COUNT = 3  # of `SliceLogits.masks`: the whole tumour, its core and its enhancing part
_DISMISSAL_MARGIN, _SUBDIVISION_MARGIN = 0.5, 1  # logits above `suspect_logit`
_SECONDARY_SEQUENCES = ("t1", "t2")  # they seldom give a study's mask, and never tell its type


def predict_series(
    crop: HeadCrop, networks: Networks, calibration: Calibration, *, has_mask: bool = False
) -> SeriesPrediction:
    """`has_mask`: another series already gives the study's mask, so a secondary one omits step 4."""
    passes = _Passes(crop, networks, calibration)
    passes.refine_candidates()
    passes.check_suspects()
    passes.score_intermediate_slices()
    scores = passes.compute_scores()
    weights = {
        index: (passes.measure_area(index) + 1e-3) * float(sigmoid(scores[index])) for index in passes.logits
    }
    if scores.max() >= calibration.volume.midpoint and not (passes.is_secondary and has_mask):
        passes.sharpen_masks()
    return passes.build_prediction(weights)


class _Passes:
    """The state of one series. An index counts the slices of `HeadCrop.select_slices`."""

    def __init__(self, crop: HeadCrop, networks: Networks, calibration: Calibration) -> None:
        self._crop, self._networks, self._calibration = crop, networks, calibration
        self._sequence = crop.volume.series.sequence
        self.is_secondary = self._sequence in _SECONDARY_SEQUENCES
        self._slices, self._image = crop.select_slices(), crop.sample_volume(COARSE_SIZE)
        self._is_suspect, self._is_checked = np.zeros((2, len(self._slices)), bool)
        self._presence = Presence(*np.full((2, len(self._slices)), -np.inf))
        self.logits: dict[int, SliceLogits] = {}  # of the refined slices, by index

    def compute_scores(self) -> Array:
        return self._presence.compute_slice_scores(self._calibration.isolation_penalty)

    def measure_area(self, index: int) -> int:
        """The number of cells in a refined slice's tumour mask."""
        return int(np.count_nonzero(self.logits[index].masks[0] > -self._calibration.mask_offset))

    def refine_candidates(self) -> None:
        """The student's highest slice is always refined, so that every series has a candidate lesion."""
        calibration, has_findings = self._calibration, self._sequence == "flair"
        # Contrast shows the smallest tumours, which the student may miss.
        if self._sequence in TYPED_SEQUENCES or len(self._slices) == 1:
            presence = findings = np.full(len(self._slices), np.inf)
        else:
            presence, findings = self._networks.run_student(self._image.values)
        is_candidate = (presence > calibration.candidate_logit) | (presence == presence.max())
        is_candidate |= has_findings & (findings > calibration.finding_logit)
        pending = np.flatnonzero(is_candidate).tolist()
        while pending:
            neighbours = set()
            for index, logits in zip(
                pending, self._networks.run_unet(0, self._image.values[pending]), strict=True
            ):
                self._store(index, logits)
                self._is_suspect[index] = logits.presence > calibration.suspect_logit
                if self._is_suspect[index] or (has_findings and logits.finding_logit > 0):
                    neighbours |= {max(index - 1, 0), min(index + 1, len(presence) - 1)}
            pending = sorted(neighbours - self.logits.keys())

    def check_suspects(self) -> None:
        """Highest first, but not those in a run of suspects with a certain tumour. A picture always is."""
        if len(self._slices) == 1:
            self._check_slice(0)
        for _ in range(_MAX_CHECKED_SLICES):
            scores, suspects = self.compute_scores(), self._find_unchecked_suspects()
            runs = np.cumsum(self._presence.logits <= self._calibration.suspect_logit)
            suspects = suspects[~np.isin(runs[suspects], runs[scores > self._calibration.certain_score])]
            if not suspects.size:
                return
            self._check_slice(int(suspects[scores[suspects].argmax()]))

    def score_intermediate_slices(self) -> None:
        """In a series of thin slices, a small lesion may lie mostly between two of the selected ones."""
        slices, calibration = self._slices, self._calibration
        half_step, last_slice = np.diff(slices[:2]).sum() // 2, self._crop.find_tissue_slices()[-1]
        for index in np.argsort(-self._presence.logits)[: _MAX_SUBDIVIDED_SLICES if half_step else 0]:
            is_certain = self.compute_scores().max() > calibration.certain_score
            if is_certain or self._presence.logits[index] <= calibration.suspect_logit + _SUBDIVISION_MARGIN:
                return
            adjacent = (slices[index] + [-half_step, half_step]).clip(slices[0], last_slice)
            self._presence.intermediate[index] = max(
                self._run_all_unets(one, self._presence.logits[index]).presence
                for one in adjacent[adjacent != slices[index]]
            )

    def sharpen_masks(self) -> None:
        """Average one teacher into each unchecked suspect. Adjacent slices get different teachers.

        Without contrast the refiner's mask is also that of the fine size. A secondary series keeps its
        scores, which must not depend on whether this runs.
        """
        suspects, teacher_count = self._find_unchecked_suspects(), self._networks.unet_count - 1
        for turn in range(teacher_count):
            if not (own := suspects[suspects % teacher_count == turn].tolist()):
                continue
            images = self._crop.images(self._slices[own], FINE_SIZE)
            teachers = self._networks.run_unet(turn + 1, images)
            refined = None if self._sequence in TYPED_SEQUENCES else self._networks.run_unet(0, images)
            for position, (index, teacher) in enumerate(zip(own, teachers, strict=True)):
                mean = SliceLogits.average([self.logits[index], teacher])
                masks = (refined[position].masks + teacher.masks) / 2 if refined else mean.masks
                if self.is_secondary:
                    self.logits[index] = replace(self.logits[index], masks=masks)
                else:
                    self._store(index, replace(mean, masks=masks))

    def build_prediction(self, weights: dict[int, float]) -> SeriesPrediction:
        """`weights` are those of the refined slices in the means over the lesion."""
        span = slice(max(0, min(weights) - 1), max(weights) + 2)
        channel_count = len(self.logits[min(weights)].masks)
        masks = np.full(
            (channel_count, len(self._slices[span]), MASK_SIZE, MASK_SIZE), -LOGIT_CLIP, np.float32
        )
        for index, logits in self.logits.items():
            masks[:, index - span.start] = logits.masks
            masks[0, index - span.start] += self._calibration.mask_offset
        # A slice that was never a suspect keeps only its other diseases, unless it has the candidate lesion.
        scores = self.compute_scores()[span]
        masks[:_TUMOR_CHANNEL_COUNT, ~self._is_suspect[span] & (scores < scores.max())] = -LOGIT_CLIP
        affine = self._crop.to_voxels(MASK_SIZE, self._slices[span])

        def average_field(name: str) -> Array:
            values = [getattr(self.logits[index], name) for index in weights]
            return np.average(values, axis=0, weights=list(weights.values()))

        return SeriesPrediction(
            presence=self._presence,
            slice_scores=scores,
            type_logits=average_field("types"),
            novelty=float(average_field("novelty")),
            embedding=average_field("embedding"),
            tumor=ScoreMap(masks[0].clip(-LOGIT_CLIP, LOGIT_CLIP), affine),
            tissues={
                name: ScoreMap(values, affine).crop_to_bounds(values > 0, 6)
                for name, values in zip(TISSUES, masks[1:], strict=False)
            },
            image=self._image,
            slice_embeddings={
                int(self._slices[index]): self.logits[index].embedding for index in sorted(weights)
            },
        )

    def _store(self, index: int, logits: SliceLogits) -> None:
        # Above the clip, so that the highest score is always that of a refined slice.
        self.logits[index], self._presence.logits[index] = logits, max(logits.presence, 0.01 - LOGIT_CLIP)

    def _find_unchecked_suspects(self) -> Array:
        return np.flatnonzero((self._presence.logits > self._calibration.suspect_logit) & ~self._is_checked)

    def _check_slice(self, index: int) -> None:
        """The embedding stays that of the coarse size, so that all embeddings are comparable."""
        mean = self._run_all_unets(self._slices[index], self.logits[index].presence)
        self._store(index, replace(mean, embedding=self.logits[index].embedding))
        self._is_checked[index] = True

    def _run_all_unets(self, slice_index: int, prior_presence: float) -> SliceLogits:
        """Their mean at the fine size, teachers first.

        In a volume it stops once the mean presence, with `prior_presence` as one vote, dismisses the slice.
        """
        images, outputs = self._crop.images([slice_index], FINE_SIZE), list[SliceLogits]()
        min_presence = self._calibration.suspect_logit + _DISMISSAL_MARGIN
        for unet_index in (*range(1, self._networks.unet_count), 0):
            outputs += self._networks.run_unet(unet_index, images)
            mean_presence = np.mean([prior_presence, *(one.presence for one in outputs)])
            if len(self._slices) > 1 and mean_presence < min_presence:
                break
        return SliceLogits.average(outputs)
