"""One handler for each `JobKind`. `Runner` claims the job and handles the handler's exceptions."""

from contextlib import closing

from sqlalchemy import Connection

from brainsieve.db.queue import jobs, rescoring
from brainsieve.db.queue.jobs import Claim
from brainsieve.db.queue.payloads import (
    AdaptationRequest,
    CohortExportRequest,
    FollowUp,
    StageState,
    ToolRequest,
)
from brainsieve.db.queue.shards import RecomputeShard, Shard
from brainsieve.db.queue.stages import JobStage
from brainsieve.db.record import discovery, file_index
from brainsieve.db.record.analyses import Outcome
from brainsieve.db.record.tombstones import PLACEHOLDER_PREFIX
from brainsieve.schema.jobs import JobKind
from brainsieve.service.background import log_and_continue
from brainsieve.service.deletion import erase_files
from brainsieve.service.follow_up import update_patient_changes
from brainsieve.workers.context import Attempt, WorkerContext
from brainsieve.workers.discovery import ShardSearch


def run_handler(context: WorkerContext, attempt: Attempt) -> bool:
    """Call the handler for the job's payload. Returns True if the job is now dispatched at its next stage."""
    match payload := attempt.claim.parse_payload():
        case StageState():
            return handle_analysis(context, attempt, payload)
        case Outcome():
            context.run_transaction(record_outcome, attempt.claim, payload)
        case FollowUp():
            handle_follow_up(context, attempt.claim, payload)
        case CohortExportRequest():
            from brainsieve.workers.cohort_export import handle_cohort_export  # loads imaging libraries

            handle_cohort_export(context, attempt, payload)
        case AdaptationRequest():
            from brainsieve.workers.adaptation import handle_adaptation  # loads scikit-learn

            handle_adaptation(context, attempt)
        case ToolRequest():
            from brainsieve.workers.tool_job import handle_tool_job  # loads imaging libraries

            handle_tool_job(context, attempt.claim, payload)
        case RecomputeShard():
            context.run_transaction(rescoring.expand_shard, attempt.claim, payload)
        case _:
            handle_discovery(context, attempt.claim, payload)
    return False


def handle_discovery(context: WorkerContext, claim: Claim, shard: Shard) -> None:
    """Search `shard`, and record the studies and further shards that it yields."""
    batch = context.load_batch(claim)
    has_all_sources = len(batch.sources) == batch.source_count and not any(
        source.startswith(PLACEHOLDER_PREFIX) for source in batch.sources
    )
    search = ShardSearch(
        context.service,
        batch.roots,
        batch.sources if has_all_sources and not batch.whole_studies else None,
        split_before_reading=claim.failures > 0,
        is_retry=claim.analysis_id is not None,
        settle_seconds=batch.settle_seconds,
    )
    with closing(search):
        erasure = context.run_transaction(discovery.record_discovery, claim, search.run(shard))
    if erasure is not None:
        with log_and_continue("erase a deleted study's files"):
            erase_files(context.service, erasure)


def handle_analysis(context: WorkerContext, attempt: Attempt, state: StageState) -> bool:
    """Run the claimed stage of the pipeline, and the later ones if `attempt.runs_later_stages`."""
    # Imported lazily, because a scan of unchanged files needs no imaging library.
    from brainsieve.workers.analysis import Analysis
    from brainsieve.workers.rescoring import run_rescoring_jobs

    claim = attempt.claim
    assert claim.artifact_directory is not None and claim.analysis_id is not None
    model = context.load_batch_model(claim)
    if claim.stage is JobStage.SEGMENT and run_rescoring_jobs(context, claim, model):
        return False
    analysis = Analysis(context.service, model, claim.artifact_directory, state)
    stages = (claim.stage, *claim.stage.later_stages) if attempt.runs_later_stages else (claim.stage,)
    if JobStage.SEGMENT in stages:
        analysis.segment(context.run_transaction(file_index.load_study_inputs, claim.analysis_id))
    if JobStage.EXTRACT in stages:
        analysis.extract()
    # The soft time limit raises an exception, which a decoder can catch and report as one damaged slice.
    if attempt.is_overdue:
        raise TimeoutError
    if JobStage.CLASSIFY in stages:
        context.run_transaction(record_outcome, claim, analysis.classify())
        return False
    context.run_transaction(jobs.advance_job, claim, claim.stage.later_stages[0], analysis.save_state())
    return True


def handle_follow_up(context: WorkerContext, claim: Claim, follow_up: FollowUp) -> None:
    def report_progress(fraction: float) -> None:
        context.run_transaction(jobs.store_progress, claim, fraction)

    update_patient_changes(context.service, follow_up.patient_id, report_progress)
    context.run_transaction(jobs.delete_claimed_job, claim)


def record_outcome(connection: Connection, claim: Claim, outcome: Outcome) -> None:
    """Finish the job, or hold an unflagged `outcome` while discovery may find more files of the study."""
    if (
        not outcome.is_flagged
        and claim.stage.kind is JobKind.ANALYSIS
        and jobs.can_gain_files(connection, claim)
    ):
        jobs.hold_outcome(connection, claim, outcome)
    else:
        jobs.finish_job(connection, claim, outcome)
