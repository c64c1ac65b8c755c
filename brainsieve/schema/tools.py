"""The site's tools, their runs and their results, as the API and the client give them."""

from dataclasses import dataclass
from enum import StrEnum, auto

from brainsieve.schema.records import Status, Time

TOOL_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
TOOL_AUTHOR_PREFIX = "tool:"  # in `outlined_by`; a key's name cannot hold a colon
TOOL_MASK_FILE = "mask.nii.gz"


def is_reviewer(outlined_by: str | None) -> bool:
    """Return whether a result's `outlined_by` names a person, and not a tool."""
    return outlined_by is not None and not outlined_by.startswith(TOOL_AUTHOR_PREFIX)


class ToolReasonCode(StrEnum):
    """Why a run skipped or failed a study. The values are stored and public."""

    # Of skipped studies.
    NO_RESULT = auto()
    MISSING_SEQUENCE = auto()
    UNSUPPORTED_INPUT = auto()  # a picture, or a series that cannot be defaced

    # Of failed studies.
    UNREADABLE_INPUT = auto()
    CRASHED = auto()
    TIMEOUT = auto()
    OUT_OF_MEMORY = auto()
    NO_OUTPUT = auto()
    INVALID_OUTPUT = auto()
    WRONG_GRID = auto()
    PROCESSING_ERROR = auto()  # in the worker, not in the tool


class MaskUse(StrEnum):
    """Whether `use_mask` made a tool's mask the study's current one, or else why not."""

    USED = auto()
    NO_MASK = auto()
    EMPTY_MASK = auto()
    UNUSABLE_MASK = auto()  # too complex to measure
    KEPT_REVIEWER_MASK = auto()
    KEPT_REVIEWER_VERDICT = auto()  # a reviewer found no tumour


class ToolRunStatus(StrEnum):
    QUEUED = auto()
    RUNNING = auto()
    PAUSED = auto()
    CANCELLED = auto()
    DONE = auto()  # every study has ended, whether as done, skipped or failed


@dataclass(frozen=True)
class Tool:
    """A tool that can be run. `worker_count` counts the live workers that have it."""

    name: str
    worker_count: int


@dataclass(frozen=True)
class ToolRun:
    """A request to run `tool` on `total` studies. No batch has its `id`.

    `counts` is by status, `reasons` by `ToolReasonCode` and `mask_uses` by `MaskUse`. `reused` counts the
    studies whose result was up to date.
    """

    id: int
    tool: str
    status: ToolRunStatus
    use_mask: bool
    total: int
    counts: dict[str, int]
    reused: int
    reasons: dict[str, int]
    mask_uses: dict[str, int]
    waiting_for: str | None
    requested_by: str
    created_at: Time
    finished_at: Time | None


@dataclass(frozen=True)
class ToolTask:
    """One study of a run. `log` is the end of the tool's output, if it failed."""

    run_id: int
    tool: str
    study_id: int
    status: Status
    reused: bool
    mask_use: MaskUse | None
    reason_code: ToolReasonCode | None
    reason: str | None
    log: str | None


@dataclass(frozen=True)
class ToolResult:
    """A tool's latest result for a study. It is `outdated` if the study's files have changed since.

    `mask` is the path or URL of its label map, on the grid of the study's first series. `labels` names the
    labels, `notes` lists output that was ignored, and `seconds` is the tool's own running time.
    """

    tool: str
    study_id: int
    analysis_id: int
    outdated: bool
    mask: str | None
    labels: dict[str, str]
    measurements: dict[str, float]
    notes: list[str]
    seconds: float
    created_at: Time


@dataclass(frozen=True)
class StudyTools:
    """Each tool's latest result for a study, and the study's task in each tool's latest run."""

    results: list[ToolResult]
    tasks: list[ToolTask]


@dataclass(frozen=True)
class MaskDifference:
    """A tool's tumour mask against another mask of the study. A volume is null if the spacing is unknown."""

    study_id: int
    dice: float
    tool_volume_ml: float | None
    other_volume_ml: float | None


@dataclass(frozen=True)
class MaskAgreement:
    """A tool's masks against those of one source. `differences` has the lowest Dice first.

    The means and the median are over the `study_count` studies in which at least one mask is not empty.
    """

    study_count: int
    both_empty_count: int
    mean_dice: float | None
    median_dice: float | None
    mean_tool_volume_ml: float | None
    mean_other_volume_ml: float | None
    differences: list[MaskDifference]


@dataclass(frozen=True)
class ToolComparison:
    """A tool's masks against the model's, and against the reviewers' corrections.

    `incomparable_count` counts pairs of masks on different images, or with a lost file. `pending_count`
    counts pairs that this request had no time to measure; repeat it until that is 0.
    """

    tool: str
    model: MaskAgreement
    reviewers: MaskAgreement
    incomparable_count: int
    pending_count: int
