"""The definition of a result's final label. All other code reads `tables.FINAL_LABEL`.

Only a label that is not the model's own is stored, as `override_label`, so most rows are never written.
`counters.update_counters` stores them in the transaction that changes a result or a verdict.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import batched

from sqlalchemy import Connection, bindparam, case, func, or_, select, update

from brainsieve.db.engine import MAX_IDS_PER_STATEMENT
from brainsieve.db.queries import views
from brainsieve.db.queue import outbox
from brainsieve.db.record import patients, review_requests
from brainsieve.db.rows import Record
from brainsieve.db.tables import FINAL_LABEL, IS_TOOL_MASK, analyses, reference_labels, reviews
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import LabelSource

_model_analyses = analyses.alias("model_analyses")
_ORIGINAL_LABEL = (
    select(func.nullif(_model_analyses.c.label, analyses.c.label))
    .where(_model_analyses.c.id == analyses.c.model_analysis_id)
    .correlate(analyses)
    .scalar_subquery()
)
# Condition, label and source. The first row whose condition holds overrides the model's label.
_OVERRIDES = (
    (reviews.c.decision.is_not(None) & ~views.NEEDS_REVIEW, reviews.c.label, LabelSource.REVIEWER),
    # A correction that emptied the mask, or added one to a cleared study.
    (_ORIGINAL_LABEL.is_not(None) & ~IS_TOOL_MASK, analyses.c.label, LabelSource.REVIEWER),
    (reference_labels.c.label.is_not(None), reference_labels.c.label, LabelSource.REFERENCE),
    # A tool's mask on a cleared study.
    (_ORIGINAL_LABEL.is_not(None), analyses.c.label, LabelSource.MODEL),
)
_DERIVED_COLUMNS = {
    "override_label": case(*((condition, label) for condition, label, _ in _OVERRIDES)),
    "override_source": case(*((condition, source.value) for condition, _, source in _OVERRIDES)),
    "original_label": _ORIGINAL_LABEL,
}
_RESULTS = analyses.outerjoin(reviews, views.IS_SHOWN_REVIEW).outerjoin(
    reference_labels, reference_labels.c.study_id == analyses.c.study_id
)
_DERIVED_LABEL = func.coalesce(_DERIVED_COLUMNS["override_label"], analyses.c.label)
_SELECT_LABEL = select(_DERIVED_LABEL).select_from(_RESULTS).where(analyses.c.id == bindparam("analysis"))
_SELECT_STALE = (
    select(
        *analyses.c["id", "study_id", "is_current"], FINAL_LABEL, _DERIVED_LABEL, *_DERIVED_COLUMNS.values()
    )
    .select_from(_RESULTS)
    .where(analyses.c.study_id.in_(bindparam("studies", expanding=True)), analyses.c.label.is_not(None))
    .where(or_(*(analyses.c[name].is_distinct_from(value) for name, value in _DERIVED_COLUMNS.items())))
)
_UPDATE_ANALYSIS = update(analyses).where(analyses.c.id == bindparam("analysis"))


@dataclass(frozen=True)
class LabelChange(Record):
    """The final label of an analysis before and after an update. It may have changed only its source."""

    analysis_id: int
    study_id: int
    is_current: bool
    old_label: str
    new_label: str

    @property
    def is_flag_change(self) -> bool:
        """Whether the study has become flagged or cleared."""
        return self.is_current and (self.old_label == NO_TUMOR) != (self.new_label == NO_TUMOR)


def derive_final_label(connection: Connection, analysis_id: int) -> str | None:
    """Return the final label of a result that this transaction has added, before that label is stored."""
    return connection.scalar(_SELECT_LABEL, {"analysis": analysis_id})


def store_final_labels(connection: Connection, study_ids: Collection[int]) -> list[LabelChange]:
    """Update the results of the locked studies, and what follows from them. The caller updates totals."""
    changes = []
    for chunk in batched(study_ids, MAX_IDS_PER_STATEMENT, strict=False):
        updates = []
        for row in connection.execute(_SELECT_STALE, {"studies": chunk}).all():
            changes.append(change := LabelChange.from_row(row[: -len(_DERIVED_COLUMNS)]))
            columns = dict(zip(_DERIVED_COLUMNS, row[-len(_DERIVED_COLUMNS) :], strict=True))
            updates.append({"analysis": change.analysis_id, **columns})
            if change.is_flag_change and change.new_label != NO_TUMOR:
                outbox.queue_webhook_event(connection, "study.flagged", change.study_id)
        if updates:
            connection.execute(_UPDATE_ANALYSIS, updates)
    for changed in batched(changes, MAX_IDS_PER_STATEMENT, strict=False):
        review_requests.refresh_for_studies(connection, {change.study_id for change in changed})
        patients.mark_follow_up_outdated(
            connection, [change.study_id for change in changed if change.is_flag_change]
        )
    return changes
