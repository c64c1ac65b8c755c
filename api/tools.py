"""Routes for the site's tools. A request names a tool; only `tools.toml` provides its command."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field
from sqlalchemy import Connection

from brainsieve.api.access_audit import audit_access
from brainsieve.api.admission import IMAGING_SLOT
from brainsieve.api.auth import Reader, Submitter
from brainsieve.api.dependencies import ServiceDep
from brainsieve.api.polling import poll_while
from brainsieve.api.problems import describe_content, describe_errors
from brainsieve.api.schemas import Filters, Id, Page, Paging, Wait
from brainsieve.api.studies import find_study
from brainsieve.db import tables
from brainsieve.db.admin import audit
from brainsieve.db.queries import listing
from brainsieve.db.queue import tool_runs
from brainsieve.db.queue.tool_runs import StoredRun
from brainsieve.db.record import tool_results
from brainsieve.errors import NotFound
from brainsieve.schema.records import Status
from brainsieve.schema.tools import TOOL_NAME_PATTERN, StudyTools, Tool, ToolComparison, ToolRun, ToolTask
from brainsieve.service.context import Service
from brainsieve.service.tools import runs

MAX_STUDIES = 100_000
_MAX_COMPARISON_SECONDS = 3
_MASK_MEDIA_TYPE = "application/gzip"

ToolName = Annotated[str, Path(pattern=TOOL_NAME_PATTERN)]

router = APIRouter(prefix="/v1", tags=["tools"])


class NewToolRun(Filters):
    use_mask: bool = Field(False, description="Make the tool's mask the current one, unless a reviewer's is.")


class ToolTaskQuery(Paging):
    status: Status | None = None


@router.get("/tools", response_model=Page[Tool])
def list_tools(service: ServiceDep, _: Reader) -> Any:
    """The tools that the server declares, and those that a live worker has."""
    return {"items": runs.list_tools(service), "next_cursor": None}


@router.post("/tools/{tool}/runs", status_code=202, responses=describe_errors(404))
def create_tool_run(
    service: ServiceDep, key: Submitter, tool: ToolName, body: NewToolRun, response: Response
) -> ToolRun:
    """Queue the tool on the studies that pass the filters now. Results that are up to date are reused."""
    run_id = runs.request_run(
        service,
        tool,
        body.to_selection(),
        use_mask=body.use_mask,
        actor=key.name,
        max_study_count=MAX_STUDIES,
    )
    response.headers["Location"] = f"{router.prefix}/tool-runs/{run_id}"
    return runs.fetch_run(service, run_id)


@router.get("/tools/{tool}/comparison", dependencies=[IMAGING_SLOT])
def compare_tool(
    service: ServiceDep,
    _: Reader,
    tool: ToolName,
    limit: Annotated[
        int, Query(ge=0, le=1000, description="How many of the most different studies to list.")
    ] = 20,
) -> ToolComparison:
    """The tool's masks against the model's and the reviewers'. Repeat it until `pending_count` is 0."""
    from brainsieve.service.tools import comparison

    return comparison.compare_tool(service, tool, limit, _MAX_COMPARISON_SECONDS)


@router.get("/tool-runs", response_model=Page[ToolRun])
def list_tool_runs(service: ServiceDep, _: Reader, paging: Annotated[Paging, Query()]) -> Any:
    """The tool runs, newest first."""
    with service.engine.connect() as connection:
        page = listing.list_rows(connection, tables.tool_runs, **paging.model_dump())
        items = runs.present_runs(connection, StoredRun.from_rows(page.items))
    return {"items": items, "next_cursor": page.next_cursor}


@router.get("/tool-runs/{run_id}")
async def get_tool_run(
    request: Request, service: ServiceDep, _: Reader, run_id: Id, wait: Annotated[Wait, Query()] = 0
) -> ToolRun:
    """Its status and progress."""
    fetch_run = partial(runs.fetch_run, service, run_id)
    return await poll_while(request, fetch_run, lambda run: run.status in runs.UNFINISHED_STATUSES, wait)


@router.get("/tool-runs/{run_id}/studies", response_model=Page[ToolTask])
def list_tool_tasks(
    service: ServiceDep, _: Reader, run_id: Id, query: Annotated[ToolTaskQuery, Query()]
) -> Any:
    """What became of each study of the run, with the end of the tool's log where it failed."""
    with service.engine.connect() as connection:
        tool_runs.get_run(connection, run_id)
        page = listing.list_rows(connection, tool_runs.TASKS, run_id=run_id, **query.model_dump())
    return {"items": list(map(runs.present_task, page.items)), "next_cursor": page.next_cursor}


@router.post("/tool-runs/{run_id}/pause")
def pause_tool_run(service: ServiceDep, key: Submitter, run_id: Id) -> ToolRun:
    """Start no more of its studies. Those under way finish."""
    return _change_run(service, run_id, key.name, "paused", tool_runs.pause_run)


@router.post("/tool-runs/{run_id}/resume", responses=describe_errors(409))
def resume_tool_run(service: ServiceDep, key: Submitter, run_id: Id) -> ToolRun:
    """Continue a paused run."""
    return _change_run(service, run_id, key.name, "resumed", partial(tool_runs.resume_run, local=False))


@router.post("/tool-runs/{run_id}/cancel")
def cancel_tool_run(service: ServiceDep, key: Submitter, run_id: Id) -> ToolRun:
    """Cancel its open studies, and kill the tool where it is running. Results so far are kept."""
    return _change_run(service, run_id, key.name, "cancelled", tool_runs.cancel_run)


@router.post("/tool-runs/{run_id}/retry")
def retry_tool_run(service: ServiceDep, key: Submitter, run_id: Id) -> ToolRun:
    """Queue its failed and cancelled studies again."""
    return _change_run(service, run_id, key.name, "retried", partial(tool_runs.retry_run, local=False))


@router.get("/studies/{study_id}/tools")
def get_study_tools(service: ServiceDep, key: Reader, study_id: Id) -> StudyTools:
    """Each tool's latest result for the study, and what became of the study in each tool's latest run."""
    view = find_study(service, study_id)
    audit_access(service, key.name, "viewed", study_id=view.row.id, part="tools")
    return runs.present_study_tools(service, view)


@router.get(
    "/studies/{study_id}/tools/{tool}/mask",
    response_class=Response,
    responses=describe_content(_MASK_MEDIA_TYPE),
)
def get_tool_mask(service: ServiceDep, key: Reader, study_id: Id, tool: ToolName) -> Response:
    """The tool's label map with all its labels, as gzipped NIfTI on the grid of the study's first series."""
    view = find_study(service, study_id)
    with service.engine.connect() as connection:
        result = tool_results.get_result_with_mask(connection, view.row.id, tool)
    try:
        content = service.store.read(str(result.mask_name))
    except FileNotFoundError:
        raise NotFound(f"the mask of the tool {tool} is missing from the artifact store") from None
    audit_access(service, key.name, "viewed", study_id=view.row.id, part="mask")
    headers = {"Content-Disposition": f'attachment; filename="{view.id}-{tool}.nii.gz"'}
    return Response(content, headers=headers, media_type=_MASK_MEDIA_TYPE)


def _change_run(
    service: Service, run_id: int, actor: str, action: str, change: Callable[[Connection, int], int]
) -> ToolRun:
    """Apply `change`, and audit it as `action` unless it reports that it changed nothing."""
    with service.engine.begin() as connection:
        if change(connection, run_id):
            audit.record_event(connection, actor, action, tool_run=run_id)
    return runs.fetch_run(service, run_id)
