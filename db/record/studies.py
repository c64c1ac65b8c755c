"""Matching parts to studies, and updating study metadata. Call these functions under `DISCOVERY_LOCK`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, func, insert, select, update

from brainsieve.db import tables
from brainsieve.db.engine import fetch_locked, upsert
from brainsieve.db.queue import pending_deletions
from brainsieve.db.record import analyses, patient_matching, patients, references, review_requests
from brainsieve.db.record.counters import Counters
from brainsieve.db.rows import StudyRecord
from brainsieve.db.tables import locations, parts, studies, study_keys
from brainsieve.ingest import Part, identity
from brainsieve.ingest.facts import parse_study_date
from brainsieve.ingest.profiles import is_placeholder
from brainsieve.schema.field_types import get_field_types
from brainsieve.schema.findings import ScanFacts
from brainsieve.schema.records import StudyFacts

MAX_STUDIES_PER_QUERY = 2000  # one zip can hold more studies than a statement can have parameters

_TIMELINE_FIELDS = ("study_date", "visit")
_RETAINED_FIELDS = (*_TIMELINE_FIELDS, *get_field_types(ScanFacts))

has_no_result = ~exists().where(
    tables.analyses.c.study_id == studies.c.id, tables.analyses.c.status == "done"
)
has_no_parts = ~exists().where(parts.c.key == studies.c.key)
# False for a retired study, and for a row that represents a search.
is_listed = studies.c.key.is_not(None) & exists().where(
    tables.analyses.c.study_id == studies.c.id, analyses.IS_CURRENT
)


def lock_studies(connection: Connection, *conditions: ColumnElement[bool]) -> Sequence[StudyRecord]:
    query = select(*StudyRecord.get_columns(studies)).where(*conditions).order_by(studies.c.id)
    return StudyRecord.from_rows(fetch_locked(connection, query))


def resolve_study_keys(
    connection: Connection, new_parts: Sequence[Part], dropped_keys: Mapping[str, str]
) -> list[Part]:
    """Return `new_parts`, each with the key of the existing study that it belongs to, if there is one.

    That is a study that had one of the part's files, or a formerly unreadable file at the same source. DICOM
    parts come with resolved keys. `dropped_keys` has the keys of the parts just dropped, by source.
    """
    part_keys = {part.key for part in new_parts}
    existing_keys = set(connection.scalars(select(studies.c.key).where(studies.c.key.in_(part_keys))))
    file_keys = [identity.compute_file_keys(part) for part in new_parts]
    lookup_keys = [*part_keys - existing_keys, *(key for keys in file_keys for key in keys)]
    alias_rows = connection.execute(select(study_keys).where(study_keys.c.key.in_(lookup_keys)))
    aliases = {row.key: row.study_key for row in alias_rows}

    identified, new_aliases = [], dict[str, str]()
    for part, keys in zip(new_parts, file_keys, strict=True):
        if part.key in existing_keys or part.study_uid:
            key = part.key
        else:
            aliased_keys = (aliases[key] for key in (part.key, *keys) if key in aliases)
            key = next(aliased_keys, part.key)
        dropped_key = dropped_keys.get(part.source)
        if key == part.key and key not in existing_keys and dropped_key and dropped_key not in part_keys:
            _rekey_study(connection, dropped_key, key)
            existing_keys.add(key)
        new_aliases |= {
            alias: key for alias in (part.key, *keys) if alias != key and aliases.get(alias) != key
        }
        identified.append(replace(part, key=key))
    add_aliases(connection, new_aliases)
    return identified


def add_aliases(connection: Connection, aliases: Mapping[str, str]) -> None:
    """Make each key of `aliases` resolve to the study whose key is its value."""
    if rows := [
        {"key": key, "study_key": study_key} for key, study_key in aliases.items() if key != study_key
    ]:
        statement = upsert(connection, study_keys)
        updated_columns = {"study_key": statement.excluded.study_key}
        connection.execute(
            statement.on_conflict_do_update(index_elements=["key"], set_=updated_columns), rows
        )


def add_studies(connection: Connection, keys: Sequence[str], first_id: int | None = None) -> None:
    """Insert a study for each of `keys` that has none. That of `keys[0]` gets `first_id`, if given."""
    existing_keys = set(connection.scalars(select(studies.c.key).where(studies.c.key.in_(keys))))
    rows = [{"key": key, "source": ""} for key in keys if key not in existing_keys]
    if first_id is not None and keys[0] not in existing_keys:
        connection.execute(insert(studies).values(id=first_id, **rows.pop(0)))
    if rows:
        connection.execute(insert(studies), rows)


def is_recorded(connection: Connection, study_parts: Sequence[Part]) -> bool:
    """Whether a key of the non-DICOM `study_parts`, or of one of their files, resolves to a study."""
    keys = {key for part in study_parts for key in (part.key, *identity.compute_file_keys(part))}
    return any(
        connection.scalar(select(table.c.key).where(table.c.key.in_(keys)).limit(1))
        for table in (studies, study_keys)
    )


def has_study_within(connection: Connection, directory: str) -> bool:
    """Whether a listed study has its source at or below `directory`. This scans the whole table."""
    is_below = studies.c.source.startswith(f"{directory}/", autoescape=True)
    is_within = (studies.c.source == directory) | is_below
    return connection.scalar(select(studies.c.id).where(is_within, is_listed).limit(1)) is not None


def count_history(connection: Connection, study_id: int) -> int:
    """Return the number of a study's analyses, locations, reviews and comments."""
    return sum(
        connection.execute(select(func.count()).where(table.c.study_id == study_id)).scalar_one()
        for table in (tables.analyses, locations, tables.reviews, tables.comments)
    )


def reserve_id(connection: Connection) -> int:
    """Return an unused study id, which no study gets unless it is inserted with that id explicitly."""
    study_id = connection.execute(insert(studies).values(source="").returning(studies.c.id)).scalar_one()
    connection.execute(delete(studies).where(studies.c.id == study_id))
    return int(study_id)


def update_metadata(
    connection: Connection, updates: Iterable[tuple[StudyRecord, str, Sequence[Part]]]
) -> None:
    """Update each study's source, metadata, patient and doubts. `updates` holds (study, source, parts).

    A study whose parts have another patient ID is left unchanged.
    """
    changed_rows, reordered_ids, dicom_names = [], [], set()
    names: dict[int, patients.QualifiedPatientId] = {}
    replaced_patients = []
    for study, source, study_parts in updates:
        facts = identity.collect_study_facts(study_parts)
        if study.patient_id not in (None, facts.patient_id):
            continue
        # A study's UID and issuer follow its parts only until it has a result, so that pseudonyms last.
        is_renamed = bool(study.study_uid) and (study.study_uid, study.issuer) != (
            facts.study_uid,
            facts.issuer,
        )
        if is_renamed and not connection.scalar(
            select(studies.c.id).filter_by(id=study.id).where(has_no_result)
        ):
            facts, is_renamed = replace(facts, study_uid=study.study_uid), False
        columns = _build_columns(study, source, facts, study_parts)
        if facts.study_uid:
            dicom_names.add((facts.study_uid, facts.patient_id))
        is_identified = facts.patient_id and not (facts.study_uid and is_placeholder(facts.patient_id))
        if facts.patient_id and is_identified and (study.patient is None or is_renamed):
            names[study.id] = identity.get_patient_namespace(study_parts), facts.patient_id
            replaced_patients.append(study.patient)
        if any(getattr(study, name) != value for name, value in columns.items()):
            changed_rows.append({"study": study.id, **columns})
        if study.source and (
            study.id in names or any(getattr(study, name) != columns[name] for name in _TIMELINE_FIELDS)
        ):
            reordered_ids.append(study.id)
    patient_ids = patients.get_or_create_patients(connection, set(names.values()))
    for rows in (changed_rows, [{"study": id_, "patient": patient_ids[name]} for id_, name in names.items()]):
        if rows:
            connection.execute(update(studies).where(studies.c.id == bindparam("study")), rows)
    if any(replaced_patients):
        patients.delete_orphaned_patients(connection, replaced_patients)
    patient_matching.reconcile_patients(connection, dicom_names)
    patients.mark_follow_up_outdated(connection, reordered_ids)
    review_requests.refresh_for_studies(connection, reordered_ids)


def _build_columns(
    study: StudyRecord, source: str, facts: StudyFacts, study_parts: Sequence[Part]
) -> dict[str, object]:
    """Return the new metadata of `study`. Each of `_RETAINED_FIELDS` keeps its value if `facts` lacks it."""
    stored = replace(study, study_date=parse_study_date(study.study_date))
    values = vars(facts) | {"visit": identity.get_visit(study_parts)}
    return values | {
        **{name: getattr(stored, name) for name in _RETAINED_FIELDS if values[name] is None},
        "source": source,
        "doubts": study.doubts if facts.study_uid else identity.list_metadata_doubts(study_parts[0]) or None,
    }


def retire_studies(connection: Connection, study_ids: Collection[int], counters: Counters) -> None:
    """Remove locked studies from lists and totals, because their files are now recorded elsewhere.

    A study that a batch references remains visible in that batch. Any other is deleted.
    """
    is_deleted = studies.c.id.in_(study_ids) & ~exists().where(locations.c.study_id == studies.c.id)
    directories = select(tables.analysis_scores.c.directory).select_from(
        tables.analysis_scores.join(tables.analyses).join(studies)
    )
    with references.refresh_after_removal(connection, study_ids, counters):
        analyses.demote_finished_analyses(connection, study_ids, counters)
        pending_deletions.schedule_deletions(
            connection, connection.scalars(directories.where(is_deleted)).all()
        )
        delete_studies(connection, is_deleted)


def delete_studies(connection: Connection, condition: ColumnElement[bool]) -> None:
    """Delete studies with their analyses, locations and reviews, and patients who have no other."""
    rows = connection.execute(
        delete(studies).where(condition).returning(*studies.c["key", "patient", "study_uid", "patient_id"])
    ).all()
    if rows:
        connection.execute(delete(study_keys).where(study_keys.c.study_key.in_([row.key for row in rows])))
        patients.delete_orphaned_patients(connection, (row.patient for row in rows))
        review_requests.refresh_for_patients(connection, (row.patient for row in rows))
        names = {(row.study_uid, row.patient_id) for row in rows if row.study_uid}
        patient_matching.reconcile_patients(connection, names)


def _rekey_study(connection: Connection, old_key: str, key: str) -> None:
    """Change `old_key` to `key` on a study that never had a result and has no parts any more."""
    conditions = (studies.c.key == old_key, studies.c.study_uid.is_(None), has_no_result, has_no_parts)
    if connection.execute(update(studies).where(*conditions).values(key=key)).rowcount:
        connection.execute(delete(study_keys).where(study_keys.c.study_key == old_key))
