"""The rule for an all-clear, which `decide_outcome` applies.

A study is cleared only if every structural series was read, together they show the brain with usable
signal, and none of its files was damaged or missing. Other modules only report what they read and omitted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from brainsieve.anatomy import regions
from brainsieve.anatomy.quality import ImageQuality
from brainsieve.anatomy.space import FieldOfView, compute_brain_coverage, compute_brain_fractions
from brainsieve.errors import Inaccessible, Irrelevant, ReasonCode, Skipped, Unreadable
from brainsieve.imaging.volume import Mask
from brainsieve.ingest import Study
from brainsieve.schema.findings import Series
from brainsieve.schema.omissions import FLAGGED_BEFORE, Omission
from brainsieve.schema.quality import SeriesQuality, StudyQuality
from brainsieve.schema.records import Status
from brainsieve.schema.scores import Clearance, ClearanceBlocker

PLAIN_T1_CAUTION = "only T1 without contrast shows the whole brain, and many tumours are hard to see on it"
UNKNOWN_SEQUENCE_CAUTION = (
    "no series that shows the whole brain is known to be FLAIR, T2 or T1 after contrast"
)

MIN_BRAIN_COVERAGE, MIN_DEEP_BRAIN_COVERAGE = 0.96, 0.99  # fractions; clinical scans clip the surface
MIN_SPAN_MM = 95  # of tissue along the slice axis, for a model that accepts any image
_TUMOR_SENSITIVE_SEQUENCES = ("flair", "t2", "t1c")
_MAX_REASON_COUNT = 8


@dataclass(frozen=True, eq=False)
class SeriesCoverage:
    """What an analysed series imaged. One with a `defect` can flag the study, but adds no coverage.

    `view` is None for a picture, which is a whole study. `span_mm` is the tissue along the slice axis.
    """

    series: Series
    defect: Skipped | None
    view: FieldOfView | None
    span_mm: float
    is_sequence_confirmed: bool = True
    quality: ImageQuality = field(default_factory=ImageQuality)

    @property
    def has_void(self) -> bool:
        """Whether its voids alone would keep the series from clearing a study."""
        is_void = self.quality.is_in_void(regions.sample_brain_points()[0])
        return _describe_shortfall(*compute_brain_fractions([~is_void])) is not None


class PriorFinding(NamedTuple):
    """`flagged_series` are the series that were read when the study was last flagged.

    `ignore_missing_files` is true if a user has asked for an outcome without the files that are missing.
    """

    flagged_series: Sequence[Series] = ()
    ignore_missing_files: bool = False


def assess_clearance(
    coverages: Sequence[SeriesCoverage], study: Study, prior: PriorFinding, *, brain_only: bool
) -> Clearance:
    """`study` has been read, so that its omissions are complete."""
    error = find_clearance_blocker(
        coverages, study.omissions, prior, brain_only=brain_only, excluded_series=study.excluded_series
    )
    blocker = None if error is None else ClearanceBlocker(Status(error.status), str(error), error.code)
    return Clearance(blocker, _summarise_quality(coverages, brain_only))


def find_clearance_blocker(
    coverages: Sequence[SeriesCoverage],
    omissions: Sequence[Omission],
    prior: PriorFinding,
    *,
    brain_only: bool,
    excluded_series: Sequence[Series] = (),
) -> Skipped | Unreadable | None:
    """Why the study cannot be cleared even if no tumour is found; None if it can.

    `excluded_series` are among the study's files, but were left out as irrelevant.
    """
    errors = [error for _, error in omissions if not isinstance(error, Irrelevant) or not coverages]
    present_series = [*(coverage.series for coverage in coverages), *excluded_series]
    has_lost_series = not all(
        any(_contains_series(current, series) for current in present_series)
        for series in prior.flagged_series
    )
    if coverages and (has_lost_series or prior.ignore_missing_files):
        errors = [error for error in errors if not isinstance(error, Inaccessible)]
    if has_lost_series and not prior.ignore_missing_files:
        errors.append(Skipped(FLAGGED_BEFORE))
    if not errors:
        gap = _find_coverage_gap(coverages, brain_only) if coverages else Skipped("the study has no image")
        if gap is None:
            return None
        errors = [next((series.defect for series in coverages if series.defect), gap)]
    # `Unreadable` sorts first, since the user can repair damaged files.
    errors.sort(key=lambda error: (isinstance(error, Skipped), isinstance(error, Irrelevant)))
    reason = "; ".join(list(dict.fromkeys(map(str, errors)))[:_MAX_REASON_COUNT])
    return type(errors[0])(reason, ReasonCode.PREVIOUSLY_FLAGGED if has_lost_series else errors[0].code)


def find_caution(coverages: Sequence[SeriesCoverage], *, brain_only: bool) -> str | None:
    """The caution for an all-clear if no tumour-sensitive sequence covers the brain; otherwise None."""
    sensitive = [
        current
        for current in coverages
        if current.series.sequence in _TUMOR_SENSITIVE_SEQUENCES and current.is_sequence_confirmed
    ]
    if not brain_only or _find_coverage_gap(sensitive, brain_only) is None:
        return None
    has_unknown_sequence = any(
        current.series.sequence == "unknown" or not current.is_sequence_confirmed for current in coverages
    )
    return UNKNOWN_SEQUENCE_CAUTION if has_unknown_sequence else PLAIN_T1_CAUTION


def has_missing_files(omissions: Sequence[Omission]) -> bool:
    """If so, the study is worth analysing again although none of its files is known to have changed."""
    return any(isinstance(error, Inaccessible) for _, error in omissions)


def _contains_series(current: Series, prior: Series) -> bool:
    """Whether `current` has the pixels of `prior`, or is that series with more slices.

    Outside DICOM a series has no UID, and an edited file is matched by its sequence.
    """
    if current.uid != prior.uid:
        return False
    added_slice_count = 0 if current.slices is None else current.slices - (prior.slices or 0)
    if current.uid is None:
        is_match = current.checksum == prior.checksum or prior.sequence in (current.sequence, "unknown")
    else:
        is_match = (
            added_slice_count > 0 or current.checksum is None or prior.checksum in (None, current.checksum)
        )
    return is_match and added_slice_count >= 0


def _find_coverage_gap(coverages: Sequence[SeriesCoverage], brain_only: bool) -> Skipped | None:
    """None if the series without a defect cover the brain."""
    usable = [series for series in coverages if not series.defect]
    if any(series.view is None for series in usable):
        return None
    if not brain_only:
        if any(series.span_mm >= MIN_SPAN_MM for series in usable):
            return None
        reason = f"partial coverage: the slices span under {MIN_SPAN_MM} mm of the head"
        return Skipped(reason, ReasonCode.PARTIAL_COVERAGE)
    views = [series.view for series in usable if series.view is not None]
    if shortfall := _describe_shortfall(*compute_brain_coverage(views)):
        return Skipped(f"partial coverage: the images show {shortfall}", ReasonCode.PARTIAL_COVERAGE)
    if shortfall := _describe_shortfall(*compute_brain_fractions(_find_usable_points(usable))):
        return Skipped(f"signal void: only {shortfall} has usable signal", ReasonCode.SIGNAL_VOID)
    return None


def _find_usable_points(coverages: Sequence[SeriesCoverage]) -> list[Mask]:
    """For each volume without a defect, which of `regions.sample_brain_points` it imaged with signal."""
    points_mni, _ = regions.sample_brain_points()
    return [
        coverage.view.find_brain_points() & ~coverage.quality.is_in_void(points_mni)
        for coverage in coverages
        if coverage.view is not None and not coverage.defect
    ]


def _summarise_quality(coverages: Sequence[SeriesCoverage], brain_only: bool) -> StudyQuality:
    def compute_usable_fraction(members: Sequence[SeriesCoverage]) -> float | None:
        if not brain_only or all(member.view is None for member in members):
            return None
        return _round_down(compute_brain_fractions(_find_usable_points(members))[0])

    series_quality = [
        SeriesQuality(
            sequence=coverage.series.sequence,
            uid=coverage.series.uid,
            description=coverage.series.description,
            imaged_fraction=(
                _round_down(compute_brain_coverage([coverage.view])[0])
                if coverage.view and brain_only
                else None
            ),
            usable_fraction=compute_usable_fraction([coverage]),
            snr=coverage.quality.snr,
            motion=coverage.quality.motion,
            defect=coverage.defect.code if coverage.defect else None,
        )
        for coverage in coverages
    ]
    return StudyQuality(
        usable_fraction=compute_usable_fraction(coverages),
        min_snr=min((series.snr for series in series_quality if series.snr is not None), default=None),
        max_motion=max(
            (series.motion for series in series_quality if series.motion is not None), default=None
        ),
        series_quality=series_quality,
    )


def _round_down(fraction: float) -> float:
    return math.floor(1000 * fraction) / 1000


def _describe_shortfall(brain_fraction: float, deep_fraction: float) -> str | None:
    """The fraction that is under its limit, rounded down so that it never reads as the limit."""
    if brain_fraction < MIN_BRAIN_COVERAGE:
        return f"{math.floor(100 * brain_fraction)}% of the brain"
    if deep_fraction < MIN_DEEP_BRAIN_COVERAGE:
        return f"{math.floor(100 * deep_fraction)}% of the deep brain"
    return None
