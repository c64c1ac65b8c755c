"""Assigning an analysis to each study that a batch has found: a finished one, an open one, or a new one."""

from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import cast

from sqlalchemy import Connection, bindparam, update

from brainsieve.db import tables
from brainsieve.db.queue import enqueue
from brainsieve.db.queue.shards import ArtifactCheckShard
from brainsieve.db.record import analyses, file_index, locations, patients, references, search_terms, studies
from brainsieve.db.record.analyses import AnalysisRequest, Outcome
from brainsieve.db.record.analysis_rules import Action, Choice, choose_analysis, is_by_batch_model
from brainsieve.db.record.counters import Counters
from brainsieve.db.record.locations import StudySighting
from brainsieve.db.rows import AnalysisSummary, Batch, StudyRecord
from brainsieve.errors import ReasonCode
from brainsieve.ingest import Part, find_common_source, fingerprint, identity
from brainsieve.ingest.records import group_by
from brainsieve.schema.records import Status

_MAX_RESULTS_PER_SHARD = 500  # for which one shard checks that the artifacts exist


@dataclass
class _Plan:
    """The action for each study. `reused` analyses have finished, and `shared` ones are open.

    `ignore_missing_ids` and the keys of `failure_reasons` are study ids.
    """

    reused: list[AnalysisSummary] = field(default_factory=list)
    shared: list[AnalysisSummary] = field(default_factory=list)
    restarted: list[AnalysisSummary] = field(default_factory=list)
    new: list[AnalysisRequest] = field(default_factory=list)
    ignore_missing_ids: set[int] = field(default_factory=set)
    failure_reasons: dict[int, str] = field(default_factory=dict)

    def add_choice(self, request: AnalysisRequest, choice: Choice) -> None:
        if choice.analysis is not None:
            by_action = {Action.REUSE: self.reused, Action.SHARE: self.shared, Action.RESTART: self.restarted}
            by_action[choice.action].append(choice.analysis)
            return
        self.new.append(request)
        if choice.action is Action.ADD_IGNORING_MISSING_FILES:
            self.ignore_missing_ids.add(request.study_id)


def assign_analyses(
    connection: Connection,
    batch: Batch,
    sources: Mapping[str, set[str]],
    changed_keys: Container[str],
    vanished_sources: Set[str],
    prefix: str,
    counters: Counters,
) -> dict[str, int]:
    """Add the studies at `sources` (by study key) to `batch`, and return their ids by key.

    The studies with `changed_keys` have files that were not indexed before. The batch no longer lists a study
    at `vanished_sources`. `prefix` is non-empty for an upload, and is removed from its sources for display.
    """
    study_rows = studies.lock_studies(connection, tables.studies.c.key.in_(sources))
    study_ids = [study.id for study in study_rows]
    locked_analyses = analyses.lock_analyses(connection, tables.analyses.c.study_id.in_(study_ids))
    history = group_by(locked_analyses, lambda analysis: analysis.study_id)
    assigned_by_study = locations.get_batch_locations(connection, batch.id, study_ids)
    indexed_parts = file_index.load_parts_by_key(connection, sources)
    plan, sightings, requests, metadata_updates, patient_names = _Plan(), {}, {}, [], {}
    for study in study_rows:
        assigned = assigned_by_study.get(study.id)
        batch_sources = sources[study.key] | (
            set(assigned.location_sources if assigned else ()) - vanished_sources
        )
        batch_parts = [part for part in indexed_parts[study.key] if part.source in batch_sources]
        batch_parts.sort(key=lambda part: part.source)
        input_parts = identity.select_parts_to_read(indexed_parts[study.key], batch_sources)
        facts = identity.collect_study_facts(batch_parts)
        displayed_sources = sorted({part.source.removeprefix(prefix) for part in batch_parts})
        sightings[study.id] = StudySighting(displayed_sources, facts.patient_id, facts.description)
        if not prefix or not study.source:  # an upload does not rename an existing study
            source = format_study_source(displayed_sources, facts.study_uid)
            metadata_updates.append((study, source, input_parts if facts.study_uid else batch_parts))
        if patient_name := _get_patient_name(study, batch_parts):
            patient_names[study.id] = patient_name
        current = next((analysis for analysis in history[study.id] if analysis.is_current), None)
        is_copy = bool(prefix) and _is_copy(current, batch_parts, indexed_parts[study.key])
        input_sources = sorted({part.source for part in input_parts})
        request = AnalysisRequest(study.id, fingerprint(input_parts), input_sources, is_copy)
        requests[study.id] = request
        if is_copy and (damage := _find_damage(batch_parts)):
            file_index.delete_parts(connection, study.key, batch_parts[0].source)
            plan.new.append(request)
            plan.failure_reasons[study.id] = damage
        else:
            candidates = [analysis for analysis in history[study.id] if is_by_batch_model(analysis, batch)]
            choice = choose_analysis(
                candidates,
                request.fingerprint,
                input_sources,
                current=current,
                assigned_id=assigned.id if assigned else None,
            )
            plan.add_choice(request, choice)
            if choice.action is Action.RESTART and (restarted := choice.analysis) and restarted.repeats_id:
                known_sources = {*(restarted.sources or ()), *((current and current.sources) or ())}
                if study.key in changed_keys or not known_sources.issuperset(input_sources):
                    connection.execute(
                        update(tables.analyses).filter_by(id=restarted.id).values(repeats_id=None)
                    )
    patients.register_aliases(connection, patient_names)
    studies.update_metadata(connection, metadata_updates)
    search_terms.refresh_search_terms(connection, study_ids, indexed_parts)
    assigned_ids = {analysis.id for analysis in assigned_by_study.values()}
    _apply_plan(connection, batch, plan, requests, sightings, assigned_ids, counters)
    references.refresh_for_studies(connection, study_ids, counters)
    newly_reused = [analysis for analysis in plan.reused if analysis.study_id not in assigned_by_study]
    result_ids = [analysis.id for analysis in newly_reused if analysis.status == Status.DONE]
    _queue_artifact_checks(connection, batch, result_ids)
    reused_study_ids = [analysis.study_id for analysis in plan.reused]
    enqueue.add_follow_ups(connection, patients.find_outdated_patients(connection, reused_study_ids))
    return {study.key: study.id for study in study_rows}


def format_study_source(sources: Sequence[str], study_uid: str | None) -> str:
    """Return a study's displayed source. DICOM `sources` are parts of a study; others are copies of it."""
    return find_common_source(sources) if study_uid else sources[0]


def _get_patient_name(study: StudyRecord, parts: Sequence[Part]) -> patients.QualifiedPatientId | None:
    """Return the patient's name in `parts` of a non-DICOM study. Its namespace changes if the files move."""
    if parts and study.patient and not study.study_uid and parts[-1].patient_id == study.patient_id:
        return identity.get_patient_namespace(parts[-1:]), cast(str, study.patient_id)
    return None


def _apply_plan(
    connection: Connection,
    batch: Batch,
    plan: _Plan,
    requests: Mapping[int, AnalysisRequest],
    sightings: Mapping[int, StudySighting],
    assigned_ids: set[int],
    counters: Counters,
) -> None:
    """Write `plan` to the database, and queue its jobs.

    The analyses with `assigned_ids` already belong to the batch, so they are not promoted again in each round
    of a watch.
    """
    existing = [*plan.reused, *plan.shared, *plan.restarted]
    changes = [
        {"analysis": analysis.id, "fingerprint": request.fingerprint, "sources": request.sources}
        for analysis in existing
        if (request := requests[analysis.study_id])
        and (analysis.fingerprint, analysis.sources) != (request.fingerprint, request.sources)
    ]
    if changes:
        connection.execute(
            update(tables.analyses).where(tables.analyses.c.id == bindparam("analysis")), changes
        )
    unassigned = [analysis for analysis in existing if analysis.id not in assigned_ids]
    if requested_ids := [analysis.id for analysis in unassigned if not analysis.is_current]:
        requested = analyses.lock_analyses(connection, tables.analyses.c.id.in_(requested_ids))
        study_ids = [analysis.study_id for analysis in requested]
        current_by_study = analyses.get_current_analyses(connection, study_ids)
        pairs = [(analysis, current_by_study.get(analysis.study_id)) for analysis in requested]
        analyses.promote_analyses(connection, pairs, counters, is_requested=True)
        patients.mark_follow_up_outdated(connection, study_ids)
    added = analyses.add_analyses(connection, batch, plan.new, counters)
    assignments = [(analysis, sightings[analysis.study_id]) for analysis in (*existing, *added)]
    locations.upsert_locations(connection, batch.id, assignments, counters)

    enqueue.transfer_jobs(connection, batch, [analysis.id for analysis in plan.shared])
    enqueue.restart_analyses(connection, batch, [analysis.id for analysis in plan.restarted])
    queued = [analysis for analysis in added if analysis.study_id not in plan.failure_reasons]
    ignore_missing_ids = {analysis.id for analysis in queued if analysis.study_id in plan.ignore_missing_ids}
    enqueue.add_analyses(connection, batch, [analysis.id for analysis in queued], ignore_missing_ids)
    for analysis in added:
        if analysis.study_id in plan.failure_reasons:
            outcome = Outcome(
                Status.FAILED, plan.failure_reasons[analysis.study_id], reason_code=ReasonCode.DAMAGED
            )
            analyses.finish_analysis(connection, analysis.id, outcome, 1, None, counters)


def _queue_artifact_checks(connection: Connection, batch: Batch, analysis_ids: Sequence[int]) -> None:
    """Queue shards that check the artifacts of reused results, so that no store I/O runs under a lock."""
    starts = range(0, len(analysis_ids), _MAX_RESULTS_PER_SHARD)
    shards = (ArtifactCheckShard(analysis_ids[start : start + _MAX_RESULTS_PER_SHARD]) for start in starts)
    enqueue.add_shards(connection, batch.id, shards, enqueue.get_batch_priority(batch))


def _is_copy(
    current: AnalysisSummary | None, upload_parts: Sequence[Part], indexed_parts: Sequence[Part]
) -> bool:
    """Whether an upload contains only series of a DICOM study that already has a result."""
    if current is None or current.status != Status.DONE or not upload_parts[0].study_uid:
        return False
    other_series_uids = identity.collect_series_uids(
        part for part in indexed_parts if part not in upload_parts
    )
    analysed_series_uids = {series["uid"] for series in current.series or ()}
    return identity.collect_series_uids(upload_parts) <= other_series_uids | analysed_series_uids


def _find_damage(parts: Sequence[Part]) -> str | None:
    from brainsieve.ingest.dicom.study import describe_damage

    return describe_damage(parts)
