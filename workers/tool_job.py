"""The handler of tool jobs: runs one tool on one study, unless its result is up to date."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from brainsieve.db.queries import tool_overlaps, views
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import jobs, pending_deletions
from brainsieve.db.queue.jobs import Claim
from brainsieve.db.queue.payloads import ToolRequest
from brainsieve.db.queue.tool_runs import TaskOutcome
from brainsieve.db.record import tool_results
from brainsieve.db.record.tool_results import NewResult, StoredResult
from brainsieve.errors import BrainsieveError, NotFound, Unreadable
from brainsieve.ingest import encode_volume
from brainsieve.schema.tools import TOOL_MASK_FILE, ToolReasonCode
from brainsieve.service.artifact_checks import verify_content
from brainsieve.service.artifacts import generate_directory_name
from brainsieve.service.errors import Postponed, translate_store_errors
from brainsieve.service.tools import comparison, config, digests, inputs, masks, outputs, process
from brainsieve.service.tools.config import Declaration
from brainsieve.service.tools.errors import ToolFailure
from brainsieve.workers.context import WorkerContext

_MAX_WRITE_SECONDS = 3600  # after which a mask that no result refers to is removed


def handle_tool_job(context: WorkerContext, claim: Claim, request: ToolRequest) -> None:
    settings = context.service.settings
    try:
        declaration = config.load_declaration(settings, request.tool)
        command = declaration.resolve_command(settings)
    except BrainsieveError as error:  # since the worker's last heartbeat; another worker may have the tool
        raise Postponed(settings.lease_seconds / 3, str(error)) from error
    try:
        outcome = _process_study(context, claim, request, declaration, command)
    except ToolFailure as failure:
        outcome = TaskOutcome(reason_code=failure.code, reason=str(failure))
    context.run_transaction(jobs.finish_tool_job, claim, outcome)


def _process_study(
    context: WorkerContext, claim: Claim, request: ToolRequest, declaration: Declaration, command: list[str]
) -> TaskOutcome:
    service = context.service
    view, result = context.run_transaction(_load_study, request)
    inputs.select_series(view, declaration)
    with translate_store_errors():
        row = view.row
        mask_content = (
            service.store.read(f"{row.folder}/{row.mask}") if declaration.reads_masks and row.mask else None
        )
    fingerprint = context.run_transaction(tool_results.get_fingerprint, row.analysis_id)
    digest = digests.compute_digest(declaration, command, row, fingerprint, mask_content)
    is_reused = result is not None and result.digest == digest and _has_intact_mask(context, result)
    if result is None or not is_reused:
        with process.open_workspace() as workspace:
            reference = inputs.write_inputs(service, view, declaration, workspace.root)
            check_claim = partial(context.run_transaction, jobs.store_progress, claim, 0)
            try:
                seconds = workspace.run_command(command, declaration, service.settings, check_claim)
                has_scale = row.tumor_volume_ml is not None
                output = outputs.read_output(
                    workspace.root / "output", reference, declaration.label_names, has_scale=has_scale
                )
            except ToolFailure as failure:
                return TaskOutcome(reason_code=failure.code, reason=str(failure), log=workspace.log)
        labels = None if output.labels is None else replace(reference, voxels=output.labels)
        new_result = NewResult(
            study_id=row.id,
            analysis_id=row.analysis_id,
            tool=request.tool,
            digest=digest,
            fingerprint=fingerprint,
            directory=None if labels is None else _write_mask(context, encode_volume(labels)),
            labels=declaration.label_names,
            measurements=output.measurements,
            notes=output.notes,
            seconds=round(seconds, 3),
        )
        result = _record_result(context, claim, new_result)
        for pair in context.run_transaction(tool_overlaps.list_pending_pairs, request.tool, row.id):
            with suppress(Unreadable):  # `compare` reports it
                comparison.store_overlap(service, pair, labels if pair.result_id == result.id else None)
    if not request.use_mask:
        return TaskOutcome(result.id, is_reused)
    context.run_transaction(jobs.store_progress, claim, 1)  # a cancelled run changes no mask
    return TaskOutcome(result.id, is_reused, masks.use_mask(service, result))


def _load_study(connection: Connection, request: ToolRequest) -> tuple[StudyView, StoredResult | None]:
    """Return the analysis that provides the tool's input, and the tool's current result.

    That is the current analysis, unless it has this result's own mask: a tool does not refine its own output.
    """
    result = tool_results.list_current_results(connection, request.study_id).get(request.tool)
    try:
        view = views.get_study_view(connection, request.study_id)
    except NotFound as error:
        raise ToolFailure(ToolReasonCode.NO_RESULT, "the study is no longer in the record") from error
    if result is not None and result.mask_analysis_id == view.row.analysis_id:
        view = views.get_study_view(connection, request.study_id, result.analysis_id)
    return view, result


def _has_intact_mask(context: WorkerContext, result: StoredResult) -> bool:
    """Return False if the result's mask is lost or damaged, so that a new run repairs it."""
    if result.mask_name is None:
        return True
    with (
        translate_store_errors(),
        suppress(FileNotFoundError),
        context.service.store.open(result.mask_name) as file,
    ):
        return bool(verify_content(result.mask_name, file))
    return False


def _write_mask(context: WorkerContext, content: bytes) -> str:
    """Store a mask, and return its directory. `tool_results.add_result` cancels its deletion."""
    directory = generate_directory_name("studies")
    context.run_transaction(pending_deletions.schedule_deletions, [directory], _MAX_WRITE_SECONDS)
    with translate_store_errors():
        context.service.store.write(f"{directory}/{TOOL_MASK_FILE}", content)
    return directory


def _record_result(context: WorkerContext, claim: Claim, result: NewResult) -> StoredResult:
    def add_claimed_result(connection: Connection) -> StoredResult:
        tool_results.lock_study(connection, result.study_id)
        jobs.store_progress(connection, claim, 1)
        return tool_results.add_result(connection, result)

    try:
        return context.run_transaction(add_claimed_result)
    except jobs.ClaimLost:  # the study may have been deleted, so its mask must not wait for the timeout
        context.run_transaction(pending_deletions.expedite_deletion, result.directory)
        raise
