"""What an analysis reads from the images. It is independent of the threshold and of the classifier.

`StudyScores` is the input of `pipeline.stages.classify`. It is stored with each analysis, so that another
threshold or a site's classifier needs no image. Raise `FORMAT_VERSION` when a change makes the stored JSON
unreadable: studies with another version are analysed from their sources.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from brainsieve.errors import ReasonCode
from brainsieve.schema.field_types import from_json
from brainsieve.schema.findings import Lesion, OtherFinding, SequenceName, Series
from brainsieve.schema.quality import SeriesQuality, StudyQuality
from brainsieve.schema.records import Status
from brainsieve.schema.sizes import Sizes

FORMAT_VERSION = 1
EMBEDDING_DTYPE = "<f2"
CANDIDATE_FILE = "candidate.bin.gz"  # see `pipeline.candidates.CandidateImage`
CANDIDATE_DIRECTORY = "candidate"  # in the analysis's directory: the artifacts of a flagged candidate
SLICE_EMBEDDINGS_FILE = "slice-embeddings.npy"

Matrix = list[list[float]]  # a 4 x 4 affine
type Embedding = str  # a vector of `EMBEDDING_DTYPE`, in base64


@dataclass(frozen=True)
class ClearanceBlocker:
    """Why a study cannot be cleared. `status` is `SKIPPED` or `FAILED`."""

    status: Status
    reason: str
    code: ReasonCode


@dataclass(frozen=True)
class Clearance:
    """The evidence for an all-clear. Without a `blocker`, the study is cleared if no tumour is found."""

    blocker: ClearanceBlocker | None
    quality: StudyQuality

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        blocker, quality = values["blocker"], values["quality"]
        series_quality = [
            SeriesQuality(**series | {"defect": series["defect"] and ReasonCode(series["defect"])})
            for series in quality["series_quality"]
        ]
        return cls(
            blocker and from_json(ClearanceBlocker, blocker),
            StudyQuality(**quality | {"series_quality": series_quality}),
        )


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The fields of a `Finding` that segmentation gives. They are of a candidate until it is flagged."""

    tumor_area_px: int
    image_area_px: int
    tumor_area_mm2: float | None
    tumor_volume_ml: float | None
    core_volume_ml: float | None
    enhancing_volume_ml: float | None
    edema_volume_ml: float | None
    key_slice: int
    lesions: list[Lesion]
    other_findings: list[OtherFinding]
    series: list[Series]
    sequences: list[SequenceName]
    notes: list[str]
    caution: str | None
    unreadable_series_count: int = 0

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        records = {"lesions": Lesion, "other_findings": OtherFinding, "series": Series}
        parsed = {name: [record(**item) for item in values[name]] for name, record in records.items()}
        return cls(**{**values, **parsed})


@dataclass(frozen=True)
class Placement:
    """What viewing and follow-up need of an analysis. The field names are the keys of the stored JSON.

    `to_first` has, for each series, the affine from its millimetres to the reference series'; it is None if
    unknown or the identity. `to_atlas` maps the reference series' millimetres to MNI space.
    """

    to_first: list[Matrix | None]
    to_atlas: Matrix | None
    sizes: Sizes | None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return replace(cls(**values), sizes=values["sizes"] and Sizes.from_json(values["sizes"]))


@dataclass(frozen=True)
class SeriesScores:
    """The raw scores of one series. `log_odds`, `flagged` and `evidence` are those of `methods.Outline`."""

    sequence: SequenceName
    log_odds: float
    flagged: bool
    evidence: dict[str, float]
    embeddings: dict[str, Embedding]


@dataclass(frozen=True)
class ExtractedFeatures:
    """One segmentation of a study, ready to classify.

    `psnr` (dB; None if `mse` is 0) and `mse` are the key slice's. `features` are the method's. `embeddings`
    are of the main lesion, by name. `lesion_embeddings` has the network's for each of `measurements.lesions`.
    """

    measurements: Measurements
    placement: Placement
    psnr: float | None
    mse: float
    features: dict[str, float]
    embeddings: dict[str, Embedding]
    lesion_embeddings: list[Embedding | None]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return replace(
            cls(**values),
            measurements=Measurements.from_json(values["measurements"]),
            placement=Placement.from_json(values["placement"]),
        )


@dataclass(frozen=True)
class StudyScores:
    """`series` are in the order of `fused.measurements.series`.

    `fused` is the segmentation of all series at the model's own operating point, and None if no series could
    be analysed. `candidate` is the lesion of the series with the highest log odds, unless that series
    supports the main lesion of `fused`.
    """

    clearance: Clearance
    series: list[SeriesScores] = field(default_factory=list)
    fused: ExtractedFeatures | None = None
    candidate: ExtractedFeatures | None = None

    @property
    def has_flagged_series(self) -> bool:
        return any(series.flagged for series in self.series)

    @property
    def main(self) -> ExtractedFeatures | None:
        """The segmentation with the main lesion: the candidate if no series is flagged."""
        return self.fused if self.has_flagged_series else self.candidate or self.fused

    @property
    def log_odds(self) -> float | None:
        return max((series.log_odds for series in self.series), default=None)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        fused, candidate = (
            values[name] and ExtractedFeatures.from_json(values[name]) for name in ("fused", "candidate")
        )
        series = [SeriesScores(**item) for item in values["series"]]
        return cls(Clearance.from_json(values["clearance"]), series, fused, candidate)


@dataclass(frozen=True)
class StoredScores:
    """`scores` of the files with `fingerprint`. If `incomplete`, some of those files were missing.

    `directory` is in the artifact store. `masks` has the file names of the fused masks in it, by result
    field.
    """

    scores: StudyScores
    fingerprint: str
    incomplete: bool
    directory: str
    masks: dict[str, str]

    @classmethod
    def from_text(cls, text: str | bytes) -> Self:
        values = json.loads(text)
        return cls(**values | {"scores": StudyScores.from_json(values["scores"])})

    def to_text(self) -> str:
        return json.dumps(self, default=vars, separators=(",", ":"))
