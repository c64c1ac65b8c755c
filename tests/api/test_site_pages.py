"""Diagnoses, validation, adaptation and tools through the client and in Chromium, on one real server."""

import csv
import gzip
import re
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from brainsieve.client import ApiError, Client
from brainsieve.db.admin import keys
from brainsieve.demo.archive import write_nifti
from brainsieve.imaging.volume import Volume
from brainsieve.models import Model
from brainsieve.schema.adaptation import AdaptationStatus
from brainsieve.schema.diagnoses import ImportState, RowCause
from brainsieve.schema.findings import Series
from brainsieve.schema.tools import ToolReasonCode, ToolRunStatus
from tests.browser import expect_study_shown, get_worklist_rows, open_browser, open_checked_page, sign_in
from tests.scanning import AFFINE, create_site_service, install_faulty_decoder
from tests.servers import Site
from tests.tooling import declare_tool

pytestmark = pytest.mark.slow

MARKUP = "=<img src=x onerror=alert(1)>"
MODEL = Model.build({"method": "shaded-spot", "classes": ["no_tumor", "tumor"]}, {})
GREY_LEVELS = {"glioma": 110, "schwannoma": 170}  # of the left half, which decides the embedding
# By study name. The model flags every study but `healthy` and `missed`.
DIAGNOSES = {f"{label}-{n}": label for label in GREY_LEVELS for n in range(8)}
DIAGNOSES |= {"healthy": "normal", "missed": "glioma"}
COUNT_VIOLET_PIXELS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((blue, index) => index % 4 === 2 && blue - data[index - 1] > 60).length;
}"""


def write_study(directory, name, seed):
    voxels = np.zeros((12, 64, 64), np.uint8)
    voxels[:, 4:-4, 4:-4] = np.random.default_rng(seed).integers(130, 150, (12, 56, 56))
    voxels[:, 4:-4, 4:32] += np.uint8((GREY_LEVELS.get(DIAGNOSES.get(name), 170) + seed % 5 - 140) % 256)
    if name not in ("healthy", "missed"):
        voxels[6, 12:18, 12:18] = 255
    voxels[0, 0, 0] = 7 * (name == "glioma-1")  # the sample tool applies its mode to this study
    write_nifti(Volume(voxels, AFFINE, Series()), directory / f"{name}.nii")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site-pages")
    (archive := directory / "archive").mkdir()
    for seed, name in enumerate([*DIAGNOSES, "undiagnosed"]):
        write_study(archive, name, seed)
    rows = [("source", "diagnosis"), *((f"{name}.nii", text) for name, text in DIAGNOSES.items())]
    rows += [("absent.nii", "glioma"), ("undiagnosed.nii", MARKUP)]
    with (directory / "registry.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    (directory / "shaded.model").write_bytes(MODEL.content)
    with Site(directory / "site", BRAINSIEVE_ARCHIVE_ROOTS=archive) as server, open_browser() as browser:
        install_faulty_decoder(server)
        declare_tool(server.home, "crash", name="fragile")
        declare_tool(server.home, "hang", name="slow")
        declare_tool(server.home, "block", name="blocks")
        engine = create_site_service(server).engine
        with engine.begin() as connection:
            secrets = {role: keys.create_key(connection, role, role) for role in ("read", "submit", "admin")}
            keys.create_key(connection, "colleague", "submit")
        engine.dispose()
        url = server.serve("--model", directory / "shaded.model").url
        with Client(url, secrets["admin"]) as client:
            client.wait(client.submit(archive), timeout=120)
            ids = {re.search(r"([^/]+)\.nii", study.source)[1]: study.id for study in client.studies()}
            yield SimpleNamespace(
                url=url,
                keys=secrets,
                client=client,
                ids=ids,
                browser=browser,
                home=server.home,
                registry=directory / "registry.csv",
            )


@pytest.fixture
def client(site):
    """An admin's client. The test's imports are withdrawn afterwards."""
    yield site.client
    for diagnosis_import in site.client.list_diagnosis_imports():
        site.client.withdraw_diagnosis_import(diagnosis_import)


@pytest.fixture
def page(site):
    with open_checked_page(site.browser, site.url) as page:
        yield page


def press_button(scope, name):
    """Activate a button by keyboard."""
    scope.get_by_role("button", name=name, exact=True).press("Enter")


def download_file(page, button_name):
    with page.expect_download() as download:
        press_button(page, button_name)
    return download.value.path().read_bytes()


def test_the_pages_lead_from_a_registry_file_to_recomputed_results(page, site, client):
    sign_in(page, f"{site.url}/#/model", site.keys["admin"])
    press_button(page, "Validate")
    expect(page.locator(".metrics")).to_have_text(re.compile("(.*Cannot be estimated){3}"))
    press_button(page, "Adapt")
    adaptation_card = page.locator("#adaptation-list .card").first
    expect(adaptation_card).to_contain_text("No model was written")

    page.get_by_label("Diagnoses", exact=True).set_input_files(site.home / "tools.toml")
    press_button(page, "Import")
    expect(page.locator("#diagnoses-report")).to_contain_text("Nothing was imported")
    page.get_by_label("Diagnoses", exact=True).set_input_files(site.registry)
    press_button(page, "Import")
    expect(page.locator("#diagnoses-report")).to_contain_text("20 rows labelled 18 studies")
    expect(page.locator("#diagnoses-report td")).to_contain_text(["20", "No study has this ID", "21", MARKUP])
    rows = list(csv.DictReader(download_file(page, "Download these rows").decode("utf-8-sig").splitlines()))
    assert [row["value"] for row in rows] == ["absent.nii", f"'{MARKUP}"]
    expect(page.locator("#validation")).to_be_empty()

    press_button(page, "Validate")
    expect(page.locator(".metrics b")).to_have_text(["94.1%", "100%", "100%"])
    expect(page.get_by_role("table", name="Missed tumours").get_by_role("link")).to_have_text(
        [re.compile("missed.nii")]
    )
    assert download_file(page, "Download the report, with plots").lower().startswith(b"<!doctype html")
    press_button(page, "Recompute with this threshold…")
    expect(page.get_by_label("Threshold", exact=True)).to_have_value(str(client.validate().threshold))
    page.keyboard.press("Escape")
    press_button(page, "Adapt")
    expect(adaptation_card.get_by_role("row", name="Schwannoma")).to_contain_text(
        re.compile("8 → 80 → [678]")
    )
    assert Model.from_bytes(download_file(page, "Download the model")).is_site_model

    press_button(page, "Recompute with this model…")
    press_button(page.get_by_role("dialog"), "Recompute")
    expect(page.locator(".batch").first).to_contain_text(re.compile("done.*19 analysed"))
    assert client.study(site.ids["undiagnosed"]).final_label == "schwannoma"


def test_the_worklist_shows_references_similar_lesions_and_what_to_review(page, site, client):
    client.import_diagnoses(site.registry)
    client.review(site.ids["glioma-0"], "rejected")
    sign_in(page, f"{site.url}/#/worklist?study={site.ids['missed']}", site.keys["admin"])
    expect(page.locator("#facts header")).to_contain_text(
        "GliomaThe site's reference diagnosis · Model: No tumour"
    )
    expect(page.locator("#history")).to_contain_text("Diagnosis: glioma")
    expect(page.locator("#similar")).to_be_hidden()
    expect_study_shown(page, re.compile("missed"))
    page.keyboard.press("c")  # confirms the model's all-clear
    expect(page.locator("#actions")).to_contain_text("Replace the reference diagnosis with your verdict")
    page.keyboard.press("n")
    assert client.study(site.ids["missed"]).verdict is None
    page.goto(f"{site.url}/#/worklist?study={site.ids['glioma-0']}")
    expect(page.locator("#facts header")).to_contain_text("Reference diagnosis: Glioma")
    expect(page.locator(".row[aria-selected=true]")).to_contain_text("No tumour · reference: glioma")
    press_button(page, "Remove")

    page.get_by_label("Show", exact=True).select_option("informative")
    expect_study_shown(page, "undiagnosed.nii")
    expect(page.locator("#similar a")).to_have_text(["Schwannomadiagnosis"] * 6)
    page.wait_for_function(
        "() => document.querySelector('#similar canvas').getContext('2d').getImageData(48, 48, 1, 1).data[0]"
    )
    page.locator("#similar a").first.press("Enter")
    expect_study_shown(page, re.compile("schwannoma"))

    page.evaluate("() => { window.confirm = () => true; }")
    page.get_by_role("link", name="Model", exact=True).press("Enter")
    press_button(page, "Withdraw")
    expect(page.locator("#diagnoses-list .card").first).to_contain_text("withdrawn by admin")
    assert client.study(site.ids["missed"]).final_label == "no_tumor"


def test_a_tool_is_run_on_the_filtered_studies_viewed_and_compared(page, site):
    def start_run(tool):
        page.goto(f"{site.url}/#/worklist?id={site.ids['glioma-1']}")
        press_button(page, "Run tool")
        page.get_by_role("dialog").get_by_role("combobox").select_option(tool)
        press_button(page, "Run")
        expect(card).to_contain_text(re.compile(f"{tool}.*1 study"))

    card = page.locator("#run-list .card").first
    sign_in(page, site.url, site.keys["submit"])
    start_run("slow")
    expect(card).to_contain_text("1 running")
    press_button(card, "Pause")
    expect(card.get_by_role("button", name="Resume")).to_be_focused()
    (site.home / "gate").touch()
    expect(card).to_contain_text("1 done")

    start_run("fragile")
    press_button(card, "1 failed")
    expect(page.get_by_role("dialog")).to_contain_text("the weights are corrupt")
    page.keyboard.press("Escape")

    start_run("blocks")
    expect(card).to_contain_text("1 done")
    page.get_by_role("row", name="blocks").get_by_role("link").press("Enter")
    expect(page.locator("#tool-comparison")).to_contain_text("1 study · Dice 0.00 mean")
    page.locator("#tool-comparison").get_by_role("link").press("Enter")
    expect(page.locator("#tool-legend span")).to_have_text("Mask of blocks")
    canvas = page.locator(".pane canvas")
    page.keyboard.press("ArrowRight")
    assert canvas.evaluate(COUNT_VIOLET_PIXELS) == 0
    press_button(page, "Go to it")
    assert canvas.evaluate(COUNT_VIOLET_PIXELS) > 100
    expect(page.locator("#tool-results > div")).to_have_text(
        [
            re.compile(text, re.DOTALL)
            for text in (r"blocks.*5\.76", "fragile.*Failed.*weights are corrupt", r"slow.*3\.24")
        ]
    )
    page.keyboard.press("t")
    expect(page.locator("#tool-legend span")).to_have_text("Mask of slow")
    page.keyboard.press("t")
    expect(page.locator("#tool-legend")).to_be_empty()
    assert canvas.evaluate(COUNT_VIOLET_PIXELS) == 0

    press_button(page, "Cohort filters")
    page.get_by_label("Tool measurement").fill("blocks.tumor_volume_ml>5")
    press_button(page, "Apply")
    expect(get_worklist_rows(page)).to_have_text([re.compile("glioma-1")])


def test_a_read_key_gets_no_control_that_writes(page, site, client):
    client.import_diagnoses(site.registry)
    sign_in(page, f"{site.url}/#/model", site.keys["read"])
    expect(page.locator("#diagnoses-list")).to_contain_text("registry.csv")
    press_button(page, "Validate")
    expect(page.locator("#validation")).to_contain_text("Labelled: ")
    writing_buttons = page.get_by_role("button", name=re.compile("Import|Withdraw|Adapt|Recompute|Run tool"))
    expect(writing_buttons).to_have_count(0)
    page.keyboard.press("w")
    expect(get_worklist_rows(page).first).to_be_visible()
    expect(writing_buttons).to_have_count(0)
    assert "registry.csv" not in page.content()


def test_a_blinded_reader_sees_no_diagnosis_similar_lesion_or_tool_result(page, site, client):
    client.import_diagnoses(site.registry)
    reading = client.create_reading("blind", ["submit", "colleague"], "admin", id=site.ids["glioma-1"])
    paths = []
    page.on("request", lambda request: paths.append(request.url))
    sign_in(page, f"{site.url}/#/worklist?reading={reading.id}", site.keys["submit"])
    expect(page.locator(".pane")).to_have_count(1)
    expect(page.locator("#worklist")).not_to_contain_text(
        re.compile("reference|similar|tool", re.I), use_inner_text=True
    )
    assert not [path for path in paths if re.search(r"/\d+/(similar|tools|history)", path)]
    client.apply_reading_action(reading.id, "cancel")


def test_the_client_imports_validates_adapts_and_recomputes(site, client, tmp_path):
    (tmp_path / "map.csv").write_text(f"diagnosis,label\n{MARKUP},schwannoma\n")
    report = client.import_diagnoses(site.registry, map=tmp_path / "map.csv")
    assert (report.study_count, [problem.cause for problem in report.problems]) == (19, [RowCause.NO_STUDY])
    assert client.study(site.ids["missed"]).reference_label == "glioma"
    similar = client.find_similar(site.ids["glioma-2"], limit=3)
    assert [lesion.final_label for lesion in similar.items] == ["glioma"] * 3

    validation = client.validate(sensitivity=0.9, id=site.ids["missed"])
    assert (validation.target_sensitivity, validation.study_count) == (0.9, 1)
    client.download_validation_report(tmp_path / "report.html")
    assert "Sensitivity" in (tmp_path / "report.html").read_text()

    adaptation = client.wait(client.adapt(), timeout=120)
    assert adaptation.status is AdaptationStatus.DONE and adaptation == next(client.list_adaptations())
    assert {row.label: row.after.flagged_count for row in adaptation.report.labels}["schwannoma"] == 9
    client.download_adapted_model(adaptation, tmp_path / "site.model")
    assert Model.from_bytes((tmp_path / "site.model").read_bytes()).checksum == adaptation.model_checksum
    (batch,) = client.recompute_studies(adaptation=adaptation, threshold=0.4, id=site.ids["glioma-2"])
    assert client.wait(batch, timeout=120).counts["done"] == 1
    study = client.study(site.ids["glioma-2"])
    assert (study.model_checksum, study.threshold) == (adaptation.model_checksum, 0.4)

    assert client.withdraw_diagnosis_import(report).state is ImportState.WITHDRAWN
    with Client(site.url, site.keys["submit"]) as submitter, pytest.raises(ApiError, match="403"):
        submitter.import_diagnoses(site.registry)


def test_the_client_runs_steers_and_compares_a_tool(site, client):
    assert [tool.name for tool in client.list_tools()] == ["blocks", "fragile", "slow"]
    study_id = site.ids["schwannoma-0"]
    run = client.wait(client.run_tool("fragile", use_mask=True, id=study_id), timeout=120)
    assert run.status is ToolRunStatus.DONE and run == next(client.list_tool_runs())
    assert client.study(study_id).outlined_by == "tool:fragile"
    (result,) = client.get_tool_results(study_id).results
    assert result.measurements == client.study(study_id).measurements["fragile"] != {}
    assert sum(gzip.decompress(client.get_tool_mask(study_id, "fragile"))[352:]) == 36
    assert [entry.dice for entry in client.compare_tool("fragile").model.differences] == [1]

    run = client.wait(client.run_tool("fragile", id=site.ids["glioma-1"]), timeout=120)
    (task,) = client.list_tool_tasks(run, status="failed")
    assert task.reason_code is ToolReasonCode.CRASHED and not list(client.list_tool_tasks(run, status="done"))
    assert client.apply_tool_run_action(run, "retry").counts["failed"] == 0
    with pytest.raises(ApiError, match="404"):
        client.run_tool("undeclared")
