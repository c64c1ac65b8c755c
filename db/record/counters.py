"""Running totals, so that progress costs the same at a million studies as at ten.

A batch counts the analyses assigned to it, and `ALL_BATCHES` those that are current. A total is split
over a few stripes, and a transaction adds to one stripe chosen by its process, so workers seldom wait for
each other. It does so last and in key order, so that they never deadlock.

    kind                        detail
    open
    done                        the final label
    skipped, failed, cancelled  the cause
    reused
    ignored                     the reason
    release                     the release of a current result of 0.2.0 or earlier
    site_model, shipped_model   the segmenter and classifier versions of a later one
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from itertools import batched

from sqlalchemy import Connection, bindparam, delete, func, select, text

from brainsieve.db.engine import MAX_IDS_PER_STATEMENT
from brainsieve.db.record import final_labels
from brainsieve.db.rows import AnalysisSummary
from brainsieve.db.tables import counters, locations
from brainsieve.models.versions import is_outdated
from brainsieve.schema.records import OPEN_STATUSES, Status


class CounterKind(StrEnum):
    """The kinds of counter besides the final statuses."""

    OPEN = "open"
    REUSED = "reused"
    IGNORED = "ignored"
    RELEASE = "release"
    SITE_MODEL = "site_model"
    SHIPPED_MODEL = "shipped_model"


ALL_BATCHES = 0
OPEN_BUCKET = (CounterKind.OPEN, "")
REUSED_BUCKET = (CounterKind.REUSED, "")
_STRIPE_COUNT = 16

Bucket = tuple[str, str]  # kind and detail
Totals = Mapping[str, Counter[str]]  # by kind, and then by detail

_UPSERT_COUNTER = text(
    "INSERT INTO counters (batch_id, kind, detail, stripe, amount)"
    " VALUES (:batch_id, :kind, :detail, :stripe, :amount)"
    " ON CONFLICT (batch_id, kind, detail, stripe) DO UPDATE SET amount = counters.amount + excluded.amount"
).bindparams(bindparam("detail", type_=counters.c.detail.type))

_SELECT_BATCHES_OF_ANALYSES = select(locations.c.analysis_id, locations.c.batch_id).where(
    locations.c.analysis_id.in_(bindparam("ids", expanding=True))
)


def get_bucket(analysis: AnalysisSummary) -> Bucket:
    """Return the kind and detail under which `analysis` is counted."""
    if analysis.status in OPEN_STATUSES:
        return OPEN_BUCKET
    return analysis.status, analysis.final_label or analysis.cause or ""


def _get_version_bucket(result: AnalysisSummary) -> Bucket:
    if result.segmenter_version is None:
        return CounterKind.RELEASE, result.pipeline_version
    kind = CounterKind.SHIPPED_MODEL if result.is_shipped_model else CounterKind.SITE_MODEL
    return kind, f"{result.segmenter_version} {result.classifier_version}"


def count_outdated(total: Totals) -> int:
    """Return the number of outdated results in the totals of `ALL_BATCHES`."""
    outdated_count = total[CounterKind.RELEASE].total()
    for kind in (CounterKind.SITE_MODEL, CounterKind.SHIPPED_MODEL):
        for detail, result_count in total[kind].items():
            segmenter_version, classifier_version = detail.split()
            if is_outdated(segmenter_version, classifier_version, kind is CounterKind.SHIPPED_MODEL):
                outdated_count += result_count
    return outdated_count


class Counters:
    """The changes that one transaction makes to the totals.

    `changed_study_ids` are the locked studies whose final labels may be stale.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.amounts: Counter[tuple[int, str, str]] = Counter()
        self.changed_study_ids: set[int] = set()

    def add(self, batch_id: int, counter_key: Bucket, amount: int = 1) -> None:
        self.amounts[batch_id, *counter_key] += amount

    def delete_batch_totals(self, batch_id: int) -> None:
        """Delete the totals of a deleted batch."""
        self.amounts = Counter({key: amount for key, amount in self.amounts.items() if key[0] != batch_id})
        self._connection.execute(delete(counters).filter_by(batch_id=batch_id))

    def add_current(self, analysis: AnalysisSummary, amount: int = 1) -> None:
        self.add(ALL_BATCHES, get_bucket(analysis), amount)
        if analysis.status == Status.DONE:
            self.changed_study_ids.add(analysis.study_id)
            if not analysis.outlined_by:
                self.add(ALL_BATCHES, _get_version_bucket(analysis), amount)

    def count_finished(self, finished: Sequence[AnalysisSummary]) -> None:
        """Move `finished` analyses from the open count to their outcomes' counts, in all their batches."""
        by_id = {analysis.id: analysis for analysis in finished}
        for analysis_id, batch_id in self._connection.execute(
            _SELECT_BATCHES_OF_ANALYSES, {"ids": list(by_id)}
        ):
            self.add(batch_id, OPEN_BUCKET, -1)
            self.add(batch_id, get_bucket(by_id[analysis_id]))
        for analysis in finished:
            if analysis.is_current:
                self.add(ALL_BATCHES, OPEN_BUCKET, -1)
                self.add_current(analysis)
            elif analysis.status == Status.DONE:
                self.changed_study_ids.add(analysis.study_id)

    def count_label_changes(self, changes: Sequence[final_labels.LabelChange]) -> None:
        """Move results to the counts of their new final labels, in all their batches."""
        by_id = {change.analysis_id: change for change in changes if change.old_label != change.new_label}
        counted = [(analysis_id, ALL_BATCHES) for analysis_id, change in by_id.items() if change.is_current]
        for ids in batched(by_id, MAX_IDS_PER_STATEMENT, strict=False):
            counted += self._connection.execute(_SELECT_BATCHES_OF_ANALYSES, {"ids": ids})
        for analysis_id, batch_id in counted:
            self.add(batch_id, (Status.DONE, by_id[analysis_id].old_label), -1)
            self.add(batch_id, (Status.DONE, by_id[analysis_id].new_label))


@contextmanager
def update_counters(connection: Connection) -> Iterator[Counters]:
    """Yield a `Counters` that accumulates changes, and write them when the block exits.

    Final labels are stored only then, so that an `AnalysisSummary` read in the block has the counted one.
    """
    yield (changes := Counters(connection))
    changes.count_label_changes(final_labels.store_final_labels(connection, changes.changed_study_ids))
    stripe = os.getpid() % _STRIPE_COUNT
    rows = [
        {"batch_id": batch_id, "kind": kind, "detail": detail, "stripe": stripe, "amount": amount}
        for (batch_id, kind, detail), amount in sorted(changes.amounts.items())
        if amount
    ]
    if rows:
        connection.execute(_UPSERT_COUNTER, rows)


def refresh_final_labels(connection: Connection, study_ids: Iterable[int]) -> None:
    """Update the final labels and totals of locked studies. Do not call it within `update_counters`."""
    with update_counters(connection) as changes:
        changes.changed_study_ids.update(study_ids)


def get_totals(connection: Connection, batch_ids: Iterable[int]) -> Mapping[int, Totals]:
    """Return the totals by batch id. A missing total reads as zero."""
    key = (counters.c.batch_id, counters.c.kind, counters.c.detail)
    query = select(*key, func.sum(counters.c.amount)).where(counters.c.batch_id.in_(batch_ids)).group_by(*key)
    totals_by_batch: dict[int, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for batch_id, kind, detail, amount in connection.execute(query):
        if amount:
            totals_by_batch[batch_id][kind][detail] = int(amount)
    return totals_by_batch


def count_analysed(total: Totals) -> int:
    """Return the number of studies that were analysed in a batch, excluding reused results."""
    return (
        sum(total[status].total() for status in (Status.DONE, Status.SKIPPED, Status.FAILED))
        - total[CounterKind.REUSED].total()
    )
