"""The model's precision according to a site's verdicts, and its miss rate in a random sample."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from brainsieve.db.admin import audit
from brainsieve.db.engine import upsert
from brainsieve.db.queries.filters import select_analyses
from brainsieve.db.queries.labelled_studies import SAMPLED_ACTION
from brainsieve.db.tables import analyses, reviews, samples
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.selection import Selection


@dataclass(frozen=True)
class Precision:
    """Counts of reviewed studies, and of those with a tumour, among flagged, cleared and sampled ones.

    `miss_rate` is the proportion with a tumour among the reviewed random sample of cleared studies. Intervals
    are 95% Wilson intervals, as [lower, upper]. A proportion and its interval are None if no study is
    reviewed.
    """

    flagged_reviewed: int
    true_positives: int
    precision: float | None
    interval: list[float] | None
    cleared_reviewed: int
    missed: int
    sample_reviewed: int
    sample_missed: int
    miss_rate: float | None
    miss_interval: list[float] | None


def draw_sample(connection: Connection, count: int, batch: int | None, actor: str) -> int:
    """Sample up to `count` more cleared studies at random for review. Returns how many were added."""
    cleared = select_analyses(connection, Selection(model_flagged=False, sampled=False, batch=batch))
    ids = connection.scalars(
        cleared.with_only_columns(analyses.c.study_id).order_by(func.random()).limit(count)
    ).all()
    if ids:
        connection.execute(
            upsert(connection, samples).on_conflict_do_nothing(), [{"study_id": id_} for id_ in ids]
        )
    audit.record_event(connection, actor, SAMPLED_ACTION, batch_id=batch, count=len(ids))
    return len(ids)


def compute_precision(connection: Connection, model_checksum: str | None = None) -> Precision:
    """Compare each study's last verdict with the model's label, optionally only for `model_checksum`.

    A wrong tumour type does not count as a miss.
    """
    # Subqueries, so that the cost follows the number of reviews and not that of studies.
    reviewed = analyses.alias("reviewed")
    model_analysis_id = select(func.coalesce(reviewed.c.model_analysis_id, reviewed.c.id)).where(
        reviewed.c.id == reviews.c.analysis_id
    )
    model_label_query = select(analyses.c.label).where(
        analyses.c.id == model_analysis_id.correlate(reviews).scalar_subquery()
    )
    last_review_ids = select(func.max(reviews.c.id)).group_by(reviews.c.study_id).correlate(None)
    if model_checksum is not None:
        last_review_ids = last_review_ids.where(
            model_label_query.with_only_columns(analyses.c.model_checksum).scalar_subquery() == model_checksum
        )
    is_drawn = reviews.c.study_id.in_(select(samples.c.study_id)).label("is_drawn")
    verdicts = select(model_label_query.scalar_subquery().label("model_label"), reviews.c.label, is_drawn)
    latest = verdicts.where(reviews.c.id.in_(last_review_ids), reviews.c.decision.is_not(None)).subquery()
    # Keyed by whether the reviewer found a tumour.
    flagged, cleared, sampled = Counter[bool](), Counter[bool](), Counter[bool]()
    counted = select(latest.c.model_label, latest.c.label, latest.c.is_drawn, func.count())
    for model_label, reviewer_label, is_sampled, study_count in connection.execute(
        counted.group_by(*latest.c)
    ):
        (cleared if model_label == NO_TUMOR else flagged)[reviewer_label != NO_TUMOR] += study_count
        sampled[reviewer_label != NO_TUMOR] += study_count if is_sampled and model_label == NO_TUMOR else 0
    return Precision(
        *_estimate_proportion(flagged), cleared.total(), cleared[True], *_estimate_proportion(sampled)
    )


def _estimate_proportion(counts: Counter[bool]) -> tuple[int, int, float | None, list[float] | None]:
    """Return the trial count, the success count, their proportion and its Wilson interval."""
    trials, successes = counts.total(), counts[True]
    if not trials:
        return 0, 0, None, None
    from brainsieve.models.metrics import compute_wilson_interval  # it loads NumPy

    return trials, successes, successes / trials, compute_wilson_interval(successes, trials)
