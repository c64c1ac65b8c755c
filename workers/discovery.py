"""Searches one shard: walks directories within a budget, indexes changed files, and defers the rest."""

import json
import math
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress
from typing import assert_never

from sqlalchemy import select

from brainsieve import ingest
from brainsieve.db.columns import clock
from brainsieve.db.queue import shards
from brainsieve.db.queue.shards import FileGroup, Shard, parse_shard, serialize_shard
from brainsieve.db.record import analyses, file_index, studies
from brainsieve.db.record.discovery import DiscoveryResult
from brainsieve.db.record.file_index import NewIndex
from brainsieve.db.rows import AnalysisArtifacts
from brainsieve.errors import Unreadable
from brainsieve.ingest import Entry, Ignored
from brainsieve.ingest.bids import list_metadata_paths
from brainsieve.ingest.records import group_by, list_ancestors, unescape_path
from brainsieve.schema.findings import PREVIEW_FILES
from brainsieve.service import sharding
from brainsieve.service.context import Service
from brainsieve.service.errors import Postponed, translate_store_errors
from brainsieve.workers import settling
from brainsieve.workers.listing import DIGEST_BYTES, DirectoryListing, compute_digests

# The budget of one search. It is small, so that results arrive early and workers share the remaining files.
MAX_SEARCH_SECONDS = 0.5
MAX_SEARCH_FILES = 4000
MAX_GROUPS_PER_INDEX = 1000
_MAX_BUFFERED_SUBDIRECTORIES = 1000
_DEFERRED_SHARD_COUNT = 4

DIRECTORY_EMPTIED = "the folder is empty, though it held studies; is its share mounted?"
EMPTY_ON_RETRY = "the folder is empty; is its share mounted?"
BEING_WRITTEN = "its newest files are still being written"


class ShardSpool:
    """Serialised shards in a temporary file. A flat directory can yield more than fit in memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=1 << 20, mode="w+")  # noqa: SIM115

    def extend(self, new_shards: Iterable[Shard]) -> None:
        for shard in new_shards:
            self._file.write(json.dumps(serialize_shard(shard)) + "\n")

    def __iter__(self) -> Iterator[Shard]:
        self._file.seek(0)
        return (parse_shard(json.loads(line)) for line in self._file)

    def close(self) -> None:
        self._file.close()


class ShardSearch:
    """One attempt to search a shard.

    `split_before_reading` is set after a failed attempt: the shard is split instead of read, until the file
    that crashes the process is isolated and fails alone. `named_paths` are the paths that the user submitted,
    if the batch stores them all. `is_retry` means that the shard has a failed or cancelled outcome.
    `settle_seconds` is None unless the source is watched; changed files are then read only once they have
    stayed the same for that long.
    """

    def __init__(
        self,
        service: Service,
        roots: Sequence[str] | None,
        named_paths: Sequence[str] | None = None,
        *,
        split_before_reading: bool = False,
        is_retry: bool = False,
        settle_seconds: float | None = None,
    ) -> None:
        self._named_paths, self._bounds = named_paths or (), named_paths or roots
        self._settle_seconds = settle_seconds
        self._service, self._roots = service, roots
        self._split_before_reading, self._is_retry = split_before_reading, is_retry
        self._deferred_shards = ShardSpool()
        self._result = DiscoveryResult(self._deferred_shards)
        self._parents: dict[str, str] = {}  # of the directories that may be the series of one study
        self._changed_locations: list[str] = []
        self._file_count = 0
        self._start_time = time.monotonic()

    def run(self, shard: Shard) -> DiscoveryResult:
        """Search `shard`. The result's further shards can be read until `close` is called."""
        if self._split_before_reading and (smaller_shards := sharding.split_shard(shard)):
            self._deferred_shards.extend(smaller_shards)
            return self._result
        match shard:
            case shards.SettlingShard():
                self._index_settled_files(shard)
            case shards.DirectoriesShard():
                self._walk_directories(shard.urls)
            case shards.ChangedFilesShard():
                self._index_groups(shard.directory, shard.groups)
            case shards.NamedFilesShard():
                self._index_named_files(shard.groups)
            case shards.StoredIndexesShard():
                self._reuse_indexes(shard.directory, list(shard.index_ids))
            case shards.RereadShard():
                assert shard.replaced_index_id is not None
                if shard.ignore_missing or not self._is_unavailable(shard.location):
                    self._reread_files(shard.location, shard.urls, shard.replaced_index_id)
            case shards.UploadShard():
                self._result.only = shard.only_sources
                self._index_upload(shard.name)
            case shards.ReindexShard():
                self._result.only = shard.only_sources
                self._reindex_location(shard.location)
            case shards.ArtifactCheckShard():
                self._check_artifacts(shard.analysis_ids)
            case shards.PacsQueryShard():
                self._query_pacs(shard.url)
            case shards.RecomputeShard():
                raise TypeError("a RecomputeShard has its own handler, and searches nothing")
            case _:
                assert_never(shard)
        if self._settle_seconds is not None:
            self._defer_changed_locations(self._settle_seconds)
            self._find_vanished_sources()
        return self._result

    def close(self) -> None:
        self._deferred_shards.close()

    def _get_budget_fraction(self) -> float:
        """Return the fraction of the time or file budget that is used, whichever is larger."""
        return max(
            (time.monotonic() - self._start_time) / MAX_SEARCH_SECONDS, self._file_count / MAX_SEARCH_FILES
        )

    def _walk_directories(self, directories: Sequence[str]) -> None:
        """Walk depth first. Double the budget between sibling directories, often the series of one study."""
        pending = list(reversed(directories))
        remaining_siblings = 0
        while pending:
            directory, subdirectories = pending.pop(), list[str]()
            self._update_indexes(directory, sharding.group_files(self._list_files(directory, subdirectories)))
            pending += sorted(subdirectories, reverse=True)
            self._file_count += 1
            may_be_study = 0 < len(subdirectories) <= settling.MAX_SERIES_PER_STUDY
            self._parents.update(dict.fromkeys(subdirectories if may_be_study else (), directory))
            remaining_siblings = len(subdirectories) if may_be_study else remaining_siblings - 1
            # Sibling directories settle together, and listing them reads no file.
            max_budget_fraction = 1 if remaining_siblings <= 0 else math.inf if self._settle_seconds else 2
            if self._split_before_reading or self._get_budget_fraction() >= max_budget_fraction:
                break
        self._defer_directories(pending[::-1])

    def _list_files(self, directory: str, subdirectories: list[str]) -> Iterator[Entry]:
        """Yield the files of `directory`. Collect the rest in `subdirectories`, and defer it when full."""
        entry = None
        for entry in ingest.list_directory(directory, roots=self._roots):
            if not entry.is_dir:
                yield entry
                continue
            subdirectories.append(entry.url)
            if len(subdirectories) == _MAX_BUFFERED_SUBDIRECTORIES:
                self._defer_directories(subdirectories)
                subdirectories.clear()
        if entry is not None:
            self._result.listed.update([] if entry.url == directory else [directory])
        elif directory in self._named_paths:
            with self._service.engine.connect() as connection:
                if studies.has_study_within(connection, directory):
                    raise Unreadable(DIRECTORY_EMPTIED)
            if self._is_retry:
                raise Unreadable(EMPTY_ON_RETRY)

    def _defer_changed_locations(self, settle_seconds: float) -> None:
        """Take the first listing of each changed location, and queue a shard for the second."""
        groups = group_by(self._changed_locations, lambda url: self._parents.get(url) or (url,))
        for urls in groups.values():
            parent = self._parents.get(urls[0])
            states = settling.list_states(urls, parent, self._roots)
            cutoffs = settling.find_cutoffs(
                urls, states, lambda state: state.is_recent(settle_seconds), settle_seconds
            )
            for url, cutoff in cutoffs.items():
                self._index_files_until(url, cutoff)
            if urls := [url for url in urls if url not in cutoffs]:
                digests = [state.digest for state in states]
                due_time = self._get_database_time() + settle_seconds
                source = ingest.find_common_source(urls)
                self._deferred_shards.extend([shards.SettlingShard(source, urls, parent, digests, due_time)])

    def _index_settled_files(self, shard: shards.SettlingShard) -> None:
        if (remaining_seconds := shard.due_time - self._get_database_time()) > 0:
            raise Postponed(remaining_seconds)
        states = settling.list_states(shard.urls, shard.parent, self._roots)
        cutoffs = settling.find_cutoffs(
            shard.urls, states, lambda state: state.digest not in shard.digests, self._settle_seconds or 0
        )
        for count, state in enumerate(states[: len(shard.urls)], 1):
            self._index_files_until(state.url, cutoffs.get(state.url, state.changed_at))
            if self._get_budget_fraction() >= 2 and (urls := shard.urls[count:]):
                self._deferred_shards.extend(
                    [replace(shard, source=ingest.find_common_source(urls), urls=urls)]
                )
                return

    def _index_files_until(self, location: str, cutoff: float) -> None:
        """Index the files at `location` that changed no later than `cutoff`, on the file server's clock."""
        has_later_file = False

        def list_settled_files() -> Iterator[Entry]:
            nonlocal has_later_file
            for entry in settling.list_files(location, self._roots):
                if entry.changed_at > cutoff:
                    has_later_file = True
                elif entry.url != location:
                    yield entry
                elif not entry.problem:  # else it was removed since the first listing
                    self._result.named[location] = sharding.build_named_files_shard([[entry]])
                    yield entry

        self._update_indexes(location, sharding.group_files(list_settled_files()), is_settled=True)
        if has_later_file:
            self._result.unsettled.append(Ignored(location, BEING_WRITTEN))

    def _get_database_time(self) -> float:
        with self._service.engine.connect() as connection:
            return connection.execute(select(clock())).scalar_one()

    def _find_vanished_sources(self) -> None:
        """Find the other sources of this search's studies that no longer exist, as after a rename."""
        new_parts = [part for index in self._result.new for part in index.parts]
        with self._service.engine.connect() as connection:
            sources = file_index.list_other_sources(connection, new_parts, self._result.unchanged)
        self._result.vanished = {
            source
            for source in sources
            if any(path in self._named_paths for path in list_ancestors(source))
            and ingest.get_entry(unescape_path(source), roots=self._roots).problem
        }

    def _update_indexes(
        self, location: str, groups: Iterable[FileGroup], *, can_defer: bool = True, is_settled: bool = False
    ) -> None:
        """Retain the valid indexes of `location`, and index the groups that none of them covers.

        With `can_defer`, only the first `MAX_GROUPS_PER_INDEX` groups are indexed by this search. A watched
        location with such groups is left to `_defer_changed_locations`, unless it `is_settled`.
        """
        with closing(DirectoryListing(map(self._add_metadata_stamps, groups))) as listing:
            valid_indexes, stale_ids = self._match_stored_indexes(location, listing)
            if self._settle_seconds and not is_settled and listing.has_remaining():
                self._changed_locations.append(location)
                return
            self._result.stale += stale_ids
            self._retain_indexes(location, valid_indexes)
            for chunk_index, changed_groups in enumerate(listing.iterate_remaining(MAX_GROUPS_PER_INDEX)):
                if can_defer and (self._split_before_reading or chunk_index):
                    shard = sharding.build_changed_files_shard(location, changed_groups)
                    smaller_shards = sharding.split_shard(shard) if self._split_before_reading else []
                    self._deferred_shards.extend(smaller_shards or [shard])
                else:
                    self._index_groups(location, changed_groups)

    def _index_named_files(self, groups: Sequence[FileGroup]) -> None:
        for group in groups:
            url = group[0].url
            self._update_indexes(url, [group], can_defer=False)
            if url not in self._changed_locations:
                self._result.named[url] = sharding.build_named_files_shard([group])

    def _defer_directories(self, urls: Sequence[str]) -> None:
        """Leave the directories at `urls` to about `_DEFERRED_SHARD_COUNT` further shards."""
        self._deferred_shards.extend(
            map(sharding.build_directories_shard, sharding.partition_items(urls, _DEFERRED_SHARD_COUNT))
        )

    def _add_metadata_stamps(self, group: FileGroup) -> FileGroup:
        """Append the stamps of the group's tables and sidecars, so that a change in one invalidates it."""
        if not (paths := sorted({path for entry in group for path in list_metadata_paths(entry.url)})):
            return group
        stamps = " ".join(ingest.get_entry(path, roots=self._roots).stamp for path in paths)
        return [replace(entry, stamp=f"{entry.stamp} {stamps}") for entry in group]

    def _match_stored_indexes(
        self, location: str, listing: DirectoryListing
    ) -> tuple[list[tuple[int, int]], list[int]]:
        """Return `(id, group count)` for each stored index that is still valid, and the ids of the others."""
        valid_indexes, stale_ids = [], []
        with self._service.engine.connect() as connection:
            for index_id, digests in file_index.list_indexes(connection, location):
                if listing.remove_if_unchanged(digests):
                    valid_indexes.append((index_id, len(digests) // DIGEST_BYTES))
                else:
                    stale_ids.append(index_id)
        return valid_indexes, stale_ids

    def _retain_indexes(self, location: str, valid_indexes: Sequence[tuple[int, int]]) -> None:
        """Add `(id, group count)` pairs to the result, and defer those that exceed the file budget."""
        id_chunks: list[list[int]] = [[]]
        file_count = 0
        for index_id, size in valid_indexes:
            if file_count >= MAX_SEARCH_FILES:
                id_chunks.append([])
                file_count = 0
            id_chunks[-1].append(index_id)
            file_count += size
            self._file_count += size
        self._result.unchanged += id_chunks[0]
        self._deferred_shards.extend(
            sharding.build_stored_indexes_shard(location, id_chunk) for id_chunk in id_chunks[1:]
        )

    def _reuse_indexes(self, directory: str, index_ids: list[int]) -> None:
        with self._service.engine.connect() as connection:
            all_exist = file_index.has_all_indexes(connection, index_ids)
        if all_exist:
            self._result.unchanged += index_ids
        else:
            self._update_indexes(directory, self._list_file_groups(directory))

    def _list_file_groups(self, directory: str) -> Iterator[FileGroup]:
        return sharding.group_files(
            entry for entry in ingest.list_directory(directory, roots=self._roots) if not entry.is_dir
        )

    def _is_unavailable(self, location: str) -> bool:
        """Return whether `location` is unreachable or an empty directory, like an unmounted share.

        A retry retains the index of such a location, so that the analysis reports the missing files.
        """
        entry = ingest.get_entry(location, roots=self._roots)
        return bool(entry.problem) or (
            entry.is_dir and not any(ingest.list_directory(location, roots=self._roots))
        )

    def _reindex_location(self, location: str) -> None:
        if not self._is_unavailable(location):
            entry = ingest.get_entry(location, roots=self._roots)
            groups = self._list_file_groups(location) if entry.is_dir else [[entry]]
            self._update_indexes(location, groups, can_defer=False, is_settled=True)

    def _index_groups(self, location: str, groups: Sequence[FileGroup]) -> None:
        entries = [entry for group in groups for entry in group]
        index = ingest.index_files(entries, self._bounds, self._roots)
        new_index = NewIndex(location, compute_digests(groups), index.parts, index.ignored)
        if self._result.prefix:
            new_index.upload = location
        elif not index.is_cacheable:  # a zero digest matches no file, so the next scan rereads them all
            new_index.marks = bytes(DIGEST_BYTES)
            new_index.again = sharding.build_reread_shard(location, groups)
        self._result.new.append(new_index)
        self._file_count += len(entries)

    def _reread_files(self, location: str, urls: Sequence[str], index_id: int) -> None:
        with self._service.engine.connect() as connection:
            if not file_index.has_all_indexes(connection, [index_id]):
                return  # another scan has already replaced the index
        entries = [ingest.get_entry(url, roots=self._roots) for url in urls]
        directories = [entry.url for entry in entries if entry.is_dir]
        if location in directories:  # the earlier search could not list the directory
            self._walk_directories([location])
            return
        self._result.stale.append(index_id)
        self._result.listed.update(directories)
        self._defer_directories(directories)
        self._index_groups(
            location, list(sharding.group_files(entry for entry in entries if not entry.is_dir))
        )

    def _index_upload(self, name: str) -> None:
        if not self._service.store.exists(name):
            raise Unreadable("the upload is no longer stored, or this worker has another artifact store")
        upload = ingest.stat(self._service.store.url(name))
        self._result.prefix = upload.url.removesuffix(name.rpartition("/")[2])
        self._update_indexes(name, [[upload]], can_defer=False)

    def _check_artifacts(self, analysis_ids: Sequence[int]) -> None:
        with self._service.engine.connect() as connection:
            results = analyses.list_artifacts(connection, analysis_ids)
        with translate_store_errors():
            missing_flags = self._service.store.map_requests(self._has_missing_artifact, results)
        self._result.lost = [result.id for result in compress(results, missing_flags)]

    def _has_missing_artifact(self, result: AnalysisArtifacts) -> bool:
        """Return whether a preview or a mask of `result` is missing or empty."""
        sizes = self._service.store.list_file_sizes(result.folder)
        names = filter(None, (*PREVIEW_FILES, result.mask, result.parts_mask))
        return not all(sizes.get(f"{result.folder}/{name}") for name in names)

    def _query_pacs(self, url: str) -> None:
        from brainsieve.service.pacs.discovery import expand_source

        query_result = expand_source(self._service, url)
        self._deferred_shards.extend(
            shards.PacsQueryShard(child_url, child_url) for child_url in query_result.children
        )
        if query_result.parts:
            self._result.new.append(NewIndex(url, b"", query_result.parts, []))
