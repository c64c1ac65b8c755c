"""Watching a directory: settling, renames and outages."""

import os
import shutil
from dataclasses import replace

import pytest

from brainsieve.db import tables
from brainsieve.db.record import retries
from brainsieve.errors import BrainsieveError, ReasonCode, Unreadable
from brainsieve.ingest import directories
from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Batch
from brainsieve.service.watching import Watcher
from brainsieve.workers import analysis, discovery
from brainsieve.workers.runner import Runner
from brainsieve.workers.scheduler import Scheduler
from tests.scanning import (
    check_record,
    count,
    get_batch,
    spot_model,
    write_dicom,
    write_picture,
    write_pictures,
)
from tests.servers import wait_until

HOUR_SECONDS = 3600
SETTLE_SECONDS = 0.05


def create_watcher(api):
    def run_jobs(batch_id):
        while messages := Scheduler(api.service, batch_id).schedule(1):
            for message in messages:
                Runner(api.service, "test").run(message.job_id, message.stage, runs_later_stages=True)
        return get_batch(api.service, batch_id)["finished_at"]

    def wait_for_batch(batch_id):
        wait_until(lambda: run_jobs(batch_id))
        return from_json(Batch, get_batch(api.service, batch_id))

    return Watcher(api.service, spot_model(), wait_for_batch, [])


@pytest.fixture
def shift_file_clock(monkeypatch):
    """A function that offsets the file server's clock by `seconds`, and by a further hour for `old_paths`."""
    make_entry = directories._make_local_entry

    def shift_clock(seconds, old_paths=()):
        def make_shifted_entry(path, status):
            entry = make_entry(path, status)
            return replace(entry, changed_at=entry.changed_at + seconds - HOUR_SECONDS * (path in old_paths))

        monkeypatch.setattr(directories, "_make_local_entry", make_shifted_entry)

    return shift_clock


@pytest.fixture
def pending_writes(monkeypatch):
    """A list of functions. One is removed and called between the two listings of each changed location."""
    index_settled_files, writes = discovery.ShardSearch._index_settled_files, []

    def index_after_write(search, shard):
        if writes:
            writes.pop()()
        index_settled_files(search, shard)

    monkeypatch.setattr(discovery.ShardSearch, "_index_settled_files", index_after_write)
    return writes


@pytest.mark.parametrize(("offset_hours", "second_directory"), [(-9000, "study/1"), (3, "study/2")])
def test_a_half_copied_study_is_not_cleared_under_a_wrong_clock(
    api, shift_file_clock, pending_writes, monkeypatch, offset_hours, second_directory
):
    monkeypatch.setattr(discovery.settling, "_MAX_COPY_SETTLE_PERIODS", 600 / SETTLE_SECONDS)
    shift_file_clock(offset_hours * HOUR_SECONDS)
    write_dicom(api.archive / "study/1", "study")
    staged_files = write_dicom(api.archive.parent / "staged", "study", sequence="t1c", tumor=True)

    def copy_second_series():
        (api.archive / second_directory).mkdir(exist_ok=True)
        for file in staged_files:
            shutil.copy(file, api.archive / second_directory / f"t1c-{file.name}")

    pending_writes.append(copy_second_series)
    watcher = create_watcher(api)
    batch = watcher.scan_path(str(api.archive), SETTLE_SECONDS)
    assert (batch.total, batch.ignored) == (0, {discovery.BEING_WRITTEN: 1})
    watcher.scan_path(str(api.archive), SETTLE_SECONDS)
    assert [study["label"] for study in api.studies(history=True)] == ["glioma"]
    check_record(api.service)


def test_a_copy_in_progress_does_not_delay_other_studies(api, shift_file_clock, pending_writes):
    write_dicom(api.archive / "complete", "complete")
    old_file = write_picture(api.archive / "incoming/old.png", 1)
    shift_file_clock(-3 * HOUR_SECONDS, [str(old_file)])
    pending_writes.append(lambda: write_dicom(api.archive / "incoming", "incoming"))
    create_watcher(api).scan_path(str(api.archive), SETTLE_SECONDS)
    assert sorted(api.names()) == ["complete", "old.png"]


def test_a_series_is_deferred_while_a_recent_sibling_has_its_study(api, shift_file_clock):
    old_files = write_dicom(api.archive / "study/1", "study")
    write_dicom(api.archive / "study/2", "study", sequence="t1c", tumor=True)
    shift_file_clock(0, list(map(str, old_files)))
    batch = create_watcher(api).scan_path(str(api.archive), HOUR_SECONDS / 2)
    assert (batch.total, batch.ignored) == (0, {discovery.BEING_WRITTEN: 2})


def test_a_watched_file_is_read_once_it_has_settled(api, shift_file_clock, pending_writes):
    shift_file_clock(3 * HOUR_SECONDS)
    path, watcher = write_picture(api.archive / "scan.png", 1), create_watcher(api)
    pending_writes.append(lambda: write_picture(path, 2, tumor=True))
    assert watcher.scan_path(str(path), SETTLE_SECONDS).total == 0
    watcher.scan_path(str(path), SETTLE_SECONDS)
    assert [study["label"] for study in api.studies(history=True)] == ["glioma"]


def test_a_renamed_study_has_its_new_path_as_source(api):
    def scan_sources():
        batch = watcher.scan_path(str(api.archive), 0)
        sources = [study["source"] for study in api.studies()]
        assert sources == [study["source"] for study in api.studies(batch=batch.id)]
        return sorted(source.removeprefix(f"{api.archive}/") for source in sources)

    watcher, old_name = create_watcher(api), os.fsdecode(b"a\xe9")
    write_dicom(api.archive / old_name / "study/1", "study")
    write_dicom(api.archive / old_name / "study/2", "study", sequence="t1c", tumor=True)
    write_picture(api.archive / old_name / "scan.png", 1)
    original_sources = scan_sources()
    (api.archive / old_name).rename(api.archive / "z")
    assert scan_sources() == ["z/scan.png", "z/study"]
    (api.archive / "z").rename(api.archive / old_name)
    assert scan_sources() == original_sources
    assert len(api.studies(history=True)) == 2


def test_a_study_that_several_shards_find_keeps_its_common_source(api, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_SEARCH_FILES", 1)
    for name, sequence in ((b"\xe9", "flair"), (b"\xe8", "t1c")):
        write_dicom(api.archive / "study" / os.fsdecode(name), "study", sequence=sequence)
    watcher = create_watcher(api)
    for _ in range(2):
        watcher.scan_path(str(api.archive), 0)
        assert api.names() == ["study"]


def test_watch_defers_recent_files_and_its_idle_rounds_store_nothing(any_api, shift_file_clock):
    api, watcher = any_api, create_watcher(any_api)
    write_pictures(api.archive, 3)
    batch = watcher.scan_path(str(api.archive), 60)
    assert (batch.total, batch.ignored) == (0, {discovery.BEING_WRITTEN: 1})
    shift_file_clock(-HOUR_SECONDS)
    batch = watcher.scan_path(str(api.archive), SETTLE_SECONDS)
    assert batch.counts["done"] == 3
    again = api.post(f"/v1/studies/{api.ids()['scan-1.png']}/recompute").json()
    api.work()
    sizes = [
        count(api.service, table) for table in tables.metadata.sorted_tables if table is not tables.audit
    ]
    assert watcher.scan_path(str(api.archive), SETTLE_SECONDS).id == batch.id
    assert sizes == [
        count(api.service, table) for table in tables.metadata.sorted_tables if table is not tables.audit
    ]
    assert api.studies(id=again["id"])[0]["analysis_id"] > again["analysis_id"]
    check_record(api.service)


@pytest.mark.parametrize(
    ("reason_code", "failure_count", "expected"),
    [
        (ReasonCode.INACCESSIBLE, 2, ("done", 3)),
        (ReasonCode.INACCESSIBLE, 99, ("failed", retries.MAX_TRANSIENT_FAILURES)),
        (ReasonCode.DAMAGED, 1, ("failed", 1)),
    ],
)
def test_watch_soon_retries_only_inaccessible_studies(api, monkeypatch, reason_code, failure_count, expected):
    open_study, calls = analysis.open_study, []

    def open_after_failures(*arguments, **options):
        calls.append(arguments)
        if len(calls) <= failure_count:
            raise Unreadable("no answer", reason_code)
        return open_study(*arguments, **options)

    monkeypatch.setattr(analysis, "open_study", open_after_failures)
    write_pictures(api.archive, 1)
    watcher = create_watcher(api)
    for _ in range(retries.MAX_TRANSIENT_FAILURES + 2):
        watcher.scan_path(str(api.archive), 0)
    assert (api.studies()[0]["status"], len(calls)) == expected


def test_an_emptied_share_is_a_failure_until_it_is_back(api, tmp_path):
    watcher = create_watcher(api)
    write_pictures(api.archive / "2024", 2)
    watcher.scan_path(str(api.archive), 0)
    (api.archive / "2024").rename(tmp_path / "away")
    with pytest.raises(BrainsieveError, match="is its share mounted"):
        watcher.scan_path(str(api.archive), 0)
    (tmp_path / "away").rename(api.archive / "2024")
    assert watcher.scan_path(str(api.archive), 0).counts["failed"] == 0
    assert [study["status"] for study in api.studies()] == ["done", "done"]
