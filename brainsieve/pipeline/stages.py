"""The steps grouped into the three stages that the library, the local pool and the Celery chain all run.

| Stage | Steps |
|---|---|
| `segment` | `preprocess_series`, `segment_series` for each series; `assess_clearance`; |
| | `register_series`; `fuse_segmentations`; `measure_study`, also for the candidate |
| `extract` | `extract_features` |
| `classify` | `classify_lesions`; `decide_outcome` |

Only `classify` depends on the threshold and on a site's classifier, and it reads nothing but `StudyScores`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from brainsieve.errors import Skipped, Unreadable
from brainsieve.imaging import threads
from brainsieve.imaging.volume import Array, Mask, Volume, scale_to_uint8
from brainsieve.ingest import Study, encode_mask
from brainsieve.models import Model
from brainsieve.models.versions import compute_versions
from brainsieve.pipeline import embeddings
from brainsieve.pipeline.candidates import CandidateImage, CandidateSeries
from brainsieve.pipeline.classification import classify_lesions, extract_features
from brainsieve.pipeline.clearance import PriorFinding, SeriesCoverage, assess_clearance, find_caution
from brainsieve.pipeline.fusion import fuse_segmentations
from brainsieve.pipeline.measurement import compute_placement, measure_study
from brainsieve.pipeline.outcome import decide_outcome
from brainsieve.pipeline.preprocessing import PreprocessedSeries, preprocess_series
from brainsieve.pipeline.records import MeasuredSegmentation, SegmentedStudy, StudyOutcome
from brainsieve.pipeline.registration import register_series
from brainsieve.pipeline.series_segmentation import SeriesSegmentation, segment_series
from brainsieve.pipeline.snapshots import Snapshot
from brainsieve.schema.findings import NO_TUMOR, Finding, Provenance
from brainsieve.schema.omissions import Omission
from brainsieve.schema.scores import Clearance, Placement, StudyScores


@dataclass(frozen=True, eq=False)
class StudyMasks:
    """What `segment` leaves besides its record. The masks count only if the study is then flagged.

    `mask` (bool) and `parts` (uint8) are (slice, row, column) on the upright grid of `reference_series`.
    `candidate` has the masks of `StudyScores.candidate`, which have an `image` in place of the voxels.
    """

    reference_series: PreprocessedSeries
    mask: Mask
    parts: Array | None
    segmentations: Sequence[SeriesSegmentation]
    placement: Placement
    candidate: StudyMasks | None = None
    image: CandidateImage | None = None

    def build_snapshot(self) -> Snapshot:
        if self.image is not None:  # its encoding is lossy, and this must equal a stored candidate's
            return CandidateImage.from_bytes(self.image.to_bytes()).build_snapshot()
        return Snapshot.from_segmentations(
            self.reference_series.crop, self.segmentations, self.mask, self.parts
        )

    def restore_source_grid(self, labels: Array) -> Array:
        """`labels`, which are shaped like `mask`, in the axis order in which the series is stored."""
        return self.reference_series.volume.restore(labels)

    def encode_files(self) -> dict[str, tuple[str, bytes]]:
        """The file suffix and content of `mask`, and of `parts_mask` if there is one."""
        masks = {"mask": self.mask} | ({} if self.parts is None else {"parts_mask": self.parts})
        source = self.reference_series.source
        return {name: encode_mask(source, self.restore_source_grid(mask)) for name, mask in masks.items()}


class SegmentStageResult(NamedTuple):
    """`segmented` and `masks` are None if no series could be analysed. `clearance` then has the causes."""

    segmented: SegmentedStudy | None
    masks: StudyMasks | None
    clearance: Clearance


class SegmentedSeries(NamedTuple):
    """`segmentations` start with that of `reference_series`. `coverages` are in the order of reading.

    A series whose only lesions lie outside the brain has a coverage, but no segmentation.
    """

    segmentations: list[SeriesSegmentation]
    coverages: list[SeriesCoverage]
    reference_series: PreprocessedSeries | None


@contextmanager
def omit_open_errors(opener: AbstractContextManager[Study]) -> Iterator[Study]:
    """Enter `opener`. If it has no series to open, yield an empty study whose omission is the cause."""
    with ExitStack() as stack:
        try:
            study = stack.enter_context(opener)
        except (Skipped, Unreadable) as error:
            study = Study([], [Omission("the study", error)])
        yield study


def segment(study: Study, model: Model, prior: PriorFinding | None = None) -> SegmentStageResult:
    (segmentations, coverages, reference_series), best = _stream_series(study, model)
    clearance = assess_clearance(coverages, study, prior or PriorFinding(), brain_only=model.brain_only)
    if reference_series is None:
        return SegmentStageResult(None, None, clearance)
    segmentations = register_series(segmentations)
    fusion = fuse_segmentations(segmentations, model)
    notes = [*study.notes, *map(str, study.omissions)]
    notes += [note for segmentation in segmentations for note in segmentation.notes]
    caution = find_caution(coverages, brain_only=model.brain_only)
    measurements = measure_study(fusion, segmentations, reference_series, notes, caution)
    unreadable_count = sum(isinstance(omission.error, Unreadable) for omission in study.omissions)
    measurements = replace(measurements, unreadable_series_count=unreadable_count)
    is_flagged = segmentations[0].outline.flagged
    supporting = fusion.supporting_series if is_flagged else segmentations
    fused = MeasuredSegmentation(
        key_image=scale_to_uint8(reference_series.crop.volume.voxels[measurements.key_slice]),
        key_mask=fusion.mask[measurements.key_slice],
        evidence=[segmentation.outline.evidence for segmentation in supporting],
        measurements=measurements,
        placement=compute_placement(segmentations, measurements),
        embeddings=embeddings.select_main_embeddings(supporting),
        lesion_embeddings=embeddings.list_lesion_embeddings(measurements.lesions, segmentations),
    )
    candidate = candidate_masks = None
    if best and not (is_flagged and any(other.outline.log_odds >= best.log_odds for other in supporting)):
        candidate, image, ordered = best.measure(segmentations, measurements, notes)
        candidate_masks = StudyMasks(best.series, best.mask, None, ordered, candidate.placement, image=image)
        fused = fused if is_flagged else replace(fused, embeddings=candidate.embeddings)
    masks = StudyMasks(
        reference_series, fusion.mask, fusion.parts, segmentations, fused.placement, candidate_masks
    )
    segmented = SegmentedStudy(list(map(embeddings.build_series_scores, segmentations)), fused, candidate)
    return SegmentStageResult(segmented, masks, clearance)


def extract(segmented: SegmentedStudy | None, clearance: Clearance, model: Model) -> StudyScores:
    """`segmented` is None if no series could be analysed."""
    if segmented is None:
        return StudyScores(clearance)
    candidate = extract_features(segmented.candidate, model) if segmented.candidate else None
    return StudyScores(clearance, segmented.series, extract_features(segmented.fused, model), candidate)


def classify(scores: StudyScores, model: Model) -> StudyOutcome:
    if (classified := classify_lesions(scores, model)) is None:
        return decide_outcome(None, scores.clearance)
    extracted, prediction = classified
    finding = Finding(
        **vars(extracted.measurements),
        **vars(prediction),
        **vars(build_provenance(model)),
        psnr=extracted.psnr,
        mse=extracted.mse,
        features=extracted.features,
    )
    return replace(decide_outcome(finding, scores.clearance), is_candidate=extracted is scores.candidate)


@lru_cache(maxsize=4)
def build_provenance(model: Model) -> Provenance:
    segmenter_version, classifier_version = compute_versions(model.content)
    return Provenance(
        method=model.method,
        model_checksum=model.checksum,
        threshold=model.threshold,
        models=model.checksums,
        segmenter_version=segmenter_version,
        classifier_version=classifier_version,
    )


def run_stages(study: Study, model: Model) -> tuple[StudyOutcome, StudyMasks | None]:
    """All three stages in this process. The masks are None if no series could be analysed."""
    segmented, masks, clearance = segment(study, model)
    outcome = classify(extract(segmented, clearance, model), model)
    return outcome, masks.candidate if masks and outcome.is_candidate else masks


def analyse_study(study: Study, model: Model) -> tuple[Finding, StudyMasks]:
    """`run_stages` for callers that require a finding. Raises `Skipped` or `Unreadable` if there is none."""
    outcome, masks = run_stages(study, model)
    if outcome.finding is None or masks is None:
        error_class = Skipped if outcome.status == Skipped.status else Unreadable
        raise error_class(str(outcome.reason), outcome.reason_code)
    return outcome.finding, masks


def analyse_volumes(volumes: Sequence[Volume], model: Model) -> tuple[Finding, Mask]:
    """`analyse_study` for volumes in memory. The mask is on the grid of `finding.series[0]`."""
    finding, masks = analyse_study(Study.of(volumes), model)
    return finding, masks.restore_source_grid(masks.mask & (finding.label != NO_TUMOR))


def segment_all_series(study: Study, model: Model) -> SegmentedSeries:
    return _stream_series(study, model)[0]


def _stream_series(study: Study, model: Model) -> tuple[SegmentedSeries, CandidateSeries | None]:
    """Keeps the voxels of the best reference so far only. The candidate has the highest log odds."""
    segmentations: list[SeriesSegmentation] = []
    coverages, reference_series, best = [], None, None
    for preprocessed in threads.prefetch_items(preprocess_series(study, brain_only=model.brain_only)):
        has_mask = any(earlier.outline.flagged for earlier in segmentations)
        segmentation = segment_series(preprocessed, model, has_mask=has_mask)
        coverages.append(segmentation.coverage)
        if segmentation.is_outside_brain:
            continue
        if reference_series is None or segmentation.reference_score > segmentations[0].reference_score:
            reference_series = preprocessed
        segmentations.insert(0 if reference_series is preprocessed else len(segmentations), segmentation)
        if (candidate := segmentation.candidate) and (best is None or candidate.log_odds > best.log_odds):
            best = CandidateSeries.from_series(preprocessed, segmentation) or best
        del preprocessed  # release its voxels before the next series is decoded
    return SegmentedSeries(segmentations, coverages, reference_series), best
