"""Runs analyses that reuse stored scores. They read no image, so one task finishes many of them."""

import time
from dataclasses import replace

from brainsieve.db.queue import rescoring
from brainsieve.db.queue.jobs import Claim
from brainsieve.db.record import scores
from brainsieve.db.record.analyses import Outcome
from brainsieve.db.record.scores import ReusedScores
from brainsieve.models import Model
from brainsieve.pipeline.stages import build_provenance
from brainsieve.schema.findings import PREVIEW_FILES
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.errors import translate_store_errors
from brainsieve.workers.analysis import LostCandidateError, classify_scores
from brainsieve.workers.context import WorkerContext

_MAX_EXTRA_JOBS = 100
_MAX_LEASE_FRACTION = 1 / 3  # nothing renews the leases of the extra jobs


def run_rescoring_jobs(context: WorkerContext, claim: Claim, model: Model) -> bool:
    """Finish the analysis of `claim` from its stored scores, with the next such analyses of its batch.

    Returns False if it must read the images. After a failed attempt it runs alone, so that one study that
    crashes its worker fails no other.
    """
    if not context.run_transaction(rescoring.has_stored_scores, claim):
        return False
    service = context.service
    deadline = time.monotonic() + _MAX_LEASE_FRACTION * service.settings.lease_seconds
    extra_claims = context.run_transaction(
        rescoring.claim_next_jobs, claim, 0 if claim.failures else _MAX_EXTRA_JOBS
    )
    outcomes: dict[int, Outcome | None] = {}
    claims = {claimed.analysis_id or 0: claimed for claimed in (claim, *extra_claims)}
    try:
        reused_by_analysis = context.run_transaction(scores.load_reused_scores, claims)

        def rescore(analysis_id: int) -> None:
            if analysis_id == claim.analysis_id or time.monotonic() < deadline:
                outcomes[analysis_id] = _classify(service.store, reused_by_analysis.get(analysis_id), model)

        service.store.map_requests(rescore, list(claims))
    except Exception:
        context.run_transaction(rescoring.release_jobs, extra_claims)
        raise
    finished = [(claims[id_], outcome) for id_, outcome in outcomes.items() if outcome is not None]
    context.run_transaction(rescoring.finish_jobs, finished)
    if unusable_ids := [id_ for id_, outcome in outcomes.items() if outcome is None]:
        context.run_transaction(scores.require_images, unusable_ids)
    if unfinished := [extra for extra in extra_claims if outcomes.get(extra.analysis_id or 0) is None]:
        context.run_transaction(rescoring.release_jobs, unfinished)
    return claim.analysis_id not in unusable_ids


def _classify(store: ArtifactStore, reused: ReusedScores | None, model: Model) -> Outcome | None:
    """Returns None if the files or the segmenter have changed since `reused`, or its artifacts are lost."""
    if reused is None or (reused.fingerprint, reused.segmenter_version) != (
        reused.stored.fingerprint,
        build_provenance(model).segmenter_version,
    ):
        return None
    try:
        outcome = classify_scores(store, reused.stored, model, {})
    except LostCandidateError:
        return None
    if (result := outcome.result) and result.directory == reused.stored.directory:
        with translate_store_errors():
            sizes = store.list_file_sizes(result.directory)
        names = filter(None, (*PREVIEW_FILES, result.stored.mask, result.stored.parts_mask))
        if not all(sizes.get(f"{result.directory}/{name}") for name in names):
            return None
    return replace(outcome, scores_id=reused.scores_id)
