"""Recomputing many studies over HTTP, with corrections and across a backup."""

import io
import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from brainsieve.db.record import scores
from brainsieve.db.tables import lesion_embeddings
from brainsieve.service.submit import submit_paths
from brainsieve.settings import Settings
from tests.backups import run_command
from tests.scanning import check_record, count
from tests.serving import Api, get_problem_detail
from tests.workers.test_rescoring import FAINT, MODEL, STRONG, WEAK, list_current_embeddings, write_pictures


@pytest.fixture
def scanned(api):
    write_pictures(api.archive, [FAINT, WEAK, STRONG])
    submit_paths(api.service, [api.archive], MODEL, actor="test")
    api.work()
    return api


def recompute(api, **body):
    response = api.post("/v1/recomputations", json=body)
    assert response.status_code == 202
    api.work()
    return [api.read(f"/v1/batches/{batch['id']}") for batch in response.json()["items"]]


def test_a_request_takes_filters_and_needs_no_source(scanned):
    shutil.rmtree(scanned.archive)
    (batch,) = recompute(scanned, threshold=0.2, flagged=False)
    assert (batch["status"], batch["labels"]) == ("done", {"glioma": 1, "no_tumor": 1})
    study_id = scanned.ids()["1.png"]
    assert np.count_nonzero(Image.open(io.BytesIO(scanned.get(f"/v1/studies/{study_id}/mask").content))) == 36
    assert scanned.read(f"/v1/studies/{study_id}/artifacts/preview.json")["outlines"][0]
    assert recompute(scanned, threshold=0.2, label="meningioma") == []
    scanned.post(f"/v1/studies/{study_id}/recompute", json={"threshold": 0.5}).raise_for_status()
    scanned.work()
    assert scanned.read(f"/v1/studies/{study_id}")["label"] == "no_tumor"


def test_a_request_needs_the_submit_role_and_a_threshold_or_a_model(api):
    assert "threshold" in get_problem_detail(api.post("/v1/recomputations", json={}), 422)
    get_problem_detail(api.post("/v1/recomputations", json={"adaptation": 7}), 404)
    get_problem_detail(api.post("/v1/recomputations", json={"threshold": 0.2, "batch": 7}), 404)
    reader = api.key("reader", "read")
    get_problem_detail(api.post("/v1/recomputations", json={"threshold": 0.2}, headers=reader), 403)


def test_a_correction_stays_current_and_has_embeddings(scanned):
    study_id, mask = scanned.ids()["0.png"], np.zeros((64, 64), np.uint8)
    mask[30:40, 30:40] = 255
    Image.fromarray(mask).save(content := io.BytesIO(), "PNG")
    scanned.put(
        f"/v1/studies/{study_id}/mask", files={"file": ("mask", content.getvalue())}
    ).raise_for_status()
    corrected = scanned.read(f"/v1/studies/{study_id}")
    for threshold in (0.001, 0.999):
        recompute(scanned, threshold=threshold)
        assert scanned.read(f"/v1/studies/{study_id}")["analysis_id"] == corrected["analysis_id"]
    with scanned.service.engine.connect() as connection:
        (stored,) = scores.load_scores(connection, [corrected["analysis_id"]]).values()
    assert list_current_embeddings(scanned.service) == [(corrected["analysis_id"], [FAINT, 0])]
    assert stored.log_odds == -4
    check_record(scanned.service)


def test_a_restored_site_recomputes(scanned, tmp_path):
    recompute(scanned, threshold=0.2)
    run_command(scanned.service.settings, "backup", tmp_path / "site.tar.gz")
    shutil.rmtree(scanned.archive)
    (tmp_path / "other").mkdir()
    assert (
        run_command(Settings(home=tmp_path / "other/home"), "restore", tmp_path / "site.tar.gz").exit_code
        == 0
    )
    with closing(Api(tmp_path / "other", key="second")) as restored:
        assert count(restored.service, lesion_embeddings) == 2
        assert recompute(restored, threshold=0.001)[0]["labels"] == {"glioma": 3}
        check_record(restored.service)
