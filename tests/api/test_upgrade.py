"""Homes and backups that 0.1.0 and 0.2.0 really wrote upgrade without loss, even mid-batch."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from copy import deepcopy
from pathlib import Path

import pytest
from sqlalchemy import text

from brainsieve.db.admin import audit
from brainsieve.db.engine import begin_migration, get_current_revision, migrate_to, open_engine
from brainsieve.db.migrations.revision_0006 import schema
from brainsieve.db.record import studies
from brainsieve.settings import Settings
from tests.backups import read_members, run_command
from tests.released import describe_home
from tests.scanning import check_record, check_totals, write_picture, write_volume
from tests.servers import REPOSITORY

COMMITS = {"0.1.0": "f64f800", "0.2.0": "0b1738c"}


@pytest.fixture
def database_url(blank_database_url):
    return blank_database_url


@pytest.fixture(scope="module")
def run_release(tmp_path_factory):
    """Runs Python on the checkout of a release."""
    checkouts = tmp_path_factory.mktemp("released")
    for version, commit in COMMITS.items():
        command = ["git", "archive", commit, ".", ":!brainsieve/models/network.model"]
        if (archive := subprocess.run(command, cwd=REPOSITORY, capture_output=True)).returncode:
            pytest.skip(f"this checkout lacks commit {commit}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(checkouts / version, filter="data")

    def run(version, *arguments, **variables):
        env = os.environ | variables | {"PYTHONPATH": str(checkouts / version)}
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=checkouts / version, capture_output=True, text=True)

    return run


@pytest.fixture
def write_home(run_release, tmp_path, database_url):
    """Has a release run tests/released.py, and returns the JSON that it prints."""

    def write(version):
        process = run_release(version, REPOSITORY / "tests/released.py", version, tmp_path, database_url)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return write


def is_superset(new, old):
    """Whether `new` equals `old`, apart from added fields."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(is_superset(new.get(name), value) for name, value in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(is_superset, new, old, strict=True))
    return new == old


def test_a_home_of_0_1_0_upgrades_without_loss(
    run_release, write_home, start_api, database_url, tmp_path, monkeypatch
):
    written = write_home("0.1.0")
    (tmp_path / "home").rename(home := tmp_path / "moved")
    old = json.loads(written.replace(str(tmp_path / "home"), str(home)))

    def drop_and_interrupt(drop_old=schema.drop_old):
        drop_old()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(schema, "drop_old", drop_and_interrupt)
        open_engine(Settings(home=home, database_url=database_url))
    assert get_current_revision(open_engine(Settings(database_url=database_url), migrate=False)) == "0004"

    api = start_api(home=home, database_url=database_url, key="new")
    api.headers["Authorization"] = old["key"]
    assert api.read("/v1/audit", limit=1000)["items"] == old["audit"]
    check_same_responses(api, old)
    check_totals(api.service)
    check_dispute(api, "scan-3.png")

    api.work()
    assert {batch["status"] for batch in api.read("/v1/batches")["items"]} == {"done"}
    assert api.read(f"/v1/studies/{max(map(int, old['uploads']))}")["label"] == "glioma"
    check_record(api.service)
    check_reanalysis(api, old)

    old_worker = run_release(
        "0.1.0", "-c", "from cli.main import main; main()", "worker", BRAINSIEVE_DATABASE_URL=database_url
    )
    assert "needs a newer brainsieve" in old_worker.stderr


def check_same_responses(api, old):
    finished = [study for study in old["studies"] if study["finished_at"]]
    assert len(finished) == 16 and sum(bool(study["verdict"]) for study in finished) == 6
    disputed_ids = {api.ids()[name] for name in ("scan-3.png", "settled.png")}
    assert {study["id"] for study in api.studies(verdict="needs_review")} == disputed_ids
    for study in finished:
        actual = api.read(f"/v1/studies/{study['id']}")
        is_disputed = actual["id"] in disputed_ids
        verdict = actual["verdict"] if is_disputed or not study["verdict"] else study["verdict"]
        assert is_superset(actual, study | {"verdict": verdict}), (actual, study)
        assert actual["pipeline_version"] == "0.1.0"
    for id_, mask in old["masks"].items():
        assert api.get(f"/v1/studies/{id_}/mask").content.hex() == mask
    assert {id_: api.read(f"/v1/studies/{id_}")["id"] for id_ in old["uploads"]} == old["uploads"]
    for batch in old["batches"]:
        actual = api.read(f"/v1/batches/{batch['id']}")
        assert all(actual[name] == batch[name] for name in ("total", "reasons", "ignored", "reused"))
        results = api.studies(batch=batch["id"], status="done")
        assert Counter(study["label"] for study in results) == batch["labels"]
        assert Counter(study["final_label"] for study in results) == actual["labels"]
        assert len(api.names(batch=batch["id"])) == len(old["members"][str(batch["id"])])
    assert len(api.studies()) == len(old["studies"]) - 4  # four had a row for each model
    assert api.studies(search="SICK")[0]["verdict"]["decision"] == "confirmed"

    with api.service.engine.connect() as connection:
        rows = connection.execute(text("SELECT * FROM study_results WHERE status = 'done'")).mappings()
        view = json.loads(json.dumps([dict(row) for row in rows], default=str))
    before = {row["id"]: row for row in old["view"]}
    for row in view:
        for name, value in before[row["id"]].items():
            parse = json.loads if name == "lesions" and isinstance(value, str) else lambda same: same
            is_new_verdict = name.startswith("verdict") and (not value or row["id"] in disputed_ids)
            assert is_superset(parse(row[name]), parse(value)) or is_new_verdict, name

    lines = (old["pseudonymised"], api.get("/v1/export?format=jsonl&pseudonymise=true").text)
    previous, actual = (
        {s["id"]: s["patient_id"] for s in map(json.loads, text.splitlines())} for text in lines
    )
    renamed = [id_ for id_, pseudonym in actual.items() if pseudonym != previous[id_]]
    assert [api.read(f"/v1/studies/{id_}")["patient_id"] for id_ in renamed] == [
        "sub-01"
    ]  # of the second set


def check_reanalysis(api, old):
    """The next scan recomputes the results of the same studies, which keep their verdicts."""
    before = {study["id"]: study["verdict"] for study in api.studies()}
    assert api.read("/v1/summary")["outdated"] == len(api.studies(outdated=True)) == 9
    write_volume(api.archive / "first/a/sub-01/anat/sub-01_FLAIR.nii.gz", 9, tumor=True)
    api.scan()
    [uploaded] = api.studies(outdated=True)
    api.post(f"/v1/studies/{uploaded['id']}/recompute").raise_for_status()
    api.work()
    assert api.read("/v1/summary")["outdated"] == 0
    assert {study["id"]: study["verdict"] for study in api.studies()} == before
    [changed] = api.read("/v1/comparison", before="0.1.0")["items"]
    assert (changed["difference"], changed["after"]["patient_id"]) == ("newly_flagged", "sub-01")
    assert api.upload("new.png", b"x")["id"] > max(old["deleted"], *before)
    assert all(Path(study["mask"]).is_file() for study in api.studies(history=True, flagged=True))


def check_dispute(api, name):
    """0.1.0 had one result of the file confirmed, and later another rejected."""
    study_id = api.ids()[name]

    def get_verdict():
        verdict = api.read(f"/v1/studies/{study_id}")["verdict"]
        assert (name in api.names(verdict="pending")) == verdict["needs_review"]
        return verdict["label"], verdict["needs_review"]

    reviews = api.read(f"/v1/studies/{study_id}/history")["reviews"]
    assert [(review["action"], review["verdict"]["decision"]) for review in reviews] == [
        ("gave", "confirmed"),
        ("gave", "rejected"),
        ("disputed", "confirmed"),
    ]
    assert get_verdict() == ("glioma", True)
    api.review(study_id, "rejected").raise_for_status()
    assert get_verdict() == ("no_tumor", False)
    api.post(f"/v1/studies/{study_id}/verdict/undo").raise_for_status()
    assert get_verdict() == ("glioma", True)


@pytest.mark.slow
def test_a_home_and_backups_of_0_2_0_upgrade_without_loss(
    write_home, database_url, postgres_server, start_api, tmp_path
):
    first = json.loads(write_home("0.1.0"))
    descriptions = json.loads(write_home("0.2.0"))
    used_ids = [first["deleted"], *map(int, first["uploads"]), *(study["id"] for study in first["studies"])]
    last_ids = json.loads(read_members(tmp_path / "upgraded.tar.gz")["last-ids.json"])
    assert ("studies" in last_ids) == database_url.startswith("sqlite")

    def check_site(home, url, expected, disputed_names):
        api = start_api(home=home, database_url=url, key="new")
        api.headers["Authorization"] = first["key"]
        actual, expected = describe_home(api), deepcopy(expected)
        for study_id in (str(api.ids()[name]) for name in disputed_names):
            expected["histories"][study_id]["reviews"].append({"action": "disputed"})
            for study in (expected["studies"][study_id], *expected["histories"][study_id]["analyses"]):
                study["version"] += 1
                study["verdict"] = {} if study["current"] else study["verdict"]
        for section in expected:
            assert is_superset(actual[section], expected[section]), (actual[section], expected[section])
        assert sorted(api.names(verdict="needs_review")) == disputed_names
        model_results = [study for study in api.studies(status="done") if not study["outlined_by"]]
        assert api.studies(outdated=True) == model_results != []
        assert api.read("/v1/summary")["outdated"] == len(model_results)
        check_dispute(api, disputed_names[0])
        assert api.upload("new.png", write_picture(tmp_path / "new.png", 9).read_bytes())["id"] > max(
            used_ids
        )
        api.work()
        assert {batch["status"] for batch in api.read("/v1/batches")["items"]} == {"done"}
        check_record(api.service)
        assert run_command(api.service.settings, "backup", home / "next.tar.gz").exit_code == 0

    check_site(tmp_path / "home", database_url, descriptions["extended.tar.gz"], ["scan-3.png"])
    shutil.rmtree(tmp_path / "home")
    for name, target_url, disputed_names in (
        ("upgraded.tar.gz", postgres_server.create_database(), ["scan-3.png", "settled.png"]),
        ("extended.tar.gz", postgres_server.create_database(), ["scan-3.png"]),
        ("extended.tar.gz", "", ["scan-3.png"]),
    ):
        settings = Settings(home=Path(tempfile.mkdtemp(dir=tmp_path)), database_url=target_url)
        if name == "extended.tar.gz":  # any command creates today's schema, which is newer than the backup's
            assert run_command(settings, "status").exit_code == 0
        restored = run_command(settings, "restore", tmp_path / name)
        assert (restored.exit_code, restored.stderr) == (0, "")
        check_site(settings.home, settings.database_url, descriptions[name], disputed_names)


def test_the_id_counters_of_a_site_that_0_2_0_restored_are_repaired(database_url):
    engine = open_engine(Settings(database_url=database_url), migrate=False)
    with begin_migration(engine) as connection:
        migrate_to(connection, "0007")
        audit.record_event(connection, "test", "deleted", study_id=5000)
        audit.record_event(connection, "test", "restored")
        migrate_to(connection, "head")
        assert studies.reserve_id(connection) > 5000
    engine.dispose()
