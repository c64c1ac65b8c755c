"""Step 1, `preprocess_series`: checks that a series is structural brain MRI, crops it, repairs its header."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from brainsieve.anatomy import regions
from brainsieve.anatomy.locating import get_voxel_to_ras, limit_slices, locate_brain, straighten_crop
from brainsieve.anatomy.network import IMAGE_KINDS, SEQUENCES, Anatomy
from brainsieve.anatomy.pose import TYPICAL_ATLAS_SCALE, Pose
from brainsieve.anatomy.shading import correct_bias_field
from brainsieve.anatomy.space import FrameOfReference
from brainsieve.errors import Irrelevant, ReasonCode, Skipped
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL, HeadCrop
from brainsieve.imaging.resolution import is_interpolated
from brainsieve.imaging.volume import Array, Volume, transform_points
from brainsieve.ingest.candidates import WHOLE_BRAIN_EXTENT_MM, Candidate, Study
from brainsieve.ingest.sequences import PixelEvidence, SeriesType, decide_sequence, get_weighting
from brainsieve.pipeline.reformats import IntensityEnvelope, may_be_reformat_of, sort_reformats_last
from brainsieve.schema.findings import SEQUENCE_DISPLAY_NAMES, SequenceName

MIN_HEAD_SIZE_PX = 48  # pixels across the head; a coarser series cannot clear a study
NO_SCALE_NOTE = "it has no voxel size that a head can have, so nothing is measured in millimetres"

_CT_AIR, _CT_TISSUE, _CT_BONE = -900, 150, 500  # Hounsfield units
_MAX_FIT_ERROR_MM = 17  # residual of the atlas fit; the slices of another organ exceed it
_CONFIDENT_BRAIN_PROBABILITY = 0.95
_SCALE_LIMITS = (0.62, 2.1, 1.6)  # minimum, maximum and ratio of axis scales: from a large head to a newborn
_UNORIENTED_SCALE_LIMITS = (0.85, 1.45, 1.35)  # the same, where the voxel size may be a placeholder
_HEAD_HEIGHT_MM = 150
_MIN_BRAIN_FRACTION = 0.18  # of a series' tissue
_CONFIDENT_CT_PROBABILITY = 0.97
_MIN_SCALPLESS_BRAIN_FRACTION = 0.6  # of the tissue; most heads with a scalp have 0.35 to 0.5
_NECK_REASON = "not brain: the image shows the neck or the face, and only the edge of the brain"


@dataclass(frozen=True, eq=False)
class PreprocessedSeries:
    """`source` is the volume as it was read. `volume` has the same voxels, and an affine that fits the head.

    `crop` is of that volume, upright. If `is_peripheral`, the series overlaps the brain but may mostly show
    other anatomy. `pose` is that of its `space` before any later series joined it. Unless
    `is_sequence_confirmed`, the sequence of `crop` is a guess that must not lift an all-clear's caution.
    """

    source: Volume
    volume: Volume
    crop: HeadCrop
    space: FrameOfReference
    notes: list[str]
    is_peripheral: bool = False
    is_sequence_confirmed: bool = True
    pose: Pose | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pose", self.space.pose)


def preprocess_series(study: Study, *, brain_only: bool) -> Iterator[PreprocessedSeries]:
    """Yield each series that can be analysed. Add the others to `study.omissions`, and repairs to its notes.

    With `brain_only`, what is not brain MRI is left out.
    """
    history = _StudyHistory(study.candidates)
    pending, deferred = sort_reformats_last(study.candidates), dict[Candidate, Irrelevant]()
    while pending:
        for candidate, volume in study.volumes(pending):
            if volume.fault is not None:
                study.omit(f"part of {candidate.label}", volume.fault)
            try:
                preprocessed = _preprocess_volume(volume, candidate.series_type, history.spaces, brain_only)
                history.add_series(candidate, preprocessed)
            except Skipped as error:
                if history.spaces or not isinstance(error, Irrelevant):
                    study.omit_candidate(candidate, error)
                else:  # a later series may yet show that this one lies in the brain
                    deferred[candidate] = copy.copy(error)
                continue
            study.notes += [f"{candidate.label}: {note}" for note in preprocessed.notes]
            yield preprocessed
            del volume, preprocessed  # release the voxels before the next series is decoded
        pending, deferred = (list(deferred), {}) if history.spaces else ([], deferred)
    for candidate, rejection in deferred.items():
        study.omit_candidate(candidate, rejection)
    study.notes += history.describe_repeated_visits()


class _StudyHistory:
    """What is kept of a study's earlier series, to judge the next one by."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self.spaces: list[FrameOfReference] = []
        self._candidates = candidates
        self._sequences: dict[Candidate, SequenceName] = {}
        self._whole_heads: dict[SequenceName, Candidate] = {}
        self._envelopes: dict[Candidate, IntensityEnvelope] = {}

    def add_series(self, candidate: Candidate, preprocessed: PreprocessedSeries) -> None:
        """Raises `Irrelevant` if the series only repeats an earlier one."""
        crop = preprocessed.crop
        volume, sequence = crop.volume, crop.volume.series.sequence
        for source, envelope in self._envelopes.items():
            if volume.oriented and may_be_reformat_of(candidate, source) and envelope.explains(crop):
                raise Irrelevant(f"a reformat of {source.label}, which was read")
        is_key_image = candidate.series_type.is_derived and not volume.oriented and len(volume.voxels) == 1
        if is_key_image and (original := self._whole_heads.get(sequence)):
            raise Irrelevant(f"a key image without geometry, of the sequence of {original.label}")
        self._sequences[candidate] = sequence
        if volume.doubt or volume.fault:
            return
        if candidate.extent_mm >= WHOLE_BRAIN_EXTENT_MM and preprocessed.is_sequence_confirmed:
            self._whole_heads.setdefault(sequence, candidate)
        if any(may_be_reformat_of(other, candidate) for other in self._candidates):
            self._envelopes[candidate] = IntensityEnvelope.from_crop(crop)

    def describe_repeated_visits(self) -> list[str]:
        """Return a note if the files `_t1` and `_t2` of a case have the same sequence."""
        named = {
            item.series.sequence: sequence
            for item, sequence in self._sequences.items()
            if item.series.uid is None and not item.series_type.is_timed
        }
        first, second = named.get("t1", "t1"), named.get("t2", "t2")
        if not {"t1", "t2"} <= named.keys() or get_weighting(first) != get_weighting(second):
            return []
        return [
            f"the t1 file and the t2 file both look like {SEQUENCE_DISPLAY_NAMES[first]}, so they may be two "
            "visits, which the sizes then mix: scan each by itself, or name them by visit and sequence"
        ]


def _preprocess_volume(
    source: Volume, header: SeriesType, spaces: list[FrameOfReference], brain_only: bool
) -> PreprocessedSeries:
    """`spaces` are those of the study's earlier series; this one joins one of them or adds its own."""
    volume = _infer_slice_spacing(source) if brain_only else source
    crop, anatomy, series_pose = _locate_brain(volume)
    if not crop.tissue.any() and (brain_only or source.voxels.min() == source.voxels.max()):
        raise Skipped("blank image: its pixels have the same value throughout", ReasonCode.BLANK)
    notes, rejection = crop.repairs, _find_rejection(crop, anatomy, series_pose)
    if rejection and brain_only and _may_be_mri(rejection, crop, anatomy):
        crop = _mark_defect(crop, str(rejection), rejection.code)
    elif rejection and brain_only:
        if header.doubt and not header.is_essential:
            raise Irrelevant(f"{header.doubt}: by its name; {rejection}", rejection.code)
        if (enclosing := _find_enclosing_space(crop, spaces)) is None:
            raise rejection
        crop = _mark_defect(crop, str(rejection), rejection.code)
        return PreprocessedSeries(source, volume, crop, enclosing, notes, is_peripheral=True)
    if rejection or series_pose is None:  # a picture may show too little of the brain to place it
        spaces += [] if spaces else [FrameOfReference()]
        return PreprocessedSeries(source, volume, crop, spaces[0], notes)

    if brain_only and source.affine is not None:
        rescaled = _repair_spacing(source, volume, series_pose)
        if rescaled is not volume and (relocated := _relocate_brain(rescaled, series_pose)):
            volume, (crop, anatomy, series_pose) = rescaled, relocated
        notes = notes if volume.measured else [*notes, NO_SCALE_NOTE]
    corrected = correct_bias_field(crop, anatomy.cells, series_pose) if brain_only else None
    if corrected is not None and (relocated := _relocate_brain(corrected, series_pose)):
        crop, anatomy, series_pose = relocated
        notes = [*notes, "evened out strong shading"]
    decision = decide_sequence(header, _collect_pixel_evidence(crop, anatomy))
    series = replace(
        crop.volume.series, sequence=decision.sequence, why=decision.why or crop.volume.series.why
    )
    crop = replace(
        crop, volume=replace(crop.volume, series=series, doubt=decision.doubt or crop.volume.doubt)
    )
    is_stack = brain_only and anatomy.is_stack
    crop = straighten_crop(crop, series_pose) if is_stack else crop
    is_peripheral = is_stack and anatomy.brain_fraction < _MIN_BRAIN_FRACTION
    if is_peripheral:
        crop = _mark_defect(crop, _NECK_REASON, ReasonCode.NOT_BRAIN)
    elif is_stack and series_pose.error > _MAX_FIT_ERROR_MM:
        crop = _mark_defect(
            crop,
            "partial coverage, or a distorted image: the brain cannot be located",
            ReasonCode.PARTIAL_COVERAGE,
        )
    elif brain_only and crop.side.max() < MIN_HEAD_SIZE_PX:
        crop = _mark_defect(
            crop, f"too coarse: the head is under {MIN_HEAD_SIZE_PX} pixels across", ReasonCode.LOW_RESOLUTION
        )
    elif is_stack and not anatomy.is_slab:
        crop = limit_slices(crop, series_pose)
    space = _assign_space(crop, anatomy, series_pose, spaces)
    return PreprocessedSeries(source, volume, crop, space, notes, is_peripheral, decision.is_confirmed)


def _collect_pixel_evidence(crop: HeadCrop, anatomy: Anatomy) -> PixelEvidence:
    volume = crop.volume
    return PixelEvidence(
        dict(zip(SEQUENCES, anatomy.sequences.tolist(), strict=True)),
        *anatomy.intensity_ratios,
        pixel_mm=0 if volume.spacing is None else float(volume.spacing[1:].mean()),
        is_interpolated=anatomy.is_stack and is_interpolated(crop),
        is_stack=anatomy.is_stack,
        lacks_scalp=anatomy.brain_fraction > _MIN_SCALPLESS_BRAIN_FRACTION,
    )


def _assign_space(
    crop: HeadCrop, anatomy: Anatomy, series_pose: Pose, spaces: list[FrameOfReference]
) -> FrameOfReference:
    affine = get_voxel_to_ras(crop)
    space = next((space for space in spaces if space.matches_pose(anatomy.cells, affine)), None)
    if space is None and anatomy.is_slab and (enclosing := _find_enclosing_space(crop, spaces)):
        return enclosing  # a few slices locate the brain less reliably than the header
    if space is None:
        spaces.append(space := FrameOfReference())
    space.add(anatomy.cells, affine, series_pose)
    return space


def _mark_defect(crop: HeadCrop, reason: str, code: ReasonCode) -> HeadCrop:
    return replace(crop, volume=replace(crop.volume, doubt=Skipped(reason, code)))


def shows_brain(volumes: Sequence[Volume]) -> bool:
    return any(_find_rejection(*_locate_brain(volume)) is None for volume in volumes)


def _locate_brain(volume: Volume) -> tuple[HeadCrop, Anatomy, Pose | None]:
    crop = HeadCrop.from_volume(volume.upright())
    return crop, *locate_brain(crop)


def _relocate_brain(volume: Volume, before: Pose) -> tuple[HeadCrop, Anatomy, Pose] | None:
    """As `_locate_brain`, after a repair. None if the repair only makes the brain harder to find."""
    crop, anatomy, series_pose = _locate_brain(volume)
    if series_pose is None or series_pose.error > max(before.error, _MAX_FIT_ERROR_MM):
        return None
    return crop, anatomy, series_pose


def _find_rejection(crop: HeadCrop, anatomy: Anatomy, series_pose: Pose | None) -> Irrelevant | None:
    """Why a series is not brain MRI, or None. To allow for the neck, the likeliest third decides."""
    if _has_hounsfield_values(crop):
        return Irrelevant(
            "not MRI: the values are those of CT, with air near -1000 and tissue near 0", ReasonCode.NOT_MRI
        )
    kinds = anatomy.kinds
    ct, other = kinds[:, IMAGE_KINDS.index("ct")].mean(), kinds[:, IMAGE_KINDS.index("other")].mean()
    brain = np.sort(kinds[:, IMAGE_KINDS.index("brain")])[-(len(kinds) // 3 + 1) :].mean()
    if ct > 0.5 or (brain < 0.5 and ct > other):
        return Irrelevant("not MRI: the image looks like CT", ReasonCode.NOT_MRI)
    is_stack = anatomy.is_stack
    max_error_mm = _MAX_FIT_ERROR_MM * (2 if brain > _CONFIDENT_BRAIN_PROBABILITY else 1)
    if brain < 0.5 or (is_stack and (series_pose is None or series_pose.error > max_error_mm)):
        return Irrelevant(
            "not brain: the image shows another part of the body, or is no MRI of one", ReasonCode.NOT_BRAIN
        )
    if is_stack and anatomy.brain_fraction < _MIN_BRAIN_FRACTION / 3:
        return Irrelevant(_NECK_REASON, ReasonCode.NOT_BRAIN)
    if is_stack and np.median(anatomy.cells.mean_intensities) < 0.2 * TISSUE_GREY_LEVEL:
        return Irrelevant("not structural MRI: the brain gives no signal, as in an image of fat")
    return None


def _has_hounsfield_values(crop: HeadCrop) -> bool:
    return bool(crop.black < _CT_AIR and abs(crop.grey) < _CT_TISSUE and crop.volume.voxels.max() > _CT_BONE)


def _may_be_mri(rejection: Irrelevant, crop: HeadCrop, anatomy: Anatomy) -> bool:
    """A slice with a bright scalp or mass can pass for CT. It may flag a tumour, but clears nothing."""
    shares = dict(zip(IMAGE_KINDS, anatomy.kinds.mean(axis=0), strict=True))
    return (
        rejection.code is ReasonCode.NOT_MRI
        and not _has_hounsfield_values(crop)
        and not anatomy.is_stack
        and shares["ct"] < _CONFIDENT_CT_PROBABILITY
        and shares["brain"] > shares["other"]
    )


def _find_enclosing_space(crop: HeadCrop, spaces: Sequence[FrameOfReference]) -> FrameOfReference | None:
    """The space in whose brain much of a series lies, as a slab through the sella does."""
    volume, step = crop.volume, np.array([len(crop.signal) // 12 + 1, *2 * crop.step])
    sample = volume.voxels[:: step[0], :: step[1], :: step[2]]
    tissue = np.argwhere(sample > crop.black + 0.4 * (crop.grey - crop.black)) * step
    if volume.affine is None or not len(tissue):
        return None
    for space in spaces:
        if (
            space.pose
            and regions.is_in_brain(transform_points(tissue, space.pose.to_atlas @ volume.affine)).mean()
            > 0.3
        ):
            return space
    return None


def _infer_slice_spacing(volume: Volume) -> Volume:
    """A grid with equal sides and one short axis may be thick slices that have lost their spacing."""
    shape = np.array(volume.voxels.shape)
    if volume.spacing is None or volume.oriented or np.ptp(volume.spacing) > 1e-3:
        return volume
    if not 4 < shape.min() < 0.45 * np.median(shape):
        return volume
    factors = np.where(shape == shape.min(), _HEAD_HEIGHT_MM / shape.min() / volume.spacing, 1)
    return replace(_scale_spacing(volume, factors), measured=False)


def _repair_spacing(source: Volume, volume: Volume, series_pose: Pose) -> Volume:
    """`source` if its spacing gives a plausible head size; otherwise `volume` with an estimated spacing."""
    assert source.spacing is not None and volume.spacing is not None and volume.affine is not None
    true_mm = volume.spacing * series_pose.compute_scales(volume.affine[:3, :3])
    # A few slices do not show how thick they are.
    is_measurable = (np.array(volume.voxels.shape) * true_mm > 60) & (np.array(volume.voxels.shape) > 4)
    if not is_measurable.any():
        return source
    scales = (true_mm / source.spacing)[is_measurable]
    min_scale, max_scale, max_ratio = _SCALE_LIMITS if source.oriented else _UNORIENTED_SCALE_LIMITS
    if (
        source.measured
        and min_scale < scales.min()
        and scales.max() < min(max_scale, max_ratio * scales.min())
    ):
        return source
    return replace(_scale_spacing(volume, true_mm / TYPICAL_ATLAS_SCALE / volume.spacing), measured=False)


def _scale_spacing(volume: Volume, factors: Array) -> Volume:
    assert volume.affine is not None
    return replace(volume, affine=volume.affine * [*factors, 1])
