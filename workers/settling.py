"""Decides which files of a watched source are completely written.

A file server's clock may be wrong by any amount, so a file's age never proves that it is complete. Instead,
a location is listed twice, `settle_seconds` apart, and the listings are compared. Change times are compared
with each other. The local clock is only a reason to defer a file without waiting for the second listing.
"""

import hashlib
import heapq
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice

from brainsieve import ingest
from brainsieve.ingest import Entry
from brainsieve.ingest.directories import Roots

MAX_SERIES_PER_STUDY = 32
_MAX_FILES_PER_SERIES = 4000
_SAMPLE_FILE_COUNT = 3
# The longest that copying one study may take, in multiples of `settle_seconds`. Older files are read even in
# a directory that changes continuously.
_MAX_COPY_SETTLE_PERIODS = 10


class LocationState:
    """A summary of one listing of the directory or file at `url`, in constant memory.

    `digest` changes with any file. `changed_at` is the latest change time, on the file server's clock.
    """

    def __init__(self, url: str, roots: Roots, max_file_count: int | None = None) -> None:
        self.url, self._roots = url, roots
        self.changed_at = 0.0
        self._oldest_files: list[Entry] = []
        digest_sum = 0  # a sum, because the order of a listing is arbitrary
        for entry in islice(list_files(url, roots), max_file_count):
            text = ascii((entry.url, entry.size, entry.stamp))
            digest_sum += int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
            self.changed_at = max(self.changed_at, entry.changed_at)
            self._oldest_files = heapq.nsmallest(
                _SAMPLE_FILE_COUNT, [*self._oldest_files, entry], key=lambda file: file.changed_at
            )
        self.digest = f"{digest_sum:x}"

    def is_recent(self, settle_seconds: float) -> bool:
        """Return whether it changed within `settle_seconds`, assuming that the two clocks agree."""
        return abs(time.time() - self.changed_at) < settle_seconds

    @cached_property
    def study_uids(self) -> set[str]:
        """The StudyInstanceUIDs of the oldest files, which are the most likely to be complete."""
        parts = ingest.index_files(self._oldest_files, [self.url], self._roots).parts
        return {part.study_uid for part in parts if part.study_uid}


def list_files(url: str, roots: Roots) -> Iterator[Entry]:
    """Yield the files in the directory at `url`, or else the entry of `url` itself."""
    entry = ingest.get_entry(url, roots=roots)
    entries = ingest.list_directory(url, roots=roots) if entry.is_dir else [entry]
    return (entry for entry in entries if not entry.is_dir)


def list_states(urls: Sequence[str], parent: str | None, roots: Roots) -> list[LocationState]:
    """Return the state of each of `urls`, and of the other subdirectories of `parent`."""
    children = ingest.list_directory(parent, roots=roots) if parent else ()
    siblings = (child.url for child in children if child.is_dir and child.url not in urls)
    return [
        *(LocationState(url, roots) for url in urls),
        *(LocationState(url, roots, _MAX_FILES_PER_SERIES) for url in islice(siblings, MAX_SERIES_PER_STUDY)),
    ]


def find_cutoffs(
    urls: Collection[str],
    states: Sequence[LocationState],
    is_changing: Callable[[LocationState], bool],
    settle_seconds: float,
) -> dict[str, float]:
    """Return the latest change time of a complete file, for each of `urls` that is still being written.

    A location is being written if it `is_changing`, or if a sibling with series of the same study is.
    """
    changing_states, cutoffs = list(filter(is_changing, states)), {}
    for state in (state for state in states if state.url in urls):
        if change_times := [
            other.changed_at
            for other in changing_states
            if other is state or (state not in changing_states and other.study_uids & state.study_uids)
        ]:
            cutoffs[state.url] = max(change_times) - _MAX_COPY_SETTLE_PERIODS * settle_seconds
    return cutoffs
