"""Pseudonymises study JSON: identifiers become keyed hashes, and free text becomes null.

Numeric fields are retained. Any other field must be in `_RETAINED_FIELDS`, so that a new field cannot leak.
"""

import hmac
from dataclasses import dataclass, field
from datetime import date, timedelta

from sqlalchemy import Engine

from brainsieve.db.admin.site import get_pseudonym_secret
from brainsieve.schema.field_types import get_field_types, get_scalar_type
from brainsieve.schema.records import Study
from brainsieve.service.presenters.studies import Json

MAX_SHIFT_DAYS = 730
_RETAINED_FIELDS = {
    *(name for name, hint in get_field_types(Study).items() if get_scalar_type(hint) in (bool, int, float)),
    *(
        "status",
        "label",
        "probabilities",
        "lesions",
        "other_findings",
        "features",
        "caution",
        "seconds",
        "stage",
    ),
    *("method", "model_checksum", "pipeline_version", "segmenter_version", "classifier_version", "models"),
    *("final_label", "final_label_source", "model_label", "reference_label"),
    *("reason_code", "doubts", "review_reason", "change_reason", "change_reason_text"),
    *("sequences", "change", "patient_sex", "manufacturer", "scanner_model", "measurements"),
}


@dataclass(frozen=True)
class Pseudonyms:
    """Derives pseudonyms by HMAC-SHA256: deterministic for one `secret`, so exports can be joined."""

    secret: bytes = field(repr=False)

    @classmethod
    def for_site(cls, engine: Engine) -> Pseudonyms:
        return cls(get_pseudonym_secret(engine))

    def derive_pseudonym(self, kind: str, value: str | None) -> str | None:
        """Return a pseudonym like `patient-3fa9...`, or None: an empty `value` must not link records."""
        return f"{kind}-{self._compute_hmac(kind, value).hex()[:24]}" if value else None

    def derive_patient_pseudonym(self, patient_id: str | None, namespace: str | None) -> str | None:
        """Return a patient pseudonym. `namespace` separates hospitals or data sets that reuse an ID.

        A study without a patient has none, and no pseudonym: strangers may share its placeholder ID.
        """
        if namespace is None:
            return None
        return self.derive_pseudonym("patient", patient_id and f"{namespace}\0{patient_id}")

    def apply(self, study: Json, namespace: str | None) -> Json:
        """Return `study` with the same keys: identifiers pseudonymised, and non-retained fields null."""
        patient = self.derive_patient_pseudonym(study["patient_id"], namespace)
        series, verdict = study["series"], study["verdict"]
        return {
            **dict.fromkeys(study),
            **{name: value for name, value in study.items() if name in _RETAINED_FIELDS},
            "source": self.derive_pseudonym("source", study["source"]),
            "patient_id": patient,
            "accession": self.derive_pseudonym("accession", study["accession"]),
            "study_uid": self.derive_pseudonym("study", study["study_uid"]),
            "study_date": self._shift_date(
                study["study_date"], patient or study["study_uid"] or study["source"]
            ),
            "series": series
            and [
                {"sequence": entry["sequence"], "uid": self.derive_pseudonym("series", entry["uid"])}
                for entry in series
            ],
            "series_quality": [
                entry | {"uid": self.derive_pseudonym("series", entry["uid"]), "description": None}
                for entry in study["series_quality"]
            ],
            "verdict": verdict and verdict | {"by": None, "at": None},
        }

    def _shift_date(self, iso_date: str | None, patient: str) -> str | None:
        """Subtract 1 to `MAX_SHIFT_DAYS` days, constant per `patient` to keep intervals. None if invalid."""
        shift_days = 1 + int.from_bytes(self._compute_hmac("shift", patient)) % MAX_SHIFT_DAYS
        try:
            return (date.fromisoformat(iso_date or "") - timedelta(shift_days)).isoformat()
        except ValueError, OverflowError:
            return None

    def _compute_hmac(self, kind: str, value: str) -> bytes:
        return hmac.digest(self.secret, f"{kind}\0{value}".encode(errors="surrogatepass"), "sha256")
