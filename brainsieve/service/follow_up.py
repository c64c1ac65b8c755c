"""Updates the changes between a patient's studies, independently of the order in which they arrived."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from brainsieve.db.record import changes
from brainsieve.db.rows import TimelineEntry
from brainsieve.follow_up.timeline import ReferenceVisits, compute_change, match_visits
from brainsieve.follow_up.visits import Visit, pair_with_earlier_visits
from brainsieve.ingest.records import compute_digest
from brainsieve.schema.change_reasons import ChangeReason
from brainsieve.schema.findings import NO_TUMOR, SNAPSHOT_FILE, Change
from brainsieve.schema.sizes import Sizes
from brainsieve.schema.tools import is_reviewer
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.context import Service
from brainsieve.service.errors import translate_store_errors

if TYPE_CHECKING:
    from brainsieve.pipeline.snapshots import Snapshot

_CHECKPOINT_INTERVAL_SECONDS = 10  # so that a job which times out retains its progress


def update_patient_changes(
    service: Service, patient_id: int, report_progress: Callable[[float], None]
) -> None:
    """Compute the changes that are missing or stale. Safe to run in several processes concurrently.

    `report_progress` gets the fraction of the comparisons that is done, and raises if the job was cancelled.
    """
    while True:
        with service.engine.connect() as connection:
            rows = changes.get_timeline(connection, patient_id)
            stored = changes.get_stored_changes(connection, patient_id)
        changes_by_digest = dict(stored.values())
        rows_by_visit = {_build_visit(row): row for row in rows}
        comparisons = [
            (visit, ReferenceVisits.of(visit, earlier))
            for visit, earlier in pair_with_earlier_visits(list(rows_by_visit))
        ]
        match = partial(match_visits, partial(_load_visit_snapshot, service.store, rows_by_visit))
        unchanged_ids = set()
        new_changes: dict[int, tuple[str, Change]] = {}
        is_complete, deadline = True, time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
        for visit, references in comparisons:
            analysis_id = rows_by_visit[visit].analysis_id
            input_digest = _digest_inputs([*references, visit], rows_by_visit)
            if analysis_id in stored and stored[analysis_id][0] == input_digest:
                unchanged_ids.add(analysis_id)
            elif input_digest in changes_by_digest:  # the analysis was recomputed from the same scores
                new_changes[analysis_id] = input_digest, changes_by_digest[input_digest]
            elif is_complete := not new_changes or time.monotonic() < deadline:
                report_progress((len(unchanged_ids) + len(new_changes)) / len(comparisons))
                new_changes[analysis_id] = input_digest, compute_change(visit, references, match)
        with service.engine.begin() as connection:
            if (
                changes.store_changes(
                    connection, patient_id, rows, unchanged_ids, new_changes, is_all=is_complete
                )
                and is_complete
            ):
                return


def _build_visit(row: TimelineEntry) -> Visit:
    is_flagged = row.label != NO_TUMOR
    segmenter = row.segmenter_version or (row.model_checksum, row.pipeline_version)  # 0.2.0 stored none
    has_tumor = row.final_label != NO_TUMOR
    fields = (
        row.id,
        row.study_date,
        row.visit,
        None if is_reviewer(row.outlined_by) else row.outlined_by or segmenter,
        has_tumor,
    )
    if row.placement is None:
        return Visit(*fields, None, ChangeReason.OUTDATED_ANALYSIS)
    if has_tumor and not is_flagged:
        return Visit(*fields, None, ChangeReason.NO_MASK)
    return Visit.from_sizes(*fields, row.placement["sizes"] and Sizes.from_json(row.placement["sizes"]))


def _digest_inputs(visits: Sequence[Visit | None], rows: dict[Visit, TimelineEntry]) -> str:
    """Results in one artifact directory have the same sizes and snapshot, if both are flagged."""
    return compute_digest(
        *(
            str(
                visit
                and (visit.id, rows[visit].folder, rows[visit].label == NO_TUMOR, visit.date, visit.has_tumor)
            )
            for visit in visits
        )
    )


def _load_visit_snapshot(
    store: ArtifactStore, rows: dict[Visit, TimelineEntry], visit: Visit
) -> Snapshot | None:
    return load_snapshot(store, rows[visit].folder)


@lru_cache(maxsize=3)
def load_snapshot(store: ArtifactStore, directory: str) -> Snapshot | None:
    from brainsieve.pipeline.snapshots import Snapshot

    with translate_store_errors(), suppress(FileNotFoundError):
        return Snapshot.from_bytes(store.read(f"{directory}/{SNAPSHOT_FILE}"))
    return None
