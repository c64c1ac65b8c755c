"""Adding analyses, recording their outcomes, and updating each study's current analysis.

To avoid deadlocks, lock a study before its analyses, and those before their jobs.
"""

import base64
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    delete,
    exists,
    insert,
    null,
    select,
    update,
)

from brainsieve.db.columns import now
from brainsieve.db.engine import fetch_locked
from brainsieve.db.queue import enqueue, outbox, saved_outcomes
from brainsieve.db.record import final_labels, patients, review_requests, scores
from brainsieve.db.record.analysis_rules import is_flagged, should_replace
from brainsieve.db.record.counters import Counters
from brainsieve.db.record.scores import ScoreReuse
from brainsieve.db.rows import AnalysisArtifacts, AnalysisSummary, Batch, JsonObject
from brainsieve.db.tables import IS_CURRENT, SEQUENCE_BITS, analyses, jobs, lesions, locations, studies
from brainsieve.errors import ReasonCode
from brainsieve.ingest.records import group_by
from brainsieve.models.versions import Versions, extract_digests, list_shipped_versions, prepend_revisions
from brainsieve.schema.findings import NO_TUMOR, Finding, Lesion, ScanFacts, compute_uncertainty
from brainsieve.schema.quality import StudyQuality
from brainsieve.schema.records import OPEN_STATUSES, Status, StoredFields
from brainsieve.schema.scores import Embedding
from brainsieve.version import __version__

CANCELLED_REASON = "cancelled on request"
UNSEARCHED_REASON = "cancelled before it was searched for studies"
REPLACES_CORRECTION_NOTE = (
    "this result replaces the mask that a reviewer corrected in analysis {analysis_id},"
    " since the study's images have changed or that mask is lost"
)
_MAX_CAUSE_LENGTH = 100

SUMMARY_COLUMNS = AnalysisSummary.get_columns(analyses)

# Statements that run for every study are built once: building one costs more than running it.
_SELECT_ANALYSES = (
    select(*SUMMARY_COLUMNS)
    .select_from(studies.join(analyses))
    .where(analyses.c.id.in_(bindparam("ids", expanding=True)))
    .order_by(analyses.c.study_id, analyses.c.id)
)
_UPDATE_ANALYSIS = update(analyses).where(analyses.c.id == bindparam("analysis"))
_INSERT_LESIONS = insert(lesions)
_UPDATE_STUDIES_FROM_CURRENT = (
    update(studies)
    .where(studies.c.id == analyses.c.study_id, analyses.c.id.in_(bindparam("ids", expanding=True)))
    .values(
        version=studies.c.version + 1,
        flagged_series=case(
            (analyses.c.label.is_(None), studies.c.flagged_series),
            (analyses.c.label == NO_TUMOR, null()),
            else_=analyses.c.series,
        ),
    )
    .returning(studies.c.patient)
)


@dataclass(frozen=True)
class AnalysisRequest:
    """An analysis to add, of the files with `fingerprint` in the parts at `sources`."""

    study_id: int
    fingerprint: str | None = None
    sources: list[str] | None = None
    is_copy: bool = False
    repeats_id: int | None = None
    reuse: ScoreReuse = ScoreReuse.COMPLETE


@dataclass(frozen=True)
class Result:
    """A finding, the names of its artifacts, and the `fingerprint` of the files that were read.

    `incomplete` is true if some of those files were missing. `facts` holds the study attributes that are
    known only from reading its images. `directory` holds the artifacts, unless that is the job's directory.
    `lesion_embeddings` are those of the finding's lesions.
    """

    finding: Finding
    stored: StoredFields
    fingerprint: str
    incomplete: bool
    placement: JsonObject
    facts: ScanFacts | None = None
    directory: str | None = None
    lesion_embeddings: Sequence[Embedding | None] = ()


@dataclass(frozen=True)
class Outcome:
    """How an analysis ended: status `done` with a `result`, or another status with a `reason`.

    `has_missing_files` and `reason_code` apply only to an outcome without a result. `quality` is None if no
    series was analysed. `scores` is the text of a new `StoredScores`, and `scores_id` names reused ones.
    """

    status: Status
    reason: str | None = None
    result: Result | None = None
    has_missing_files: bool = False
    reason_code: ReasonCode | None = None
    quality: StudyQuality | None = None
    scores: str | None = None
    scores_id: int | None = None

    @property
    def is_flagged(self) -> bool:
        return self.result is not None and self.result.finding.label != NO_TUMOR


@dataclass(frozen=True)
class Completion:
    """The `outcome` of an analysis after `attempts`. `directory` is its job's, in the artifact store."""

    outcome: Outcome
    attempts: int
    directory: str | None


def lock_analyses(connection: Connection, *conditions: ColumnElement[bool]) -> Sequence[AnalysisSummary]:
    """Lock and return the analyses that match `conditions`, locking their studies first."""
    query = select(*SUMMARY_COLUMNS).select_from(studies.join(analyses)).where(*conditions)
    return AnalysisSummary.from_rows(
        fetch_locked(connection, query.order_by(analyses.c.study_id, analyses.c.id))
    )


def get_current_analyses(connection: Connection, study_ids: Collection[int]) -> dict[int, AnalysisSummary]:
    """Return the current analyses by study id. A retired study has none."""
    query = select(*SUMMARY_COLUMNS).where(analyses.c.study_id.in_(study_ids), IS_CURRENT)
    return {row.study_id: AnalysisSummary.from_row(row) for row in connection.execute(query)}


def add_analyses(
    connection: Connection, batch: Batch, requests: Sequence[AnalysisRequest], counters: Counters
) -> Sequence[AnalysisSummary]:
    """Add one queued analysis by the batch's model to each locked study. The caller adds the jobs.

    An analysis names the stored scores that it may reuse, if the study has any of the same files and
    segmenter.
    """
    if not requests:
        return []
    current_by_study = get_current_analyses(connection, [request.study_id for request in requests])
    digests = Versions(
        batch.segmenter_digest or batch.model_checksum, batch.classifier_digest or batch.model_checksum
    )
    common_columns = {name: getattr(batch, name) for name in ("method", "model_checksum", "threshold")}
    common_columns |= {
        "batch_id": batch.id,
        "status": Status.QUEUED,
        **_build_version_columns(*prepend_revisions(digests)),
        "pipeline_version": __version__,
        "models": {},
    }
    scores_ids = scores.find_reusable_scores(
        connection,
        {
            request.study_id: (request.fingerprint, request.reuse)
            for request in requests
            if request.study_id in current_by_study
        },
        common_columns["segmenter_version"],
    )
    rows = [
        common_columns
        | {name: value for name, value in vars(request).items() if name != "reuse"}
        | {"is_current": request.study_id not in current_by_study}
        | {"scores_id": scores_ids.get(request.study_id)}
        for request in requests
    ]
    added = AnalysisSummary.from_rows(connection.execute(insert(analyses).returning(*SUMMARY_COLUMNS), rows))
    added.sort(key=lambda analysis: analysis.study_id)
    for analysis in added:
        if analysis.is_current:
            counters.add_current(analysis)
    promote_analyses(
        connection,
        [(analysis, current_by_study[analysis.study_id]) for analysis in added if not analysis.is_current],
        counters,
    )
    return added


def finish_analysis(
    connection: Connection,
    analysis_id: int,
    outcome: Outcome,
    attempts: int,
    directory: str | None,
    counters: Counters,
) -> None:
    """Record the `outcome` of an analysis, unless it already has one. `directory` holds its artifacts."""
    finish_analyses(connection, {analysis_id: Completion(outcome, attempts, directory)}, counters)


def finish_analyses(
    connection: Connection, completions: Mapping[int, Completion], counters: Counters
) -> None:
    """Record the outcomes of analyses of distinct studies, by id. One that has an outcome keeps it."""
    locked = AnalysisSummary.from_rows(fetch_locked(connection, _SELECT_ANALYSES, {"ids": list(completions)}))
    if not (open_analyses := [analysis for analysis in locked if analysis.status in OPEN_STATUSES]):
        return
    rows, lesion_rows = [], []
    for analysis in open_analyses:
        outcome, directory = completions[analysis.id].outcome, completions[analysis.id].directory
        rows.append(_build_outcome_columns(analysis, completions[analysis.id]))
        if outcome.scores is not None and directory is not None:
            scores.add_scores(connection, analysis.id, directory, outcome.scores)
        if result := outcome.result:
            lesion_rows += _build_lesion_rows(analysis.id, result.finding.lesions, result.lesion_embeddings)
            if result.facts is not None:
                connection.execute(update(studies).filter_by(id=analysis.study_id).values(vars(result.facts)))
    for same_columns in group_by(rows, tuple).values():
        connection.execute(_UPDATE_ANALYSIS, same_columns)
    if lesion_rows:
        connection.execute(_INSERT_LESIONS, lesion_rows)
    finished = AnalysisSummary.from_rows(
        connection.execute(_SELECT_ANALYSES, {"ids": [analysis.id for analysis in open_analyses]})
    )
    counters.count_finished(finished)
    if current_analyses := [analysis for analysis in finished if analysis.is_current]:
        _update_studies(connection, current_analyses)
    if others := [analysis for analysis in finished if not analysis.is_current]:
        current_by_study = get_current_analyses(connection, [analysis.study_id for analysis in others])
        pairs = [(analysis, current_by_study.get(analysis.study_id)) for analysis in others]
        for analysis, current in pairs:
            if (result := completions[analysis.id].outcome.result) and current and current.outlined_by:
                _reconcile_correction(connection, analysis, result.finding.notes, current)
        promote_analyses(connection, pairs, counters)
    for analysis in finished:
        outbox.queue_webhook_event(connection, "study", analysis.study_id)
        if is_flagged(analysis) and final_labels.derive_final_label(connection, analysis.id) != NO_TUMOR:
            outbox.queue_webhook_event(connection, "study.flagged", analysis.study_id)
            outbox.queue_pacs_result(connection, analysis.study_id, is_reviewed=False)
    patients.mark_follow_up_outdated(connection, [analysis.study_id for analysis in finished])


def _build_outcome_columns(queued: AnalysisSummary, completion: Completion) -> JsonObject:
    """Return the parameters of `_UPDATE_ANALYSIS`."""
    outcome = completion.outcome
    columns = {
        "analysis": queued.id,
        "status": outcome.status,
        "reason": outcome.reason,
        "reason_code": outcome.reason_code,
        "cause": derive_cause(outcome.reason),
        "attempts": completion.attempts,
        "finished_at": now(),
        "pipeline_version": __version__,
    }
    if outcome.scores is not None or outcome.scores_id is not None:
        columns["scores_id"] = outcome.scores_id or queued.id
    if quality := outcome.quality:
        columns |= vars(quality) | {"series_quality": list(map(vars, quality.series_quality))}
    if (result := outcome.result) is None:
        # The release that runs an analysis may be later than the one that queued it.
        versions = prepend_revisions(extract_digests(queued.segmenter_version, queued.classifier_version))
        return columns | {"incomplete": outcome.has_missing_files, **_build_version_columns(*versions)}
    finding = result.finding
    return {
        **columns,
        **{name: value for name, value in vars(finding).items() if name != "lesions"},
        **vars(result.stored),
        **_build_version_columns(finding.segmenter_version, finding.classifier_version),
        "series": list(map(vars, finding.series)),
        "other_findings": list(map(vars, finding.other_findings)),
        "folder": result.directory or completion.directory,
        "fingerprint": result.fingerprint,
        "incomplete": result.incomplete,
        "placement": result.placement,
        "sequence_bits": sum(SEQUENCE_BITS[name] for name in finding.sequences),
        "uncertainty": compute_uncertainty(finding.probabilities),
    }


def _build_version_columns(segmenter_version: str | None, classifier_version: str | None) -> JsonObject:
    return {
        "segmenter_version": segmenter_version,
        "classifier_version": classifier_version,
        "is_shipped_model": (segmenter_version, classifier_version) in list_shipped_versions(),
    }


def _reconcile_correction(
    connection: Connection, finished: AnalysisSummary, notes: Sequence[str], correction: AnalysisSummary
) -> None:
    """Add a note to `finished` if it replaces `correction`; else add its sources to the correction's."""
    if should_replace(finished, correction):
        note = REPLACES_CORRECTION_NOTE.format(analysis_id=correction.id)
        connection.execute(update(analyses).filter_by(id=finished.id).values(notes=[*notes, note]))
    elif correction.sources is not None:
        sources = sorted({*correction.sources, *(finished.sources or ())})
        connection.execute(update(analyses).filter_by(id=correction.id).values(sources=sources))


def add_lesions(
    connection: Connection,
    analysis_id: int,
    records: Sequence[Lesion],
    embeddings: Sequence[Embedding | None],
) -> None:
    if rows := _build_lesion_rows(analysis_id, records, embeddings):
        connection.execute(_INSERT_LESIONS, rows)


def _build_lesion_rows(
    analysis_id: int, records: Sequence[Lesion], embeddings: Sequence[Embedding | None]
) -> list[JsonObject]:
    """A lesion beyond the end of `embeddings` has none."""
    decoded = [embedding and base64.b64decode(embedding) for embedding in embeddings] + [None] * len(records)
    return [
        {"analysis_id": analysis_id, "number": number, **vars(lesion), "embedding": decoded[number]}
        for number, lesion in enumerate(records)
    ]


def get_placement(connection: Connection, analysis_id: int) -> JsonObject | None:
    return connection.scalar(select(analyses.c.placement).filter_by(id=analysis_id))


def cancel_analyses(
    connection: Connection, analysis_ids: Sequence[int], counters: Counters, reason: str = CANCELLED_REASON
) -> None:
    """Cancel locked, open analyses and delete their jobs."""
    saved_outcomes.save_outcomes(connection, analysis_ids)
    enqueue.delete_jobs(connection, jobs.c.analysis_id.in_(analysis_ids))
    statement = update(analyses).values(
        status=Status.CANCELLED, reason=reason, cause=reason, finished_at=now()
    )
    rows = connection.execute(statement.where(analyses.c.id.in_(analysis_ids)).returning(*SUMMARY_COLUMNS))
    counters.count_finished(AnalysisSummary.from_rows(rows))


def delete_orphaned_analyses(connection: Connection, analysis_ids: Sequence[int], counters: Counters) -> None:
    """Delete those of the locked `analysis_ids` that are open and that no batch references."""
    is_referenced = exists().where(locations.c.analysis_id == analyses.c.id)
    query = select(*SUMMARY_COLUMNS).where(
        analyses.c.id.in_(analysis_ids), analyses.c.status.in_(OPEN_STATUSES), ~is_referenced
    )
    if orphans := AnalysisSummary.from_rows(connection.execute(query)):
        enqueue.delete_jobs(connection, jobs.c.analysis_id.in_([orphan.id for orphan in orphans]))
        connection.execute(delete(analyses).where(analyses.c.id.in_([orphan.id for orphan in orphans])))
    for orphan in orphans:
        counters.add_current(orphan, -orphan.is_current)


def promote_analyses(
    connection: Connection,
    pairs: Sequence[tuple[AnalysisSummary, AnalysisSummary | None]],
    counters: Counters,
    *,
    is_requested: bool = False,
    force: bool = False,
) -> None:
    """Make the first analysis of each pair current instead of the second, if `should_replace` allows it.

    With `is_requested`, a batch has just reused the first, which then counts as the newer. `force`
    promotes it unconditionally, as when a reviewer selects it.
    """
    pairs = [
        (new, old)
        for new, old in pairs
        if force or old is None or should_replace(new, old, is_requested=is_requested)
    ]
    if not pairs:
        return
    replaced, new_ids = [old for _, old in pairs if old is not None], [new.id for new, _ in pairs]
    connection.execute(
        update(analyses).where(analyses.c.id.in_([old.id for old in replaced])).values(is_current=False)
    )
    connection.execute(update(analyses).where(analyses.c.id.in_(new_ids)).values(is_current=True))
    _update_studies(connection, [new for new, _ in pairs])
    for old in replaced:
        counters.add_current(old, -1)
    for new, previous in pairs:
        counters.add_current(new)
        if (force or new.outlined_by) and previous and previous.final_label == NO_TUMOR != new.final_label:
            outbox.queue_webhook_event(connection, "study.flagged", new.study_id)


def _update_studies(connection: Connection, current_analyses: Sequence[AnalysisSummary]) -> None:
    """Update all that is derived from the current analyses of their studies."""
    ids = [analysis.id for analysis in current_analyses]
    patient_ids = connection.scalars(_UPDATE_STUDIES_FROM_CURRENT, {"ids": ids}).all()
    review_requests.refresh_for_patients(connection, patient_ids)
    scores.refresh_lesion_embeddings(connection, [analysis.study_id for analysis in current_analyses])


def demote_finished_analyses(connection: Connection, study_ids: Collection[int], counters: Counters) -> None:
    """Clear `is_current` on the finished analyses of locked studies. An open analysis stays current."""
    conditions = (analyses.c.study_id.in_(study_ids), IS_CURRENT, analyses.c.status.not_in(OPEN_STATUSES))
    for row in connection.execute(
        update(analyses).where(*conditions).values(is_current=False).returning(*SUMMARY_COLUMNS)
    ):
        counters.add_current(AnalysisSummary.from_row(row), -1)
    review_requests.refresh_for_studies(connection, study_ids)
    scores.refresh_lesion_embeddings(connection, study_ids)


def list_artifacts(connection: Connection, analysis_ids: Collection[int]) -> Sequence[AnalysisArtifacts]:
    query = select(*analyses.c[AnalysisArtifacts._fields]).where(analyses.c.id.in_(analysis_ids))
    return [AnalysisArtifacts(*row) for row in connection.execute(query)]


def derive_cause(reason: str | None) -> str | None:
    """Return `reason` up to its first colon or semicolon, with N for each number, for grouping.

    A bracket that the truncation leaves open is removed with its content.
    """
    if reason is None:
        return None
    cause = re.sub(r"\b\d[\d.,]*\b", "N", re.split(r"[:;] ", reason)[0])[:_MAX_CAUSE_LENGTH]
    open_indices = []
    for index, character in enumerate(cause):
        if character in "([":
            open_indices.append(index)
        elif character in ")]" and open_indices:
            open_indices.pop()
    return (cause[: open_indices[0]].rstrip() or cause) if open_indices else cause
