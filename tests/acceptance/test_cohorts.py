"""The commands of docs/cohorts.md, and the files that they write."""

import csv
import gzip
import json
import re
import shlex
import subprocess
import sys
from contextlib import closing
from datetime import date
from pathlib import Path

import nibabel
import numpy as np
import pytest
from sqlalchemy import insert

import brainsieve
from brainsieve.db.queries import views
from brainsieve.db.record import reviews
from brainsieve.db.tables import site_secrets
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from tests.api.test_cohort_exports import download_files, start_export
from tests.backups import read_tree
from tests.scanning import create_site_service
from tests.servers import Site
from tests.serving import Api

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/cohorts.md"
COMMANDS = [shlex.split(line)[1:] for line in re.findall(r"^brainsieve .*", PAGE.read_text(), re.MULTILINE)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("cohorts")) as site:
        # With a random secret, a shifted date would at times equal the true date of another visit.
        with create_site_service(site).engine.begin() as connection:
            connection.execute(insert(site_secrets).values(name="pseudonyms", value=bytes(32)))
        for command in COMMANDS:
            site.run(*command)
        yield site


def read_table(path):
    return list(
        csv.DictReader(path.read_text().splitlines(), delimiter="\t" if path.suffix == ".tsv" else ",")
    )


def test_the_demo_has_every_outcome(site):
    found = [json.loads(line) for line in site.run("demo", "--json").stdout.splitlines()]
    assert {study["status"] for study in found} == {"done", "skipped", "failed"}
    assert "no_tumor" in {study["label"] for study in found}
    assert any(Path(study["mask"]).is_file() for study in found if study["mask"])


def test_the_growing_tumour_is_listed(site):
    (row,) = read_table(site.folder / "growing.csv")
    assert row["patient_id"] == "SYN-GROWS"
    assert 80 < float(row["latest_change_volume_percent"]) < 130
    assert [row["change_trend"] for row in read_table(site.folder / "their-studies.csv")] == [
        "",
        "stable",
        "growing",
    ]


def test_the_cohort_is_valid_bids_with_the_names_and_intervals_of_its_table(site):
    cohort, rows = site.folder / "cohort", read_table(site.folder / "cohort.csv")
    validator = Path(sys.executable).with_name("bids-validator-deno")
    completed = subprocess.run(
        [validator, cohort, "--recursive", "--ignoreWarnings"], capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout
    subjects = {row["patient_id"]: row["participant_id"] for row in read_table(cohort / "participants.tsv")}
    assert len(rows) >= 3
    date_shifts = set()
    for row in rows:
        subject = subjects[row["patient_id"]]
        sessions = {
            item["session_id"]: item for item in read_table(cohort / subject / f"{subject}_sessions.tsv")
        }
        acquired = date.fromisoformat(sessions[f"ses-{row['id']}"]["acq_time"][:10])
        assert 1920 < acquired.year <= 1925
        date_shifts.add((subject, date.fromisoformat(row["study_date"]) - acquired))
        mask = nibabel.load(
            next(cohort.glob(f"derivatives/brainsieve/{subject}/ses-{row['id']}/anat/*mask.nii.gz"))
        )
        millilitres = mask.get_fdata().sum() * np.prod(mask.header.get_zooms()) / 1000
        assert millilitres == pytest.approx(float(row["tumor_volume_ml"]), rel=0.01)
    assert len(list(cohort.glob("sub-*/ses-*"))) == len(rows)
    assert len(date_shifts) == len(subjects) < len(rows)
    assert "shifted" in (cohort / "README").read_text()


@pytest.mark.slow
def test_the_pseudonymised_zip_equals_the_commands_cohort(site, tmp_path):
    filters = {"label": "glioma", "min_volume": 10, "sequences": ["flair", "t1c"]}
    with closing(Api(tmp_path, home=site.home)) as api:
        path = start_export(api, "bids", pseudonymise=True, **filters)
        api.work()
        files = download_files(api, path)
    written_files = read_tree(site.folder / "cohort")
    assert files == {
        name: written_files[name] for name in written_files if not name.startswith(".brainsieve/")
    }


@pytest.mark.slow
def test_the_library_measures_the_same_change_as_the_record(site):
    rows = read_table(site.folder / "their-studies.csv")
    changes = [result.change for result in brainsieve.scan(row["source"] for row in rows)]
    assert changes[0] is None
    for row, change in zip(rows[1:], changes[1:], strict=True):
        assert (change.trend, change.new_lesions) == (row["change_trend"], int(row["change_new_lesions"]))
        assert change.volume_percent == pytest.approx(float(row["change_volume_percent"]), abs=0.2)


def test_no_identifier_is_left_in_any_file(site):
    files = [
        file
        for name in ("cohort", "Dataset001_Tumours")
        for file in (site.folder / name).rglob("*.*")
        if file.is_file()
    ]
    assert len(files) > 40
    for file in files:
        content = gzip.open(file).read(352) if file.suffix == ".gz" else file.read_bytes()  # noqa: SIM115
        assert not re.search(rb"SYN|Synthetic|2\.25\.|2024-?(01-?15|05-?20|09-?23)|demo|POST GD", content), (
            file
        )


def test_defacing_preserves_brain_and_tumour(site):
    (row,) = [row for row in read_table(site.folder / "Dataset001_Tumours/cases.csv") if row["id"] == "5"]
    head, tumor = make_head(1, tumor="glioma")
    image = nibabel.load(site.folder / f"Dataset001_Tumours/imagesTr/{row['case']}_0000.nii.gz")
    voxels = np.asarray(image.dataobj).T
    x, y, z = nibabel.affines.apply_affine(
        head.affine, np.indices(voxels.shape).transpose(1, 2, 3, 0)
    ).transpose(3, 0, 1, 2)
    brain, face = (
        ((x / 62) ** 2 + ((y + 2) / 80) ** 2 + ((z - 4) / 64) ** 2 < 1) & (z > -15),
        (y > 72) & (z < -42),
    )
    np.testing.assert_array_equal(voxels[brain | tumor], head.voxels[brain | tumor])
    assert (head.voxels[face] > 200).mean() > 0.05
    assert voxels[face].max() == head.voxels.min()


def test_nnunet_has_channels_and_labels_on_one_grid(site):
    directory = site.folder / "Dataset001_Tumours"
    described, labels = (
        json.loads((directory / "dataset.json").read_text()),
        sorted(directory.glob("labelsTr/*")),
    )
    assert (described["channel_names"], described["numTraining"]) == ({"0": "flair", "1": "t1c"}, len(labels))
    for path in labels:
        label = nibabel.load(path)
        flair, contrast = (
            nibabel.load(directory / "imagesTr" / path.name.replace(".nii", f"_000{n}.nii")) for n in (0, 1)
        )
        assert all(
            item.shape == label.shape and np.allclose(item.affine, label.affine) for item in (flair, contrast)
        )
        assert contrast.get_fdata()[label.get_fdata() == 3].mean() > 1.5 * np.median(
            contrast.get_fdata()[flair.get_fdata() > 300]
        )


def test_an_export_resumes_and_is_never_mixed_with_another(site):
    command, images = COMMANDS[-1], sorted((site.folder / "Dataset001_Tumours/imagesTr").iterdir())
    lost, stamp = images[0].read_bytes(), images[-1].stat().st_mtime_ns
    images[0].unlink()
    site.run(*command)
    assert (images[0].read_bytes(), images[-1].stat().st_mtime_ns) == (lost, stamp)
    with_faces = site.run(*(word for word in command if word != "--pseudonymise"), check=False)
    assert "other options" in with_faces.stderr


def test_a_pseudonymised_training_export_has_no_face(site):
    service = create_site_service(site)
    with service.engine.begin() as connection:
        reviews.submit_verdict(
            connection, 5, views.get_study_view(connection, 5).row.analysis_id, "test", "confirmed"
        )
    service.engine.dispose()
    site.run("export", "--format", "training", "--pseudonymise", "--out", "reviewed")
    written, defaced = (
        nibabel.load(site.folder / name).get_fdata()
        for name in ("reviewed/volumes/5.nii.gz", "Dataset001_Tumours/imagesTr/study_000005_0000.nii.gz")
    )
    np.testing.assert_array_equal(written, defaced)


def test_omissions_are_listed_with_their_reasons(tmp_path):
    head = make_head(2)[0]
    write_series(head, tmp_path / "archive/declared", study="1", BurnedInAnnotation="YES")
    gone = write_series(head, tmp_path / "archive/gone", study="2")
    head.voxels[:, 2:9, 4:60:3] = head.voxels.max()
    write_series(head, tmp_path / "archive/lettered", study="3")
    with Site(tmp_path / "site") as site:
        ids = {str(study["id"]): Path(study["source"]).name for study in site.scan(tmp_path / "archive")}
        for file in gone:
            file.unlink()
        completed = site.run("export", "--format", "bids", "--pseudonymise", "--out", "out", check=False)
    assert completed.returncode == 1
    assert {ids[row["id"]]: row["reason"] for row in read_table(site.folder / "out/left-out.csv")} == {
        "declared": "its series of FLAIR has burned-in text",
        "lettered": "its series of FLAIR has burned-in text",
        "gone": "it cannot be read again",
    }


@pytest.mark.parametrize(
    ("method", "name", "cells"), [("dwt-pnn", "sub-bands", 10 * 7), ("entropy-hu", "entropy", 8 * 10)]
)
def test_paper_writes_tables_and_step_images(site, method, name, cells):
    site.run("paper", method, site.home / "demo/09-meningioma.png", site.home / "demo/10-ct", "--out", method)
    out = site.folder / method
    assert sum(map(len, read_table(out / f"{name}.csv"))) == cells
    (row,) = read_table(out / "measurements.csv")
    assert float(row["PSNR"]) == pytest.approx(10 * np.log10(255**2 / float(row["MSE"])))
    assert {row["status"] for row in read_table(out / "images.csv")} == {"done", "skipped"}
    assert (out / f"steps-{row['image']}.png").read_bytes().startswith(b"\x89PNG")
