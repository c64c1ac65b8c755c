"""Routes that learn from the site's labels: adaptations, which are jobs, and similar lesions."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from brainsieve.api.access_audit import audit_access
from brainsieve.api.auth import Reader, Submitter
from brainsieve.api.dependencies import ServiceDep
from brainsieve.api.polling import poll_while
from brainsieve.api.problems import describe_content, describe_errors
from brainsieve.api.schemas import Id, Page, Paging, Wait
from brainsieve.db.queries import listing
from brainsieve.db.queue.adaptations import ADAPTATIONS_WITH_JOBS, StoredAdaptation
from brainsieve.schema.adaptation import DEFAULT_SIMILAR_COUNT, MAX_SIMILAR_COUNT, Adaptation, SimilarLesions
from brainsieve.service import adaptation

_MODEL_MEDIA_TYPE = "application/octet-stream"

router = APIRouter(prefix="/v1", tags=["adaptation"])


@router.post("/adaptations", status_code=202, responses=describe_errors(409))
def create_adaptation(service: ServiceDep, key: Submitter, response: Response) -> Adaptation:
    """Queue the fit of a site model to the stored diagnoses and verdicts. One runs at a time."""
    adaptation_id = adaptation.request_adaptation(service, actor=key.name)
    response.headers["Location"] = f"{router.prefix}/adaptations/{adaptation_id}"
    return adaptation.fetch_adaptation(service, adaptation_id)


@router.get("/adaptations", response_model=Page[Adaptation])
def list_adaptations(service: ServiceDep, _: Reader, paging: Annotated[Paging, Query()]) -> Any:
    """The adaptations, newest first."""
    with service.engine.connect() as connection:
        page = listing.list_rows(connection, ADAPTATIONS_WITH_JOBS, **paging.model_dump())
        rows = (StoredAdaptation(**row._mapping) for row in page.items)
        return {"items": adaptation.present_adaptations(connection, rows), "next_cursor": page.next_cursor}


@router.get("/adaptations/{adaptation_id}")
async def get_adaptation(
    request: Request, service: ServiceDep, _: Reader, adaptation_id: Id, wait: Annotated[Wait, Query()] = 0
) -> Adaptation:
    """Its status and report. To cancel or retry it, use the job with the same id."""
    return await poll_while(
        request,
        lambda: adaptation.fetch_adaptation(service, adaptation_id),
        lambda fetched: fetched.status in adaptation.UNFINISHED_STATUSES,
        wait,
    )


@router.get(
    "/adaptations/{adaptation_id}/model",
    response_class=Response,
    responses=describe_content(_MODEL_MEDIA_TYPE) | describe_errors(409, 410),
)
def download_adapted_model(service: ServiceDep, key: Reader, adaptation_id: Id) -> Response:
    """The model file of an adaptation that is `done`, for `scan --model` and `recompute --model`."""
    model = adaptation.load_adapted_model(service, adaptation_id)
    audit_access(service, key.name, "downloaded", adaptation=adaptation_id)
    disposition = {"Content-Disposition": f'attachment; filename="site-{adaptation_id}.model"'}
    return Response(model.content, headers=disposition, media_type=_MODEL_MEDIA_TYPE)


@router.get("/studies/{study_id}/similar", responses=describe_errors(409))
def list_similar_lesions(
    service: ServiceDep,
    key: Reader,
    study_id: Id,
    limit: Annotated[int, Query(ge=1, le=MAX_SIMILAR_COUNT)] = DEFAULT_SIMILAR_COUNT,
) -> SimilarLesions:
    """The lesions of other patients that are nearest to the study's main one, with their final labels."""
    from brainsieve.service.similar_lesions import find_similar_lesions  # loads NumPy

    similar = find_similar_lesions(service, study_id, limit, actor=key.name)
    audit_access(service, key.name, "searched_similar", study_id=study_id)
    return similar
