"""Routes for a study's series at full resolution, and for correcting its segmentation mask."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from cachetools import TTLCache, cached
from fastapi import APIRouter, Form, Path, Query, Request, Response, UploadFile
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from brainsieve.api.access_audit import audit_access
from brainsieve.api.admission import IMAGING_SLOT, hold_imaging_slot
from brainsieve.api.auth import Reader, Submitter
from brainsieve.api.dependencies import ServiceDep
from brainsieve.api.polling import FollowUpWaiter
from brainsieve.api.problems import Problem, describe_content
from brainsieve.api.schemas import Id, StrictModel, StudyDetail, Version
from brainsieve.api.studies import Analysis, fetch_study_detail, find_study
from brainsieve.api.temporary_files import TemporaryBody
from brainsieve.db.queries.views import StudyView
from brainsieve.schema.records import Status
from brainsieve.schema.tools import TOOL_NAME_PATTERN
from brainsieve.service.context import Service
from brainsieve.service.presenters.studies import Json

_NIFTI_RESPONSES = describe_content("application/gzip")
_NRRD_MEDIA_TYPE = "application/octet-stream"
_PARTS_DESCRIPTION = (
    "Whether the labels 1 to 3 are the tumour's parts. Default: if they mostly agree with the stored parts."
    " The names of segments take precedence."
)

router = APIRouter(prefix="/v1/studies", tags=["images"])


class Restoration(StrictModel):
    analysis_id: Id
    version: Version | None = None


@router.get(
    "/{study_id}/series/{number}",
    response_class=Response,
    responses=_NIFTI_RESPONSES,
    dependencies=[IMAGING_SLOT],
)
def get_series(
    service: ServiceDep,
    key: Reader,
    study_id: Id,
    number: Annotated[int, Path(ge=0, description="Its place in the study's `series`.")],
    analysis: Analysis = None,
    labels: Annotated[
        bool, Query(description="The outline on the first series, in parts if it has them.")
    ] = False,
    onto: Annotated[
        Id | None, Query(description="Another study, with whose head it is to be aligned.")
    ] = None,
    tool: Annotated[
        str | None, Query(pattern=TOOL_NAME_PATTERN, description="With `labels`: this tool's mask instead.")
    ] = None,
) -> Response:
    """A series with its own values, upright, as gzipped NIfTI.

    It is read from its source: 409 if that is gone.
    """
    view = find_study(service, study_id, analysis)
    # A tool's mask can change while the analysis stays the same, so it bypasses the cache.
    encode = partial(_encode_series.__wrapped__, tool=tool) if labels and tool else _encode_series
    body = encode(service, view, 0 if labels else number, labels, find_study(service, onto) if onto else None)
    audit_access(service, key.name, "viewed", study_id=view.row.id, part="series")
    headers = {"Content-Length": str(body.size)}
    return StreamingResponse(body.iter_chunks(), headers=headers, media_type="application/gzip")


def _build_cache_key(
    service: Service, view: StudyView, number: int, labels: bool, onto: StudyView | None
) -> tuple[object, ...]:
    return service, view.row.analysis_id, number, labels, onto and onto.row.analysis_id


@cached(TTLCache(maxsize=8, ttl=60), _build_cache_key, condition=threading.Condition())
def _encode_series(
    service: Service,
    view: StudyView,
    number: int,
    labels: bool,
    onto: StudyView | None,
    tool: str | None = None,
) -> TemporaryBody:
    """Encode a series as gzipped NIfTI. Concurrent requests for one series share one encoding."""
    from brainsieve.service.viewing import encode_series

    return TemporaryBody(encode_series(service, view, number, labels=labels, onto=onto, tool=tool))


@router.get(
    "/{study_id}/mask.seg.nrrd",
    response_class=Response,
    responses=describe_content(_NRRD_MEDIA_TYPE),
    dependencies=[IMAGING_SLOT],
)
def get_slicer_segmentation(
    service: ServiceDep, key: Reader, study_id: Id, analysis: Analysis = None
) -> Response:
    """The outline of a volume as a 3D Slicer segmentation, with a named segment for each part."""
    from brainsieve.service.viewing import encode_slicer_segmentation

    content = encode_slicer_segmentation(service, view := find_study(service, study_id, analysis))
    audit_access(service, key.name, "viewed", study_id=view.row.id, part="mask")
    headers = {"Content-Disposition": f'attachment; filename="{view.id}-mask.seg.nrrd"'}
    return Response(content, headers=headers, media_type=_NRRD_MEDIA_TYPE)


@router.put("/{study_id}/mask", response_model=StudyDetail)
async def correct_outline(
    request: Request,
    service: ServiceDep,
    key: Submitter,
    study_id: Id,
    file: UploadFile,
    wait_for_follow_up: FollowUpWaiter,
    parts: Annotated[bool | None, Form(description=_PARTS_DESCRIPTION)] = None,
    version: Annotated[Version | None, Form()] = None,
) -> Any:
    """Replace the outline by a mask: NIfTI, NRRD or `.seg.nrrd` on a series' grid, or PNG for a picture.

    The study gets a new analysis that is `outlined_by` you. An empty mask rejects the finding; no other
    changes the verdict.
    """

    def store_correction(view: StudyView) -> None:
        from brainsieve.service.correcting import apply_correction

        apply_correction(service, view, file.file, in_parts=parts, actor=key.name, version=version)

    return await _change_mask(request, service, study_id, store_correction, wait_for_follow_up)


@router.post("/{study_id}/mask/restore", response_model=StudyDetail)
async def restore_outline(
    request: Request,
    service: ServiceDep,
    key: Submitter,
    study_id: Id,
    restoration: Restoration,
    wait_for_follow_up: FollowUpWaiter,
) -> Any:
    """Make an earlier analysis current again, with its own outline, figures and author."""

    def store_restoration(view: StudyView) -> None:
        from brainsieve.service.correcting import restore_mask

        earlier = find_study(service, view.row.id, restoration.analysis_id)
        restore_mask(service, view, earlier, actor=key.name, version=restoration.version)

    return await _change_mask(request, service, study_id, store_restoration, wait_for_follow_up)


async def _change_mask(
    request: Request,
    service: Service,
    study_id: int,
    store_change: Callable[[StudyView], None],
    wait_for_follow_up: FollowUpWaiter,
) -> Json:
    """Call `store_change` with the study's result in an imaging slot, and return the study afterwards."""
    async with hold_imaging_slot(request):
        view = await run_in_threadpool(find_study, service, study_id)
        if view.row.status != Status.DONE:
            raise Problem(409, f"study {study_id} has no result to correct")
        await run_in_threadpool(store_change, view)
    await wait_for_follow_up(view.row.patient)
    return await run_in_threadpool(fetch_study_detail, service, view.row.id)
