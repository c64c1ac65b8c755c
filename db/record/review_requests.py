"""Review requests: a cleared study needs a verdict if its patient has a flagged or confirmed prior study.

The rows are derived. Refresh them in the transaction that changes a study's current analysis, verdict,
patient or date, so that no all-clear is ever visible without its request.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby

from sqlalchemy import Connection, bindparam, case, delete, exists, insert, select, update

from brainsieve.db.engine import MAX_IDS_PER_STATEMENT, fetch_locked
from brainsieve.db.queries import views
from brainsieve.db.rows import Record
from brainsieve.db.tables import (
    FINAL_LABEL,
    IS_CURRENT,
    analyses,
    locations,
    patients,
    reference_labels,
    review_requests,
    reviews,
    studies,
)
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import ReviewReason


@dataclass(frozen=True)
class StudyAnswer(Record):
    """A study's final `label`, that of its verdict, and its reference label. Each may be None."""

    study_id: int
    patient: int
    study_date: str | None
    visit: int | None
    label: str | None
    verdict_label: str | None
    verdict_needs_review: bool
    reference_label: str | None = None

    @property
    def is_reviewed(self) -> bool:
        return self.verdict_label is not None and not self.verdict_needs_review

    @property
    def is_unverified_all_clear(self) -> bool:
        return self.label == NO_TUMOR and not self.is_reviewed and self.reference_label != NO_TUMOR


@dataclass(frozen=True)
class ReviewRequest(Record):
    """A row of `review_requests`."""

    study_id: int
    prior_id: int
    reason: ReviewReason


_IS_OF_PATIENTS = studies.c.patient.in_(bindparam("patients", expanding=True))
_SELECT_ANSWERS = (
    select(*studies.c["id", "patient", "study_date", "visit"], FINAL_LABEL, reviews.c.label)
    .add_columns(views.NEEDS_REVIEW, reference_labels.c.label)
    .select_from(studies.join(analyses).outerjoin(reference_labels).outerjoin(reviews, views.IS_SHOWN_REVIEW))
    .where(_IS_OF_PATIENTS, IS_CURRENT)
    .order_by(studies.c.patient)
)
_SELECT_REQUESTS = (
    select(review_requests).join(studies, studies.c.id == review_requests.c.study_id).where(_IS_OF_PATIENTS)
)
_SELECT_PATIENTS = select(studies.c.id, studies.c.patient).where(
    studies.c.id.in_(bindparam("studies", expanding=True))
)
_SELECT_PATIENT_IDS = (
    select(patients.c.id)
    .where(patients.c.id.in_(bindparam("patients", expanding=True)))
    .order_by(patients.c.id)
)
_FOR_REVIEW = case(
    (exists().where(review_requests.c.study_id == locations.c.study_id).correlate(locations), True)
)
_UPDATE_LOCATIONS = (
    update(locations)
    .where(locations.c.study_id.in_(bindparam("studies", expanding=True)))
    .where(locations.c.for_review.is_distinct_from(_FOR_REVIEW))
    .values(for_review=_FOR_REVIEW)
)
_DELETE_REQUEST = delete(review_requests).where(review_requests.c.study_id == bindparam("study"))


def derive_requests(answers: Iterable[StudyAnswer]) -> Iterator[ReviewRequest]:
    """Yield a request for each cleared, unreviewed study with a prior tumour.

    `answers` must be grouped by patient. A study counts as prior unless it is known to be later. Of several,
    a confirmed one is named before a flagged one, and then the earliest.
    """
    for _, group in groupby(answers, lambda answer: answer.patient):
        ordered = sorted(
            group, key=lambda answer: (answer.study_date or "", answer.visit or 0, answer.study_id)
        )
        tumors = [
            (answer, reason) for reason in ReviewReason for answer in ordered if _get_reason(answer) is reason
        ]
        for cleared in (answer for answer in ordered if answer.is_unverified_all_clear):
            for prior, reason in tumors:
                if prior is not cleared and not _is_later(prior, cleared):
                    yield ReviewRequest(cleared.study_id, prior.study_id, reason)
                    break


def refresh_for_patients(connection: Connection, patient_ids: Iterable[int | None]) -> None:
    """Update the requests of the patients' studies. None, for a study without a patient, is ignored."""
    if not (known_ids := list(set(filter(None, patient_ids)))):
        return
    parameters = {"patients": known_ids}
    # Of two concurrent transactions on one patient's studies, the second then reads what the first wrote.
    fetch_locked(connection, _SELECT_PATIENT_IDS, parameters)
    answers = StudyAnswer.from_rows(connection.execute(_SELECT_ANSWERS, parameters))
    expected = set(derive_requests(answers))
    stored = set(ReviewRequest.from_rows(connection.execute(_SELECT_REQUESTS, parameters)))
    _delete_requests(connection, [request.study_id for request in stored - expected])
    if added := expected - stored:
        connection.execute(insert(review_requests), [vars(request) for request in added])
    update_locations(connection, [answer.study_id for answer in answers])


def refresh_for_studies(connection: Connection, study_ids: Collection[int]) -> None:
    """Update the requests of the studies, and of all other studies of their patients."""
    rows = connection.execute(_SELECT_PATIENTS, {"studies": list(study_ids)}).all() if study_ids else []
    _delete_requests(connection, [study_id for study_id, patient in rows if patient is None])
    refresh_for_patients(connection, (patient for _, patient in rows))


def update_locations(connection: Connection, study_ids: Sequence[int]) -> None:
    """Set `locations.for_review` of the studies to whether each has a request."""
    for chunk in batched(study_ids, MAX_IDS_PER_STATEMENT, strict=False):
        connection.execute(_UPDATE_LOCATIONS, {"studies": chunk})


def _delete_requests(connection: Connection, study_ids: Sequence[int]) -> None:
    if study_ids:
        connection.execute(_DELETE_REQUEST, [{"study": study_id} for study_id in study_ids])
        update_locations(connection, study_ids)


def _get_reason(prior: StudyAnswer) -> ReviewReason | None:
    """A reviewer's tumour counts even if the result has changed since. A rejection then does not.

    A reference tumour counts unless a reviewer overrides it, also if the study has no result.
    """
    is_diagnosed = prior.reference_label not in (None, NO_TUMOR) and not prior.is_reviewed
    if is_diagnosed or prior.verdict_label not in (None, NO_TUMOR):
        return ReviewReason.CONFIRMED_PRIOR
    return (
        ReviewReason.FLAGGED_PRIOR if prior.label not in (None, NO_TUMOR) and not prior.is_reviewed else None
    )


def _is_later(first: StudyAnswer, second: StudyAnswer) -> bool:
    """Whether `first` is known to follow `second`: by date, or else by session number."""
    if first.study_date and second.study_date and first.study_date != second.study_date:
        return first.study_date > second.study_date
    return first.visit is not None and second.visit is not None and first.visit > second.visit
