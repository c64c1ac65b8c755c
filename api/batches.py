"""Routes for batches: submit archive paths, poll, pause, resume, cancel, retry, and list ignored files."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from sqlalchemy import Connection

from brainsieve.api import schemas
from brainsieve.api.auth import Reader, Submitter
from brainsieve.api.dependencies import ServiceDep, choose_model
from brainsieve.api.polling import poll_while
from brainsieve.api.problems import Problem
from brainsieve.api.schemas import Batch, Id, Items, Page, Paging, Wait
from brainsieve.db import tables
from brainsieve.db.admin import audit
from brainsieve.db.admin.keys import Key
from brainsieve.db.queries import listing
from brainsieve.db.record import batches, retries
from brainsieve.ingest import is_within_roots
from brainsieve.schema.records import OPEN_STATUSES
from brainsieve.service.adaptation import load_adapted_model
from brainsieve.service.context import Service
from brainsieve.service.presenters.batches import serialize_batch, serialize_batches, serialize_summary
from brainsieve.service.presenters.studies import Json
from brainsieve.service.recomputing import Recomputation, submit_selection
from brainsieve.service.submit import submit_paths

MAX_RETRIED_STUDIES = 20_000
MAX_RETRIED_BATCHES = 1000

router = APIRouter(prefix="/v1", tags=["batches"])


class NewRecomputation(schemas.Filters):
    threshold: schemas.Threshold | None = Field(None, description="Default: that of the model.")
    adaptation: Id | None = Field(None, description="Its site model. Default: each study's own model.")


@router.post("/batches", status_code=202, response_model=Batch)
def submit_batch(
    request: Request, response: Response, service: ServiceDep, key: Submitter, batch: schemas.NewBatch
) -> Any:
    """Scan files and folders that lie in the archive roots."""
    if not (roots := service.settings.archive_roots):
        raise Problem(403, "this server reads no archive; its operator can set BRAINSIEVE_ARCHIVE_ROOTS")
    for index, path in enumerate(batch.paths):
        # The response must not reveal whether the path exists, or where its symbolic links lead.
        if not path.removeprefix("file://") or not is_within_roots(path, roots):
            raise Problem(403, f"paths.{index} is outside the archive roots")
    model = choose_model(request, batch.method, batch.threshold)
    batch_id = submit_paths(service, batch.paths, model, roots=roots, actor=key.name)
    response.headers["Location"] = f"/v1/batches/{batch_id}"
    return fetch_batch(service, batch_id)


@router.post("/recomputations", status_code=202, response_model=Items[Batch])
def recompute_studies(service: ServiceDep, key: Submitter, request: NewRecomputation) -> Any:
    """Apply a threshold or a site model to the studies that pass the filters; without any, to all studies.

    It uses their stored scores, and reads the images only of a study that has none. The answer has a batch
    for each model that the studies have.
    """
    if request.threshold is None and request.adaptation is None:
        raise Problem(422, "give a `threshold`, an `adaptation` or both")
    model = None if request.adaptation is None else load_adapted_model(service, request.adaptation)
    recomputation = Recomputation(model, request.threshold)
    batch_ids = submit_selection(service, request.to_selection(), recomputation, actor=key.name)
    return {"items": [fetch_batch(service, batch_id) for batch_id in batch_ids]}


@router.get("/batches", response_model=schemas.Batches)
def list_batches(service: ServiceDep, _: Reader, paging: Annotated[Paging, Query()]) -> Any:
    """Newest first. Each upload is a batch too."""
    with service.engine.connect() as connection:
        page = listing.list_batches(connection, **paging.model_dump())
        return {"items": serialize_batches(connection, page.items), "next_cursor": page.next_cursor}


@router.get("/batches/{batch_id}", response_model=Batch)
async def get_batch(request: Request, service: ServiceDep, _: Reader, batch_id: Id, wait: Wait = 0) -> Any:
    """Counts, `rate` in studies a second, and `seconds_left` for the studies found so far."""
    fetch = partial(fetch_batch, service, batch_id)
    return await poll_while(request, fetch, lambda batch: batch["status"] in OPEN_STATUSES, wait)


@router.get("/batches/{batch_id}/ignored", response_model=Page[schemas.IgnoredFile])
def list_ignored(
    service: ServiceDep, _: Reader, batch_id: Id, query: Annotated[schemas.IgnoredFileQuery, Query()]
) -> Any:
    """The files that belong to no study, and why."""
    fetch_batch(service, batch_id)
    with service.engine.connect() as connection:
        page = listing.list_rows(connection, tables.ignored, batch_id=batch_id, **query.model_dump())
    return {"items": page.items, "next_cursor": page.next_cursor}


@router.post("/batches/{batch_id}/pause", response_model=Batch)
def pause_batch(service: ServiceDep, key: Submitter, batch_id: Id) -> Any:
    """Start no more of its studies. Those under way finish."""
    return _change_batch_state(service, key, batch_id, batches.pause_batch, "paused")


@router.post("/batches/{batch_id}/resume", response_model=Batch)
def resume_batch(service: ServiceDep, key: Submitter, batch_id: Id) -> Any:
    batch = _change_batch_state(service, key, batch_id, batches.resume_batch, "resumed")
    service.dispatch(batch_id)
    return batch


@router.post("/batches/{batch_id}/cancel", response_model=Batch)
def cancel_batch(service: ServiceDep, key: Submitter, batch_id: Id) -> Any:
    return _change_batch_state(service, key, batch_id, batches.cancel_batch, "cancelled")


@router.post("/batches/{batch_id}/retry", response_model=Batch)
def retry_batch(service: ServiceDep, key: Submitter, batch_id: Id) -> Any:
    """Queue again its failed and cancelled studies."""
    _check_retry_size(service, [batch_id], retries.RETRYABLE_STATUSES)
    _requeue_studies(service, key, batch_id)
    return fetch_batch(service, batch_id)


@router.get("/summary", response_model=schemas.Summary)
def get_summary(service: ServiceDep, _: Reader, filters: Annotated[schemas.Filters, Query()]) -> Any:
    """Counts of the studies that pass the filters; without any, of all studies."""
    with service.engine.connect() as connection:
        return serialize_summary(connection, filters.to_selection())


@router.post("/summary", response_model=schemas.Summary)
def get_summary_from_body(service: ServiceDep, key: Reader, filters: schemas.Filters) -> Any:
    """The same counts, with the filters in the body."""
    return get_summary(service, key, filters)


@router.get("/reasons", response_model=Items[schemas.Reason])
def list_reasons(service: ServiceDep, key: Reader, filters: Annotated[schemas.Filters, Query()]) -> Any:
    """The skipped and failed studies that pass the filters, counted by reason. The commonest come first."""
    is_whole_batch = filters.to_selection().given.keys() == {"batch"}
    totals = fetch_batch(service, filters.batch) if is_whole_batch else get_summary(service, key, filters)
    items = [
        schemas.Reason(status=status, reason=reason, count=count)
        for status, counts in totals["reasons"].items()
        for reason, count in counts.items()
    ]
    return {"items": sorted(items, key=lambda item: -item.count)}


@router.post("/retries")
def retry_by_reason(service: ServiceDep, key: Submitter, retry: schemas.Retry) -> schemas.Retried:
    """Queue again the studies with this status and, if given, this reason, in one batch or in all."""
    if retry.batch is not None:
        batch_ids = [retry.batch]
    else:
        with service.engine.connect() as connection:
            batch_ids = list(retries.find_retryable_batches(connection, [retry.status]))
    _check_retry_size(service, batch_ids, [retry.status], retry.reason)
    counts = [
        _requeue_studies(service, key, id_, statuses=[retry.status], cause=retry.reason) for id_ in batch_ids
    ]
    return schemas.Retried(retried=sum(counts))


def fetch_batch(service: Service, batch_id: int) -> Json:
    with service.engine.connect() as connection:
        return serialize_batch(connection, batch_id)


def _change_batch_state(
    service: Service, key: Key, batch_id: int, transition: Callable[[Connection, int], bool], action: str
) -> Json:
    """Apply `transition` to the batch and audit `action`. Raise a 409 `Problem` if the batch has ended."""
    with service.engine.begin() as connection:
        if not transition(connection, batch_id):
            raise Problem(409, f"batch {batch_id} has already ended")
        audit.record_event(connection, key.name, action, batch_id=batch_id)
    return fetch_batch(service, batch_id)


def _check_retry_size(
    service: Service, batch_ids: Sequence[int], statuses: Sequence[str], cause: str | None = None
) -> None:
    """Raise a 422 `Problem` if the retry is over a limit. The request itself queues every study."""
    advice = "choose one batch or one reason, or run `brainsieve retry`, which has no limit"
    if len(batch_ids) > MAX_RETRIED_BATCHES:
        raise Problem(
            422, f"a request may retry {MAX_RETRIED_BATCHES:,} batches, not {len(batch_ids):,}; {advice}"
        )
    with service.engine.connect() as connection:
        study_count = retries.count_retryable(connection, batch_ids, statuses, cause)
    if study_count > MAX_RETRIED_STUDIES:
        raise Problem(
            422, f"a request may retry {MAX_RETRIED_STUDIES:,} studies, not {study_count:,}; {advice}"
        )


def _requeue_studies(service: Service, key: Key, batch_id: int, **filters: Any) -> int:
    """Requeue the batch's studies that match `filters`, and return their number."""
    count = retries.retry_batch(service.engine, batch_id, **filters)
    if count:
        with service.engine.begin() as connection:
            audit.record_event(connection, key.name, "retried", batch_id=batch_id, count=count)
        service.dispatch(batch_id)
    return count
