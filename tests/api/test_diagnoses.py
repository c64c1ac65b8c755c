"""Imported diagnoses give studies their reference labels, which can be withdrawn."""

import csv
import json
import shutil
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainsieve.db import tables
from brainsieve.db.record import diagnosis_imports, references
from brainsieve.db.record.reference_rules import Match, decide_label
from brainsieve.schema.diagnoses import RowCause
from brainsieve.schema.search_terms import TermKind
from brainsieve.schema.selection import Selection
from brainsieve.service.exports.training import export_training
from brainsieve.settings import Settings
from tests.api.test_final_labels import read_csv
from tests.api.test_review_requests import get_requests
from tests.backups import run_command
from tests.diagnoses import build_workbook, import_diagnoses
from tests.scanning import (
    check_record,
    check_totals,
    count,
    write_dicom,
    write_picture,
    write_pictures,
    write_volume,
)
from tests.serving import Api, get_problem_detail

ROUTE = "/v1/diagnoses/imports"


def write_study(api, name, patient, day="20200301", *, tumor=False, **tags):
    tags = {"PatientID": patient, "StudyDate": day, "AccessionNumber": name, **tags}
    write_dicom(api.archive / name, name, tumor=tumor, **tags)


def post_file(api, content, **other_files):
    return api.post(ROUTE, files={"file": ("registry.csv", content), **other_files})


def import_rows(api, content):
    """Return the cause of each reported row, by row number."""
    report = post_file(api, content).raise_for_status().json()
    return {problem["row"]: problem["cause"] for problem in report["problems"]}


def get_references(api):
    check_totals(api.service)
    return {
        Path(study["source"]).name: study["reference_label"]
        for study in api.studies()
        if study["reference_label"]
    }


def build_match(index, label, days_after=None, *, kind=TermKind.PATIENT_ID, import_id=1):
    """Return the match of a study that is `days_after` a diagnosis, or of an undated diagnosis."""
    day = None if days_after is None else str(date(2020, 1, 1) - timedelta(days_after))
    return Match(index, import_id, index, kind, label, day, True, 1, 1, "2020-01-01")


def test_a_reference_ranks_between_reviewer_and_model_until_it_is_withdrawn(any_api):
    api = any_api
    write_study(api, "missed", "P", "20200301")
    write_study(api, "later", "P", "20210301")
    write_study(api, "false", "Q", tumor=True)
    write_study(api, "reviewed", "R", tumor=True)
    batch_id = api.scan()
    api.review(api.ids()["reviewed"], "confirmed").raise_for_status()
    before, site_before = api.studies(), api.read("/v1/site")
    content = "accession,diagnosis\nMISSED,acoustic neuroma\nfalse,normal\nreviewed,Meningeom\nx,GBM"
    content += "\nlater,G35"
    report = post_file(api, content, map=("map.csv", "Meningeom,meningioma")).raise_for_status().json()
    assert report["labels"] == {"schwannoma": 1, "no_tumor": 1, "meningioma": 1}
    problems = [(problem["row"], problem["cause"], problem["value"]) for problem in report["problems"]]
    assert problems == [(5, "no_study", "x"), (6, "not_a_tumor", "G35")]
    expected = [
        ("false", "no_tumor", "reference"),
        ("later", "no_tumor", "model"),
        ("missed", "schwannoma", "reference"),
        ("reviewed", "glioma", "reviewer"),
    ]
    for rows in (api.studies(), read_csv(api)):
        assert (
            sorted((row["accession"], row["final_label"], row["final_label_source"]) for row in rows)
            == expected
        )
    assert api.names(label="schwannoma") == api.names(flagged=True, model_flagged=False) == ["missed"]
    assert api.read(f"/v1/batches/{batch_id}")["labels"] == {"no_tumor": 2, "schwannoma": 1, "glioma": 1}
    assert get_requests(api) == {"later": ("confirmed_prior", "missed")}
    assert api.read("/v1/site")["labels"] == ["schwannoma"]
    api.work()
    assert (
        api.studies(search="later")[0]["change"]
        != next(one for one in before if one["accession"] == "later")["change"]
    )
    check_record(api.service)

    submitter = api.key("submitter", "submit")
    assert api.delete(f"{ROUTE}/{report['id']}", headers=submitter).status_code == 403
    assert api.post(ROUTE, files={"file": ("a.csv", content)}, headers=submitter).status_code == 403
    assert "no import" in get_problem_detail(api.delete(f"{ROUTE}/99"), 404)
    assert "no rows" in get_problem_detail(post_file(api, "name,diagnosis\nP,GBM"), 422)
    withdrawn = api.delete(f"{ROUTE}/{report['id']}").json()
    assert (withdrawn["state"], withdrawn["withdrawn_by"], withdrawn["study_count"]) == (
        "withdrawn",
        "root",
        3,
    )
    assert api.read(ROUTE)["items"] == [withdrawn] == [api.delete(f"{ROUTE}/{report['id']}").json()]
    api.work()
    assert (api.studies(), api.read("/v1/site")) == (before, site_before)
    [diagnosis] = api.read(f"/v1/studies/{api.ids()['missed']}/history")["diagnoses"]
    assert (
        diagnosis.items()
        >= {"label": "schwannoma", "is_in_effect": False, "withdrawn_at": withdrawn["withdrawn_at"]}.items()
    )
    actions = [event["action"] for event in api.read("/v1/audit")["items"] if "diagnoses" in event["action"]]
    assert actions == ["withdrew_diagnoses", "imported_diagnoses"]
    check_record(api.service)


def test_dates_and_identifiers_select_the_studies(api):
    for year in (2015, 2020, 2023):
        write_study(api, f"p{year}", "000123", f"{year}0301")
        write_study(api, f"n{year}", "N", f"{year}0301", tumor=True)
    write_study(api, "undated", "U", None)
    write_study(api, "east", "K1", IssuerOfPatientID="east")
    write_study(api, "west", "K1", IssuerOfPatientID="west")
    write_study(api, "short", "7")
    write_study(api, "padded", "07")
    api.scan()
    rows = [
        "123,GBM,2020-05-01",
        "N,normal,2020-03-02",
        "N,normal,2010-03-02",
        "U,GBM,2020-05-01",
        "K1,GBM,",
        "7,GBM,",
    ]
    causes = import_rows(api, "\n".join(["patient_id,diagnosis,date", *rows]))
    assert causes == {
        4: "outside_dates",
        5: "undated_study",
        6: "ambiguous_identifier",
        7: "ambiguous_identifier",
    }
    expected = {"p2020": "glioma", "p2023": "glioma", "n2020": "no_tumor"}
    assert get_references(api) == expected
    assert import_rows(api, "patient_id,diagnosis\n7,D32.0\n07,D35.2\n0007,GBM\nAnonymous,GBM") == {
        4: "no_study",
        5: "ambiguous_identifier",
    }
    rows = ["east,K1,GBM", "east,K1,normal", "west,Y,GBM", "p2023,123,C79.31"]
    causes = import_rows(api, "\n".join(["accession,patient_id,diagnosis", *rows]))
    assert causes == {2: "conflict", 3: "conflict", 4: "other_patient"}
    assert get_references(api) == expected | {
        "short": "meningioma",
        "padded": "pituitary",
        "p2023": "metastasis",
    }


@pytest.mark.slow
def test_later_scans_and_deletions_keep_each_diagnosis_with_its_patient(any_api):
    api = any_api
    for name, patient in (("p1", "P"), ("n1", "N"), ("east", "K1"), ("west", "K1")):
        write_study(api, name, patient, IssuerOfPatientID=name if patient == "K1" else "a")
    api.scan()
    import_rows(api, "patient_id,diagnosis\nP,D32.0\nN,normal\nK1,GBM\nNEW,C79.3")
    for name, patient, issuer in (
        ("p2", "P", "a"),
        ("n2", "N", "a"),
        ("namesake", "P", "b"),
        ("new", "NEW", "a"),
    ):
        write_study(api, name, patient, "20210301", tumor=True, IssuerOfPatientID=issuer)
    api.scan()
    expected = {"p1": "meningioma", "p2": "meningioma", "n1": "no_tumor", "new": "metastasis"}
    assert get_references(api) == expected
    assert sorted(api.names(final_label_source="reference")) == sorted(expected)
    for name in ("east", "namesake", "p1", "p2", "n1", "new"):
        api.delete(f"/v1/studies/{api.ids()[name]}").raise_for_status()
        expected.pop(name, None)
        assert get_references(api) == expected
    assert count(api.service, tables.diagnoses) == 1  # that of N, who has another study


@pytest.mark.slow
def test_an_ambiguous_patient_id_applies_once_its_patients_are_merged(api):
    for root, session in (("a", 1), ("b", 2)):
        write_volume(
            api.archive / f"{root}/sub-k/ses-{session}/anat/sub-k_ses-{session}_FLAIR.nii.gz", session
        )
    api.scan()
    assert import_rows(api, "participant_id,diagnosis\nsub-k,GBM") == {2: "ambiguous_identifier"}
    shutil.copytree(api.archive / "a", api.archive / "b", dirs_exist_ok=True)
    api.scan(api.archive / "b")
    assert [study["final_label"] for study in api.studies()] == ["glioma", "glioma"]
    check_record(api.service)


def test_a_source_is_any_suffix_of_one_study_path(api, tmp_path):
    for seed, name in enumerate(("a/scan.png", "b/scan.png", "b/other.png")):
        write_picture(api.archive / name, seed)
    write_picture(api.archive / "c/copy.png", 2)
    api.scan()
    rows = [
        "scan.png,GBM",
        f"{api.archive}/a/scan.png,D32.0",
        ".\\B\\scan.png,D35.2",
        "copy.png,D33.3",
        "c/scan.png,GBM",
    ]
    assert import_rows(api, "\n".join(["source,diagnosis", *rows])) == {
        2: "ambiguous_identifier",
        6: "no_study",
    }
    labels = {study["source"].removeprefix(str(api.archive)): study["final_label"] for study in api.studies()}
    assert labels == {"/a/scan.png": "meningioma", "/b/scan.png": "pituitary", "/b/other.png": "schwannoma"}
    export_training(api.service, Selection(final_label_source="reference"), tmp_path / "training")
    with (tmp_path / "training/slices.csv").open() as file:
        assert sorted(row["label"] for row in csv.DictReader(file)) == sorted(labels.values())


def test_a_large_import_that_fails_midway_is_withdrawn(api, monkeypatch):
    write_pictures(api.archive, 4)
    api.scan()
    monkeypatch.setattr(references, "MAX_STUDIES_PER_UPDATE", 2)
    monkeypatch.setattr(diagnosis_imports, "_MAX_TRANSACTION_SECONDS", -1)
    monkeypatch.setattr(diagnosis_imports, "_PAUSE_SECONDS", 0)
    content = "source,diagnosis\n" + "".join(f"scan-{number}.png,D32.0\n" for number in range(4))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(diagnosis_imports.labels, "add_imported_labels", lambda *_: 1 / 0)
        import_diagnoses(api.service.engine, content)
    assert ([item["state"] for item in api.read(ROUTE)["items"]], get_references(api)) == (["withdrawn"], {})
    assert import_diagnoses(api.service.engine, content).study_count == len(get_references(api)) == 4


@pytest.mark.slow
def test_the_commands_import_a_workbook_and_withdraw_it_after_a_restore(api, tmp_path):
    write_study(api, "00417", "P")
    api.scan()
    (path := tmp_path / "registry.xlsx").write_bytes(
        build_workbook(Cases=[["Accession No.", "Diagnosis"], [417, "D32.0"], [418, "?glioma"]])
    )
    output = run_command(api.service.settings, "import-diagnoses", path).stdout
    assert f"Sheet Cases, row 3 (?glioma): {RowCause.UNCERTAIN_DIAGNOSIS.text}" in output
    assert "Studies labelled: 1" in output
    assert run_command(api.service.settings, "backup", tmp_path / "site.tar.gz").exit_code == 0
    (directory := tmp_path / "restored").mkdir()
    settings = Settings(home=directory / "home")
    assert run_command(settings, "restore", tmp_path / "site.tar.gz").exit_code == 0
    with closing(Api(directory, key="second")) as restored:
        assert get_references(restored) == {"00417": "meningioma"}
        import_id = json.loads(run_command(settings, "diagnoses", "list", "--json").stdout)["id"]
        assert run_command(settings, "diagnoses", "withdraw", import_id).exit_code == 0
        assert "withdrawn" in run_command(settings, "diagnoses", "list").stdout
        assert get_references(restored) == {}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("glioma", -180)], "glioma"),
        ([("glioma", -181)], None),
        ([("no_tumor", 30)], "no_tumor"),
        ([("no_tumor", 31), ("no_tumor", -31)], None),
        ([("glioma", 3000), ("metastasis", 400)], "metastasis"),
        ([("glioma", -120), ("no_tumor", 0)], "no_tumor"),
        ([("glioma", -20), ("no_tumor", 0)], None),
        ([("glioma", 3000), ("no_tumor", None)], "glioma"),
        ([("glioma", None), ("tumor", None)], "glioma"),
        ([("glioma", None), ("meningioma", None)], "tumor"),
        ([("tumor", None), ("no_tumor", None)], None),
    ],
)
def test_the_nearest_diagnosis_decides(rows, expected):
    assert decide_label([build_match(index, *row) for index, row in enumerate(rows)]).label == expected


def test_a_newer_import_corrects_an_older_one_of_the_same_rank():
    older, newer = build_match(1, "glioma"), build_match(2, "meningioma", import_id=2)
    assert decide_label([older, newer]).causes == {1: RowCause.SUPERSEDED, 2: None}
    assert decide_label([older._replace(kind=TermKind.ACCESSION), newer]).label == "glioma"


@given(
    st.lists(st.tuples(st.sampled_from(["no_tumor", "tumor", "glioma"]), st.integers(-400, 400)), max_size=5)
)
def test_a_study_is_cleared_only_by_a_concurrent_normal_without_a_concurrent_tumor(rows):
    matches = [build_match(index, *row) for index, row in enumerate(rows)]
    concurrent_labels = {label for label, days_after in rows if abs(days_after) <= 30}
    assert (decide_label(matches).label == "no_tumor") == (concurrent_labels == {"no_tumor"})
    assert decide_label(matches) == decide_label(reversed(matches))
