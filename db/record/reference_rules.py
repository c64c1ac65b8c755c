"""Which diagnosis gives a study its reference label, as pure functions. docs/adapting.md states the rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from brainsieve.schema.diagnoses import RowCause
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.schema.search_terms import TermKind

CONCURRENT_DAYS = 30  # before or after a study; only so near does a `no_tumor` apply
MAX_DAYS_BEFORE_DIAGNOSIS = 180


class Match(NamedTuple):
    """A diagnosis with a study that has its identifier. `is_initial`: the import itself found the study."""

    diagnosis_id: int
    import_id: int
    position: int
    kind: TermKind
    label: str
    date: str | None
    is_initial: bool
    study_id: int
    patient: int | None
    study_date: str | None


@dataclass(frozen=True)
class Decision:
    """A study's reference label and deciding match, or None for both. `causes` is by diagnosis id."""

    label: str | None
    match: Match | None
    causes: dict[int, RowCause | None]


def select_named_studies(matches: Sequence[Match]) -> list[Match]:
    """Return those of one diagnosis's `matches` that it means, which is none if its identifier is ambiguous.

    It means one study if it names a source, and else one patient. A study that was found after the import
    does not make an identifier ambiguous that was not so then.
    """
    if len(matches) == 1:
        return list(matches)
    owners = {_get_owner(match) for match in matches if match.is_initial} or set(map(_get_owner, matches))
    return [match for match in matches if _get_owner(match) in owners] if len(owners) == 1 else []


def decide_label(matches: Iterable[Match]) -> Decision:
    """Decide one study's label from the diagnoses that name it: by rank, and then by the newest import.

    If those disagree, several types give `UNSURE_TYPE`, and a tumour beside `no_tumor` gives no label.
    """
    ranks = {match: _rank_match(match) for match in matches}
    applicable = {match: (rank, -match.import_id) for match, rank in ranks.items() if isinstance(rank, tuple)}
    best_key = min(applicable.values(), default=None)
    best = sorted(match for match, key in applicable.items() if key == best_key)
    labels = {match.label for match in best}
    types = labels - {UNSURE_TYPE} or labels
    is_conflict = len(types) > 1 or (NO_TUMOR in labels and len(labels) > 1)
    label = (None if NO_TUMOR in labels else UNSURE_TYPE) if is_conflict else next(iter(types), None)

    def get_cause(match: Match) -> RowCause | None:
        if isinstance(rank := ranks[match], RowCause):
            return rank
        if applicable[match] == best_key:
            return RowCause.CONFLICT if is_conflict else None
        return None if match.label == label else RowCause.SUPERSEDED

    deciding = next((match for match in best if match.label == label), best[0]) if label else None
    return Decision(label, deciding, {match.diagnosis_id: get_cause(match) for match in ranks})


def _get_owner(match: Match) -> tuple[str, int]:
    is_single_study = match.kind is TermKind.NAME or match.patient is None
    return ("study", match.study_id) if is_single_study else ("patient", match.patient or 0)


def _rank_match(match: Match) -> tuple[int, int] | RowCause:
    """Return a sort key, lowest for the diagnosis that counts most, or why the diagnosis does not apply."""
    if match.kind is not TermKind.PATIENT_ID:
        return 0, 0
    if match.date is None:  # an all-clear cannot cover a study that the site did not have yet
        return (4, 0) if match.is_initial or match.label != NO_TUMOR else RowCause.OUTSIDE_DATES
    if match.study_date is None:
        return RowCause.UNDATED_STUDY
    days_after = (date.fromisoformat(match.study_date) - date.fromisoformat(match.date)).days
    if abs(days_after) <= CONCURRENT_DAYS:
        return 1, 0
    if match.label == NO_TUMOR or days_after < -MAX_DAYS_BEFORE_DIAGNOSIS:
        return RowCause.OUTSIDE_DATES
    return (2, 0) if days_after <= MAX_DAYS_BEFORE_DIAGNOSIS else (3, days_after)
