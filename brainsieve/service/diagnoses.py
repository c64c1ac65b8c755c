"""Importing the site's reference diagnoses from a file, and presenting the imports."""

from typing import Any

from sqlalchemy import Engine, Row, select

from brainsieve.db import tables
from brainsieve.db.queries import listing
from brainsieve.db.record import diagnosis_imports, labels
from brainsieve.ingest.diagnoses.tables import TableFile, read_diagnoses, read_site_terms
from brainsieve.schema.diagnoses import DiagnosisImport, DiagnosisReport


def import_file(engine: Engine, file: TableFile, map_file: TableFile | None, actor: str) -> DiagnosisReport:
    """Label the studies that `file` names. An unusable file raises `BrainsieveError`, and stores nothing."""
    with engine.connect() as connection:
        site_labels = labels.list_labels(connection)
    rows = read_diagnoses(file, read_site_terms(map_file) if map_file else {}, site_labels)
    import_id, causes = diagnosis_imports.add_import(
        engine, file.path.name, [row.outcome for row in rows], actor
    )
    problems = [rows[index].build_problem(cause) for index, cause in causes.items()]
    return DiagnosisReport(**vars(_get_import(engine, import_id)), problems=problems)


def withdraw_import(engine: Engine, import_id: int, actor: str) -> DiagnosisImport:
    diagnosis_imports.withdraw_import(engine, import_id, actor)
    return _get_import(engine, import_id)


def list_imports(engine: Engine, *, limit: int, cursor: str | None = None) -> listing.Page[DiagnosisImport]:
    """Return one page of imports, newest first."""
    with engine.connect() as connection:
        page = listing.list_rows(connection, tables.diagnosis_imports, limit=limit, cursor=cursor)
    return listing.Page(list(map(_convert_import, page.items)), page.next_cursor)


def _get_import(engine: Engine, import_id: int) -> DiagnosisImport:
    with engine.connect() as connection:
        return _convert_import(
            connection.execute(select(tables.diagnosis_imports).filter_by(id=import_id)).one()
        )


def _convert_import(row: Row[Any]) -> DiagnosisImport:
    return DiagnosisImport(
        **{
            name: getattr(row, name)
            for name in (
                "id",
                "name",
                "state",
                "imported_by",
                "withdrawn_by",
                "row_count",
                "labels",
                "causes",
            )
        },
        imported_at=row.imported_at.isoformat(),
        withdrawn_at=row.withdrawn_at and row.withdrawn_at.isoformat(),
        study_count=sum(row.labels.values()),
    )
