"""Archives with known ground truth, written directly to the database."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from sqlalchemy import insert

from brainsieve.db import tables
from brainsieve.db.columns import now
from brainsieve.models import load_model, versions

SCANNERS = [("SIEMENS", "Aera", 1.494), ("Siemens", "Aera", 1.5), ("Philips", "Ingenia", 3.0)]
TYPES = ["glioma", "meningioma", "schwannoma"]


@dataclass(frozen=True)
class Archive:
    """Arrays have shape (study,). The study at index `i` has the id `i + 1`."""

    patients: np.ndarray
    has_tumor: np.ndarray
    probability: np.ndarray

    @property
    def is_flagged(self):
        return self.probability >= 0.5

    def get_true_label(self, index):
        return TYPES[self.patients[index] % len(TYPES)] if self.has_tumor[index] else "no_tumor"


def simulate_archive(rng, study_count, prevalence=0.2):
    """Sensitivity is about 80% and specificity 90%. A patient's studies have correlated scores."""
    patient_count = study_count // 2
    patients = rng.integers(patient_count, size=study_count)
    has_tumor = (rng.random(patient_count) < prevalence)[patients]
    noise = 1.8 * rng.normal(size=patient_count)[patients] + 0.8 * rng.normal(size=study_count)
    return Archive(patients + 1, has_tumor, expit(np.where(has_tumor, 1.7, -2.5) + noise))


def store_archive(engine, archive, first_id=1):
    """Insert `archive` as results of the shipped model, which names every tumour a glioma."""
    model = load_model()
    segmenter_version, classifier_version = versions.list_shipped_versions()[0]
    patient_ids = archive.patients + first_id - 1
    common_columns = {
        **{"batch_id": 1, "is_current": True, "is_copy": False, "status": "done", "finished_at": now()},
        **{"method": model.method, "model_checksum": model.checksum, "threshold": 0.5, "models": {}},
        **{"segmenter_version": segmenter_version, "classifier_version": classifier_version},
        **{"pipeline_version": "0", "is_shipped_model": True},
    }
    studies = [
        {"id": id_, "key": str(id_), "patient": patient, "source": f"/archive/{id_}", "accession": f"A{id_}"}
        | {"patient_age": patient % 91, "study_date": f"{2020 + id_ % 4}-01-01"}
        | dict(zip(("manufacturer", "scanner_model", "field_strength_t"), SCANNERS[id_ % 3], strict=True))
        for id_, patient in enumerate(patient_ids.tolist(), first_id)
    ]
    analyses = [
        {"id": id_, "study_id": id_, "tumor_probability": probability, "sequence_bits": 1 + id_ % 3}
        | {"label": "glioma" if probability >= 0.5 else "no_tumor", **common_columns}
        for id_, probability in enumerate(archive.probability.tolist(), first_id)
    ]
    patients = [{"id": id_, "namespace": "", "identifier": str(id_)} for id_ in set(patient_ids.tolist())]
    with engine.begin() as connection:
        for table, rows in (
            (tables.patients, patients),
            (tables.studies, studies),
            (tables.analyses, analyses),
        ):
            connection.execute(insert(table), rows)


def store_diagnoses(engine, archive, members):
    """Give the studies of the mask `members` their true label as a reference diagnosis."""
    rows = [
        {"study_id": index + 1, "label": archive.get_true_label(index)}
        for index in np.flatnonzero(members).tolist()
    ]
    with engine.begin() as connection:
        connection.execute(insert(tables.reference_labels), rows)


def store_verdicts(engine, archive, members):
    """Give the studies of the mask `members` their true label as a verdict."""
    common_columns = {"action": tables.ReviewAction.GAVE, "actor": "test", "decision": "relabelled"}
    rows = [
        {
            "study_id": index + 1,
            "analysis_id": index + 1,
            "label": archive.get_true_label(index),
            **common_columns,
        }
        for index in np.flatnonzero(members).tolist()
    ]
    with engine.begin() as connection:
        connection.execute(insert(tables.reviews), rows)
