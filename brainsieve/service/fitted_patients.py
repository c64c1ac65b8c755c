"""The patients that a site model was fitted to, which its file records as digests.

A study is recorded by the numbers of its patient and itself, keyed with the site's secret, and by the
checksums of its pixels. The latter identify it in another database too, and only to who has its images.
"""

import hashlib
import hmac
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Engine, select

from brainsieve.db.admin.site import get_pseudonym_secret
from brainsieve.db.tables import analyses, studies
from brainsieve.models import SITE_PATIENTS_MEMBER, Model

_DIGEST_SIZE = 12  # bytes


class StudyIdentity(NamedTuple):
    """`pixel_checksums` are those of the series that were read."""

    study_id: int
    patient: int | None
    pixel_checksums: Sequence[str]


def encode_fitted_patients(secret: bytes, identities: Iterable[StudyIdentity]) -> bytes:
    """Return the content of `SITE_PATIENTS_MEMBER`. It is sorted, so it does not link digests."""
    return b"".join(
        sorted({digest for identity in identities for digest in _compute_digests(secret, identity)})
    )


def find_fitted_study_ids(engine: Engine, model: Model) -> set[int]:
    """Return the ids of all studies of the patients that `model` was fitted to, later ones included."""
    if not model.has_member(SITE_PATIENTS_MEMBER):
        return set()
    content, secret = model.read(SITE_PATIENTS_MEMBER), get_pseudonym_secret(engine)
    digests = {content[start : start + _DIGEST_SIZE] for start in range(0, len(content), _DIGEST_SIZE)}
    patient_by_study, study_ids = {}, set()
    query = select(studies.c.id, studies.c.patient, analyses.c.series).join(analyses)
    with engine.connect() as connection:
        for study_id, patient, series in connection.execute(query, execution_options={"yield_per": 2000}):
            patient_by_study[study_id] = patient
            checksums = [entry["checksum"] for entry in series or () if entry.get("checksum")]
            if not digests.isdisjoint(_compute_digests(secret, StudyIdentity(study_id, patient, checksums))):
                study_ids.add(study_id)
    patients = {patient_by_study[study_id] for study_id in study_ids} - {None}
    return study_ids | {study_id for study_id, patient in patient_by_study.items() if patient in patients}


def _compute_digests(secret: bytes, identity: StudyIdentity) -> Iterator[bytes]:
    for kind, number in (("study", identity.study_id), ("patient", identity.patient)):
        if number is not None:
            yield hmac.digest(secret, f"fitted {kind} {number}".encode(), "sha256")[:_DIGEST_SIZE]
    for checksum in identity.pixel_checksums:
        yield hashlib.sha256(f"fitted pixels {checksum}".encode()).digest()[:_DIGEST_SIZE]
