"""Importing and withdrawing files of reference diagnoses.

Each is one transaction if it is quick. A large one commits at intervals, since SQLite has one writer and
workers must renew their leases. Every commit leaves labels, totals and review requests consistent.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched

from sqlalchemy import Connection, Engine, delete, insert, select, update

from brainsieve.db.admin import audit
from brainsieve.db.columns import now
from brainsieve.db.engine import DISCOVERY_LOCK, acquire_advisory_lock
from brainsieve.db.record import diagnosis_matching, labels, references
from brainsieve.db.record.counters import update_counters
from brainsieve.db.record.reference_rules import select_named_studies
from brainsieve.db.tables import (
    diagnoses,
    diagnosis_imports,
    diagnosis_matches,
    reference_labels,
    reviews,
    site_labels,
)
from brainsieve.errors import Conflict, NotFound
from brainsieve.ingest.profiles import is_placeholder
from brainsieve.schema.diagnoses import Diagnosis, ImportState, RowCause, StudyDiagnosis
from brainsieve.schema.search_terms import TermKind

_MAX_TRANSACTION_SECONDS = 3
_PAUSE_SECONDS = 0.15  # a blocked SQLite writer tries again every 0.1 s
# A row may match several studies. It is reported with the first of their causes in this order.
_CAUSE_ORDER = (
    RowCause.CONFLICT,
    None,
    RowCause.SUPERSEDED,
    RowCause.OUTSIDE_DATES,
    RowCause.UNDATED_STUDY,
    RowCause.AMBIGUOUS_IDENTIFIER,
    RowCause.OTHER_PATIENT,
    RowCause.NO_STUDY,
)


class _LockedTransactions:
    """Holds `DISCOVERY_LOCK` on `connection`, but for a pause after each intermediate commit."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._acquire_lock()

    def _acquire_lock(self) -> None:
        acquire_advisory_lock(self._connection, DISCOVERY_LOCK)
        self._deadline = time.monotonic() + _MAX_TRANSACTION_SECONDS

    def iterate_chunks[Item](self, items: Iterable[Item]) -> Iterator[tuple[Item, ...]]:
        """Yield chunks of `items`, and commit between two if the transaction has lasted too long."""
        for chunk in batched(items, references.MAX_STUDIES_PER_UPDATE, strict=False):
            if time.monotonic() > self._deadline:
                self._connection.commit()
                time.sleep(_PAUSE_SECONDS)
                self._acquire_lock()
            yield chunk


def add_import(
    engine: Engine, name: str, rows: Sequence[Diagnosis | RowCause], actor: str
) -> tuple[int, dict[int, RowCause]]:
    """Store and apply a file's `rows`. Returns the import's id, and the cause of each problem by row index.

    If it raises, what it has committed is withdrawn.
    """
    with engine.connect() as connection:
        transactions = _LockedTransactions(connection)
        statement = insert(diagnosis_imports).values(name=name, imported_by=actor, row_count=len(rows))
        import_id = connection.execute(statement.returning(diagnosis_imports.c.id)).scalar_one()
        audit.record_event(connection, actor, "imported_diagnoses", import_id=import_id, rows=len(rows))
        try:
            causes = _apply_import(connection, transactions, import_id, rows)
            connection.commit()
        except BaseException:
            connection.rollback()
            is_committed = select(diagnosis_imports.c.id).filter_by(
                id=import_id, name=name, state=ImportState.IMPORTING
            )
            if connection.scalar(is_committed):
                withdraw_import(engine, import_id, actor)
            raise
    return import_id, causes


def withdraw_import(engine: Engine, import_id: int, actor: str) -> None:
    """Give the import's studies the labels that they would have without it. Repeating it is harmless."""
    with engine.connect() as connection:
        transactions = _LockedTransactions(connection)
        row = connection.execute(select(diagnosis_imports).filter_by(id=import_id)).first()
        if row is None:
            raise NotFound(f"there is no import {import_id}")
        if row.state is ImportState.WITHDRAWN:
            return
        statement = update(diagnosis_imports).filter_by(id=import_id)
        if row.state is not ImportState.WITHDRAWING:
            connection.execute(
                statement.values(state=ImportState.WITHDRAWING, withdrawn_by=actor, withdrawn_at=now())
            )
            audit.record_event(connection, actor, "withdrew_diagnoses", import_id=import_id)
        for study_ids in transactions.iterate_chunks(_list_matched_studies(connection, import_id)):
            with update_counters(connection) as counters:
                references.store_labels(connection, study_ids, counters)
        connection.execute(statement.values(state=ImportState.WITHDRAWN))
        _remove_unused_labels(connection)
        connection.commit()


def list_study_diagnoses(connection: Connection, study_id: int) -> list[StudyDiagnosis]:
    """Return the diagnoses that name the study or its patient, oldest first, including withdrawn ones."""
    named = [
        match
        for matches in references.load_matches(connection, [study_id])
        for match in select_named_studies(matches)
        if match.study_id == study_id
    ]
    query = select(diagnosis_imports).where(diagnosis_imports.c.id.in_({match.import_id for match in named}))
    times = {
        row.id: (row.imported_at.isoformat(), row.withdrawn_at and row.withdrawn_at.isoformat())
        for row in connection.execute(query)
    }
    deciding_id = connection.scalar(select(reference_labels.c.diagnosis_id).filter_by(study_id=study_id))
    return [
        StudyDiagnosis(
            match.import_id,
            match.label,
            match.date,
            *times[match.import_id],
            match.diagnosis_id == deciding_id,
        )
        for match in named
    ]


def _apply_import(
    connection: Connection,
    transactions: _LockedTransactions,
    import_id: int,
    rows: Sequence[Diagnosis | RowCause],
) -> dict[int, RowCause]:
    by_position = {position: row for position, row in enumerate(rows) if isinstance(row, Diagnosis)}
    causes = _match_diagnoses(connection, transactions, import_id, by_position)
    label_counts: Counter[str] = Counter()
    for study_ids in transactions.iterate_chunks(_list_matched_studies(connection, import_id)):
        with update_counters(connection) as counters:
            decisions, outcomes = references.store_labels(connection, study_ids, counters)
        label_counts.update(
            str(one.label) for one in decisions.values() if one.match and one.match.import_id == import_id
        )
        for match, cause in outcomes:
            if match.import_id == import_id:
                causes[match.position] = min(causes[match.position], cause, key=_CAUSE_ORDER.index)
    causes |= {position: row for position, row in enumerate(rows) if isinstance(row, RowCause)}
    problems = {position: cause for position, cause in sorted(causes.items()) if cause}
    statement = update(diagnosis_imports).filter_by(id=import_id, state=ImportState.IMPORTING)
    summary = {"labels": dict(label_counts.most_common()), "causes": Counter(problems.values())}
    added_labels = labels.add_imported_labels(connection, sorted(label_counts))
    if not connection.execute(
        statement.values(state=ImportState.ACTIVE, added_labels=added_labels, **summary)
    ).rowcount:
        raise Conflict(f"import {import_id} was withdrawn before it had finished")
    return problems


def _match_diagnoses(
    connection: Connection,
    transactions: _LockedTransactions,
    import_id: int,
    by_position: Mapping[int, Diagnosis],
) -> dict[int, RowCause | None]:
    """Store the diagnoses and their matches. Returns the cause for each that applies if it has no match."""
    kinds, candidate_ids = {diagnosis.kind for diagnosis in by_position.values()}, set()
    padded_lengths = {kind: diagnosis_matching.find_padded_lengths(connection, kind) for kind in kinds}
    for chunk in transactions.iterate_chunks(by_position.items()):
        values = [
            {
                "position": position,
                "kind": diagnosis.kind,
                "digest": diagnosis_matching.compute_digest(diagnosis),
                "patient_digest": diagnosis_matching.compute_patient_digest(diagnosis.patient_id),
                "label": diagnosis.label,
                "date": diagnosis.date,
            }
            for position, diagnosis in chunk
        ]
        connection.execute(insert(diagnoses).values(import_id=import_id), values)
        candidate_ids |= diagnosis_matching.find_candidates(connection, dict(chunk).values(), padded_lengths)
    causes: dict[int, RowCause | None] = dict.fromkeys(by_position, RowCause.NO_STUDY)
    for position, diagnosis in by_position.items():
        if diagnosis.kind is TermKind.PATIENT_ID and is_placeholder(diagnosis.identifier):
            causes[position] = RowCause.AMBIGUOUS_IDENTIFIER
    for study_ids in transactions.iterate_chunks(sorted(candidate_ids)):
        positions = diagnosis_matching.add_matches(
            connection, study_ids, import_id=import_id, has_sources=TermKind.NAME in kinds
        )
        causes |= dict.fromkeys(positions, RowCause.OTHER_PATIENT)
    return causes


def _list_matched_studies(connection: Connection, import_id: int) -> list[int]:
    query = select(diagnosis_matches.c.study_id).join(diagnoses).where(diagnoses.c.import_id == import_id)
    return sorted(set(connection.scalars(query)))


def _remove_unused_labels(connection: Connection) -> None:
    """Remove the site labels that withdrawn imports created, unless a study or a verdict has them."""
    for import_id, names in connection.execute(
        select(*diagnosis_imports.c["id", "added_labels"]).filter_by(state=ImportState.WITHDRAWN)
    ).all():
        used_names = [
            name
            for name in names
            if any(
                connection.scalar(select(table.c.label).filter_by(label=name).limit(1))
                for table in (reference_labels, reviews)
            )
        ]
        if used_names != names:
            connection.execute(
                delete(site_labels).where(site_labels.c.name.in_(set(names) - set(used_names)))
            )
            connection.execute(
                update(diagnosis_imports).filter_by(id=import_id).values(added_labels=used_names)
            )
