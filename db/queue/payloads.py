"""The payloads of jobs. `shards` has those of discovery jobs."""

from dataclasses import dataclass, field
from typing import Self

from brainsieve.db.rows import JsonObject

_STORED_KEYS = {"ignore_missing_files": "by_the_rest", "has_stored_segmentation": "handed_over"}


@dataclass(frozen=True)
class FollowUp:
    """Update the changes of a patient. `patient_id` is stored in the indexed column `jobs.patient`."""

    patient_id: int


@dataclass(frozen=True)
class CohortExportRequest:
    """Write the cohort export that has the job's id. Its studies are as the batch `batch_id` found them."""

    batch_id: int | None


@dataclass(frozen=True)
class AdaptationRequest:
    """Fit the site model of the adaptation that has the job's id."""


@dataclass(frozen=True)
class ToolRequest:
    """Run `tool` on a study, as a task of the tool run `run_id`."""

    run_id: int
    study_id: int
    tool: str
    use_mask: bool


@dataclass
class StageState:
    """What one stage of an analysis leaves for the next.

    `masks`: file names, by result field. `has_stored_segmentation`: the `SegmentedStudy` is in the artifact
    store. `clearance`, `facts` and `extracted` are the JSON of `Clearance`, `ScanFacts` and `StudyScores`.
    """

    ignore_missing_files: bool = False
    fingerprint: str = ""
    incomplete: bool = False
    masks: dict[str, str] = field(default_factory=dict)
    clearance: JsonObject | None = None
    facts: JsonObject | None = None
    has_stored_segmentation: bool = False
    extracted: JsonObject | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_json(cls, payload: JsonObject) -> Self:
        names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{names.get(key, key): value for key, value in payload.items()})

    def to_json(self) -> JsonObject:
        """Omit the fields that have their default, since a million jobs may be queued."""
        defaults = vars(StageState())
        return {
            _STORED_KEYS.get(name, name): value
            for name, value in vars(self).items()
            if value != defaults[name]
        }


def reset_stage_state(payload: JsonObject) -> JsonObject:
    """Return the payload with which an analysis restarts: what was requested, without what stages added."""
    return StageState(payload.get(_STORED_KEYS["ignore_missing_files"], False)).to_json()
