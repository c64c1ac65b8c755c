"""What the service says of studies and batches. The API's schemas and the client's results are these.

docs/results.md and docs/api.md explain the fields.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Annotated, Literal

from brainsieve.errors import ReasonCode
from brainsieve.schema.change_reasons import ChangeReason
from brainsieve.schema.diagnoses import StudyDiagnosis
from brainsieve.schema.doubts import IdentityDoubt
from brainsieve.schema.findings import Change, Provenance, ResultFields, ScanFacts
from brainsieve.schema.quality import StudyQuality


class Status(StrEnum):
    """The status of an analysis. Only `DONE` has a result."""

    QUEUED = auto()
    RUNNING = auto()
    DONE = auto()
    SKIPPED = auto()
    FAILED = auto()
    CANCELLED = auto()


class LabelSource(StrEnum):
    """Who determined a study's `final_label`, in order of precedence."""

    REVIEWER = auto()
    REFERENCE = auto()
    MODEL = auto()


class ReviewReason(StrEnum):
    """Why a study that the model cleared needs a verdict."""

    CONFIRMED_PRIOR = auto()
    FLAGGED_PRIOR = auto()

    def format_text(self, prior_id: int) -> str:
        finding = "has a confirmed tumour" if self is ReviewReason.CONFIRMED_PRIOR else "was flagged"
        return f"needs review, since the patient's prior study {prior_id} {finding}"


Decision = Literal["confirmed", "rejected", "relabelled"]
VerdictFilter = Literal[Decision, "none", "any", "needs_review", "pending"]
Order = Literal["newest", "oldest", "probability", "informative"]
Difference = Literal["newly_flagged", "newly_cleared", "renamed", "resized", "not_analysed"]
Time = Annotated[str, "date-time"]  # ISO 8601, in UTC

OPEN_STATUSES = (Status.QUEUED, Status.RUNNING)
FINAL_STATUSES = (Status.DONE, Status.SKIPPED, Status.FAILED, Status.CANCELLED)
DETAIL_FIELDS = ("features", "queue_place", "waiting_for", "reanalysing", "comparing")  # not in lists


@dataclass(frozen=True)
class Verdict:
    """A reviewer's word on the analysis `analysis_id`. It `needs_review` if the finding has changed since."""

    decision: Decision
    label: str
    by: str
    at: Time
    analysis_id: int
    needs_review: bool


@dataclass(frozen=True, kw_only=True)
class _Outcome:
    id: int
    source: str
    status: Status
    reason: str | None
    reason_code: ReasonCode | None = None
    final_label: str | None = None
    final_label_source: LabelSource | None = None
    model_label: str | None = None
    reference_label: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredFields:
    """What the service keeps beside a finding: where its masks are, and the seconds of each stage.

    An outline that a reviewer corrected is `outlined_by` them, and the model's own is in `model_analysis_id`.
    """

    mask: str | None
    parts_mask: str | None
    seconds: dict[str, float] | None
    outlined_by: str | None = None
    model_analysis_id: int | None = None


@dataclass(frozen=True, kw_only=True)
class StudyFacts(ScanFacts):
    """What a study's files say of it."""

    study_uid: str | None
    patient_id: str | None
    issuer: str | None
    accession: str | None
    study_date: str | None
    description: str | None


@dataclass(frozen=True, kw_only=True)
class Study(StudyFacts, Provenance, StoredFields, StudyQuality, ResultFields[None], _Outcome):
    """A study with one of its analyses, as a rule the `current` one. Only `done` has a result.

    `final_label` is the study's one answer, `model_label` the model's before any correction, and
    `reference_label` that of the site's imported diagnoses.
    `version` grows with each change to its verdict or its current result. `review_reason` is set on a cleared
    study that needs a verdict because of the patient's study `review_prior_id`. `change_reason` says why
    `change` is null or not comparable. `measurements` has the numbers of the site's tools, by tool and name.
    """

    patient: int | None
    doubts: list[IdentityDoubt] = field(default_factory=list)
    analysis_id: int | None
    current: bool
    version: int
    batch_id: int
    stage: str | None
    attempts: int
    created_at: Time
    finished_at: Time | None
    verdict: Verdict | None
    review_reason: ReviewReason | None = None
    review_prior_id: int | None = None
    change: Change | None
    change_reason: ChangeReason | None = None
    change_reason_text: str | None = None
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)
    queue_place: int | None = None
    waiting_for: str | None = None
    reanalysing: bool | None = None
    comparing: bool | None = None


@dataclass(frozen=True)
class Location:
    """Where a batch found a study, and the analysis that it answered with."""

    batch_id: int
    analysis_id: int
    sources: list[str]


@dataclass(frozen=True)
class Review:
    """What `actor` did `at` that time, and the `verdict` that stood afterwards."""

    action: Literal["gave", "withdrew", "undid", "disputed"]
    actor: str
    at: Time
    verdict: Verdict | None


@dataclass(frozen=True)
class Comment:
    by: str
    at: Time
    analysis_id: int
    text: str


@dataclass(frozen=True)
class History:
    """All that is recorded of a study, oldest first."""

    analyses: list[Study]
    locations: list[Location]
    reviews: list[Review]
    comments: list[Comment]
    diagnoses: list[StudyDiagnosis]


@dataclass(frozen=True)
class Tombstone:
    """A deleted study that scans and uploads leave out. `id` is the one that it had."""

    id: int
    deleted_at: Time
    deleted_by: str


@dataclass(frozen=True)
class UnmatchedIds:
    """The entries of the filters `patients` and `accessions` that no study has."""

    patients: list[str]
    accessions: list[str]


@dataclass(frozen=True)
class Comparison:
    """A study whose answer differs between two analyses."""

    difference: Difference
    before: Study
    after: Study


@dataclass(frozen=True, kw_only=True)
class Totals:
    """`counts` is by status, `labels` by final label, and `reasons` by status and then by reason.

    `for_review` counts the cleared studies that have a `review_reason`.
    """

    total: int
    counts: dict[str, int]
    labels: dict[str, int]
    reasons: dict[str, dict[str, int]]
    for_review: int = 0


@dataclass(frozen=True, kw_only=True)
class Summary(Totals):
    """Of the selected studies, by default all with their current analyses.

    `outdated` counts the results whose segmenter or classifier this release has replaced.
    """

    outdated: int


@dataclass(frozen=True, kw_only=True)
class Batch(Totals):
    """`rate` is in studies a second.

    `seconds_left` covers the studies found so far. Of the cancelled rows, the `unsearched` are folders or
    queries, which may hold any number of studies. Of the queued, the `held` are analysed, and wait for
    discovery to end. Of the done, the `incomplete` had a damaged or missing series.
    """

    id: int
    status: Literal["queued", "running", "paused", "cancelled", "done"]
    discovering: bool
    unsearched: int
    held: int
    incomplete: int = 0
    reused: int
    ignored: dict[str, int]
    rate: float | None
    seconds_left: float | None
    waiting_for: str | None
    sources: list[str]
    source_count: int
    method: str
    model_checksum: str
    threshold: float
    submitted_by: str | None
    created_at: Time
    finished_at: Time | None
