import json
import re
import shutil
import stat

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import insert, update

from brainsieve.api import validation as validation_routes
from brainsieve.db.admin.site import get_pseudonym_secret
from brainsieve.db.record import counters, patients
from brainsieve.db.tables import analyses, reference_labels, studies
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.models import SITE_PATIENTS_MEMBER, SiteManifest, load_model
from brainsieve.schema.selection import Selection
from brainsieve.service.fitted_patients import StudyIdentity, encode_fitted_patients
from brainsieve.service.shared_models import publish_model
from brainsieve.service.validation.cohort import list_labelled_studies
from brainsieve.settings import Settings
from tests.backups import run_command
from tests.browser import open_browser, open_checked_page
from tests.scanning import create_site_service, spot_model, write_pictures
from tests.serving import get_problem_detail
from tests.simulated_archives import Archive, simulate_archive, store_archive, store_diagnoses

MARKUP = '"><script>alert(1)</script>'
EVERY_STUDY = np.ones(120, bool)


def validate(api, **query):
    validation = api.read("/v1/validation", **query)
    return validation | {"notes": {note["code"] for note in validation["notes"]}}


def get_rates(validation):
    return [validation[name] for name in ("sensitivity", "specificity", "precision")]


def scan_pictures(api, count):
    """Return the study ids by picture number. The model flags the odd numbers."""
    write_pictures(api.archive, count)
    api.scan()
    return [api.ids()[f"scan-{number}.png"] for number in range(count)]


def add_diagnoses(api, labels):
    with api.service.engine.begin() as connection:
        rows = [{"study_id": study_id, "label": label} for study_id, label in labels.items()]
        connection.execute(insert(reference_labels), rows)
        counters.refresh_final_labels(connection, labels)


def store_diagnosed_archive(engine):
    archive = simulate_archive(np.random.default_rng(1), len(EVERY_STUDY), prevalence=0.4)
    store_archive(engine, archive)
    store_diagnoses(engine, archive, EVERY_STUDY)
    return archive


def test_verdicts_are_weighted_by_the_draws_and_cover_only_their_frame(any_api):
    api = any_api
    assert (validate(api)["notes"], get_rates(validate(api))) == ({"no_labels"}, [None] * 3)
    ids = scan_pictures(api, 8)
    for study_id, decision in zip(ids[1::2], ["rejected", *["confirmed"] * 3], strict=True):
        api.review(study_id, decision)
    validation = validate(api)
    assert (get_rates(validation), validation["threshold"]) == ([None, None, 0.75], None)
    assert "unsampled_cleared" in validation["notes"]

    api.post("/v1/samples", json={"count": 1})
    api.post("/v1/samples", json={"count": 1, "batch": 1})
    assert "unreviewed_sample" in validate(api)["notes"]
    missed, healthy = api.studies(sampled=True)
    api.review(missed["id"], "rejected"), api.review(healthy["id"], "confirmed")
    validation = validate(api)
    assert get_rates(validation) == pytest.approx([3 / 5, 2 / 3, 0.75])
    assert (validation["basis"], [study["id"] for study in validation["missed"]]) == (
        "archive",
        [missed["id"]],
    )
    with api.service.engine.connect() as connection:
        assert sorted(
            study.weight for study in list_labelled_studies(connection, Selection())
        ) == pytest.approx([1, 1, 1, 1, 2, 2])
    assert get_rates(validate(api, flagged=True)) == [pytest.approx(3 / 5), None, None]
    assert get_rates(validate(api, model_flagged=True)) == [None, None, 0.75]

    scan_pictures(api, 10)
    validation = validate(api)
    assert (validation["basis"], validation["sensitivity"]) == ("sampling_frame", pytest.approx(3 / 5))


def test_the_models_own_answer_is_scored_against_the_verdict_else_the_diagnosis(any_api, tmp_path):
    api = any_api
    (api.archive / "damaged.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    ids = scan_pictures(api, 6)
    damaged_id = api.ids()["damaged.png"]
    add_diagnoses(api, {damaged_id: "glioma", ids[0]: "meningioma", ids[1]: "glioma", ids[3]: "glioma"})
    api.review(ids[3], "rejected"), api.review(ids[5], "rejected")
    mask = Image.new("L", (64, 64))
    mask.paste(255, (20, 20, 30, 30))
    mask.save(tmp_path / "mask.png")
    files = {"file": ("mask.png", (tmp_path / "mask.png").read_bytes())}
    assert api.put(f"/v1/studies/{ids[0]}/mask", files=files).json()["label"] == "tumor"

    validation = validate(api, sensitivity=1)
    assert get_rates(validation) == [0.5, None, pytest.approx(1 / 3)]
    assert {"reference_only", "no_healthy", "not_analysed_tumors"} <= validation["notes"]
    assert (validation["threshold"], validation["review_count"]) == (0.099, 6)
    assert validation["sensitivity_with_not_analysed"] == pytest.approx(1 / 3)
    assert [study["id"] for study in validation["not_analysed_tumors"]] == [damaged_id]
    assert [(study["id"], study["truth"]) for study in validation["missed"]] == [(ids[0], "meningioma")]
    assert [(cell["truth"], cell["model_label"], cell["count"]) for cell in validation["confusion"]] == [
        ("glioma", None, 1),
        ("glioma", "glioma", 1),
        ("meningioma", "no_tumor", 1),
        ("no_tumor", "glioma", 2),
    ]


def test_a_verdict_on_a_changed_result_does_not_count(api):
    ids = scan_pictures(api, 4)
    for study_id in ids:
        api.review(study_id, "confirmed")
    assert get_rates(validate(api)) == [1, 1, 1]
    api.app.state.model = spot_model(2)
    api.scan()
    with api.service.engine.begin() as connection:
        connection.execute(
            update(analyses).filter_by(study_id=ids[1], is_current=True).values(label="no_tumor")
        )
    validation = validate(api)
    assert (validation["sensitivity"], validation["labelled_count"]) == (None, 3)
    assert "stale_verdicts" in validation["notes"]


def test_subgroups_and_the_threshold_match_the_archive(api):
    archive = store_diagnosed_archive(api.service.engine)
    validation = validate(api, sensitivity=0.9)
    is_flagged = archive.probability >= validation["threshold"]
    assert validation["review_count"] == is_flagged.sum()
    assert 0.9 <= is_flagged[archive.has_tumor].mean() < 0.9 + 1 / archive.has_tumor.sum()
    groups = {(group["dimension"], group["name"]): group for group in validation["subgroups"]}
    ids, ages = np.arange(1, 121), archive.patients % 91
    for key, members in {
        ("scanner", "SIEMENS Aera 1.5 T"): ids % 3 < 2,
        ("sequence", "flair + t1c"): ids % 3 == 2,
        ("age", "18-39"): (ages >= 18) & (ages < 40),
        ("year", "2021"): ids % 4 == 1,
    }.items():
        assert groups[key]["study_count"] == members.sum()
        assert groups[key]["sensitivity"] == pytest.approx(
            archive.is_flagged[members & archive.has_tumor].mean()
        )
    filtered = api.post("/v1/validation", json={"since": "2021-01-01", "until": "2021-12-31"}).json()
    assert get_rates(filtered) == get_rates(groups["year", "2021"])


def test_a_site_model_is_not_scored_on_its_patients_after_a_merge_or_a_restore(api, tmp_path):
    engine = api.service.engine
    probabilities = np.array([0.9, 0.9, 0.9, 0.9, 0.2, 0.1])
    archive = Archive(np.array([2, 2, 1, 3, 4, 5]), probabilities > 0.1, probabilities)
    store_archive(engine, archive)
    store_diagnoses(engine, archive, np.ones(6, bool))
    fitted_patients = encode_fitted_patients(get_pseudonym_secret(engine), [StudyIdentity(1, 2, [])])
    base = load_model("entropy-hu")
    model = base.with_site_classifier(SiteManifest(1, []), {SITE_PATIENTS_MEMBER: fitted_patients})
    with engine.begin() as connection:
        connection.execute(update(analyses).values(method=base.method, model_checksum=base.checksum))
        site_columns = {"model_checksum": model.checksum, "is_shipped_model": False}
        connection.execute(update(analyses).where(analyses.c.id != 6).values(site_columns))
        patients.register_aliases(connection, {1: ("", "1")})
    validation = validate(api)
    assert (validation["labelled_count"], "missing_model" in validation["notes"]) == (1, True)

    publish_model(api.service.store, base), publish_model(api.service.store, model)
    validation = validate(api)
    assert (validation["fitted_study_count"], validation["fitted_patient_count"]) == (3, 1)
    assert (validation["sensitivity"], validation["review_count"]) == (0.5, 5)
    assert {"fitted_patients", "several_models"} <= validation["notes"]
    assert sorted(
        group["study_count"] for group in validation["subgroups"] if group["dimension"] == "model"
    ) == [1, 5]

    assert run_command(api.service.settings, "backup", tmp_path / "backup").exit_code == 0
    restored = Settings(home=tmp_path / "restored")
    assert run_command(restored, "restore", tmp_path / "backup").exit_code == 0
    printed = run_command(restored, "validate", "--json", "--report", tmp_path / "report.html").stdout
    assert json.loads(printed)["fitted_study_count"] == 3


def test_requests_are_checked_bounded_and_audited(api, monkeypatch):
    store_diagnosed_archive(api.service.engine)
    for query in ("sensitivity=0", "sensitivity=95", "sensitivity=nan", "history=true", "sensitivty=1"):
        get_problem_detail(api.get(f"/v1/validation?{query}"), 422)
    get_problem_detail(api.get("/v1/validation?batch=9"), 404)
    headers = api.key("reader", "read")
    response = api.post("/v1/validation/report", json={"accessions": ["A1"]}, headers=headers)
    assert response.headers["content-disposition"].startswith("attachment")
    (event,) = api.read("/v1/audit", action="validated")["items"]
    assert (event["actor"], event["detail"]) == ("reader", {"selection": {"accessions": "withheld"}})
    monkeypatch.setattr(validation_routes, "MAX_STUDY_COUNT", 30)
    assert "30 studies" in get_problem_detail(api.get("/v1/validation"), 422)
    assert validate(api, since="2023-01-01")["study_count"] == 30


@pytest.mark.slow
def test_the_command_writes_a_private_self_contained_report(site, tmp_path):
    engine = create_site_service(site).engine
    archive = store_diagnosed_archive(engine)
    with engine.begin() as connection:
        connection.execute(update(studies).values(source=MARKUP, scanner_model=MARKUP))
    report_file = tmp_path / "report.html"
    validation = json.loads(site.run("validate", "--json", "--report", report_file).stdout)
    assert validation["sensitivity"] == pytest.approx(archive.is_flagged[archive.has_tumor].mean())
    assert stat.S_IMODE(report_file.stat().st_mode) == 0o600
    summary = site.run("validate", "--report", report_file).stdout
    assert re.search(rf"Sensitivity +{validation['sensitivity']:.1%}", summary)
    with open_browser() as browser, open_checked_page(browser, report_file.as_uri()) as page:
        page.goto(report_file.as_uri())
        assert page.locator("#sensitivity b").inner_text() == f"{validation['sensitivity']:.1%}"
        assert page.locator("#overall svg polyline").count() == 2
        assert page.locator("#missed .source").all_inner_texts() == [MARKUP] * validation["missed_count"]
        assert MARKUP in page.locator("#by-scanner table").first.inner_text()
        assert page.locator("script").count() == 0


@pytest.mark.slow
def test_recomputing_at_the_threshold_reaches_the_sensitivity(site, tmp_path):
    def run_validate():
        return json.loads(
            site.run(
                "validate", "--sensitivity", "0.75", "--json", "--report", tmp_path / "report.html"
            ).stdout
        )

    for seed in range(6):
        volume, _ = make_head(seed, tumor="glioma" if seed == 0 else None)
        write_series(volume, tmp_path / "archive" / str(seed), AccessionNumber=f"A{seed}")
    site.scan(tmp_path / "archive")
    shutil.rmtree(tmp_path / "archive")
    # Three of the four diagnosed tumours are invisible, so only a much lower threshold flags them.
    rows = "".join(f"A{seed},{'glioma' if seed < 4 else 'normal'}\n" for seed in range(6))
    (tmp_path / "registry.csv").write_text(f"accession,diagnosis\n{rows}")
    site.run("import-diagnoses", tmp_path / "registry.csv")
    before = run_validate()
    site.run("recompute", "--threshold", str(before["threshold"]))
    after = run_validate()
    assert (before["sensitivity"], before["specificity"]) == (0.25, 1)
    assert after["sensitivity"] == before["sensitivity_at_threshold"]["value"] >= 0.75
    assert after["flagged_count"] == before["review_count"] == after["review_count"]
