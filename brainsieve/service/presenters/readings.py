"""What a caller is shown of a double reading. Every answer that leaves the service passes through here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

from sqlalchemy import Connection

from brainsieve.db.queries import readings as queries
from brainsieve.db.queries import views
from brainsieve.db.queries.readings import ReadingEntry, ReadingRow
from brainsieve.db.record.readings.answers import Assignment
from brainsieve.db.record.readings.lifecycle import derive_decision
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.schema.readings import (
    READER_ROLES,
    ExclusionReason,
    Participant,
    Reading,
    ReadingResults,
    ReadingRole,
    ReadingState,
    Settlement,
    StudyAnswers,
)
from brainsieve.schema.records import Verdict
from brainsieve.service.agreement import compute_agreement
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.presenters.studies import Json, serialize_study, serialize_study_detail


def disclose_answers(reading: ReadingRow, entry: ReadingEntry, own_role: ReadingRole | None) -> StudyAnswers:
    """Return the answers of `entry` that a caller with `own_role` may see, whatever the role of their key.

    Those are the caller's own, and the final ones. A reader's answer is final once the reading is unblinded,
    and only if the other reader has answered too, so that the study can still be in a later reading.
    """
    visible_roles = {own_role}
    if reading.unblinded_at is not None and entry.reader_labels is not None:
        visible_roles.update(ReadingRole if reading.state == ReadingState.CLOSED else READER_ROLES)
    answers = {role: answer for role, answer in entry.answers.items() if role in visible_roles}
    return StudyAnswers(
        study_id=entry.study_id,
        analysis_id=entry.analysis_id,
        position=entry.position,
        is_reanalysed=not entry.is_current,
        first_reader=answers.get(ReadingRole.FIRST_READER),
        second_reader=answers.get(ReadingRole.SECOND_READER),
        adjudicator=answers.get(ReadingRole.ADJUDICATOR),
        consensus_label=entry.get_consensus_label(reading.state),
        settlement=entry.settlement,
    )


def describe_reading(connection: Connection, reading: ReadingRow) -> Reading:
    """Return the reading with its progress. While it is blinded, no field depends on any answer's label."""
    entries = queries.list_entries(connection, reading.id)
    return Reading(
        id=reading.id,
        name=reading.name,
        state=reading.state,
        filters=reading.filters,
        exclusions={ExclusionReason(name): count for name, count in reading.exclusions.items()},
        study_count=len(entries),
        deleted_count=reading.initial_study_count - len(entries),
        reanalysed_count=sum(not entry.is_current for entry in entries),
        participants=[
            Participant(
                role=role,
                name=participant.key_name,
                answered_count=sum(role in entry.answers for entry in entries),
                finished_at=_format_time(participant.finished_at),
                is_revoked=participant.revoked_at is not None,
            )
            for role, participant in queries.get_participants(connection, reading.id).items()
        ],
        created_by=reading.created_by,
        created_at=reading.created_at.isoformat(),
        unblinded_at=_format_time(reading.unblinded_at),
        ended_at=_format_time(reading.ended_at),
        results=_summarize_results(reading.state, entries) if reading.unblinded_at else None,
    )


def serialize_assigned_studies(
    connection: Connection,
    assignment: Assignment,
    entries: Sequence[ReadingEntry],
    store: ArtifactStore,
    *,
    features: bool = False,
) -> list[Json]:
    """Return the studies as the review pages show them, with the caller's own answer in place of the verdict.

    So a colleague's ordinary verdict is not shown either. `version` is that of the caller's answer.
    """
    reading = queries.get_reading(connection, assignment.reading_id)
    entries_by_id = {entry.study_id: entry for entry in entries}
    versions = queries.get_answer_versions(connection, reading.id, assignment.role, list(entries_by_id))
    studies = []
    for view in views.load_analysis_views(
        connection, [entry.analysis_id for entry in entries], features=features
    ):
        entry = entries_by_id[view.id]
        verdict = _convert_answer_to_verdict(entry, assignment.role)
        study = serialize_study_detail(connection, view, store) if features else serialize_study(view, store)
        studies.append(
            study
            | {
                "verdict": verdict and asdict(verdict),
                "version": versions[view.id],
                "final_label": verdict.label if verdict else entry.analysis_label,
                "final_label_source": "reviewer" if verdict else "model",
                "reference_label": None,
                "reanalysing": False,  # the reading keeps its analysis, so there is nothing to wait for
                "comparing": False,
                "reading": disclose_answers(reading, entry, assignment.role),
            }
        )
    return studies


def _convert_answer_to_verdict(entry: ReadingEntry, role: ReadingRole) -> Verdict | None:
    if (answer := entry.answers.get(role)) is None:
        return None
    decision = derive_decision(entry.analysis_label, answer.label)
    return Verdict(decision, answer.label, answer.by, answer.at, entry.analysis_id, needs_review=False)


def _summarize_results(state: ReadingState, entries: Sequence[ReadingEntry]) -> ReadingResults:
    label_pairs = [entry.reader_labels for entry in entries if entry.reader_labels]
    disagreed_count = sum(entry.is_disagreement for entry in entries)
    settlements = Counter(entry.settlement for entry in entries if entry.get_consensus_label(state))
    return ReadingResults(
        agreed_count=len(label_pairs) - disagreed_count,
        disagreed_count=disagreed_count,
        incomplete_count=len(entries) - len(label_pairs),
        verdict_count=settlements[Settlement.VERDICT_GIVEN],
        other_verdict_count=settlements[Settlement.OTHER_VERDICT_KEPT],
        pending_verdict_count=settlements[None],
        label_agreement=compute_agreement(label_pairs),
        tumor_agreement=compute_agreement(
            [(_binarize_label(first), _binarize_label(second)) for first, second in label_pairs]
        ),
    )


def _format_time(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat()


def _binarize_label(label: str) -> str:
    return NO_TUMOR if label == NO_TUMOR else UNSURE_TYPE
