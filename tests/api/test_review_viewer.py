"""The viewer, painting and uploads in Chromium, with two reviewers and a failing network."""

import gzip
import re
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import httpx
import nibabel
import numpy as np
import pytest
from playwright.sync_api import expect

from brainsieve.db.admin import keys
from brainsieve.demo.archive import write_nifti
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.schema.findings import EDEMA, ENHANCING
from tests.browser import (
    AMBER_PIXELS,
    expect_study_shown,
    get_worklist_rows,
    open_browser,
    open_checked_page,
    sign_in,
)
from tests.scanning import create_site_service
from tests.servers import Site, wait_until

pytestmark = pytest.mark.slow

DRAFT_ROUTE = "**/draft/mask*"
MASK_ROUTE = re.compile(r"/studies/\d+/mask\?")
# Strokes outside the tumour, as offsets from the canvas's centre in fractions of its height.
LOWER_STROKE = ((-0.1, 0.33), (0.1, 0.33))
UPPER_STROKE = ((-0.1, -0.36), (0.1, -0.36))

# The bounding box of the canvas's non-black pixels, as fractions: left, top, right, bottom.
IMAGE_BOUNDS = """canvas => {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const bounds = [1, 1, 0, 0];
  for (let index = 0; index < width * height; index++) {
    if (data[4 * index + 1] < 60) continue;
    [(index % width) / width, Math.floor(index / width) / height].forEach((value, axis) => {
      bounds[axis] = Math.min(bounds[axis], value);
      bounds[axis + 2] = Math.max(bounds[axis + 2], value);
    });
  }
  return bounds;
}"""


def make_small_head(seed, **options):
    return make_head(seed, shape=(20, 112, 112), **options)[0]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("viewer")
    archive = directory / "archive"
    visits = {
        "FIRST": ("2023", ["t2"]),
        "EARLY": ("2024", ["flair", "t1c"]),
        "LATE": ("2025", ["flair", "t1c"]),
    }
    for name, (year, sequences) in visits.items():
        for sequence in sequences:
            head = make_head(1, sequence=sequence, tumor="glioma", size=1.1 if name == "LATE" else 0.8)[0]
            tags = {"AccessionNumber": name, "PatientID": "P", "StudyDate": f"{year}0101"}
            write_series(head, archive / name, study=name, **tags)
    axial = make_head(2, tumor="glioma", shape=(96, 40, 96))[0]
    coronal = replace(axial, voxels=axial.voxels.swapaxes(0, 1), affine=axial.affine[:, [1, 0, 2, 3]])
    write_series(coronal, archive / "coronal", AccessionNumber="CORONAL")
    with Site(directory / "site") as server, open_browser() as browser:
        studies = {study["accession"]: study for study in server.scan(archive)}
        engine = create_site_service(server).engine
        with engine.begin() as connection:
            secrets = [keys.create_key(connection, name, "submit") for name in ("one", "two")]
        engine.dispose()
        url = server.serve().url
        headers = [{"Authorization": f"Bearer {key}"} for key in secrets]
        with (
            httpx.Client(base_url=f"{url}/v1", headers=headers[0], timeout=60) as api,
            httpx.Client(base_url=f"{url}/v1", headers=headers[1], timeout=60) as colleague_api,
        ):
            yield SimpleNamespace(
                url=url, keys=secrets, studies=studies, browser=browser, api=api, colleague_api=colleague_api
            )


@pytest.fixture
def page(site):
    """A page for the key `one`. The study LATE has the model's mask and no draft."""
    path, model_analysis_id = get_study_path(site), site.studies["LATE"]["analysis_id"]
    if (study := site.api.get(path).json())["analysis_id"] != model_analysis_id:
        body = {"analysis_id": model_analysis_id, "version": study["version"]}
        site.api.post(f"{path}/mask/restore?wait=0", json=body).raise_for_status()
    for api in (site.api, site.colleague_api):
        api.delete(f"{path}/draft/mask").raise_for_status()
    with open_checked_page(site.browser, site.url) as page:
        yield page


def get_study_path(site, name="LATE"):
    return f"/studies/{site.studies[name]['id']}"


def fetch_labels(site):
    response = site.api.get(f"{get_study_path(site)}/series/0", params={"labels": True})
    return np.asarray(nibabel.Nifti1Image.from_bytes(gzip.decompress(response.content)).dataobj)


def open_study(page, site, name="LATE", key_index=0):
    address = f"{site.url}/#/worklist?show=newest&study={site.studies[name]['id']}"
    sign_in(page, address, site.keys[key_index])
    expect(page.locator(".pane")).to_have_count(1)
    return page.locator(".pane canvas")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def get_canvas_point(page, offset):
    box = page.locator(".pane canvas").bounding_box()
    return box["x"] + box["width"] / 2 + offset[0] * box["height"], box["y"] + (0.5 + offset[1]) * box[
        "height"
    ]


def paint_stroke(page, stroke, tool_key="p"):
    page.keyboard.press(tool_key)
    for offset, change_button in zip(stroke, (page.mouse.down, page.mouse.up), strict=True):
        page.mouse.move(*get_canvas_point(page, offset), steps=3)
        change_button()


def save_outline(page):
    with page.expect_response(MASK_ROUTE) as response:
        click_button(page, "Save outline")
    assert response.value.ok
    expect(page.locator("#draft-state")).to_be_empty()


def count_painted_strokes(site, model_labels):
    """Return how many of `LOWER_STROKE` and `UPPER_STROKE` the saved mask has added to `model_labels`."""
    rows = np.nonzero((fetch_labels(site) > 0) & (model_labels == 0))[1]
    return len(set(rows > model_labels.shape[1] / 2))


def reload_page(page):
    """Reload without the `beforeunload` prompt, as after a crash of the tab."""
    page.evaluate("() => { Event.prototype.preventDefault = () => {}; }")
    page.reload()


def test_painting_survives_a_reload_offline_and_a_sign_out(page, site):
    model_labels = fetch_labels(site)
    open_study(page, site)
    page.route(DRAFT_ROUTE, lambda route: route.abort())
    paint_stroke(page, LOWER_STROKE)
    expect(page.locator("#draft-state")).to_have_text("Draft only in this tab")
    reload_page(page)
    expect(page.locator("#draft-state")).to_have_text("Draft only in this tab")
    paint_stroke(page, UPPER_STROKE)
    click_button(page, "Sign out")
    expect(page.locator("#unsaved-work")).to_contain_text("an outline")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    with page.expect_navigation():
        page.unroute(DRAFT_ROUTE)
    assert page.evaluate("async () => sessionStorage.length + (await indexedDB.databases()).length") == 0

    page.goto("about:blank")
    open_study(page, site, "EARLY")
    page.get_by_role("link", name="Unsaved painting on 1 other study").click()
    expect(page.locator("#draft-state")).to_have_text("Draft kept")
    save_outline(page)
    assert count_painted_strokes(site, model_labels) == 2
    wait_until(lambda: page.wait_for_timeout(20) or site.api.get("/drafts").json()["items"] == [])


def test_painting_survives_the_idle_sign_out(page, site):
    open_study(page, site)
    held_routes = []
    page.route(DRAFT_ROUTE, lambda route: held_routes.append(route), times=1)
    with page.expect_request(DRAFT_ROUTE):
        paint_stroke(page, LOWER_STROKE)
    page.clock.set_system_time(page.evaluate("Date.now()") / 1000 + 3600)
    page.keyboard.press("o")
    expect(page.locator("#app")).to_be_hidden()
    with page.expect_navigation():
        held_routes[0].abort()
    expect(page.locator("#sign-in-error")).to_contain_text("idle")
    assert site.api.get(f"{get_study_path(site)}/draft").json()["mask"]


def test_painting_is_applied_to_a_colleagues_save_and_survives_a_slow_save(page, site):
    model_labels = fetch_labels(site)
    open_study(page, site)
    paint_stroke(page, LOWER_STROKE)
    with open_checked_page(site.browser, site.url) as colleague_page:
        open_study(colleague_page, site, key_index=1)
        paint_stroke(colleague_page, UPPER_STROKE)
        save_outline(colleague_page)
    expect(page.locator("#viewer-state")).to_contain_text("Your unsaved painting is on top of it")

    click_button(page, "T1 after contrast")
    caption, held_routes = page.locator(".pane .caption"), []
    expect(caption).to_contain_text("T1 after contrast")
    page.route(MASK_ROUTE, lambda route: held_routes.append(route), times=1)
    with page.expect_request(MASK_ROUTE):
        click_button(page, "Save outline")
    paint_stroke(page, ((-0.13, 0.33), (0.13, 0.33)), "e")
    page.keyboard.press("ArrowRight")
    caption_text = caption.text_content()
    held_routes[0].continue_()
    expect(page.locator("#facts")).to_contain_text("Outline corrected by one")
    expect(page.locator("#viewer-state")).to_contain_text("Your unsaved painting is on top of it")
    assert caption.text_content() == caption_text
    assert count_painted_strokes(site, model_labels) == 2
    save_outline(page)
    assert count_painted_strokes(site, model_labels) == 1
    expect(page.get_by_role("button", name="With the prior")).to_be_visible()


def test_painting_survives_discard_a_mask_upload_and_an_earlier_outline(page, site, tmp_path):
    model_labels = fetch_labels(site)
    open_study(page, site)
    page.get_by_text("Mask files").click()
    with page.expect_download() as download:
        click_button(page, "Download the mask in parts")
    download.value.save_as(mask_path := tmp_path / "mask.nii.gz")
    mask = nibabel.load(mask_path)
    labels = np.asarray(mask.dataobj).copy()
    assert {EDEMA, ENHANCING} <= set(np.unique(labels))
    labels[labels == EDEMA] = 0
    nibabel.save(nibabel.Nifti1Image(labels, mask.affine), mask_path)

    paint_stroke(page, LOWER_STROKE)
    click_button(page, "Discard")
    expect(page.locator("#outline-save")).to_be_disabled()
    click_button(page, "Undo discard")
    page.get_by_label("Mask file").set_input_files(mask_path)
    expect(page.locator("#facts")).to_contain_text("Outline corrected by one")
    assert (fetch_labels(site) == ENHANCING).any()
    page.get_by_role("button", name="Use this outline").last.click()
    expect(page.locator("#facts")).not_to_contain_text("Outline corrected by one")
    save_outline(page)
    assert count_painted_strokes(site, model_labels) == 1
    assert (fetch_labels(site) == model_labels)[model_labels > 0].all()


def test_the_brush_changes_a_part_only_if_one_is_chosen(page, site):
    model_labels = fetch_labels(site)
    open_study(page, site)

    def paint_across_slice():
        page.keyboard.press("p")
        page.locator("#brush").fill("15")
        for y in (-0.2, -0.1, 0, 0.1, 0.2):
            paint_stroke(page, ((-0.3, y), (0.3, y)))
        save_outline(page)
        return fetch_labels(site)

    labels = paint_across_slice()
    assert (labels == model_labels)[model_labels > 0].all() and (labels != model_labels).any()
    page.get_by_label("Part to paint").select_option(label="Oedema")
    page.locator("#rows-scroller").focus()
    assert (paint_across_slice() == ENHANCING).sum() < (model_labels == ENHANCING).sum()


def test_drawings_remove_specks_and_follow_another_grid(page, site):
    open_study(page, site)
    result = page.evaluate(
        """async () => {
          const [{ Drawing }, { Grid }, { matchLesions }] = await Promise.all(
            ["drawing", "volume", "lesions"].map((name) => import(`./review/${name}.js`)));
          const createLabels = (spacing) => {
            const steps = [[spacing, 0, 0], [0, spacing, 0], [0, 0, 1]];
            const grid = new Grid({ shape: [40 / spacing, 40 / spacing, 3], steps, origin: [0, 0, 0] });
            return Object.assign(grid, { values: new Uint8Array(4800 / spacing ** 2) });
          };
          const [labels, drawing] = [createLabels(1), new Drawing()];
          for (let x = 5; x < 15; x++) for (let y = 5; y < 15; y++) labels.values[labels.offset(x, y, 1)] = 1;
          const [speck, smallLesion] = [labels.offset(15, 15, 2), labels.offset(17, 9, 1)];
          labels.values[speck] = labels.values[smallLesion] = 1;
          drawing.attach(labels, false);
          const lesions = [
            { centre_voxel: [1, 9.5, 9.5], longest_diameter_mm: 14 },
            { centre_voxel: [1, 9, 17], longest_diameter_mm: 1 },
          ];
          drawing.removeLesion([9, 9, 1], matchLesions(drawing.getSavedValues(), labels, lesions));
          const [fine, restored] = [createLabels(0.5), new Drawing(undefined, drawing.toJSON())];
          restored.attach(fine, false);
          const wasChanged = restored.isChanged;
          const filled = createLabels(0.5);
          filled.values.fill(1);
          drawing.attach(filled, false);
          return {
            remaining: [...labels.values.keys()].filter((offset) => labels.values[offset]),
            smallLesion,
            wasChanged,
            erasedCount: filled.values.filter((label) => !label).length,
          };
        }"""
    )
    assert result["remaining"] == [result["smallLesion"]]
    assert (result["wasChanged"], result["erasedCount"]) == (False, 4 * 101)


def test_a_lesions_row_shows_its_listed_diameter(page, site):
    open_study(page, site)
    page.evaluate(
        """() => {
          const { fillText } = CanvasRenderingContext2D.prototype;
          CanvasRenderingContext2D.prototype.fillText = function (text, ...position) {
            window.rulerText = text;
            fillText.call(this, text, ...position);
          };
        }"""
    )
    row = page.locator(".lesions tr").nth(1)
    row.click()
    assert page.evaluate("window.rulerText") == row.locator("td").nth(1).text_content()


def test_the_prior_is_paired_by_sequence_and_has_no_rejected_outline(page, site):
    canvas, captions = open_study(page, site), page.locator(".pane .caption b")
    click_button(page, "With the prior")
    expect(captions).to_have_text(["FLAIR", "Prior, 2024-01-01 · FLAIR"])
    assert canvas.last.evaluate(AMBER_PIXELS) > 50
    verdict_path = f"{get_study_path(site, 'EARLY')}/verdict"
    site.colleague_api.put(verdict_path, json={"decision": "rejected"}).raise_for_status()
    page.get_by_label("Sequence to compare").select_option(label="T1 after contrast")
    expect(captions).to_have_text(["T1 after contrast", "Prior, 2024-01-01 · T1 after contrast"])
    assert canvas.first.evaluate(AMBER_PIXELS) > 50 and canvas.last.evaluate(AMBER_PIXELS) == 0
    site.colleague_api.delete(verdict_path).raise_for_status()

    page.get_by_role("link", name="2024-01-01", exact=True).click()
    expect(page.locator("#viewer-state")).to_have_text("The prior has none of this study's sequences.")
    expect(captions).to_have_count(1)


def test_three_planes_show_the_whole_head_of_a_coronal_series(page, site):
    canvas = open_study(page, site, "CORONAL")
    click_button(page, "Three planes")
    expect(page.locator(".pane .caption")).to_contain_text(["coronal", "axial", "sagittal"])
    for pane in canvas.all():
        left, top, right, bottom = pane.evaluate(IMAGE_BOUNDS)
        assert min(left, top) > 0.01 and max(right, bottom) < 0.99
        assert max(right - left, bottom - top) > 0.6


def test_the_legend_and_the_timeline_fit_1280_by_720(page, site):
    open_study(page, site)
    expect(page.locator("#timeline svg")).to_be_in_viewport(ratio=1)
    legend, screen = (page.locator(selector).bounding_box() for selector in ("#legend", "#screen"))
    assert legend["width"] > 0 and legend["y"] >= screen["y"] + screen["height"]


def test_a_pinch_zooms_and_does_not_paint(page, site):
    canvas, devtools = open_study(page, site), page.context.new_cdp_session(page)
    page.keyboard.press("p")
    page.keyboard.press("r")  # redraws at once, at the size that the brush's controls leave

    def dispatch_touch(event_type, *offsets):
        points = [get_canvas_point(page, offset) for offset in offsets]
        touches = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches})

    left, _, right, _ = canvas.evaluate(IMAGE_BOUNDS)
    dispatch_touch("touchStart", (-0.2, 0.33))
    dispatch_touch("touchStart", (-0.2, 0.33), (0.2, 0.33))
    dispatch_touch("touchMove", (-0.26, 0.33), (0.26, 0.33))
    dispatch_touch("touchEnd")
    zoomed_left, _, zoomed_right, _ = canvas.evaluate(IMAGE_BOUNDS)
    assert (zoomed_right - zoomed_left) / (right - left) == pytest.approx(1.3, abs=0.05)
    expect(page.locator("#stroke-undo")).to_be_disabled()
    dispatch_touch("touchStart", (0, 0.33))
    dispatch_touch("touchEnd")
    expect(page.locator("#outline-save")).to_be_enabled()


def drop_paths(page, *paths):
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": event_type, "x": 600, "y": 20, "data": data})


def test_archives_and_directories_that_are_dropped_together_keep_their_names(page, site, tmp_path):
    no_ids = {"PatientID": "", "AccessionNumber": ""}
    for seed, name in ((11, "first.zip"), (12, "second.zip")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for file in write_series(make_small_head(seed), tmp_path / "unzipped" / name, **no_ids):
                archive.write(file, file.name)
    write_series(make_small_head(13), tmp_path / "subject-a", **no_ids)
    (tmp_path / "subject-b").mkdir()
    write_nifti(make_small_head(14), tmp_path / "subject-b" / "flair.nii.gz")
    for sequence in ("flair", "t2"):
        write_series(make_small_head(15, sequence=sequence), tmp_path / sequence, study="split", **no_ids)
    (tmp_path / "notes.txt").write_text("notes")
    sign_in(page, site.url, site.keys[0])
    drop_paths(page, *(path for path in sorted(tmp_path.iterdir()) if path.name != "unzipped"))

    expect(page.locator("#uploads").get_by_role("link", name="Open")).to_have_count(6, timeout=90_000)
    studies = {study["source"]: study for study in site.api.get("/studies").json()["items"]}
    for source in ("first.zip", "second.zip", "subject-a", "subject-b", "flair and 1 more"):
        assert studies[source]["status"] == "done"
        expect(page.locator("#uploads")).to_contain_text(source)
    assert len(studies["flair and 1 more"]["series"]) == 2
    (tmp_path / "seventh.txt").write_text("seventh")
    drop_paths(page, tmp_path / "seventh.txt")
    expect(page.locator("#uploads article", has_text="seventh.txt")).to_be_in_viewport(ratio=1)


def test_an_upload_is_sent_again_after_a_lost_connection_and_reported_after_a_reload(page, site, tmp_path):
    for name in ("resent.txt", "interrupted.txt"):
        (tmp_path / name).write_text(name)
    sign_in(page, site.url, site.keys[0])
    tray = page.locator("#uploads")
    page.context.set_offline(True)
    page.locator("#upload-files").set_input_files(tmp_path / "resent.txt")
    expect(tray).to_contain_text("cannot be reached; trying again")
    page.context.set_offline(False)
    expect(tray).to_contain_text("Skipped")
    page.route("**/v1/studies", lambda route: None)
    page.locator("#upload-files").set_input_files(tmp_path / "interrupted.txt")
    expect(tray.get_by_role("button", name="Cancel")).to_be_visible()
    reload_page(page)
    expect(tray.locator("article")).to_have_text(
        [re.compile(r"interrupted\.txt.*Not sent"), re.compile(r"resent\.txt.*Skipped")]
    )


def test_the_tray_and_the_batch_card_follow_a_retry_on_a_phone(page, site, tmp_path):
    directory = tmp_path / "subject-c"
    write_series(
        make_small_head(16, tumor="glioma"), directory / "flair", study="c", AccessionNumber="PARTIAL"
    )
    for file in write_series(
        make_small_head(16, tumor="glioma", sequence="t2"),
        directory / "t2",
        study="c",
        AccessionNumber="PARTIAL",
    ):
        file.write_bytes(file.read_bytes()[:-2000])
    (directory / "notes.txt").write_text("notes")
    (directory / "._notes.txt").write_text("metadata")

    sign_in(page, site.url, site.keys[0])
    with page.expect_response("**/v1/studies") as response:
        page.locator("#upload-folder-files").set_input_files(directory)
    batch_id = response.value.json()["batch_id"]
    site.api.post(f"/batches/{batch_id}/cancel").raise_for_status()
    tray = page.locator("#uploads")
    expect(tray).to_contain_text("Cancelled")
    tray.get_by_role("link", name="Open").click()
    expect(page.locator("#stage-message")).to_contain_text("Cancelled")
    site.api.post(f"/batches/{batch_id}/retry").raise_for_status()
    expect(tray).to_contain_text("1 series damaged or unreadable")
    tray.get_by_role("link", name="Open").click()
    expect_study_shown(page, "PARTIAL")
    expect(page.locator("#stage-message")).to_be_empty()
    click_button(page, "Dismiss")

    page.keyboard.press("b")
    page.set_viewport_size({"width": 375, "height": 700})
    card = page.locator(".batch").first
    card.get_by_role("button", name="Not an image").click()
    expect(page.locator("#ignored-list tr")).to_have_text([re.compile(r"subject-c/notes\.txt")])
    page.keyboard.press("Escape")
    assert card.locator("h3").bounding_box()["width"] > 250
    assert card.evaluate("card => card.scrollWidth <= card.clientWidth")
    page.set_viewport_size({"width": 1280, "height": 720})
    card.get_by_role("link", name="Analysed without a damaged").click()
    expect(get_worklist_rows(page)).to_have_text([re.compile("PARTIAL")])


def test_archives_with_series_of_one_study_are_one_upload(page, site, tmp_path):
    """Sent alone, each series would get an outcome of its own, such as an all-clear without the others."""
    dropped = tmp_path / "dropped"
    tags = {"AccessionNumber": "SPLIT", "PatientID": "P-SPLIT", "StudyDate": "20240301"}
    for sequence in ("t1", "t2", "flair", "t1c"):
        head = make_small_head(17, tumor="glioma", sequence=sequence)
        study = "another study UID" if sequence == "flair" else "split"
        write_series(head, (dropped if sequence == "t1c" else tmp_path) / sequence, study=study, **tags)
    write_series(make_small_head(18), tmp_path / "other", AccessionNumber="OTHER")
    for name, archive_format in {"t1": "zip", "t2": "gztar", "flair": "zip", "other": "zip"}.items():
        shutil.make_archive(dropped / name, archive_format, tmp_path, name)
    (dropped / "flair.zip").rename(dropped / "flair")
    sign_in(page, site.url, site.keys[0])
    drop_paths(page, *sorted(dropped.iterdir()))

    tray = page.locator("#uploads")
    expect(tray).to_contain_text("other.zip")
    assert tray.locator("article").count() == 2
    expect(tray.get_by_role("link", name="Open")).to_have_count(2, timeout=90_000)
    (study,) = site.api.get("/studies", params={"search": "SPLIT"}).json()["items"]
    (analysis,) = site.api.get(f"/studies/{study['id']}/history").json()["analyses"]
    assert len(analysis["series_quality"]) == 4
