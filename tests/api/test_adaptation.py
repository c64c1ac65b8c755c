"""Adaptation, similar lesions and the informative order, over HTTP and from the command line."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from brainsieve.demo.dicom import write_series
from brainsieve.imaging.volume import Volume
from brainsieve.models import Model
from brainsieve.schema.findings import Series
from brainsieve.service.fitted_patients import find_fitted_study_ids
from brainsieve.service.site_fitting import fit_site_model
from tests.backups import run_command
from tests.scanning import AFFINE, check_record
from tests.serving import get_problem_detail

MODEL = Model.build({"method": "shaded-spot", "classes": ["no_tumor", "tumor"]}, {})
GREY_LEVELS = {"glioma": 110, "schwannoma": 170}  # of the left half, which decides the embedding


def build_voxels(seed, grey_level, *, slice_count=1, has_tumor=True):
    voxels = np.zeros((slice_count, 64, 64), np.uint8)
    voxels[:, 4:-4, 4:-4] = np.random.default_rng(seed).integers(130, 150, (slice_count, 56, 56))
    voxels[:, 4:-4, 4:32] += np.uint8((grey_level - 140) % 256)
    voxels[slice_count // 2, 12:18, 12:18] = 255 if has_tumor else 140
    return voxels


def write_image(api, name, grey_level, *, seed=0, has_tumor=True):
    Image.fromarray(build_voxels(seed, grey_level, has_tumor=has_tumor)[0]).save(api.archive / name)


def write_study(api, name, grey_level, patient_id):
    volume = Volume(build_voxels(0, grey_level, slice_count=12).astype(np.uint16), AFFINE, Series("flair"))
    write_series(volume, api.archive / name, study=name, PatientID=patient_id)


def scan_archive(api, model=MODEL):
    api.app.state.model = model
    api.scan()
    return api.ids()


def label_site(api, count):
    """Scan and relabel `count` studies of each type, named `LABEL-N.png`."""
    labels = {f"{label}-{n}.png": label for label in GREY_LEVELS for n in range(count)}
    for seed, (name, label) in enumerate(labels.items()):
        write_image(api, name, GREY_LEVELS[label] + seed % 5 * 2 - 4, seed=seed)
    ids = scan_archive(api)
    for label in GREY_LEVELS:
        api.post("/v1/labels", json={"name": label}).raise_for_status()
    for name, label in labels.items():
        api.review(ids[name], "relabelled", label).raise_for_status()
    return ids


def list_similar(api, study_id, **query):
    items = api.read(f"/v1/studies/{study_id}/similar", **query)["items"]
    return [item["source"].rpartition("/")[2] for item in items]


@pytest.mark.slow
def test_an_adaptation_job_gives_a_model_that_names_unseen_studies(api, tmp_path):
    write_study(api, "first", GREY_LEVELS["glioma"], "SECRET-ID")
    ids = label_site(api, 8)
    api.review(ids["first"], "relabelled", "glioma").raise_for_status()
    write_study(api, "later", GREY_LEVELS["glioma"] + 1, "SECRET-ID")
    write_image(api, "unseen.png", GREY_LEVELS["schwannoma"], seed=99)
    ids = scan_archive(api)
    for path in api.archive.rglob("*.*"):
        path.unlink()

    get_problem_detail(api.post("/v1/adaptations", headers=api.key("reader", "read")), 403)
    queued = api.post("/v1/adaptations").raise_for_status().json()
    path = f"/v1/adaptations/{queued['id']}"
    assert queued["status"] == "queued"
    assert "has not ended" in get_problem_detail(api.post("/v1/adaptations"), 409)
    get_problem_detail(api.get(f"{path}/model"), 409)
    api.post(f"/v1/jobs/{queued['id']}/cancel").raise_for_status()
    api.work()
    assert api.read(path)["status"] == "cancelled"
    api.post(f"/v1/jobs/{queued['id']}/retry").raise_for_status()
    api.work()

    (done,) = api.read("/v1/adaptations")["items"]
    assert (done["status"], done["progress"], done["report"]["study_count"]) == ("done", 1, 17)
    assert all(row["after"]["correct_count"] >= 6 for row in done["report"]["labels"])
    model = Model.from_bytes(api.get(f"{path}/model").content)
    assert model.checksum == done["model_checksum"] and b"SECRET-ID" not in model.content
    assert find_fitted_study_ids(api.service.engine, model) == set(ids.values()) - {ids["unseen.png"]}

    api.post("/v1/recomputations", json={"adaptation": done["id"]}).raise_for_status()
    api.work()
    unseen = api.read(f"/v1/studies/{ids['unseen.png']}")
    assert (unseen["model_label"], unseen["model_checksum"]) == ("schwannoma", model.checksum)
    assert list_similar(api, ids["unseen.png"], limit=1)[0].startswith("schwannoma")
    assert len(api.studies(final_label_source="reviewer")) == 17  # renaming a lesion overturns no verdict
    check_record(api.service)

    result = run_command(api.service.settings, "adapt", "--out", tmp_path / "site.model")
    assert "0% ->" in result.output
    assert Model.from_bytes((tmp_path / "site.model").read_bytes()).site == model.site


def test_a_refused_adaptation_writes_no_model(api, tmp_path):
    (out := tmp_path / "site.model").write_bytes(b"earlier")
    assert "import-diagnoses" in run_command(api.service.settings, "adapt", "--out", out).output
    label_site(api, 2)
    result = run_command(api.service.settings, "adapt", "--out", out, "--json")
    assert (result.exit_code, json.loads(result.stdout)["refusal"]) == (1, "too_little_evidence")
    assert out.read_bytes() == b"earlier"
    path = api.post("/v1/adaptations").headers["Location"]
    api.work()
    assert api.read(path)["status"] == "refused" and "too little evidence" in api.read(path)["reason"]
    get_problem_detail(api.get(f"{path}/model"), 409)
    get_problem_detail(api.get("/v1/adaptations/99"), 404)


@pytest.mark.slow
def test_a_study_whose_outline_was_moved_teaches_no_type(api):
    ids = label_site(api, 8)
    for name, corner in [("glioma-0.png", 13), ("schwannoma-0.png", 45)]:
        mask = np.zeros((64, 64), np.uint8)
        mask[corner : corner + 6, corner : corner + 6] = 255
        Image.fromarray(mask).save(content := io.BytesIO(), "PNG")
        api.put(f"/v1/studies/{ids[name]}/mask", files={"file": content.getvalue()}).raise_for_status()
        assert (fit_site_model(api.service)[0].refusal is None) == (corner == 13)


def test_similar_lesions_are_of_other_patients_and_follow_the_record(any_api, monkeypatch):
    api = any_api
    monkeypatch.setattr("brainsieve.db.queries.similar_lesions.BLOCK_SIZE", 4)
    monkeypatch.setattr("brainsieve.service.similar_lesions._PAGE_SIZE", 2)
    for name, grey_level, patient_id in [
        ("query", 100, "A"),
        ("own", 101, "A"),
        ("b1", 110, "B"),
        ("b2", 112, "B"),
    ]:
        write_study(api, name, grey_level, patient_id)
    write_image(api, "far.png", 200)
    write_image(api, "healthy.png", 100, has_tumor=False)
    ids = scan_archive(api)
    assert list_similar(api, ids["query"]) == ["b1", "far.png"]
    assert api.read(f"/v1/studies/{ids['healthy.png']}/similar")["reason"] == "no_lesion"
    get_problem_detail(api.get("/v1/studies/999/similar"), 404)

    api.delete(f"/v1/studies/{ids['b1']}").raise_for_status()
    api.review(ids["b2"], "rejected").raise_for_status()
    write_image(api, "new.png", 150)
    api.scan(api.archive / "new.png")
    assert list_similar(api, ids["query"]) == ["b2", "new.png", "far.png"]
    printed = run_command(api.service.settings, "find-similar", ids["query"], "--limit", 1, "--json").stdout
    (nearest,) = json.loads(printed)["items"]
    assert (nearest["final_label"], nearest["final_label_source"]) == ("no_tumor", "reviewer")
    assert "far.png" in run_command(api.service.settings, "find-similar", ids["query"]).stdout

    api.app.state.model = MODEL.with_manifest(version=2)
    api.scan(api.archive / "far.png")
    assert list_similar(api, ids["query"]) == ["b2", "new.png"]


def test_a_blinded_reader_gets_no_similar_lesions_of_the_reading(api):
    for name, grey_level in [("read.png", 100), ("a.png", 110), ("b.png", 120)]:
        write_image(api, name, grey_level)
    ids = scan_archive(api)
    headers = {name: api.key(name, "submit") for name in ("first", "second", "third")}
    body = {
        "name": "Audit",
        "readers": ["first", "second"],
        "adjudicator": "third",
    }
    body["filters"] = {"id": ids["read.png"]}
    api.post("/v1/readings", json=body).raise_for_status()
    assert list_similar(api, ids["a.png"]) == ["b.png", "read.png"]
    api.headers.update(headers["first"])
    assert list_similar(api, ids["a.png"]) == ["b.png"]
    assert "blinded" in get_problem_detail(api.get(f"/v1/studies/{ids['read.png']}/similar"), 409)


def test_the_informative_order_starts_with_the_unsure_and_ends_with_the_labelled(any_api):
    api = any_api
    for seed, name in enumerate(["reviewed.png", "unsure.png", "healthy.png"]):
        write_image(api, name, 120, seed=seed, has_tumor=name != "healthy.png")
    (api.archive / "damaged.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    api.review(scan_archive(api)["reviewed.png"], "confirmed").raise_for_status()
    names, query = [], {"order": "informative", "limit": 1}
    while True:
        page = api.read("/v1/studies", **query)
        names += [item["source"].rpartition("/")[2] for item in page["items"]]
        if not (cursor := page["next_cursor"]):
            break
        query["cursor"] = cursor
    assert names == ["unsure.png", "healthy.png", "reviewed.png"]
    assert api.names(order="informative", flagged=True) == ["unsure.png", "reviewed.png"]


@pytest.mark.slow
def test_the_shipped_model_learns_new_types_from_a_registry_file(site):
    from brainsieve.demo.heads import make_head

    def write_slice(path, seed, tumor):
        volume, mask = make_head(seed, sequence="t1c", tumor=tumor)
        voxels = volume.voxels[mask.sum(axis=(1, 2)).argmax()]
        path.parent.mkdir(exist_ok=True)
        Image.fromarray((voxels / voxels.max() * 255).astype(np.uint8)).save(path, quality=95)

    diagnoses, rows = {"glioma": "Glioblastoma", "meningioma": "vestibular schwannoma"}, ["source,diagnosis"]
    for seed, tumor in enumerate([*diagnoses] * 12):
        write_slice(site.folder / "archive" / f"{seed}.jpg", seed, tumor)
        rows.append(f"{seed}.jpg,{diagnoses[tumor]}")
    for seed in range(100, 104):
        write_slice(site.folder / "unseen" / f"{seed}.jpg", seed, "meningioma")
    (site.folder / "registry.csv").write_text("\n".join(rows))
    site.scan("archive")
    site.run("import-diagnoses", "registry.csv")
    site.run("adapt", "--out", "site.model")
    labels = [study["label"] for study in site.scan("unseen", "--model", "site.model")]
    assert labels.count("schwannoma") >= 3
