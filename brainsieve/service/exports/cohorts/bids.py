"""A cohort as a BIDS data set: a subject for each patient, and a session for each study."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from brainsieve.ingest import encode_mask, encode_volume
from brainsieve.ingest.facts import MAX_REPORTED_AGE_YEARS
from brainsieve.ingest.records import group_by
from brainsieve.schema.findings import PART_NAMES
from brainsieve.service.exports.cohorts.members import CohortStudy, StudyMetadata
from brainsieve.service.exports.flat import encode_tsv
from brainsieve.service.exports.omissions import CLEANED_FILE, LEFT_OUT_FILE, Excluded
from brainsieve.service.presenters.studies import Json
from brainsieve.version import __version__

_DERIVATIVES_DIRECTORY = "derivatives/brainsieve"
_SUFFIXES = {"t1": "T1w", "t1c": "T1w", "t2": "T2w", "flair": "FLAIR"}
_SCANNER_FIELDS = {
    "Manufacturer": "manufacturer",
    "ManufacturersModelName": "scanner_model",
    "MagneticFieldStrength": "field_strength_t",
}
_SESSION_COLUMNS = {
    "final_label": "The study's answer",
    "final_label_source": "Whose answer that is: reviewer, reference or model",
    "label": "What the model found",
    "verdict_label": "What a reviewer found",
    "tumor_volume_ml": "The volume of the tumour; 0 if final_label is no_tumor, and n/a if it has no mask",
    "trend": "Its change since the prior study",
}
_README = """Structural brain MRI that brainsieve chose from an archive. For research only.

A session is named by its study's id. The outlines in derivatives/brainsieve are a model's, unless a sidecar
names a reviewer or a tool. left-out.csv lists the studies and series that are not here, and why.
cleaned.csv lists the series from which burned-in text was removed.
"""
_SHIFTED_DATES_NOTE = """
The dates (acq_time) are not real. Each subject's are shifted by one number of days, to 1925 or earlier,
so only the intervals within a subject are meaningful.
"""
_LAST_SHIFTED_DATE = date(1925, 12, 31)  # BIDS marks a date as shifted by a year of 1925 or earlier
_LEAP_CYCLE = timedelta(days=1461)


@dataclass(frozen=True)
class BidsLayout:
    pseudonymised: bool

    def encode_study(self, metadata: StudyMetadata, study: CohortStudy) -> Iterator[tuple[str, bytes]]:
        subject, session = self._get_subject_label(metadata), f"ses-{metadata.id}"
        stem, reference = f"{subject}/{session}/anat/{subject}_{session}", study.images[0].volume
        if reference.series.sequence not in _SUFFIXES:
            raise Excluded("its sequence is unknown")
        series_counts = Counter(image.volume.series.sequence for image in study.images)
        run_numbers = Counter[str]()
        names = []
        for volume in (image.volume for image in study.images):
            if (sequence := volume.series.sequence) not in _SUFFIXES:
                study.left_out.append("a series is of an unknown sequence")
                continue
            run_numbers[sequence] += 1
            entities = "_ce-contrast" if sequence == "t1c" else ""
            if series_counts[sequence] > 1:
                entities += f"_run-{run_numbers[sequence]}"
            names.append(name := f"{stem}{entities}_{_SUFFIXES[sequence]}")
            sidecar = {key: getattr(metadata, field) for key, field in _SCANNER_FIELDS.items()}
            sidecar["SeriesDescription"] = None if self.pseudonymised else volume.series.description or None
            sidecar["DeidentificationMethod"] = ["pseudonymised and defaced"] if self.pseudonymised else None
            yield f"{name}.nii.gz", encode_volume(volume)
            yield f"{name}.json", _encode_json(sidecar)
        provenance = "Corrected by a reviewer" if metadata.is_corrected else "Model-labelled"
        if metadata.mask_tool is not None:
            provenance = f"Labelled by the tool {metadata.mask_tool}"
        mask_sidecar = {"Description": provenance, "Sources": [f"bids:raw:{names[0]}.nii.gz"]}
        for suffix, mask_type, labels in (
            ("desc-tumor_mask", "Lesion", study.mask),
            ("desc-parts_dseg", None, study.parts),
        ):
            if labels is not None:
                yield f"{_DERIVATIVES_DIRECTORY}/{stem}_{suffix}.nii.gz", encode_mask(reference, labels)[1]
                yield (
                    f"{_DERIVATIVES_DIRECTORY}/{stem}_{suffix}.json",
                    _encode_json(mask_sidecar | {"Type": mask_type}),
                )
        for tool_mask in study.tool_masks:
            label = re.sub("[-_]", "", tool_mask.tool)  # a BIDS label is alphanumeric
            run_numbers[key := f"tool {label.lower()}"] += 1
            label += str(run_numbers[key]) if run_numbers[key] > 1 else ""
            name = f"{_DERIVATIVES_DIRECTORY}/{stem}_desc-tool{label}_dseg"
            description = {"Description": f"Labelled by the tool {tool_mask.tool}"}
            yield f"{name}.nii.gz", encode_volume(replace(reference, voxels=tool_mask.labels))
            yield f"{name}.json", _encode_json(mask_sidecar | description)
            yield f"{name}.tsv", encode_tsv(("index", "name"), tool_mask.label_names.items())

    def encode_tables(self, studies: Sequence[StudyMetadata]) -> Iterator[tuple[str, bytes]]:
        subjects = group_by(studies, self._get_subject_label)
        participant_rows = [
            (name, sessions[0].patient_id, _get_capped_age(sessions[0]), sessions[0].patient_sex)
            for name, sessions in sorted(subjects.items())
        ]
        yield "participants.tsv", encode_tsv(("participant_id", "patient_id", "age", "sex"), participant_rows)
        yield "participants.json", _encode_json({"patient_id": {"Description": "As in brainsieve's tables"}})
        for name, sessions in subjects.items():
            date_shift = _compute_date_shift(sessions) if self.pseudonymised else timedelta()
            rows = [_build_session_row(metadata, date_shift) for metadata in sessions]
            column_names = ("session_id", "acq_time", "age", *_SESSION_COLUMNS)
            yield f"{name}/{name}_sessions.tsv", encode_tsv(column_names, rows)
        descriptions = {"age": "In years, at the time of the study", **_SESSION_COLUMNS}
        if self.pseudonymised:
            descriptions["acq_time"] = " ".join(_SHIFTED_DATES_NOTE.split())
        yield (
            "sessions.json",
            _encode_json({name: {"Description": text} for name, text in descriptions.items()}),
        )
        common_fields = {
            "BIDSVersion": "1.10.0",
            "GeneratedBy": [{"Name": "brainsieve", "Version": __version__}],
        }
        yield (
            "dataset_description.json",
            _encode_json({"Name": "brainsieve cohort", "DatasetType": "raw", **common_fields}),
        )
        derivative_fields = {
            "Name": "Tumour outlines",
            "DatasetType": "derivative",
            "DatasetLinks": {"raw": "../.."},
        }
        yield (
            f"{_DERIVATIVES_DIRECTORY}/dataset_description.json",
            _encode_json(derivative_fields | common_fields),
        )
        yield f"{_DERIVATIVES_DIRECTORY}/dseg.tsv", encode_tsv(("index", "name"), PART_NAMES.items())
        yield "README", (_README + _SHIFTED_DATES_NOTE * self.pseudonymised).encode()
        yield ".bidsignore", f"{LEFT_OUT_FILE}\n{CLEANED_FILE}\n".encode()

    def _get_subject_label(self, metadata: StudyMetadata) -> str:
        """Return the subject label. The original patient ID may be an invalid label, or not unique."""
        if metadata.patient is None:
            return f"sub-study{metadata.id}"
        if not self.pseudonymised:
            return f"sub-{metadata.patient}"
        assert metadata.patient_id is not None
        return f"sub-{metadata.patient_id.removeprefix('patient-')}"


def _compute_date_shift(sessions: Sequence[StudyMetadata]) -> timedelta:
    """Return the fewest leap cycles that move all of a subject's dates to `_LAST_SHIFTED_DATE` or earlier.

    Whole cycles retain the month and the day of the pseudonymised tables.
    """
    dates = [date.fromisoformat(metadata.study_date) for metadata in sessions if metadata.study_date]
    return (_LAST_SHIFTED_DATE - max([_LAST_SHIFTED_DATE, *dates])) // _LEAP_CYCLE * _LEAP_CYCLE


def _build_session_row(metadata: StudyMetadata, date_shift: timedelta) -> tuple[str | float | None, ...]:
    study_date = metadata.study_date
    if study_date and date_shift:
        study_date = (date.fromisoformat(study_date) + date_shift).isoformat()
    return (
        f"ses-{metadata.id}",
        study_date and f"{study_date}T00:00:00",
        _get_capped_age(metadata),
        metadata.final_label,
        metadata.final_label_source,
        metadata.label,
        metadata.verdict_label,
        (metadata.tumor_volume_ml or None) if metadata.has_tumor else 0.0,
        metadata.trend,
    )


def _get_capped_age(metadata: StudyMetadata) -> int | None:
    """Return the age in years, capped at 89 as BIDS requires."""
    return metadata.patient_age and min(metadata.patient_age, MAX_REPORTED_AGE_YEARS - 1)


def _encode_json(values: Json) -> bytes:
    return json.dumps({key: value for key, value in values.items() if value is not None}, indent=2).encode()
