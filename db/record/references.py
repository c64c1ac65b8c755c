"""Keeps `reference_labels` equal to what `reference_rules` derives. Call these under `DISCOVERY_LOCK`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, groupby

from sqlalchemy import BindParameter, Connection, bindparam, delete, func, insert, select

from brainsieve.db.engine import fetch_locked
from brainsieve.db.record import diagnosis_matching, review_requests
from brainsieve.db.record.counters import Counters
from brainsieve.db.record.reference_rules import Decision, Match, decide_label, select_named_studies
from brainsieve.db.tables import (
    FINAL_LABEL_SOURCE,
    IS_CURRENT,
    analyses,
    diagnoses,
    diagnosis_imports,
    diagnosis_matches,
    reference_labels,
    studies,
)
from brainsieve.schema.diagnoses import ImportState, RowCause
from brainsieve.schema.records import LabelSource

MAX_STUDIES_PER_UPDATE = 2000

_STUDY_IDS: BindParameter[int] = bindparam("studies", expanding=True)
_own_matches = diagnosis_matches.alias("own")
_IS_DIAGNOSIS_OF_STUDIES = diagnosis_matches.c.diagnosis_id.in_(
    select(_own_matches.c.diagnosis_id).where(_own_matches.c.study_id.in_(_STUDY_IDS))
)
_SELECT_MATCHES = (
    select(
        *diagnoses.c["id", "import_id", "position", "kind", "label", "date"], diagnosis_matches.c.is_initial
    )
    .add_columns(*studies.c["id", "patient", "study_date"])
    .select_from(diagnosis_matches.join(diagnoses).join(studies))
    .where(_IS_DIAGNOSIS_OF_STUDIES)
    .where(select(analyses.c.id).where(analyses.c.study_id == studies.c.id, IS_CURRENT).exists())
    .order_by(diagnosis_matches.c.diagnosis_id)
)
_SELECT_RELATED_STUDIES = select(diagnosis_matches.c.study_id).where(_IS_DIAGNOSIS_OF_STUDIES).distinct()
_SELECT_ACTIVE_IMPORTS = select(diagnosis_imports.c.id).where(
    diagnosis_imports.c.state.in_([ImportState.IMPORTING, ImportState.ACTIVE])
)
_SELECT_ANY_DIAGNOSIS = select(diagnoses.c.id).limit(1)
_SELECT_LABELS = select(reference_labels).where(reference_labels.c.study_id.in_(_STUDY_IDS))
_SELECT_STUDY_IDS = select(studies.c.id).where(studies.c.id.in_(_STUDY_IDS)).order_by(studies.c.id)
_SELECT_FIXED_LABEL_IDS = select(analyses.c.study_id).where(
    analyses.c.study_id.in_(_STUDY_IDS),
    IS_CURRENT,
    func.coalesce(FINAL_LABEL_SOURCE, LabelSource.REVIEWER) == LabelSource.REVIEWER,  # or it has no result
)
_DELETE_LABELS = delete(reference_labels).where(reference_labels.c.study_id.in_(_STUDY_IDS))


def load_matches(connection: Connection, study_ids: Collection[int]) -> Iterator[list[Match]]:
    """Yield all matches with listed studies of each diagnosis, withdrawn or not, that matches `study_ids`."""
    matches = map(Match._make, connection.execute(_SELECT_MATCHES, {"studies": list(study_ids)}).all())
    return (list(group) for _, group in groupby(matches, lambda match: match.diagnosis_id))


def store_labels(
    connection: Connection, study_ids: Collection[int], counters: Counters
) -> tuple[dict[int, Decision], list[tuple[Match, RowCause | None]]]:
    """Update the reference labels of at most `MAX_STUDIES_PER_UPDATE` studies, and all that depends on them.

    Returns the decisions by study id, and each match of the studies with the cause for which it is unused.
    """
    active_import_ids, study_ids = set(connection.scalars(_SELECT_ACTIVE_IMPORTS)), set(study_ids)
    matches_by_study, outcomes = defaultdict(list), list[tuple[Match, RowCause | None]]()
    for matches in load_matches(connection, study_ids):
        if matches[0].import_id in active_import_ids:
            if not (named := select_named_studies(matches)):
                outcomes.append((matches[0], RowCause.AMBIGUOUS_IDENTIFIER))
            for match in named:
                if match.study_id in study_ids:
                    matches_by_study[match.study_id].append(match)
    decisions = {study_id: decide_label(matches) for study_id, matches in matches_by_study.items()}
    for study_id, matches in matches_by_study.items():
        outcomes += ((match, decisions[study_id].causes[match.diagnosis_id]) for match in matches)

    expected = {id_: (id_, one.label, one.match.diagnosis_id) for id_, one in decisions.items() if one.match}
    stored = {row[0]: tuple(row) for row in connection.execute(_SELECT_LABELS, {"studies": list(study_ids)})}
    if changed_ids := [id_ for id_ in study_ids if expected.get(id_) != stored.get(id_)]:
        fetch_locked(connection, _SELECT_STUDY_IDS, {"studies": changed_ids})
        connection.execute(_DELETE_LABELS, {"studies": changed_ids})
        names = reference_labels.c.keys()
        if rows := [dict(zip(names, expected[id_], strict=True)) for id_ in changed_ids if id_ in expected]:
            connection.execute(insert(reference_labels), rows)
        counters.changed_study_ids.update(changed_ids)
        # `store_final_labels` refreshes the requests of the studies whose final label changes.
        other_ids = connection.scalars(_SELECT_FIXED_LABEL_IDS, {"studies": changed_ids}).all()
        review_requests.refresh_for_studies(connection, other_ids)
    return decisions, outcomes


def refresh_for_studies(connection: Connection, study_ids: Sequence[int], counters: Counters) -> None:
    """Apply the imported diagnoses to studies that are new, or whose identifiers, date or patient changed."""
    if connection.scalar(_SELECT_ANY_DIAGNOSIS) is not None:
        for chunk in batched(study_ids, MAX_STUDIES_PER_UPDATE, strict=False):
            diagnosis_matching.add_matches(connection, chunk)
        _store_all_labels(connection, _find_related_studies(connection, study_ids), counters)


@contextmanager
def refresh_after_removal(
    connection: Connection, study_ids: Collection[int], counters: Counters
) -> Iterator[None]:
    """Enclose the deletion or retirement of studies, and then update those that shared their diagnoses."""
    related_ids = _find_related_studies(connection, study_ids)
    yield
    _store_all_labels(connection, related_ids, counters)


def delete_diagnoses(connection: Connection, study_id: int) -> None:
    """Delete the diagnoses of a study that is being deleted, unless they also name another study.

    An ambiguous one is deleted too, or it would pass to the other patient with that identifier.
    """
    diagnosis_ids = [
        matches[0].diagnosis_id
        for matches in load_matches(connection, [study_id])
        if all(match.study_id == study_id for match in select_named_studies(matches))
    ]
    connection.execute(delete(diagnoses).where(diagnoses.c.id.in_(diagnosis_ids)))


def _find_related_studies(connection: Connection, study_ids: Collection[int]) -> set[int]:
    return {
        related_id
        for chunk in batched(study_ids, MAX_STUDIES_PER_UPDATE, strict=False)
        for related_id in connection.scalars(_SELECT_RELATED_STUDIES, {"studies": chunk})
    }


def _store_all_labels(connection: Connection, study_ids: Collection[int], counters: Counters) -> None:
    for chunk in batched(sorted(study_ids), MAX_STUDIES_PER_UPDATE, strict=False):
        store_labels(connection, chunk, counters)
