"""Recording the result of searching a shard.

Shards are searched concurrently but recorded serially, so if two share a study, the later one sees the parts
from both.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, islice

from sqlalchemy import Connection, insert, select

from brainsieve.db import tables
from brainsieve.db.engine import DISCOVERY_LOCK, acquire_advisory_lock
from brainsieve.db.queue import enqueue, jobs
from brainsieve.db.queue.jobs import Claim
from brainsieve.db.queue.shards import NamedFilesShard, Shard, parse_shard, serialize_shard
from brainsieve.db.record import (
    analyses,
    assignment,
    exclusion,
    file_index,
    locations,
    retries,
    search_outcomes,
    studies,
    study_matching,
    tombstones,
    uploads,
)
from brainsieve.db.record.analyses import Outcome
from brainsieve.db.record.counters import CounterKind, Counters, update_counters
from brainsieve.db.record.file_index import DroppedPart, NewIndex
from brainsieve.db.record.purging import Erasure
from brainsieve.db.record.study_matching import MovedPart, Resolution
from brainsieve.db.record.tombstones import EXCLUDED_REASON
from brainsieve.db.rows import Batch, Upload
from brainsieve.errors import ReasonCode
from brainsieve.ingest import Ignored, Part, identity
from brainsieve.ingest.records import escape_path, group_by
from brainsieve.schema.records import Status


@dataclass
class DiscoveryResult:
    """The result of searching one shard.

    `shards` remain to be searched. `new` holds new indexes, and `unchanged` and `stale` the ids of stored
    ones. `named` maps the location of each file that the user named to a shard: such a file gets an outcome
    even if it is not a scan. With `only`, the batch gains only the studies at those sources. `prefix` is
    removed from sources for display. `lost` holds the ids of results whose artifacts are missing. `unsettled`
    locations are deferred to the next round of a watch. `listed` holds the directories that were seen to have
    entries, or that another shard searches. `vanished` holds the former sources of these studies that no
    longer exist.
    """

    shards: Iterable[Shard]
    new: list[NewIndex] = field(default_factory=list)
    unchanged: list[int] = field(default_factory=list)
    stale: list[int] = field(default_factory=list)
    named: dict[str, NamedFilesShard] = field(default_factory=dict)
    only: list[str] | None = None
    prefix: str = ""
    lost: list[int] = field(default_factory=list)
    unsettled: list[Ignored] = field(default_factory=list)
    listed: set[str] = field(default_factory=set)
    vanished: set[str] = field(default_factory=set)


def record_discovery(connection: Connection, claim: Claim, result: DiscoveryResult) -> Erasure | None:
    """Complete a shard's job: store its indexes, add its studies to the batch, and queue their analyses.

    Returns what remains to be erased after the commit if the shard contained a deleted study.
    """
    acquire_advisory_lock(connection, DISCOVERY_LOCK)
    batch = jobs.load_claimed_batch(connection, claim)
    retried = analyses.lock_analyses(connection, tables.analyses.c.id == claim.analysis_id)
    jobs.delete_claimed_job(connection, claim)
    with update_counters(connection) as counters:
        dropped = file_index.delete_indexes(connection, result.stale, result.new)
        dropped_parts = [entry.part for entry in dropped]
        excluded = exclusion.exclude_deleted(connection, result.new, dropped_parts)
        resolution = _resolve_keys(connection, result.new, dropped_parts)
        sources, ignored = _store_indexes(connection, result)
        _follow_moved_parts(connection, batch.id, resolution.moved, sources, counters)
        new_parts = [part for index in result.new for part in index.parts]
        upload = (
            uploads.find_batch_upload(connection, batch.id) if result.prefix and result.only is None else None
        )
        if result.only is not None:
            sources = _filter_sources(connection, batch.id, sources, new_parts, set(result.only))
            ignored = [file for file in ignored if file.url in result.only]
        _record_ignored_files(connection, batch, result, ignored, counters)
        if upload is not None and not sources:
            shard = (
                exclusion.redact_upload_shard(upload, min(excluded))
                if excluded
                else parse_shard(claim.stored_payload)
            )
            _record_skipped_shard(
                connection, batch, shard, f"no study in the upload: {_format_reasons(ignored)}", counters
            )
        for analysis in retried:  # unless it has just been given an outcome again
            if locations.find_locations(connection, tables.locations.c.analysis_id == analysis.id):
                search_outcomes.release_studies(connection, batch.id, [analysis.study_id], counters)
        changed_keys = _find_changed_keys(new_parts, dropped)
        _assign_analyses(connection, batch, sources, changed_keys, result, upload, counters)
        study_matching.store_profiles(connection, resolution.profiles)
        not_found = [entry for entry in dropped if entry.part.key not in sources and not entry.part.study_uid]
        _reconcile_unreadable_studies(connection, batch.id, result, not_found, ignored, counters)
        retries.rebuild_missing_artifacts(connection, batch, result.lost, counters)
        enqueue.add_shards(connection, batch.id, result.shards, enqueue.BULK_PRIORITY)
        if upload is not None and excluded:
            return exclusion.erase_from_upload(connection, batch.id, min(excluded), has_studies=bool(sources))
        return None if result.prefix else exclusion.redact_new_paths(connection, batch, excluded)


def _resolve_keys(connection: Connection, indexes: Sequence[NewIndex], dropped: Sequence[Part]) -> Resolution:
    """Give each part in `indexes` the key of its study."""
    parts = [part for index in indexes for part in index.parts]
    # Restoring a backup deletes the studies whose keys are in later tombstones, so those are never reused.
    resolution = study_matching.resolve_dicom_parts(
        connection, parts, dropped, lambda key: tombstones.has_key(connection, key)
    )
    parts = [replace(part, key=resolution.keys.get(index, part.key)) for index, part in enumerate(parts)]
    dropped_keys = {part.source: part.key for part in dropped}
    resolved = (
        part
        for chunk in batched(parts, studies.MAX_STUDIES_PER_QUERY, strict=False)
        for part in studies.resolve_study_keys(connection, chunk, dropped_keys)
    )
    for index in indexes:
        index.parts = list(islice(resolved, len(index.parts)))
    return resolution


def _follow_moved_parts(
    connection: Connection,
    batch_id: int,
    moved: Sequence[MovedPart],
    sources: dict[str, set[str]],
    counters: Counters,
) -> None:
    """Add to `sources` the studies that have lost or gained parts which the batch found earlier."""
    for key, moves in group_by(moved, lambda move: move.old_key).items():
        study_ids = [study.id for study in studies.lock_studies(connection, tables.studies.c.key == key)]
        for location in locations.get_batch_locations(connection, batch_id, study_ids).values():
            kept = [(key, part.source) for part in file_index.load_parts_by_key(connection, [key])[key]]
            for new_key, source in [*kept, *((move.new_key, move.source) for move in moves)]:
                if source in location.location_sources:
                    sources.setdefault(new_key, set()).add(source)
            if key not in sources:
                columns = tables.locations.c
                is_location = (columns.batch_id == batch_id) & (columns.study_id == location.study_id)
                locations.delete_locations(connection, is_location, counters)


def _store_indexes(
    connection: Connection, result: DiscoveryResult
) -> tuple[dict[str, set[str]], list[Ignored]]:
    """Save the new indexes. Returns the sources of each study by its key, and the ignored files."""
    file_index.add_indexes(connection, result.new)
    unchanged_parts, ignored = file_index.load_index_contents(connection, result.unchanged)
    sources, unsettled = defaultdict(set), exclusion.redact_unindexed(connection, result.unsettled)
    identified_parts = ((part.key, part.source) for index in result.new for part in index.parts)
    for key, source in [*identified_parts, *unchanged_parts]:
        sources[key].add(source)
    return sources, [*(file for index in result.new for file in index.ignored), *ignored, *unsettled]


def _find_changed_keys(new_parts: Sequence[Part], dropped: Sequence[DroppedPart]) -> set[str]:
    """Return the keys of the `new_parts` that have files which the `dropped` parts did not have."""
    old_parts = group_by((entry.part for entry in dropped), lambda part: part.key)
    return {
        part.key
        for part in new_parts
        if part.key not in old_parts
        or identity.collect_identities([part]) - identity.collect_identities(old_parts[part.key])
    }


def _filter_sources(
    connection: Connection,
    batch_id: int,
    sources: dict[str, set[str]],
    new_parts: Sequence[Part],
    only: set[str],
) -> dict[str, set[str]]:
    """Return the `sources` of the studies that have a source or file in `only`, or that the batch has."""
    batch_keys = (
        select(tables.studies.c.key).join(tables.locations).where(tables.locations.c.batch_id == batch_id)
    )
    selected_keys = {
        key
        for chunk in batched(sources, studies.MAX_STUDIES_PER_QUERY, strict=False)
        for key in connection.scalars(batch_keys.where(tables.studies.c.key.in_(chunk)))
    }
    selected_keys.update(part.key for part in new_parts if identity.list_file_urls(part) & only)
    return {
        key: study_sources
        for key, study_sources in sources.items()
        if key in selected_keys or study_sources & only
    }


def _record_ignored_files(
    connection: Connection, batch: Batch, result: DiscoveryResult, ignored: list[Ignored], counters: Counters
) -> None:
    """Record the files that belong to no study as ignored, or as skipped if the user named them."""
    for location, files in file_index.find_locations_without_parts(connection, result.named).items():
        if any(file.reason == EXCLUDED_REASON for file in files):
            continue
        _record_skipped_shard(connection, batch, result.named[location], _format_reasons(files), counters)
        ignored = [file for file in ignored if file.url != result.named[location].source]
    ignored = exclusion.drop_repeated_exclusions(connection, batch.id, ignored)
    for file in ignored:
        counters.add(batch.id, (CounterKind.IGNORED, file.reason))
    if rows := [{"source": file.url.removeprefix(result.prefix), "reason": file.reason} for file in ignored]:
        connection.execute(insert(tables.ignored).values(batch_id=batch.id), rows)


def _record_skipped_shard(
    connection: Connection, batch: Batch, shard: Shard, reason: str, counters: Counters
) -> None:
    analysis_id = search_outcomes.add_search_analysis(connection, batch, serialize_shard(shard), counters)
    outcome = Outcome(Status.SKIPPED, reason, reason_code=ReasonCode.UNSUPPORTED)
    analyses.finish_analysis(connection, analysis_id, outcome, 1, None, counters)


def _assign_analyses(
    connection: Connection,
    batch: Batch,
    sources: dict[str, set[str]],
    changed_keys: set[str],
    result: DiscoveryResult,
    upload: Upload | None,
    counters: Counters,
) -> None:
    for keys in batched(sources, studies.MAX_STUDIES_PER_QUERY, strict=False):
        studies.add_studies(connection, keys, upload.id if upload else None)
        chunk_sources = {key: sources[key] for key in keys}
        ids = assignment.assign_analyses(
            connection, batch, chunk_sources, changed_keys, result.vanished, result.prefix, counters
        )
        if upload is not None:
            uploads.link_to_study(connection, upload, ids[keys[0]], counters)
            upload = None


def _reconcile_unreadable_studies(
    connection: Connection,
    batch_id: int,
    result: DiscoveryResult,
    not_found: Sequence[DroppedPart],
    ignored: Sequence[Ignored],
    counters: Counters,
) -> None:
    """Handle the studies without a result whose parts were dropped, and that the batch has not found again.

    Such a study is retired only if its files were seen, and so now belong to another study or are ignored.
    Any other retains its outcome and its part, so that a retry searches for it: its files may be missing only
    temporarily.
    """
    is_unreadable = (studies.has_no_result, studies.has_no_parts)
    unreadable = [
        study
        for keys in batched(
            {entry.part.key for entry in not_found}, studies.MAX_STUDIES_PER_QUERY, strict=False
        )
        for study in studies.lock_studies(connection, tables.studies.c.key.in_(keys), *is_unreadable)
    ]
    if not unreadable:
        return
    parts = [part for index in result.new for part in index.parts]
    parts += file_index.load_parts(connection, result.unchanged)
    seen_urls = {url for part in parts for url in identity.list_file_urls(part)}
    seen_urls.update(map(escape_path, result.listed), (file.url for file in ignored))
    dropped_by_key = group_by(not_found, lambda entry: entry.part.key)
    for study in unreadable:
        missing = [
            entry
            for entry in dropped_by_key[study.key]
            if not identity.is_pacs(entry.part.source)
            and not identity.list_file_urls(entry.part) <= seen_urls
        ]
        for entry in missing:
            file_index.retain_part(connection, entry, identity.mark_missing(entry.part))
        if not missing:
            search_outcomes.release_studies(connection, batch_id, [study.id], counters)


def _format_reasons(files: Sequence[Ignored]) -> str:
    return "; ".join(dict.fromkeys(file.reason for file in files)) or "it is empty"
