"""The handler of adaptation jobs."""

from brainsieve.db.queue import adaptations, jobs
from brainsieve.service.shared_models import publish_model
from brainsieve.service.site_fitting import fit_site_model
from brainsieve.workers.context import Attempt, WorkerContext


def handle_adaptation(context: WorkerContext, attempt: Attempt) -> None:
    def report_progress(fraction: float) -> None:
        context.run_transaction(jobs.store_progress, attempt.claim, fraction)

    report, model = fit_site_model(context.service, report_progress)
    if model is not None:
        publish_model(context.service.store, model)
    context.run_transaction(
        adaptations.complete_adaptation, attempt.claim, report, None if model is None else model.checksum
    )
