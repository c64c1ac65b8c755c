"""The records of `brainsieve validate`. docs/adapting.md explains the estimates."""

from dataclasses import dataclass
from enum import StrEnum, auto

from brainsieve.errors import ReasonCode
from brainsieve.schema.records import LabelSource, Status

DEFAULT_TARGET_SENSITIVITY = 0.95
MAX_LISTED_STUDIES = 2000
REPORT_FILE_NAME = "brainsieve-validation.html"


class Basis(StrEnum):
    """The studies that sensitivity and specificity describe."""

    ARCHIVE = auto()  # all analysed studies of the selection
    SAMPLING_FRAME = auto()  # those that had a result when a random sample was drawn from their batch
    REFERENCE = auto()  # those with a reference diagnosis
    NONE = auto()


class Dimension(StrEnum):
    SCANNER = auto()
    SEQUENCE = auto()
    AGE = auto()
    YEAR = auto()
    MODEL = auto()


class NoteCode(StrEnum):
    """Why an estimate is missing, or what limits it."""

    NO_LABELS = auto()
    UNSAMPLED_CLEARED = auto()
    UNREVIEWED_SAMPLE = auto()
    UNREVIEWED_FLAGGED = auto()
    STALE_VERDICTS = auto()
    WEIGHTED = auto()
    SAMPLING_FRAME_ONLY = auto()
    REFERENCE_ONLY = auto()
    NO_TUMORS = auto()
    NO_HEALTHY = auto()
    UNREPRESENTATIVE = auto()
    FILTERED_ON_ANSWER = auto()
    FILTERED_ON_TRUTH = auto()
    NOT_ANALYSED = auto()
    NOT_ANALYSED_TUMORS = auto()
    FITTED_PATIENTS = auto()
    MISSING_MODEL = auto()
    UNKNOWN_TRAINING_PATIENTS = auto()
    SEVERAL_MODELS = auto()
    OUTDATED = auto()
    UNREACHABLE_SENSITIVITY = auto()


@dataclass(frozen=True)
class Note:
    code: NoteCode
    text: str


@dataclass(frozen=True)
class Estimate:
    """A mean over `cases`, with its 95% interval by patient. One patient's Dice has no interval."""

    value: float
    low: float | None
    high: float | None
    cases: int
    patients: int

    @property
    def interval(self) -> list[float] | None:
        return None if self.low is None or self.high is None else [self.low, self.high]


@dataclass(frozen=True)
class Roc:
    """The vertices of a ROC curve, and the area under it."""

    false_positive_rates: list[float]
    true_positive_rates: list[float]
    area: float


@dataclass(frozen=True)
class CalibrationBin:
    """The mean predicted probability and the observed fraction of tumours among `case_count` cases."""

    mean_probability: float
    tumor_fraction: float
    case_count: int


@dataclass(frozen=True)
class ConfusionCell:
    """`count` labelled studies, which represent `weighted_count` studies of the basis.

    `model_label` is None for studies that were not analysed.
    """

    truth: str
    model_label: str | None
    count: int
    weighted_count: float


@dataclass(frozen=True, kw_only=True)
class Performance:
    """The metrics of a set of studies. Each is None if it cannot be estimated.

    A flagged tumour is a true positive whatever type the model named. Intervals are 95%, as [lower, upper].
    `study_count` includes unlabelled studies. The other counts are of labelled studies.
    """

    sensitivity: float | None
    sensitivity_interval: list[float] | None
    specificity: float | None
    specificity_interval: list[float] | None
    precision: float | None
    precision_interval: list[float] | None
    study_count: int
    labelled_count: int
    patient_count: int
    tumor_count: int
    missed_count: int
    confusion: list[ConfusionCell]
    roc: Roc | None
    calibration: list[CalibrationBin]


@dataclass(frozen=True, kw_only=True)
class Subgroup(Performance):
    dimension: Dimension
    name: str


@dataclass(frozen=True)
class ListedStudy:
    """A study with a tumour that the model did not flag."""

    id: int
    source: str
    accession: str | None
    patient_id: str | None
    study_date: str | None
    truth: str
    truth_source: LabelSource
    status: Status
    tumor_probability: float | None
    reason_code: ReasonCode | None


@dataclass(frozen=True)
class ModelUse:
    """A model and threshold, and the number of selected studies that it analysed."""

    method: str
    model_checksum: str
    threshold: float
    study_count: int


@dataclass(frozen=True, kw_only=True)
class Validation(Performance):
    """The model's performance on the analysed studies of a selection.

    `threshold` reaches `target_sensitivity`, and would flag `review_count` of the selected studies.
    `sensitivity_with_not_analysed` counts each diagnosed tumour that was not analysed as a miss.
    `not_analysed_counts` is by status. `fitted_*_count` were left out since the model was fitted to them.
    `missed` and `not_analysed_tumors` each have at most `MAX_LISTED_STUDIES` entries.
    """

    target_sensitivity: float
    threshold: float | None
    review_count: int | None
    sensitivity_at_threshold: Estimate | None
    specificity_at_threshold: Estimate | None
    flagged_count: int
    basis: Basis
    notes: list[Note]
    reference_sensitivity: Estimate | None
    sensitivity_with_not_analysed: float | None
    not_analysed_counts: dict[str, int]
    not_analysed_tumor_count: int
    fitted_study_count: int
    fitted_patient_count: int
    models: list[ModelUse]
    subgroups: list[Subgroup]
    missed: list[ListedStudy]
    not_analysed_tumors: list[ListedStudy]
