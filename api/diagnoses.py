"""Routes that import, list and withdraw the site's reference diagnoses."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, File, Query, UploadFile

from brainsieve.api.auth import Admin, Reader
from brainsieve.api.dependencies import ServiceDep
from brainsieve.api.schemas import Id, Page, Paging
from brainsieve.errors import TooLarge
from brainsieve.ingest.csv_tables import MAX_BYTES
from brainsieve.ingest.diagnoses.tables import TableFile
from brainsieve.schema.diagnoses import DiagnosisImport, DiagnosisReport
from brainsieve.service import diagnoses

_MAX_NAME_LENGTH = 255

router = APIRouter(prefix="/v1/diagnoses/imports", tags=["diagnoses"])


@router.post("", status_code=201)
def import_diagnoses(
    service: ServiceDep,
    key: Admin,
    file: Annotated[UploadFile, File(description="CSV or Excel, with `diagnosis` and an ID column.")],
    map_file: Annotated[UploadFile | None, File(alias="map", description="Has `term` and `label`.")] = None,
) -> DiagnosisReport:
    """Label the studies that a registry's file names, and report each row that labels none."""
    return diagnoses.import_file(
        service.engine, _read_upload(file), _read_upload(map_file) if map_file else None, key.name
    )


@router.get("", response_model=Page[DiagnosisImport])
def list_diagnosis_imports(service: ServiceDep, _: Reader, paging: Annotated[Paging, Query()]) -> Any:
    """Newest first, including the withdrawn."""
    return diagnoses.list_imports(service.engine, limit=paging.limit, cursor=paging.cursor)


@router.delete("/{import_id}")
def withdraw_diagnosis_import(service: ServiceDep, key: Admin, import_id: Id) -> DiagnosisImport:
    """Give its studies the labels that they would have without it. Repeating the request is harmless."""
    return diagnoses.withdraw_import(service.engine, import_id, key.name)


def _read_upload(upload: UploadFile) -> TableFile:
    if (upload.size or 0) > MAX_BYTES:
        raise TooLarge(f"a table may hold {MAX_BYTES >> 20} MB")
    return TableFile(Path((upload.filename or "upload")[-_MAX_NAME_LENGTH:]), upload.file.read())
