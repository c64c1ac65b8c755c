"""What a request does with an adaptation: queue it, report on it, and load its model."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from brainsieve.db.admin import audit
from brainsieve.db.queue import adaptations
from brainsieve.db.queue.adaptations import StoredAdaptation
from brainsieve.db.queue.stages import STOPPED_STATES, JobStage
from brainsieve.db.queue.workers import LiveWorker, list_live_workers
from brainsieve.errors import Conflict, Gone
from brainsieve.models import Model
from brainsieve.schema.adaptation import Adaptation, AdaptationReport, AdaptationStatus
from brainsieve.schema.field_types import from_json
from brainsieve.schema.jobs import JobState
from brainsieve.service.context import Service
from brainsieve.service.presenters.batches import describe_missing_worker
from brainsieve.service.shared_models import format_model_path

UNFINISHED_STATUSES = (AdaptationStatus.QUEUED, AdaptationStatus.RUNNING)


def request_adaptation(service: Service, *, actor: str) -> int:
    """Queue an adaptation, and return its id."""
    with service.engine.begin() as connection:
        adaptation_id = adaptations.add_adaptation(connection, actor)
        audit.record_event(connection, actor, "adapted", adaptation=adaptation_id)
    return adaptation_id


def fetch_adaptation(service: Service, adaptation_id: int) -> Adaptation:
    with service.engine.connect() as connection:
        return present_adaptations(connection, [adaptations.get_adaptation(connection, adaptation_id)])[0]


def present_adaptations(connection: Connection, rows: Iterable[StoredAdaptation]) -> list[Adaptation]:
    workers = list_live_workers(connection)
    return [_present_adaptation(row, workers) for row in rows]


def load_adapted_model(service: Service, adaptation_id: int) -> Model:
    """Return the model of an adaptation that is done. Raises `NotFound`, `Conflict` or `Gone`."""
    adaptation = fetch_adaptation(service, adaptation_id)
    if adaptation.model_checksum is None:
        raise Conflict(f"adaptation {adaptation_id} is {adaptation.status}, so it has no model")
    try:
        return Model.from_bytes(service.store.read(format_model_path(adaptation.model_checksum)))
    except FileNotFoundError:
        raise Gone(f"the model of adaptation {adaptation_id} is no longer stored; adapt again") from None


def _present_adaptation(row: StoredAdaptation, workers: Sequence[LiveWorker]) -> Adaptation:
    report = None if row.report is None else from_json(AdaptationReport, row.report)
    reason = waiting_for = None
    if report is not None:
        status = AdaptationStatus.REFUSED if report.refusal else AdaptationStatus.DONE
        reason = report.refusal_text
    elif row.job_state is None or row.job_state in STOPPED_STATES:
        status = AdaptationStatus(row.job_state or JobState.CANCELLED)
        reason = row.last_error if status is AdaptationStatus.FAILED else None
    else:
        status = AdaptationStatus.RUNNING if row.job_state == JobState.RUNNING else AdaptationStatus.QUEUED
        waiting_for = describe_missing_worker(workers, False, [JobStage.ADAPT.queue_stage]) or (
            row.last_error if row.is_stalled else None
        )
    return Adaptation(
        id=row.id,
        status=status,
        progress=1 if report else row.progress or 0,
        reason=reason,
        waiting_for=waiting_for,
        requested_by=row.requested_by,
        created_at=row.created_at.isoformat(),
        model_checksum=row.model_checksum,
        report=report,
    )
