"""Records of the site's reference diagnoses. docs/adapting.md explains the rules."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Annotated

from brainsieve.schema.search_terms import TermKind

Time = Annotated[str, "date-time"]  # as in `records`, which imports this module

MAX_ROW_COUNT = 500_000


class RowCause(StrEnum):
    """Why a row of an import labelled no study, or not with its own label. The values are public."""

    NO_IDENTIFIER = auto()
    ROUNDED_IDENTIFIER = auto()
    INVALID_DATE = auto()
    NO_DIAGNOSIS = auto()
    UNKNOWN_DIAGNOSIS = auto()
    UNCERTAIN_DIAGNOSIS = auto()
    NOT_A_TUMOR = auto()
    OUTSIDE_BRAIN = auto()
    NO_STUDY = auto()
    OTHER_PATIENT = auto()
    AMBIGUOUS_IDENTIFIER = auto()
    UNDATED_STUDY = auto()
    OUTSIDE_DATES = auto()
    SUPERSEDED = auto()
    CONFLICT = auto()

    @property
    def text(self) -> str:
        return _CAUSE_TEXTS[self]


_CAUSE_TEXTS = {
    RowCause.NO_IDENTIFIER: "the row has no accession, source or patient_id",
    RowCause.ROUNDED_IDENTIFIER: "a spreadsheet has rounded the ID; export that column as text",
    RowCause.INVALID_DATE: "the date is incomplete or invalid; write it as YYYY-MM-DD",
    RowCause.NO_DIAGNOSIS: "the diagnosis is empty",
    RowCause.UNKNOWN_DIAGNOSIS: "the diagnosis has unknown terms; add it to a map",
    RowCause.UNCERTAIN_DIAGNOSIS: "the diagnosis is negated, uncertain, in the past or of several types",
    RowCause.NOT_A_TUMOR: "the diagnosis is not a tumour, and does not rule one out",
    RowCause.OUTSIDE_BRAIN: "the diagnosis does not locate the tumour in the brain",
    RowCause.NO_STUDY: "no study has this ID",
    RowCause.OTHER_PATIENT: "the study has another patient_id than the row",
    RowCause.AMBIGUOUS_IDENTIFIER: "several patients have this ID, or several studies this source",
    RowCause.UNDATED_STUDY: "the patient's studies have no date to compare with the row's",
    RowCause.OUTSIDE_DATES: "the patient has no study in the period that the diagnosis covers",
    RowCause.SUPERSEDED: "another row is more specific, or nearer in time",
    RowCause.CONFLICT: "another row gives the same study another label",
}


class ImportState(StrEnum):
    """A large import or withdrawal takes several transactions. Withdraw one that stays unfinished."""

    IMPORTING = auto()
    ACTIVE = auto()
    WITHDRAWING = auto()
    WITHDRAWN = auto()


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """A label for the studies whose term of the `kind` is `identifier`. `TermKind.NAME` means the source.

    `may_lack_zeros`: a spreadsheet may have removed the identifier's leading zeros. `patient_id` is given
    only beside another kind of identifier, and `date` (YYYY-MM-DD) only for a patient.
    """

    kind: TermKind
    identifier: str
    label: str
    may_lack_zeros: bool = False
    patient_id: str | None = None
    date: str | None = None


@dataclass(frozen=True, slots=True)
class RowProblem:
    """`row` counts from 1, as a spreadsheet does. `text` words the `cause`; `value` is the cell at issue."""

    sheet: str | None
    row: int
    cause: RowCause
    text: str
    value: str


@dataclass(frozen=True, kw_only=True)
class DiagnosisImport:
    """An imported file. `study_count` and `labels` count the studies that it labelled, `causes` its problems.

    The counts are those at the time of the import.
    """

    id: int
    name: str
    state: ImportState
    imported_by: str
    imported_at: Time
    withdrawn_by: str | None
    withdrawn_at: Time | None
    row_count: int
    study_count: int
    labels: dict[str, int]
    causes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class DiagnosisReport(DiagnosisImport):
    """An import with its `problems`, in the file's order. They quote the file, so they are not stored."""

    problems: list[RowProblem]


@dataclass(frozen=True)
class StudyDiagnosis:
    """An imported row that names a study or its patient. `is_in_effect`: it decides the reference label."""

    import_id: int
    label: str
    date: str | None
    imported_at: Time
    withdrawn_at: Time | None
    is_in_effect: bool
