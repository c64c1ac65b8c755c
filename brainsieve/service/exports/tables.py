"""Studies as CSV, JSON Lines or Parquet, streamed: memory does not grow with the number of studies.

Features are most of an export's size. They remain stored JSON text until Arrow parses them, which is
several times faster than creating a Python float for each.
"""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from brainsieve.db.admin import audit
from brainsieve.db.queries.listing import (
    iterate_patient_pages,
    iterate_study_pages,
    list_classes_and_features,
    list_measurement_names,
)
from brainsieve.db.queries.views import StudyView
from brainsieve.errors import BrainsieveError
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.exports.pseudonyms import Pseudonyms
from brainsieve.service.presenters.studies import Json, build_result_lines, serialize_study

TableFormat = Literal["csv", "jsonl", "parquet", "patients"]
MEDIA_TYPES: dict[TableFormat, str] = {
    "csv": "text/csv",
    "patients": "text/csv",
    "jsonl": "application/x-ndjson",
    "parquet": "application/vnd.apache.parquet",
}


def export_table(
    service: Service,
    selection: Selection,
    table_format: TableFormat,
    *,
    actor: str,
    pseudonymise: bool = False,
) -> Iterator[bytes]:
    """Record the export in the audit trail now, and return the file's content in chunks.

    With `selection.batch`, identical image or volume files have a row for each path, as in `scan --json`.
    """
    if table_format == "patients" and selection.history:
        raise BrainsieveError("a table of patients has no history")
    with service.engine.begin() as connection:
        audit.record_event(
            connection,
            actor,
            "exported",
            batch_id=selection.batch,
            format=table_format,
            pseudonymised=pseudonymise,
            selection=selection.for_audit(),
        )
    pseudonyms = Pseudonyms.for_site(service.engine) if pseudonymise else None

    def pseudonymise_study(study: Json, view: StudyView) -> Json:
        return study if pseudonyms is None else pseudonyms.apply(study, view.row.namespace)

    if table_format == "patients":
        from brainsieve.service.exports.patients import encode_patients_csv

        views = chain.from_iterable(iterate_patient_pages(service.engine, selection))
        return encode_patients_csv(
            pseudonymise_study(serialize_study(view, service.store), view) for view in views
        )
    pages = (
        [
            pseudonymise_study(line | {"features": view.row.features}, view)
            for view in page
            for line in build_result_lines(view, service.store)
        ]
        for page in iterate_study_pages(service.engine, selection, features=True)
    )
    if table_format == "jsonl":
        return ("".join(map(_encode_json_line, page)).encode() for page in pages)
    from brainsieve.service.exports.flat import TableEncoder

    with service.engine.connect() as connection:
        encoder = TableEncoder(
            *list_classes_and_features(connection, selection), list_measurement_names(connection, selection)
        )
    return encoder.encode_csv(pages) if table_format == "csv" else encoder.encode_parquet(pages)


def _encode_json_line(study: Json) -> str:
    """Return one JSON Lines record. Pops `features` from `study`, and appends that JSON text unparsed."""
    features = study.pop("features") or "null"
    return f'{json.dumps(study).removesuffix("}")}, "features": {features}}}\n'
