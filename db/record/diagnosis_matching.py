"""Matching diagnoses to studies by digests of their identifiers, as `brainsieve.schema.search_terms` does.

A diagnosis has one digest. A study has one for each way in which a registry may write its identifiers.
Matches are only added, so a study keeps its diagnoses when its files move.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import batched

from sqlalchemy import BindParameter, Connection, bindparam, func, insert, select

from brainsieve.db.tables import diagnoses, diagnosis_matches, locations, search_terms, studies
from brainsieve.schema.diagnoses import Diagnosis
from brainsieve.schema.search_terms import TermKind, compute_term_digest

_MAX_PADDED_NAME_LENGTH = 16
_MAX_DIGESTS_PER_STATEMENT = 10_000
_MAX_SOURCE_MATCHES = 2  # which make it ambiguous; a name such as flair.nii may match every study
_UNPADDED_NUMBER = re.compile(r"0|[1-9]\d*", re.ASCII)

_STUDY_IDS: BindParameter[int] = bindparam("studies", expanding=True)
_SELECT_STUDIES = select(
    *studies.c["id", "patient", "patient_id", "accession", "source", "study_uid", "description"]
).where(studies.c.id.in_(_STUDY_IDS), studies.c.key.is_not(None))
_SELECT_LOCATIONS = select(*locations.c["study_id", "sources"]).where(locations.c.study_id.in_(_STUDY_IDS))
_SELECT_DIAGNOSES = select(
    *diagnoses.c["id", "digest", "import_id", "position", "kind", "patient_digest"]
).where(diagnoses.c.digest.in_(bindparam("digests", expanding=True)))
_SELECT_TERMS = select(search_terms.c.study_id).where(
    search_terms.c.digest.in_(bindparam("digests", expanding=True))
)
_SELECT_MATCHES = select(*diagnosis_matches.c["diagnosis_id", "study_id"]).where(
    diagnosis_matches.c.diagnosis_id.in_(bindparam("ids", expanding=True))
)


def compute_digest(diagnosis: Diagnosis) -> int:
    text = _normalize_identifier(diagnosis)
    term = _mark_number(text) if _is_unpadded_number(diagnosis, text) else text
    return compute_term_digest(diagnosis.kind, term)


def compute_patient_digest(patient_id: str | None) -> int | None:
    """Return a digest that ignores leading zeros. It only confirms a match by another identifier."""
    return compute_term_digest(TermKind.PATIENT_ID, patient_id.strip().lstrip("0")) if patient_id else None


def find_padded_lengths(connection: Connection, kind: TermKind) -> Sequence[int]:
    """Return the lengths that the studies' identifiers of `kind` may have if they start with a zero."""
    if kind is TermKind.NAME:
        return range(_MAX_PADDED_NAME_LENGTH + 1)
    column = studies.c[kind.value]
    return connection.scalars(select(func.length(column)).where(column.startswith("0")).distinct()).all()


def find_candidates(
    connection: Connection, rows: Iterable[Diagnosis], padded_lengths: Mapping[TermKind, Sequence[int]]
) -> set[int]:
    """Return the ids of the studies that may match `rows`, from their search terms."""
    digests = set[int]()
    for diagnosis in rows:
        text = _normalize_identifier(diagnosis)
        name = text.rpartition("/")[2] if diagnosis.kind is TermKind.NAME else text
        lengths = padded_lengths[diagnosis.kind] if _is_unpadded_number(diagnosis, text) else ()
        spellings = {name, *(name.rjust(length, "0") for length in lengths)}
        digests.update(compute_term_digest(diagnosis.kind, spelling) for spelling in spellings)
    return {
        study_id
        for chunk in batched(digests, _MAX_DIGESTS_PER_STATEMENT, strict=False)
        for study_id in connection.scalars(_SELECT_TERMS, {"digests": chunk})
    }


def add_matches(
    connection: Connection,
    study_ids: Collection[int],
    *,
    import_id: int | None = None,
    has_sources: bool = True,
) -> set[int]:
    """Store the studies' new matches: the initial ones of `import_id`, or else later ones of any import.

    Returns the positions of the diagnoses that name one of the studies, but beside another patient's ID.
    `has_sources` may be false if no diagnosis names a source, which saves time.
    """
    parameters, sources_by_study = {"studies": list(study_ids)}, defaultdict(set)
    for study_id, sources in connection.execute(_SELECT_LOCATIONS, parameters) if has_sources else ():
        sources_by_study[study_id].update(sources)
    studies_by_digest = defaultdict(list)
    for study in connection.execute(_SELECT_STUDIES, parameters):
        # A study with a placeholder as its patient ID has no patient.
        terms = {
            (TermKind.ACCESSION, study.accession),
            (TermKind.PATIENT_ID, study.patient and study.patient_id),
        }
        if has_sources:
            paths = {study.source, *sources_by_study[study.id]}
            if study.description and not study.study_uid:  # the name of a case, or of an archive member
                paths |= {f"{path}/{study.description}" for path in paths}
            terms |= {(TermKind.NAME, suffix) for path in paths for suffix in _iterate_suffixes(path)}
        for digest in {digest for kind, text in terms if text for digest in _iterate_digests(kind, text)}:
            studies_by_digest[digest].append(study)

    new_matches, other_patient_positions = [], set()
    for digests in batched(studies_by_digest, _MAX_DIGESTS_PER_STATEMENT, strict=False):
        rows = connection.execute(_SELECT_DIAGNOSES, {"digests": digests}).all()
        rows = [row for row in rows if import_id in (None, row.import_id)]
        stored = {
            (diagnosis_id, study_id)
            for chunk in batched(rows, _MAX_DIGESTS_PER_STATEMENT, strict=False)
            for diagnosis_id, study_id in connection.execute(
                _SELECT_MATCHES, {"ids": [row.id for row in chunk]}
            )
        }
        match_counts = Counter(diagnosis_id for diagnosis_id, _ in stored)
        for diagnosis_id, digest, _, position, kind, patient_digest in rows:
            for study in studies_by_digest[digest]:
                if (
                    patient_digest
                    and study.patient
                    and patient_digest != compute_patient_digest(study.patient_id)
                ):
                    other_patient_positions.add(position)
                elif kind is TermKind.NAME and match_counts[diagnosis_id] >= _MAX_SOURCE_MATCHES:
                    break
                elif (diagnosis_id, study.id) not in stored:
                    match_counts[diagnosis_id] += 1
                    new_matches.append({"diagnosis_id": diagnosis_id, "study_id": study.id})
    if new_matches:
        connection.execute(insert(diagnosis_matches).values(is_initial=import_id is not None), new_matches)
    return other_patient_positions


def _normalize_identifier(diagnosis: Diagnosis) -> str:
    is_path = diagnosis.kind is TermKind.NAME
    return next(_iterate_suffixes(diagnosis.identifier), "") if is_path else diagnosis.identifier


def _is_unpadded_number(diagnosis: Diagnosis, text: str) -> bool:
    return diagnosis.may_lack_zeros and _UNPADDED_NUMBER.fullmatch(text) is not None


def _iterate_suffixes(path: str) -> Iterator[str]:
    """Yield each relative path that `path` ends with, longest first, with `/` as the separator."""
    names = [name for name in re.split(r"[/\\]", path) if name not in ("", ".", "..")]
    return ("/".join(names[start:]) for start in range(len(names)))


def _iterate_digests(kind: TermKind, text: str) -> Iterator[int]:
    yield compute_term_digest(kind, text)
    if (digits := text.strip()).isdecimal():
        yield compute_term_digest(kind, _mark_number(digits.lstrip("0") or "0"))


def _mark_number(digits: str) -> str:
    """Return the term for `digits` after any leading zeros. No identifier contains a NUL."""
    return f"\0{digits}"
