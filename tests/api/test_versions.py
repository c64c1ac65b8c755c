"""A result is reused while the versions of its segmenter and its classifier match, whatever the release."""

import pytest
from click.testing import CliRunner
from sqlalchemy import update

from brainsieve import version
from brainsieve.cli import recompute
from brainsieve.db.tables import analyses
from brainsieve.models import Model, load_shipped_model, versions
from brainsieve.service.submit import submit_paths
from tests.scanning import check_record, spot_model, write_picture

MEMBERS = dict.fromkeys(["member-0.onnx", "classifier.npz", "weights.npz"], b"weights")
MANIFEST = {"method": "network", "seed": 0, "calibration": {"volume": [1, 2], "type_temperature": 1}}


def scan(api, model=None):
    """Return the number of reused results, and that of outdated results before the scan."""
    outdated_count = api.read("/v1/summary")["outdated"]
    assert len(api.studies(outdated=True)) == outdated_count
    assert len(api.studies(outdated=False)) == len(api.studies()) - outdated_count
    batch_id = submit_paths(api.service, [api.archive], model or spot_model(), actor="test")
    api.work()
    check_record(api.service)
    return api.read(f"/v1/batches/{batch_id}")["reused"], outdated_count


@pytest.mark.parametrize(
    ("manifest", "members", "expected_changes"),
    [
        ({"seed": 1}, {}, (False, False)),
        ({}, {"member-0.onnx": b"Weights"}, (True, False)),
        ({}, {"classifier.npz": b"Weights"}, (True, True)),  # its scores select the reference series
        ({}, {"site-classifier.npz": b"Weights"}, (False, True)),
        ({"rules": {"glioma": {"never_in": ["sella"]}}}, {}, (False, True)),
        ({"rules": {"glioma": {"mass": True}}}, {}, (True, True)),
        ({"calibration": {"volume": [1, 2], "type_temperature": 2}}, {}, (True, True)),
        ({"calibration": {"volume": [1, 3], "type_temperature": 1}}, {}, (True, True)),
        ({}, {"weights.npz": b"Weights"}, (True, True)),
        ({"unknown_setting": 1}, {}, (True, True)),
    ],
)
def test_each_version_covers_its_own_half_of_a_model(manifest, members, expected_changes):
    before = versions.compute_versions(Model.build(MANIFEST, MEMBERS).content)
    after = versions.compute_versions(Model.build(MANIFEST | manifest, MEMBERS | members).content)
    assert (before.segmenter != after.segmenter, before.classifier != after.classifier) == expected_changes


def test_a_shipped_model_has_a_shipped_version():
    assert (
        versions.compute_versions(load_shipped_model("entropy-hu").content)
        in versions.list_shipped_versions()
    )


def test_only_a_changed_half_makes_a_result_outdated(any_api, monkeypatch):
    api = any_api
    write_picture(api.archive / "a.png", 1, tumor=True)
    assert scan(api) == (0, 0)
    with api.service.engine.begin() as connection:
        connection.execute(update(analyses).values(pipeline_version="0.1.9"))
    assert scan(api) == (1, 0)
    assert scan(api, spot_model().with_manifest(seed=1)) == (1, 0)

    [first] = api.studies()
    monkeypatch.setattr(version, "CLASSIFIER_REVISION", version.CLASSIFIER_REVISION + 1)
    assert scan(api) == (0, 1)
    [second] = api.studies()
    assert second["segmenter_version"] == first["segmenter_version"]
    assert second["classifier_version"] != first["classifier_version"]
    monkeypatch.setattr(version, "SEGMENTER_REVISION", version.SEGMENTER_REVISION + 1)
    assert scan(api) == (0, 1)
    assert scan(api) == (1, 0)


def test_a_replaced_shipped_model_makes_its_own_results_outdated(any_api, monkeypatch):
    api, shipped_model = any_api, spot_model(1)
    monkeypatch.setattr(
        versions, "_compute_shipped_digests", lambda _: versions.compute_digests(shipped_model.content)
    )
    write_picture(api.archive / "a.png", 1)
    assert scan(api, shipped_model) == (0, 0)
    submit_paths(api.service, [write_picture(api.archive / "site.png", 2)], spot_model(9), actor="test")
    api.work()
    assert api.names(outdated=True) == []
    shipped_model = spot_model(2)
    assert api.names(outdated=True) == ["a.png"]
    assert scan(api, shipped_model) == (0, 1)


def test_recomputing_outdated_results_keeps_a_site_model_and_queues_each_study_once(api, monkeypatch):
    write_picture(api.archive / "a.png", 1, tumor=True)
    scan(api)
    monkeypatch.setattr(version, "CLASSIFIER_REVISION", version.CLASSIFIER_REVISION + 1)
    monkeypatch.setattr(recompute, "Service", lambda: api.service)
    monkeypatch.setattr(recompute, "should_run_locally", lambda _: False)
    monkeypatch.setattr(recompute, "run_or_dispatch_batch", lambda *_: None)
    outputs = [
        CliRunner().invoke(recompute.recompute, ["--outdated"], catch_exceptions=False).output
        for _ in range(2)
    ]
    assert outputs == ["Studies queued: 1.\n", "Studies queued: 0.\n"]
    api.work()
    [study] = api.studies(outdated=False)
    assert study["model_checksum"] == spot_model().checksum
