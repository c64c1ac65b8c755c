import csv
import io
import json
from dataclasses import replace
from datetime import date
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from sqlalchemy import text, update

from brainsieve.cli.main import main
from brainsieve.db.queries import listing
from brainsieve.db.tables import analyses
from brainsieve.demo.dicom import write_series
from brainsieve.imaging.volume import scale_to_uint8
from brainsieve.pacs.client import Refused
from brainsieve.service.exports import flat, tables
from brainsieve.service.exports.pseudonyms import Pseudonyms
from brainsieve.training.dataset import read_cases
from tests.backups import run_command
from tests.redaction.test_redaction import WHITE, build_picture, burn_text
from tests.scanning import write_dicom, write_picture, write_pictures


def request_export(api, table_format, **query):
    content = api.get("/v1/export", params={"format": table_format, **query}).raise_for_status().content
    if table_format == "csv":
        return list(csv.DictReader(io.StringIO(content.decode(), newline="")))
    if table_format == "jsonl":
        return [json.loads(line) for line in content.splitlines()]
    return pq.read_table(io.BytesIO(content)).to_pylist()


def parse_cell(cell, expected_value):
    if not cell:
        return None
    return json.loads(cell) if isinstance(expected_value, bool) else type(expected_value)(cell)


def write_study(directory, study, **tags):
    for file in write_dicom(directory, study, tumor=True):
        dataset = pydicom.dcmread(file)
        dataset.update(tags)
        dataset.save_as(file)


@pytest.fixture
def command(api, monkeypatch):
    """Runs `brainsieve export` on the API's database."""
    monkeypatch.setenv("BRAINSIEVE_HOME", str(api.service.settings.home))
    return lambda *words: CliRunner().invoke(main, ["export", *map(str, words)], catch_exceptions=False)


def test_the_formats_and_the_view_agree_with_the_api(any_api, monkeypatch):
    api = any_api
    monkeypatch.setattr(listing, "_PAGE", 2)
    monkeypatch.setattr(flat, "_ROW_GROUP_SIZE", 3)
    write_pictures(api.archive, 3)
    write_dicom(api.archive / "tête", "study", tumor=True)
    Image.new("L", (64, 64)).save(api.archive / "blank.png")
    api.scan()
    api.review(api.ids()["tête"], "confirmed")
    with api.service.engine.begin() as connection:  # as a volume has more features than a picture
        last = analyses.c.study_id == api.studies(status="done")[0]["id"]
        connection.execute(update(analyses).where(last).values(features={"area": 1.0, "depth": 2.0}))

    lines, rows, texts = (request_export(api, table_format) for table_format in ("jsonl", "parquet", "csv"))
    assert len(lines) == 5
    with api.service.engine.connect() as connection:
        view = connection.execute(text("SELECT * FROM study_results ORDER BY id")).mappings().all()
    for line, row, cells, viewed in zip(lines, rows, texts, view, strict=True):
        assert api.read(f"/v1/studies/{line['id']}").items() >= line.items()
        assert row == {name: parse_cell(cell, row[name]) for name, cell in cells.items()}
        for name in (
            "id",
            "source",
            "status",
            "reason",
            "label",
            "tumor_volume_ml",
            "psnr",
            "mask",
            "accession",
        ):
            assert line[name] == row[name] == viewed[name]
        assert row["verdict_label"] == viewed["verdict_label"] == (line["verdict"] or {}).get("label")
        assert row["probability_glioma"] == (line["probabilities"] or {}).get("glioma")
        assert json.loads(row["lesions"] or "null") == line["lesions"]
        assert viewed["lesions"] == line["lesions"] or json.loads(viewed["lesions"]) == line["lesions"]
        for name in ("area", "depth"):
            assert row[f"feature_{name}"] == (line["features"] or {}).get(name)
    assert len(request_export(api, "csv", flagged=True)) == 2
    assert [request_export(api, kind, label="other") for kind in ("csv", "jsonl", "parquet")] == [[], [], []]


def test_formulas_in_tags_and_names_are_escaped(api):
    write_study(
        api.archive / "a", "a", PatientID="=1+1", AccessionNumber="@SUM(A1)", StudyDescription="-2;+3"
    )
    api.upload("=2+2.png", b"x")
    api.scan()
    upload, study = request_export(api, "csv")
    assert upload["source"] == "'=2+2.png"
    assert [study[name] for name in ("patient_id", "accession", "description")] == [
        "'=1+1",
        "'@SUM(A1)",
        "'-2;'+3",
    ]
    assert request_export(api, "parquet")[1]["patient_id"] == "=1+1"


@given(st.text(alphabet='=+-@;,\t\r\n "a'))
@example("a;=1")
def test_no_cell_is_a_formula_whatever_the_separator(value):
    [escaped], line = flat.escape_formulas(pa.array([value])).to_pylist(), io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow([1, escaped])
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(line.getvalue(), newline=""), delimiter=separator)
        assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]
    assert escaped.replace("'", "") == value


def test_pseudonymised_export_has_no_identifiers_and_stays_joinable(any_api):
    api = any_api
    tags = {"PatientID": "ROE77", "StudyDescription": "Roe brain", "SeriesDescription": "Roe FLAIR"}
    write_study(api.archive / "Roe 1", "first", **tags, StudyDate="20200101", AccessionNumber="ROE1")
    write_study(api.archive / "Roe 2", "second", **tags, StudyDate="20200131", AccessionNumber="ROE2")
    write_study(api.archive / "Roe 3", "third", **tags, IssuerOfPatientID="ROE CLINIC")
    write_picture(api.archive / "Roe.png", 1)
    api.scan()
    ids = api.ids()
    api.put(
        f"/v1/studies/{ids['Roe 1']}/verdict",
        json={"decision": "confirmed"},
        headers=api.key("roe", "submit"),
    )
    plain = {study["id"]: study for study in request_export(api, "jsonl")}
    first = plain[ids["Roe 1"]]
    traces = [
        "roe",
        "archive",
        "2020-01-31",
        first["study_uid"],
        first["series"][0]["uid"],
        first["created_at"][:10],
    ]
    for table_format in ("csv", "jsonl", "parquet"):
        assert all(trace in repr(request_export(api, table_format)).lower() for trace in traces)
        hidden = repr(request_export(api, table_format, pseudonymise=True)).lower()
        assert [trace for trace in traces if trace in hidden] == []

    lines = request_export(api, "jsonl", pseudonymise=True)
    assert lines == request_export(api, "jsonl", pseudonymise=True)
    hidden = {study["id"]: study for study in lines}
    one, two, namesake, image_file = (hidden[ids[name]] for name in ("Roe 1", "Roe 2", "Roe 3", "Roe.png"))
    assert one["patient_id"] == two["patient_id"] != namesake["patient_id"]
    assert image_file["patient_id"] is None
    assert (date.fromisoformat(two["study_date"]) - date.fromisoformat(one["study_date"])).days == 30
    assert (one["features"], one["verdict"]["label"]) == (first["features"], "glioma")
    assert Pseudonyms(b"another site").apply(first, "")["patient_id"] != one["patient_id"]


def test_the_command_writes_a_private_file_or_standard_output(api, command, tmp_path):
    write_pictures(api.archive, 4)
    api.scan()
    out = tmp_path / "new" / "flagged.parquet"
    assert command("--format", "parquet", "--out", out, "--flagged").exit_code == 0
    assert pq.read_table(out).to_pylist() == request_export(api, "parquet", flagged=True)
    assert (out.stat().st_mode & 0o777, list(out.parent.iterdir())) == (0o600, [out])
    assert command("--format", "csv", "--out", "-").stdout_bytes == api.get("/v1/export").content
    assert api.read("/v1/audit", action="exported")["items"][-1]["actor"].startswith("local:")
    assert "no batch 9" in command("--format", "csv", "--out", out, "--batch", 9).stderr


def test_the_command_filters_on_either_label_and_names_unmatched_ids(api, command):
    write_dicom(api.archive / "sick", "sick", tumor=True, PatientID="Ab-1")
    api.scan()
    api.review(api.ids()["sick"], "rejected").raise_for_status()
    for option, expected_count in (("--label", 0), ("--model-label", 1)):
        done = command("--format", "jsonl", "--out", "-", option, "glioma", "--patients", "aB-1,Nobody")
        assert len(done.stdout.splitlines()) == expected_count
        assert done.stderr == "No study has 1 of the --patients: Nobody\n"


def test_a_failed_export_leaves_the_earlier_file(api, command, tmp_path, monkeypatch):
    api.scan(write_picture(api.archive / "a.png", 1))
    out = tmp_path / "out" / "results.csv"
    command("--format", "csv", "--out", out)
    before = out.read_bytes()
    monkeypatch.setattr(tables, "list_classes_and_features", lambda *_: (["glioma", "no_tumor"], []))
    assert "export again" in command("--format", "csv", "--out", out).stderr
    assert (out.read_bytes(), list(out.parent.iterdir())) == (before, [out])


@pytest.mark.parametrize("kind", ["seg", "sr"])
def test_the_command_writes_dicom_for_each_tumour_in_dicom(api, command, tmp_path, kind):
    write_dicom(api.archive / "sick", "sick", tumor=True)
    write_dicom(api.archive / "healthy", "healthy")
    write_picture(api.archive / "sick.png", 1, tumor=True)
    api.scan()
    done = command("--format", kind, "--out", tmp_path / "out")
    assert (done.exit_code, "not DICOM" in done.stderr) == (0, True)
    [file] = (tmp_path / "out").iterdir()
    dataset, study = pydicom.dcmread(file), api.read(f"/v1/studies/{api.ids()['sick']}")
    assert (dataset.Modality, dataset.StudyInstanceUID) == (kind.upper(), study["study_uid"])
    assert "cannot be pseudonymised" in command("--format", kind, "--out", tmp_path, "--pseudonymise").stderr
    api.post("/v1/labels", json={"name": "metastasis"}).raise_for_status()
    api.review(study["id"], "relabelled", "metastasis")
    api.review(api.ids()["healthy"], "rejected")
    assert "has no mask" in command("--format", kind, "--out", tmp_path / "out").stderr
    assert (
        b"metastasis" in file.read_bytes() and pydicom.dcmread(file).SOPInstanceUID != dataset.SOPInstanceUID
    )
    api.review(study["id"], "rejected")
    assert "a reviewer rejected" in command("--format", kind, "--out", tmp_path / "later").stderr
    assert not any((tmp_path / "later").iterdir())


def test_training_export_is_readable_by_train(api, command, tmp_path, monkeypatch):
    write_pictures(api.archive, 6)
    write_dicom(api.archive / "Roe", "sick", tumor=True)
    api.scan()
    out, ids = tmp_path / "training", api.ids()
    assert "no chosen study has a verdict" in command("--format", "training", "--out", out).stderr
    decisions = {
        "Roe": "confirmed",
        "scan-0.png": "confirmed",
        "scan-2.png": "rejected",
        "scan-3.png": "rejected",
    }
    for name, decision in decisions.items():
        api.review(ids[name], decision)
    api.review(ids["scan-1.png"], "relabelled", "tumor")
    assert command("--format", "training", "--out", out).exit_code == 0

    found = {}
    for case in read_cases(out):
        [scan] = case.scans
        volume = scan.volume()
        truth = scan.truth(volume)
        if truth is not None and case.has_tumor:
            assert (truth == (volume.voxels == 255)).all()
        found[int(scan.images[0].name.partition(".")[0])] = (case.label, scan.sequence, truth is not None)
    assert found == {
        ids["Roe"]: ("glioma", "flair", True),
        ids["scan-0.png"]: ("no_tumor", "unknown", True),
        ids["scan-1.png"]: ("tumor", "unknown", True),
        ids["scan-2.png"]: ("tumor", "unknown", False),  # missed, so there is no outline
        ids["scan-3.png"]: ("no_tumor", "unknown", True),
    }
    assert not any(word in (out / "volumes.csv").read_text() for word in ("Roe", "SYN"))
    assert "not empty" in command("--format", "training", "--out", out).stderr

    (api.archive / "scan-0.png").unlink()
    partial = command("--format", "training", "--out", tmp_path / "partial")
    assert (partial.exit_code, len(read_cases(tmp_path / "partial"))) == (1, 4)

    monkeypatch.setattr("brainsieve.ingest.open_study", Mock(side_effect=Refused("the PACS refused")))
    assert "5  the PACS refused" in command("--format", "training", "--out", tmp_path / "refused").stderr


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_pseudonymised_training_export_cleans_or_leaves_out_text_and_says_which(api, command, tmp_path):
    metadata, out = PngImagePlugin.PngInfo(), tmp_path / "training"
    metadata.add_text("Author", "DOE^JANE")
    for name, origin in {"clean": None, "corner": (4, 4), "brain": (120, 80)}.items():
        plane = build_picture(margin=32).voxels[0]
        if origin:
            burn_text(plane, *origin, 0.9 * WHITE)
        Image.fromarray(scale_to_uint8(plane).clip(0, 250)).save(
            api.archive / f"{name}.png", pnginfo=metadata
        )
    single_slice = replace(build_picture(), voxels=scale_to_uint8(build_picture().voxels))
    write_series(single_slice, api.archive / "declared", BurnedInAnnotation="YES")
    api.scan()
    ids = api.ids()
    for study_id in ids.values():
        api.review(study_id, "confirmed").raise_for_status()
    done = command("--format", "training", "--pseudonymise", "--out", out)
    assert (done.exit_code, "Cleaned" in done.stderr, "Left out" in done.stderr) == (0, True, True)
    left_out = {int(row["id"]): row["reason"] for row in read_csv(out / "left-out.csv")}
    assert left_out.keys() == set(ids.values()) - {ids["clean.png"], ids["corner.png"]}
    assert len(left_out) == 2 and all("burned-in text" in reason for reason in left_out.values())
    assert [int(row["id"]) for row in read_csv(out / "cleaned.csv")] == [ids["corner.png"]]
    clean, cleaned = (out / f"slices/{ids[name]}.png" for name in ("clean.png", "corner.png"))
    assert set((out / "slices").iterdir()) == {clean, cleaned}
    assert b"DOE" not in cleaned.read_bytes() and not np.asarray(Image.open(cleaned))[:24].any()
    assert {(out / name).stat().st_mode & 0o777 for name in list_files(out)} == {0o600}


@pytest.mark.parametrize("export_format", ["bids", "nnunet", "seg", "sr"])
def test_a_re_export_removes_a_deleted_study_and_keeps_the_users_files(api, command, tmp_path, export_format):
    for name in ("kept", "deleted"):
        write_dicom(api.archive / name, name, tumor=True, PatientID=f"patient-{name}")
    api.scan()
    out, fresh = tmp_path / "out", tmp_path / "fresh"
    out.mkdir(mode=0o755)
    assert command("--format", export_format, "--out", out).exit_code == 0
    first_names = list_files(out)
    assert {(out / name).stat().st_mode & 0o777 for name in first_names} == {0o600}
    user_names = {"notes.txt", f"99.{export_format}.dcm", "sub-mine/sub-mine_sessions.tsv"}
    user_names |= {f"{name}.bak" for name in first_names if name.endswith("_sessions.tsv")}
    for name in user_names:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("the user's")
    api.delete(f"/v1/studies/{api.ids()['deleted']}").raise_for_status()
    for directory in (out, fresh):
        assert command("--format", export_format, "--out", directory).exit_code == 0
    assert list_files(out) == list_files(fresh) | user_names and list_files(fresh) < first_names
    assert not any(b"patient-deleted" in (out / name).read_bytes() for name in list_files(out))


def test_a_cohort_written_without_a_table_manifest_loses_its_stale_tables_and_drafts(api, command, tmp_path):
    write_dicom(api.archive / "head", "head")
    api.scan()
    command("--format", "bids", "--out", out := tmp_path / "out")
    expected_names = list_files(out)
    (out / ".brainsieve/tables").rename(out / ".brainsieve/participants.tsv.draft")
    (out / "sub-7").mkdir()
    (out / "sub-7/sub-7_sessions.tsv").touch()
    command("--format", "bids", "--out", out)
    assert list_files(out) == expected_names and not (out / "sub-7").exists()


def test_the_format_defaults_to_the_suffix_of_the_output_file(api, tmp_path):
    write_pictures(api.archive, 2)
    api.scan()
    assert (
        run_command(api.service.settings, "export", "--flagged", "--out", tmp_path / "a.JSONL").exit_code == 0
    )
    assert json.loads((tmp_path / "a.JSONL").read_text())["final_label"] == "glioma"
    assert "give --format" in run_command(api.service.settings, "export", "--out", tmp_path / "a.txt").stderr
