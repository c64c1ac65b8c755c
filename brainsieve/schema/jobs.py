"""Jobs without a batch, and the cohort exports that such jobs write, as the API and the client give them."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from brainsieve.schema.records import Time

CohortFormat = Literal["bids", "nnunet"]


class JobKind(StrEnum):
    """Selects the handler that runs a job. It is derived from the job's stage, and not stored."""

    DISCOVERY = "discovery"  # search one shard for studies
    ANALYSIS = "analysis"  # run the pipeline on one study
    FOLLOW_UP = "follow_up"  # compare one patient's studies
    COHORT_EXPORT = "cohort_export"  # write a BIDS or nnU-Net data set to the artifact store
    ADAPTATION = "adaptation"  # fit the site's model to what is stored
    TOOL = "tool"  # run one of the site's tools on one study


class JobState(StrEnum):
    WAITING = "waiting"  # in SQL only
    DISPATCHED = "dispatched"  # a message was sent
    RUNNING = "running"  # claimed, under a lease
    DELAYED = "delayed"  # after a failed attempt, or while a dependency is unavailable
    HELD = "held"  # until its batch's discovery has ended
    FAILED = "failed"  # of a job without a batch, which keeps its row until it is retried
    CANCELLED = "cancelled"  # likewise


@dataclass(frozen=True)
class Job:
    """A job that belongs to no batch. It disappears when it succeeds.

    `progress` is its completed fraction, and `patient` is as in a study.
    """

    id: int
    kind: JobKind
    state: JobState
    patient: int | None
    progress: float | None
    failures: int
    last_error: str | None


class CohortStatus(StrEnum):
    """The files of an `expired`, `withdrawn` or `deleted` export have been removed."""

    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"  # one of its studies was deleted
    DELETED = "deleted"  # on request


@dataclass(frozen=True)
class CohortExport:
    """A BIDS or nnU-Net data set that a worker writes. `id` is also the id of its job.

    Each of its `study_count` studies ends as exported, as left out because it does not qualify, or as failed
    because it could not be read. `progress` is the fraction that has ended. `size_bytes` approximates the
    size of the zip so far. `reason` says why the export failed.
    """

    id: int
    status: CohortStatus
    format: CohortFormat
    pseudonymised: bool
    progress: float
    study_count: int
    exported_count: int
    left_out_count: int
    failed_count: int
    size_bytes: int
    reason: str | None
    waiting_for: str | None
    requested_by: str
    created_at: Time
    expires_at: Time | None
