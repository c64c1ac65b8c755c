"""A stateful property test of the record: ids are never reused, and only deletion removes anything.

For a long run with another seed: HISTORY_EXAMPLES=100 HISTORY_SEED=2 pytest --timeout 0 THIS_FILE
"""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from brainsieve.db.record.deletion import expire_uploads
from brainsieve.service.submit import submit_paths
from brainsieve.settings import Settings
from tests.backups import run_command
from tests.scanning import check_record, spot_model, write_dicom, write_picture
from tests.serving import Api, zipped

EXAMPLE_COUNT = int(os.environ.get("HISTORY_EXAMPLES", "3"))
SEED = int(os.environ.get("HISTORY_SEED", "1"))
HAS_TUMOR = {"sick": True, "healthy": False, "sick-image": True, "healthy-image": False}
MUTABLE_FIELDS = {"current", "version", "verdict", "source", "description", "mask"}
MUTABLE_FIELDS |= {"change_reason", "change_reason_text", "final_label", "final_label_source"}
cases = st.sampled_from(sorted(HAS_TUMOR))


@dataclass
class Expected:
    """The model of the record. A restore rolls it back to the copy that was made with the backup."""

    results: dict = field(default_factory=dict)  # the immutable fields of each result, by analysis id
    verdict_times: dict = field(default_factory=dict)  # by study id
    corrections: dict = field(default_factory=dict)  # the id of the corrected analysis, by study id
    batch_members: dict = field(default_factory=dict)  # by batch id: each study's analysis id, by study id
    deletion_times: dict = field(default_factory=dict)  # by case, until its tombstone is lifted
    ids: set = field(default_factory=set)  # (kind, id) of all that is in the record

    def delete_case(self, case, time):
        study_ids = {result["id"] for result in self.results.values() if get_case(result) == case}
        self.results = {id_: result for id_, result in self.results.items() if result["id"] not in study_ids}
        for by_study in (self.verdict_times, self.corrections, *self.batch_members.values()):
            for study_id in study_ids:
                by_study.pop(study_id, None)
        self.deletion_times[case] = time


class Record(RuleBasedStateMachine):
    """Each case is a directory of the archive, with one study."""

    def __init__(self, parent_directory, create_database):
        super().__init__()
        self.directory, self.create_database = Path(tempfile.mkdtemp(dir=parent_directory)), create_database
        self.api = Api(self.directory, database_url=create_database(is_blank=False))
        self.case_directories = {case: self.api.archive / case for case in HAS_TUMOR}
        for index, (case, has_tumor) in enumerate(HAS_TUMOR.items()):
            if case.endswith("image"):
                write_picture(self.case_directories[case] / f"{case}.png", index, has_tumor)
            else:
                write_dicom(self.case_directories[case], case, tumor=has_tumor, AccessionNumber=case)
        self.expected, self.clock = Expected(), count()
        self.backups, self.used_ids = [], set()
        self.intact_contents, self.ever_damaged = {}, set()

    def list_files(self, case):
        return sorted(self.case_directories[case].iterdir())

    def find_result(self, case):
        return next((study for study in self.api.studies(status="done") if get_case(study) == case), None)

    def get_members(self, batch_id):
        return {
            study["id"]: study["analysis_id"] for study in self.api.studies(batch=batch_id, status="done")
        }

    def check_admitted(self, submitted_cases, batch_id):
        actual = {get_case(study) for study in self.api.studies(batch=batch_id, status="done")}
        assert actual >= set(submitted_cases) - set(self.intact_contents) - set(self.expected.deletion_times)

    @initialize(case=st.none() | cases)
    def scan_first(self, case):
        self.scan(case, 1)

    @rule(case=st.none() | cases, version=st.sampled_from([1, 2]))
    def scan(self, case, version):
        directory = self.case_directories[case] if case else self.api.archive
        batch_id = submit_paths(self.api.service, [directory], spot_model(version), actor="test")
        self.api.work()
        self.expected.batch_members[batch_id] = self.get_members(batch_id)
        self.check_admitted([case] if case else HAS_TUMOR, batch_id)

    @rule(zipped_cases=st.lists(cases, min_size=1, max_size=2, unique=True))
    def upload(self, zipped_cases):
        files = [file for case in zipped_cases for file in self.list_files(case)]
        upload = self.api.upload("upload.zip", zipped(files))
        self.check_ids(self.expected.ids | {("study", upload["id"])})
        self.api.work()

    @rule()
    def expire_uploads(self):
        expire_uploads(self.api.service.engine, 0)
        self.api.work()

    @rule(case=cases)
    def damage_or_repair(self, case):
        file = self.list_files(case)[0]
        if case in self.intact_contents:
            file.write_bytes(self.intact_contents.pop(case))
        else:
            self.intact_contents[case] = file.read_bytes()
            file.write_bytes(self.intact_contents[case][:-300])
            self.ever_damaged.add(case)

    @rule(case=cases)
    def rename(self, case):
        target = self.api.archive / f"moved-{next(self.clock)}"
        self.case_directories[case] = self.case_directories[case].rename(target)

    @rule(case=cases, decision=st.sampled_from(["confirmed", "rejected"]))
    def give_verdict(self, case, decision):
        if study := self.find_result(case):
            verdict = self.api.review(study["id"], decision).raise_for_status().json()
            self.expected.verdict_times[study["id"]] = verdict["at"]

    @rule()
    def correct_mask(self):
        if not (study := self.find_result("sick")):
            return
        mask = nibabel.load(study["mask"])
        shifted = nibabel.Nifti1Image(np.roll(np.asarray(mask.dataobj), 1, axis=0), mask.affine)
        response = self.api.put(
            f"/v1/studies/{study['id']}/mask", files={"file": ("mask", shifted.to_bytes())}
        )
        if response.status_code == 409:  # the source was renamed or damaged, or has expired
            return
        corrected = response.raise_for_status().json()
        self.expected.corrections[study["id"]] = corrected["analysis_id"]
        if corrected["verdict"]:
            self.expected.verdict_times[study["id"]] = corrected["verdict"]["at"]
        for members in self.expected.batch_members.values():
            if members.get(study["id"]) == study["analysis_id"]:
                members[study["id"]] = corrected["analysis_id"]

    @rule(case=cases)
    def recompute(self, case):
        if study := self.find_result(case):
            assert self.api.post(f"/v1/studies/{study['id']}/recompute").status_code in (202, 409)
            self.api.work()

    @rule()
    def retry(self):
        self.api.post("/v1/retries", json={}).raise_for_status()
        self.api.work()

    @rule(case=cases)
    def retry_and_recompute_during_outage(self, case):
        self.retry()  # which may still read uploads, and files that were repaired
        study_ids = {study["id"] for study in self.api.studies()}
        volume = self.api.archive.rename(self.directory / "unmounted")
        self.api.archive.mkdir()
        self.retry()
        self.recompute(case)
        volume.replace(self.api.archive)
        assert {study["id"] for study in self.api.studies()} >= study_ids

    @rule(case=cases)
    def delete(self, case):
        if study := self.find_result(case):
            self.api.delete(f"/v1/studies/{study['id']}").raise_for_status()
            self.api.work()
            assert self.api.get(f"/v1/studies/{study['id']}").status_code == 404
            self.expected.delete_case(case, next(self.clock))

    @precondition(lambda self: self.expected.deletion_times)
    @rule()
    def lift_tombstones(self):
        for tombstone in self.api.read("/v1/tombstones")["items"]:
            self.api.delete(f"/v1/tombstones/{tombstone['id']}").raise_for_status()
        self.expected.deletion_times.clear()

    @rule()
    def back_up(self):
        result = run_command(self.api.service.settings, "backup", f"{self.directory}/backups/", "--keep", 99)
        assert result.exit_code == 0, result.output
        path = max((self.directory / "backups").iterdir())
        self.backups.append((path, next(self.clock), deepcopy(self.expected)))

    @precondition(lambda self: self.backups)
    @rule(age=st.integers(0, 2), to_sqlite=st.booleans())
    def restore(self, age, to_sqlite):
        """The site is lost. The deletions that the newest backup knows of are repeated."""
        path, backup_time, expected = self.backups[-1 - age % len(self.backups)]
        self.api.close()
        shutil.rmtree(self.api.service.settings.home)
        home = self.directory / f"home-{next(self.clock)}"
        database_url = "" if to_sqlite else self.create_database(is_blank=True)
        result = run_command(Settings(home=home, database_url=database_url), "restore", path)
        assert result.exit_code == 0 and "missing" not in result.output, result.output
        self.api = Api(self.directory, key=home.name, home=home, database_url=database_url)
        self.api.work()
        self.expected = deepcopy(expected)
        for case, time in self.backups[-1][2].deletion_times.items():
            if time > backup_time:
                has_study = case in map(get_case, self.expected.results.values())
                self.expected.delete_case(case, next(self.clock) if has_study else time)

    def check_ids(self, ids):
        assert not (ids - self.expected.ids) & self.used_ids
        self.expected.ids = ids
        self.used_ids |= ids

    @invariant()
    def check_against_model(self):
        expected, history = self.expected, self.api.studies(history=True, limit=1000)
        self.check_ids(
            {("study", analysis["id"]) for analysis in history}
            | {("analysis", analysis["analysis_id"]) for analysis in history}
            | {("batch", batch["id"]) for batch in self.api.read("/v1/batches", limit=1000)["items"]}
        )
        results = {
            analysis["analysis_id"]: get_immutable_fields(analysis)
            for analysis in history
            if analysis["status"] == "done"
        }
        assert {id_: results.get(id_) for id_ in expected.results} == expected.results
        expected.results = results

        studies = {study["id"]: study for study in self.api.studies()}
        cases_by_id = {result["id"]: get_case(result) for result in results.values()}
        assert max(Counter(cases_by_id.values()).values(), default=1) == 1
        assert not set(cases_by_id.values()) & set(expected.deletion_times)
        for study_id, case in cases_by_id.items():
            if HAS_TUMOR[case] or case not in self.ever_damaged:
                assert studies[study_id]["label"] == ("glioma" if HAS_TUMOR[case] else "no_tumor")
        for study_id, analysis_id in expected.corrections.items():
            assert studies[study_id]["analysis_id"] == analysis_id or "sick" in self.ever_damaged
        assert {
            id_: studies[id_]["verdict"]["at"] for id_ in expected.verdict_times
        } == expected.verdict_times
        for batch_id, members in expected.batch_members.items():
            assert self.get_members(batch_id).items() >= members.items()
        check_record(self.api.service)

    def teardown(self):
        self.api.close()


def get_case(result):
    return result["accession"] or ("sick-image" if result["label"] == "glioma" else "healthy-image")


def get_immutable_fields(result):
    mask_digest = result["mask"] and hashlib.sha256(Path(result["mask"]).read_bytes()).hexdigest()
    return {name: result[name] for name in result.keys() - MUTABLE_FIELDS} | {"mask_digest": mask_digest}


@pytest.fixture
def create_record(start_api, database_url, request, tmp_path):
    """`start_api` installs the test model."""

    def create_database(is_blank):
        if database_url.startswith("sqlite"):
            return ""
        template = "template1" if is_blank else database_url.rpartition("/")[2]
        return request.getfixturevalue("postgres_server").create_database(template)

    return lambda: Record(tmp_path, create_database)


@pytest.mark.slow
def test_random_sequences_agree_with_the_model(create_record):
    options = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=25,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(create_record), settings=options)


def test_a_sequence_of_every_rule_agrees_with_the_model(create_record):
    """A few random sequences may leave out a rule, or never reach the states in which 0.2.0 went wrong."""
    steps = [
        ("upload", ["healthy", "sick-image"]),
        ("scan", "sick", 1),
        ("give_verdict", "sick", "confirmed"),
        ("correct_mask",),
        ("back_up",),
        ("delete", "sick-image"),
        ("expire_uploads",),
        ("damage_or_repair", "healthy-image"),
        ("scan", None, 2),
        ("retry_and_recompute_during_outage", "healthy"),
        ("damage_or_repair", "healthy-image"),
        ("retry",),
        ("delete", "healthy-image"),
        ("back_up",),
        ("restore", 1, False),
        ("rename", "sick"),
        ("scan", None, 1),
        ("lift_tombstones",),
        ("scan", None, 1),
    ]
    record = create_record()
    try:
        for name, *arguments in steps:
            getattr(record, name)(*arguments)
            record.check_against_model()
        assert len(record.api.studies(status="done")) == 4 and record.expected.corrections
    finally:
        record.teardown()
