"""Adaptations and similar lesions, as the commands, the API and the client give them."""

from dataclasses import dataclass
from enum import StrEnum, auto

from brainsieve.schema.findings import Region
from brainsieve.schema.records import LabelSource, Time

DEFAULT_SIMILAR_COUNT, MAX_SIMILAR_COUNT = 10, 50


class Refusal(StrEnum):
    """Why an adaptation wrote no model."""

    TOO_LITTLE_EVIDENCE = auto()
    FEWER_TUMORS = auto()
    NO_GAIN = auto()


@dataclass(frozen=True)
class LabelCounts:
    """Of the studies with one true label: how many are flagged, get that label, and get another type."""

    flagged_count: int
    correct_count: int
    wrong_count: int


@dataclass(frozen=True)
class LabelReport:
    """The studies with the true label `label`.

    `before` is of the base model. `after` is cross-validated by patient, and None if nothing was
    fitted. `is_learnt`: the site classifier was fitted to this type.
    """

    label: str
    study_count: int
    patient_count: int
    is_learnt: bool
    before: LabelCounts
    after: LabelCounts | None


@dataclass(frozen=True)
class AdaptationReport:
    """`study_count` labelled studies were used; `left_out_count` have no usable result.

    `is_calibrated`: the probability of a tumour was refitted. `threshold` is the model's default.
    """

    refusal: Refusal | None
    refusal_text: str | None
    study_count: int
    patient_count: int
    left_out_count: int
    threshold: float
    is_calibrated: bool
    labels: list[LabelReport]
    notes: list[str]


class AdaptationStatus(StrEnum):
    QUEUED = auto()
    RUNNING = auto()
    DONE = auto()
    REFUSED = auto()
    FAILED = auto()
    CANCELLED = auto()


@dataclass(frozen=True)
class Adaptation:
    """A site model that a worker fits. `id` is also the id of its job.

    `reason` says why it was refused or failed. `model_checksum` is None unless it is `done`.
    """

    id: int
    status: AdaptationStatus
    progress: float
    reason: str | None
    waiting_for: str | None
    requested_by: str
    created_at: Time
    model_checksum: str | None
    report: AdaptationReport | None


@dataclass(frozen=True)
class SimilarLesion:
    """A lesion of another patient. `lesion` indexes that study's `lesions`.

    `similarity` is the cosine of the two embeddings, at most 1.
    """

    study_id: int
    analysis_id: int
    lesion: int
    similarity: float
    final_label: str
    final_label_source: LabelSource
    source: str
    accession: str | None
    region: Region | None
    volume_ml: float | None


class NoSimilarReason(StrEnum):
    """Why a study has nothing to compare."""

    NO_LESION = auto()
    NO_EMBEDDING = auto()


@dataclass(frozen=True)
class SimilarLesions:
    """The lesions nearest to the main lesion of `study_id`, nearest first, and one for each patient."""

    study_id: int
    reason: NoSimilarReason | None
    reason_text: str | None
    items: list[SimilarLesion]
