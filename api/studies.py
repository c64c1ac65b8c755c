"""Routes for studies: upload, poll, list, fetch what was stored, retry, recompute, cancel and delete."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Form, Query, Request, Response, UploadFile
from starlette.concurrency import run_in_threadpool

from brainsieve.api import schemas
from brainsieve.api.access_audit import audit_access
from brainsieve.api.auth import Admin, Reader, Submitter
from brainsieve.api.dependencies import ServiceDep, choose_model
from brainsieve.api.polling import FollowUpWaiter, poll_while
from brainsieve.api.problems import Problem, describe_content
from brainsieve.api.schemas import Id, Method, StudyDetail, Threshold, Wait
from brainsieve.db.admin import audit
from brainsieve.db.queries import filters, listing, views
from brainsieve.db.queries.views import StudyView
from brainsieve.db.record import batches, retries, studies
from brainsieve.schema.records import OPEN_STATUSES
from brainsieve.service import deletion
from brainsieve.service.context import Service
from brainsieve.service.presenters.studies import (
    Json,
    serialize_history,
    serialize_study,
    serialize_study_detail,
)
from brainsieve.service.shared_models import load_analysis_model
from brainsieve.service.submit import submit_reanalysis, submit_upload
from brainsieve.service.upload_bundles import write_zip_bundle

MAX_HISTORY_ROWS = 5000  # analyses, locations, reviews and comments together

Preview = Literal["preview.json", "slices.jpg", "thumbnail.jpg"]
Analysis = Annotated[Id | None, Query(description="One of the study's analyses. Default: the current one.")]
_MEDIA_TYPES = {"json": "application/json", "jpg": "image/jpeg", "png": "image/png", "gz": "application/gzip"}
_FILE_RESPONSES = describe_content(*_MEDIA_TYPES.values())

router = APIRouter(prefix="/v1/studies", tags=["studies"])


@router.post("", status_code=202, response_model=StudyDetail)
def upload_study(
    request: Request,
    response: Response,
    service: ServiceDep,
    key: Submitter,
    file: list[UploadFile],
    method: Annotated[Method | None, Form()] = None,
    threshold: Annotated[Threshold | None, Form()] = None,
) -> Any:
    """Submit a file, a zip or tar, or several files together.

    The answer is the first study in them; any others are in the batch `batch_id`.
    """
    if not any(upload.size for upload in file):
        raise Problem(422, "the file is empty")
    model = choose_model(request, method, threshold)
    with _bundle_uploads(file, round(service.settings.max_upload_mb * 1e6)) as (stream, name):
        batch_id, study_id = submit_upload(service, stream, name, model, actor=key.name)
    response.headers["Location"] = f"/v1/studies/{study_id}"
    return fetch_study_detail(service, study_id) | {"batch_id": batch_id}


@contextmanager
def _bundle_uploads(files: list[UploadFile], max_bytes: int) -> Iterator[tuple[BinaryIO, str]]:
    """Yield the stream and name of the only file, or of a temporary zip of several files."""
    if len(files) == 1:
        yield files[0].file, files[0].filename or ""
        return
    with tempfile.TemporaryFile() as stream:
        write_zip_bundle([(upload.filename or "", upload.file) for upload in files], stream, max_bytes)
        yield stream, "files.zip"


@router.get("", response_model=schemas.Studies)
def list_studies(service: ServiceDep, key: Reader, query: Annotated[schemas.StudyQuery, Query()]) -> Any:
    selection = query.to_selection()
    with service.engine.connect() as connection:
        page = listing.list_studies(
            connection, selection, order=query.order, limit=query.limit, cursor=query.cursor
        )
        unmatched = None if query.cursor else vars(filters.find_unmatched(connection, selection))
    if page.items:
        audit_access(service, key.name, "listed", studies=tuple(view.id for view in page.items))
    return {
        "items": [serialize_study(view, service.store) for view in page.items],
        "next_cursor": page.next_cursor,
        "unmatched": unmatched,
    }


@router.post("/search", response_model=schemas.Studies)
def search_studies(service: ServiceDep, key: Reader, query: schemas.StudyQuery) -> Any:
    """The same list, with the filters in the body: for lists of patients, which do not belong in a URL."""
    return list_studies(service, key, query)


@router.get("/{study_id}", response_model=StudyDetail)
async def get_study(
    request: Request,
    service: ServiceDep,
    key: Reader,
    study_id: Id,
    analysis: Analysis = None,
    wait: Wait = 0,
) -> Any:
    """The study with its features, and while it waits, its place in the queue and what it waits for."""

    def fetch_study() -> Json:
        with service.engine.connect() as connection:
            view = views.get_study_view(connection, study_id, analysis, features=True)
            study = serialize_study_detail(connection, view, service.store)
        audit_access(service, key.name, "viewed", study_id=view.row.id)
        return study

    def is_in_progress(study: Json) -> bool:
        return bool(study["status"] in OPEN_STATUSES or study["reanalysing"] or study["comparing"])

    return await poll_while(request, fetch_study, is_in_progress, wait)


@router.get("/{study_id}/history", response_model=schemas.History)
def get_history(service: ServiceDep, key: Reader, study_id: Id) -> Any:
    """Every analysis of the study, every batch that found it, and all that was done to its verdict."""
    with service.engine.connect() as connection:
        row_count = studies.count_history(connection, views.get_study_view(connection, study_id).row.id)
        if row_count > MAX_HISTORY_ROWS:
            raise Problem(
                422,
                f"the history has {row_count:,} entries, and a response may hold {MAX_HISTORY_ROWS:,};"
                f" list `/v1/studies?id={study_id}&history=true`, or run `brainsieve status --history`",
            )
        history = serialize_history(connection, study_id, service.store)
    audit_access(service, key.name, "viewed", study_id=study_id, part="history")
    return history


@router.get("/{study_id}/mask", response_class=Response, responses=_FILE_RESPONSES)
def get_mask(
    service: ServiceDep, key: Reader, study_id: Id, parts: bool = False, analysis: Analysis = None
) -> Response:
    """The outline, or with `parts` its parts, on the source's own grid: PNG for a picture, else NIfTI."""
    study = (view := find_study(service, study_id, analysis)).row
    if study.mask is None:
        raise Problem(404, f"study {study_id} has no mask: it is {study.label or study.status}")
    if (name := study.parts_mask if parts else study.mask) is None:
        raise Problem(404, f"study {study_id} has no mask in parts: its sequences do not show them")
    response = _build_artifact_response(service, view, name)
    response.headers["Content-Disposition"] = f'attachment; filename="{view.id}-{name}"'
    audit_access(service, key.name, "viewed", study_id=study.id, part="mask")
    return response


@router.get("/{study_id}/artifacts/{name}", response_class=Response, responses=_FILE_RESPONSES)
def get_preview(
    service: ServiceDep, key: Reader, study_id: Id, name: Preview, analysis: Analysis = None
) -> Response:
    """The pictures that the review pages show, and their layout."""
    response = _build_artifact_response(service, view := find_study(service, study_id, analysis), name)
    if name == "slices.jpg":  # thumbnails appear in lists, which are audited as a whole
        audit_access(service, key.name, "viewed", study_id=view.row.id, part="slices")
    return response


@router.post("/{study_id}/retry", response_model=StudyDetail)
def retry_study(service: ServiceDep, key: Submitter, study_id: Id) -> Any:
    """Queue again a study that failed, or was skipped or cancelled."""
    with service.engine.begin() as connection:
        view = views.get_study_view(connection, study_id)
        if (batch_id := retries.retry_study(connection, view)) is None:
            raise Problem(409, f"study {study_id} is {view.row.status}, so there is nothing to retry")
        audit.record_event(connection, key.name, "retried", study_id=view.row.id)
    service.dispatch(batch_id)
    return fetch_study_detail(service, study_id)


@router.post("/{study_id}/recompute", status_code=202, response_model=StudyDetail)
def recompute_study(
    request: Request,
    service: ServiceDep,
    key: Submitter,
    study_id: Id,
    how: schemas.Recomputation | None = None,
) -> Any:
    """Read and analyse the study afresh, in the batch `batch_id`. Its result stands meanwhile.

    With a `threshold` or a `method`, stored scores of the same segmenter are used, and no image is read.
    """
    view = find_study(service, study_id)
    how = how or schemas.Recomputation()
    if how.method is None:
        model = load_analysis_model(service.store, view.row).with_threshold(how.threshold)
    else:
        model = choose_model(request, how.method, how.threshold)
    reuses_scores = how.method is not None or how.threshold is not None
    batch_id = submit_reanalysis(service, [view], model, actor=key.name, reuses_scores=reuses_scores)
    return fetch_study_detail(service, view.row.id) | {"batch_id": batch_id}


@router.post("/{study_id}/cancel", response_model=StudyDetail)
def cancel_study(service: ServiceDep, key: Submitter, study_id: Id) -> Any:
    with service.engine.begin() as connection:
        study = views.get_study_view(connection, study_id).row
        if not batches.cancel_study(connection, study.id):
            raise Problem(409, f"study {study_id} has already ended")
        audit.record_event(connection, key.name, "cancelled", study_id=study.id)
    return fetch_study_detail(service, study_id)


@router.delete("/{study_id}", status_code=204)
async def delete_study(
    service: ServiceDep, key: Admin, study_id: Id, wait_for_follow_up: FollowUpWaiter
) -> None:
    """Delete its whole history, its artifacts and its files in uploads. Archives stay.

    Later scans and uploads leave the study out, until its tombstone is lifted.
    """
    patient_id = await run_in_threadpool(deletion.delete_study, service, study_id, actor=key.name)
    await wait_for_follow_up(patient_id)


def find_study(service: Service, study_id: int, analysis_id: int | None = None) -> StudyView:
    with service.engine.connect() as connection:
        return views.get_study_view(connection, study_id, analysis_id)


def fetch_study_detail(service: Service, study_id: int) -> Json:
    with service.engine.connect() as connection:
        return serialize_study_detail(
            connection, views.get_study_view(connection, study_id, features=True), service.store
        )


def _build_artifact_response(service: Service, view: StudyView, name: str) -> Response:
    if view.row.folder is None:
        raise Problem(404, f"study {view.id} has no pictures: it is {view.row.status}")
    try:
        content = service.store.read(f"{view.row.folder}/{name}")
    except FileNotFoundError:
        raise Problem(
            404, f"the artifact store has no {name} for study {view.id}; scan or recompute it"
        ) from None
    return Response(content, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])
