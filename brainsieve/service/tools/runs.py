"""What a request does with tools: list them, start a run, and report on runs and results."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, Row, func, select

from brainsieve.db.admin import audit
from brainsieve.db.queries import progress
from brainsieve.db.queries.filters import select_analyses
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import tool_runs
from brainsieve.db.queue.tool_runs import TASKS, StoredRun
from brainsieve.db.queue.workers import LiveWorker, list_live_workers
from brainsieve.db.record import tool_results
from brainsieve.db.tables import BatchState, analyses
from brainsieve.errors import BrainsieveError
from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Status
from brainsieve.schema.selection import Selection
from brainsieve.schema.tools import StudyTools, Tool, ToolResult, ToolRun, ToolRunStatus, ToolTask
from brainsieve.service.context import Service
from brainsieve.service.tools import config

UNFINISHED_STATUSES = (ToolRunStatus.QUEUED, ToolRunStatus.RUNNING)


def list_tools(service: Service) -> list[Tool]:
    """Return the tools that this machine declares, and those that a live worker has."""
    with service.engine.connect() as connection:
        workers = [worker for worker in list_live_workers(connection) if not worker.local]
    worker_counts = Counter(tool for worker in workers for tool in worker.tools)
    names = {*worker_counts, *config.list_declared_tools(service.settings)}
    return [Tool(name, worker_counts[name]) for name in sorted(names)]


def has_tool_worker(service: Service, tool: str) -> bool:
    """Return whether a live worker daemon has `tool`."""
    with service.engine.connect() as connection:
        return any(tool in worker.tools and not worker.local for worker in list_live_workers(connection))


def request_run(
    service: Service,
    tool: str,
    selection: Selection,
    *,
    use_mask: bool,
    actor: str,
    local: bool = False,
    resume: bool = False,
    max_study_count: int | None = None,
) -> int:
    """Queue a run on the studies that `selection` matches now, and return its id.

    With `local`, the caller runs it. With `resume`, an unfinished run of the same request continues.
    """
    _check_tool(service, tool, use_mask=use_mask, local=local)
    if selection.history:
        raise BrainsieveError("the filter history is for csv, jsonl and parquet")
    signature = hashlib.sha256(repr((tool, use_mask, selection.given)).encode()).hexdigest()
    with service.engine.connect() as connection:
        if selection.batch is not None:
            progress.find_batch(connection, selection.batch)
        study_ids = select_analyses(connection, selection).with_only_columns(analyses.c.study_id)
        counted = study_ids.limit((max_study_count or 0) + 1).subquery()
        study_count = connection.execute(select(func.count()).select_from(counted)).scalar_one()
    if not study_count:
        raise BrainsieveError("no study passes the filters")
    if max_study_count and study_count > max_study_count:
        raise BrainsieveError(
            f"over {max_study_count:,} studies pass the filters; narrow them, or run `brainsieve run-tool`"
        )
    with service.engine.begin() as connection:
        run_id = tool_runs.restart_run(connection, signature, local=local) if resume else None
        run_id = run_id or tool_runs.add_run(
            connection, tool, signature, actor, use_mask=use_mask, local=local
        )
        tool_runs.add_tasks(connection, run_id, study_ids)
        audit.record_event(
            connection,
            actor,
            "submitted",
            tool=tool,
            tool_run=run_id,
            use_mask=use_mask,
            selection=selection.for_audit(),
        )
    return run_id


def fetch_run(service: Service, run_id: int) -> ToolRun:
    """Raises `NotFound`."""
    with service.engine.connect() as connection:
        return present_runs(connection, [tool_runs.get_run(connection, run_id)])[0]


def present_runs(connection: Connection, runs: Iterable[StoredRun]) -> list[ToolRun]:
    workers = list_live_workers(connection)
    return [_present_run(connection, run, workers) for run in runs]


def present_task(row: Row) -> ToolTask:
    """Convert a row of `TASKS`."""
    return from_json(ToolTask, row._asdict())


def present_study_tools(service: Service, view: StudyView) -> StudyTools:
    with service.engine.connect() as connection:
        fingerprint = tool_results.get_fingerprint(connection, view.row.analysis_id)
        results = tool_results.list_current_results(connection, view.row.id).values()
        rows = connection.execute(
            select(TASKS).filter_by(study_id=view.row.id).order_by(TASKS.c.run_id)
        ).all()
    presented_results = [
        ToolResult(
            tool=result.tool,
            study_id=result.study_id,
            analysis_id=result.analysis_id,
            outdated=result.fingerprint != fingerprint,
            mask=result.mask_name and service.store.url(result.mask_name),
            labels=result.labels,
            measurements=result.measurements,
            notes=result.notes,
            seconds=result.seconds,
            created_at=result.created_at.isoformat(),
        )
        for result in results
    ]
    return StudyTools(presented_results, list(map(present_task, {row.tool: row for row in rows}.values())))


def _check_tool(service: Service, tool: str, *, use_mask: bool, local: bool) -> None:
    """Refuse a request that cannot succeed. The tool may be declared only on the workers that have it."""
    if not local and has_tool_worker(service, tool):
        return
    declaration = config.load_declaration(service.settings, tool)
    if use_mask and not config.classify_labels(declaration.label_names):
        raise BrainsieveError(
            f"the mask of {tool} cannot be used: none of its `labels` is tumor, core, edema or enhancing"
        )
    if local:
        try:
            declaration.resolve_command(service.settings)
        except BrainsieveError as error:
            raise BrainsieveError(f"no worker has the tool {tool}, and here {error}") from error


def _present_run(connection: Connection, run: StoredRun, workers: Sequence[LiveWorker]) -> ToolRun:
    counts = dict.fromkeys(map(str, Status), 0)
    reasons, mask_uses, reused_count = Counter[str](), Counter[str](), 0
    for group in tool_runs.count_tasks(connection, run.id):
        counts[group.status] += group.count
        reused_count += group.count * bool(group.reused)
        reasons.update({group.reason_code: group.count} if group.reason_code else {})
        mask_uses.update({group.mask_use: group.count} if group.mask_use else {})
    total, waiting_for = sum(counts.values()), None
    if run.state == BatchState.CANCELLED:
        status = ToolRunStatus.CANCELLED
    elif run.finished_at:  # the scheduler sets it in the round after the last task
        status = ToolRunStatus.DONE
    elif run.state == BatchState.PAUSED:
        status = ToolRunStatus.PAUSED
    else:
        status = ToolRunStatus.QUEUED if counts[Status.QUEUED] == total else ToolRunStatus.RUNNING
        is_served = any(run.tool in worker.tools and worker.local == run.local for worker in workers)
        waiting_for = (
            tool_runs.find_stall_reason(connection, run.id)
            if is_served
            else f"no worker has the tool {run.tool}"
        )
    return ToolRun(
        id=run.id,
        tool=run.tool,
        status=status,
        use_mask=run.use_mask,
        total=total,
        counts=counts,
        reused=reused_count,
        reasons=dict(reasons.most_common()),
        mask_uses=dict(mask_uses.most_common()),
        waiting_for=waiting_for,
        requested_by=run.requested_by,
        created_at=run.created_at.isoformat(),
        finished_at=run.finished_at.isoformat() if run.finished_at else None,
    )
